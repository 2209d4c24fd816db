import asyncio
from dataclasses import dataclass

import pytest
import torch

from peergrad.averaging import AsyncAverager, FixedPeers
from peergrad.dht import AsyncDHT
from peergrad.p2p import PeerId
from peergrad.p2p.testing import Host

# The tensors are small, and torch's idle threads would spin on the other test process's core.
torch.set_num_threads(1)


@dataclass
class Peer:
    host: Host
    id: PeerId
    averager: AsyncAverager
    dht: AsyncDHT | None = None

    @property
    def node(self):
        return self.host.nodes[0]

    def average(self, tensors, **options):
        return self.host.spawn(self.averager.average(tensors, **options))


class Swarm:
    """Averagers on simulated hosts, joined through a seed that takes no part."""

    def __init__(self, sim):
        self.sim = sim
        self.seed = None

    async def add(self, link=None, **options):
        if self.seed is None:
            self.seed = await AsyncDHT(node=await self.sim.add_host().start_node()).start()
        host = self.sim.add_host(**link or {})
        dht = await AsyncDHT(node=await host.start_node(self.seed.addresses)).start()
        return Peer(host, dht.peer_id, await AsyncAverager(dht, "test", **options).start(), dht)

    async def of(self, size, link=None, **options):
        """In the order of their ids, so the first leads."""
        peers = [await self.add(link, **options) for _ in range(size)]
        await asyncio.sleep(1)  # Virtual: the last link's greeting is still on its way.
        return sorted(peers, key=lambda peer: peer.id)

    async def fixed(self, size, link=None, **options):
        """The same with no DHT."""
        hosts = [self.sim.add_host(**link or {}) for _ in range(size)]
        nodes = [await host.start_node() for host in hosts]
        addresses = [node.addresses[0] for node in nodes]
        starts = [AsyncAverager(FixedPeers(n, addresses), "test", **options).start() for n in nodes]
        averagers = await asyncio.gather(*starts)
        await asyncio.sleep(0.5)
        peers = map(Peer, hosts, [node.peer_id for node in nodes], averagers)
        return sorted(peers, key=lambda peer: peer.id)


@pytest.fixture
def swarm(sim):
    return Swarm(sim)
