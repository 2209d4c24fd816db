// A stock js-libp2p node on loopback, with no discovery. Each line of its input is a call.

import { createInterface } from "node:readline";
import { noise } from "@chainsafe/libp2p-noise";
import { yamux } from "@chainsafe/libp2p-yamux";
import { circuitRelayServer, circuitRelayTransport } from "@libp2p/circuit-relay-v2";
import { identify, identifyPush } from "@libp2p/identify";
import { ping } from "@libp2p/ping";
import { tcp } from "@libp2p/tcp";
import { multiaddr } from "@multiformats/multiaddr";
import { createLibp2p } from "libp2p";

let node;

async function echo(stream) {
  for await (const chunk of stream) {
    if (!stream.send(chunk)) await stream.onDrain();
  }
  await stream.close();
}

const calls = {
  async start({ listen = "/ip4/127.0.0.1/tcp/0", reservations }) {
    const relay = reservations ? { relay: circuitRelayServer({ reservations }) } : {};
    node = await createLibp2p({
      addresses: { listen: [listen] },
      transports: [tcp(), circuitRelayTransport()],
      connectionEncrypters: [noise()],
      streamMuxers: [yamux()],
      services: { identify: identify(), push: identifyPush(), ping: ping(), ...relay },
    });
    await node.handle("/echo/1", echo);
    return node.getMultiaddrs().map(String);
  },

  ping: ({ address }) => node.services.ping.ping(multiaddr(address)),

  async knownAddresses() {
    const peers = await node.peerStore.all();
    return peers.flatMap((peer) => peer.addresses.map((each) => String(each.multiaddr)));
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [name, options] = JSON.parse(line);
  console.log(JSON.stringify({ result: await calls[name](options) }));
}
process.exit();
