"""Relays, AutoNAT and hole punching against go-libp2p. Run with `hatch run test-interop`."""

import asyncio
import json
import subprocess
from dataclasses import replace
from random import Random

import pytest

from peergrad.p2p import (
    AdmissionError,
    AsyncNode,
    BrokenStreamError,
    Identity,
    Reachability,
    RelayLimits,
    UnreachableError,
)

SECRET = "correct horse battery staple"
OPEN = {"admission": "open"}

pytestmark = pytest.mark.interop

# kubo's ping echoes for as long as the stream lasts.
ECHO, PING = "/echo/1", "/ipfs/ping/1.0.0"
DATA = Random(0).randbytes(2**20)
# kubo's relay cuts a circuit at 128 KiB.
A_LITTLE = DATA[:100_000]

# go-libp2p wants public addresses, and those for documentation will not do. These stay on loopback.
KUBOS_HOST, OUR_HOST, RELAYS_HOST = "11.0.0.1", "11.0.0.2", "11.0.0.3"
# A dial would otherwise come from the host that it goes to.
SOURCES = {KUBOS_HOST: OUR_HOST, OUR_HOST: KUBOS_HOST, RELAYS_HOST: OUR_HOST}
LISTENING = {"Addresses.Swarm": [f"/ip4/{KUBOS_HOST}/tcp/0"]}
# kubo relays only once it takes itself for public.
PUBLIC = {"Internal.Libp2pForceReachability": "public"}
PRIVATE = {"Internal.Libp2pForceReachability": "private"}


def run(command):
    subprocess.run(command.split(), check=True)


@pytest.fixture
def kubo(unstarted_kubo):
    """On a loopback that has the public hosts, and a firewall with no rules."""
    for host in SOURCES:
        run(f"ip address add {host}/32 dev lo")
    for host, source in SOURCES.items():
        run(f"ip route replace local {host} dev lo src {source} table local")
    run("nft add table ip kubo")
    run("nft add chain ip kubo input { type filter hook input priority filter ; }")
    yield unstarted_kubo
    run("nft delete table ip kubo")
    for host in SOURCES:
        run(f"ip address delete {host}/32 dev lo")


def add_rule(rule):
    run(f"nft add rule ip kubo input ip daddr != 127.0.0.1 {rule}")  # kubo's commands come there.


def allow_only(relay):
    add_rule(f"tcp sport {relay.port} accept")
    add_rule(f"tcp dport != {relay.port} drop")


def allow_only_punches_and(relay):
    """As behind NATs that keep ports, a dial gets in only if it crosses one that goes out."""
    add_rule(f"tcp dport != {relay.port} ct state new drop")


async def echo(stream):
    while data := await stream.read():
        await stream.write(data)


async def check_echo(node, peer_id, protocol, data=DATA):
    with await node.open_stream(peer_id, protocol) as stream:
        _, echoed = await asyncio.gather(stream.write(data), stream.read_exactly(len(data)))
    assert echoed == data


async def wait_until(condition):
    """Neither kubo's state nor the end of a circuit has an event to wait for."""
    async with asyncio.timeout(20):
        while not await asyncio.to_thread(condition):  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def start_behind(kubo, relay):
    """Returns kubo's address through `relay`, once it gives that out and can punch holes."""
    [address] = relay.addresses
    relays = {"Swarm.RelayClient.StaticRelays": [str(address)]}
    await asyncio.to_thread(kubo.start, LISTENING | PRIVATE | relays)
    circuit = replace(address, relay=relay.peer_id, peer_id=kubo.peer_id)
    await wait_until(lambda: str(circuit) in (about := kubo.run("id")) and "/libp2p/dcutr" in about)
    return circuit


def links(kubo, node):
    peers = json.loads(kubo.run("swarm", "peers", "--enc=json"))["Peers"]
    return [each["Addr"] for each in peers if each["Peer"] == str(node.peer_id)]


@pytest.mark.parametrize("secret", [None, SECRET])
async def test_our_nodes_reach_each_other_through_kubos_relay(kubo, secret):
    kubo.start(LISTENING | PUBLIC)
    allow_only(kubo.address)
    access = {"secret": secret} if secret else OPEN
    async with AsyncNode(listen=(), relays=kubo.address, **access) as callee:
        callee.add_handler(ECHO, echo)
        circuit = replace(kubo.address, relay=kubo.peer_id, peer_id=callee.peer_id)
        assert (callee.reachability, callee.addresses) == (Reachability.RELAYED, (circuit,))
        async with AsyncNode(circuit, listen=(), **access) as caller:
            await check_echo(caller, callee.peer_id, ECHO, A_LITTLE)
            for node, peer in (caller, callee), (callee, caller):
                assert node.is_relayed(peer.peer_id)
                assert (kubo.peer_id in node.peers) == (secret is None)

            with pytest.raises(BrokenStreamError):
                await check_echo(caller, callee.peer_id, ECHO)
            await check_echo(caller, callee.peer_id, ECHO, A_LITTLE)  # Over a new circuit.

            with pytest.raises(UnreachableError, match="holds no reservation there"):
                await caller.connect(circuit.with_peer(Identity().peer_id))


async def test_a_guest_relay_opens_the_swarm_to_nobody(kubo):
    kubo.start(PUBLIC)
    async with AsyncNode(listen=(), relays=kubo.address, secret=SECRET) as node:
        node.add_handler(ECHO, echo)
        async with AsyncNode(listen=(), secret=SECRET + "!") as stranger:
            with pytest.raises(AdmissionError, match="secret is wrong"):
                await stranger.connect(node.addresses)
        await wait_until(lambda: PING in kubo.run("id", str(node.peer_id)))
        served = json.loads(await kubo.call("id", str(node.peer_id)))["Protocols"]
        assert set(served) == {"/ipfs/id/1.0.0", PING, "/libp2p/circuit/relay/0.2.0/stop"}
        assert node.peers == ()


async def test_our_nodes_leave_kubos_relay_and_its_limit_by_a_hole_punch(kubo):
    kubo.start(LISTENING | PUBLIC)
    allow_only_punches_and(kubo.address)
    async with (
        AsyncNode(listen=(), relays=kubo.address, secret=SECRET) as callee,
        AsyncNode(callee.addresses, listen=(), secret=SECRET) as caller,
    ):
        callee.add_handler(ECHO, echo)
        await wait_until(lambda: not caller.is_relayed(callee.peer_id))
        await check_echo(caller, callee.peer_id, ECHO)


@pytest.mark.parametrize("relaying", [True, RelayLimits(circuit_bytes=2**22)], ids=["open", "cap"])
async def test_kubo_reaches_a_node_through_our_relay(kubo, relaying):
    kubo.start(LISTENING)
    async with (
        AsyncNode(listen=f"{RELAYS_HOST}:0", act_as_relay=relaying, **OPEN) as relay,
        AsyncNode(listen=(), relays=relay.addresses, **OPEN) as node,
    ):
        allow_only(relay.addresses[0])
        await kubo.call("swarm", "connect", str(node.addresses[0]))
        assert "Pong received" in await kubo.call("ping", "--count=1", str(node.peer_id))
        await check_echo(node, kubo.peer_id, PING)
        assert links(kubo, node) == [str(node.addresses[0].with_peer(None))]
        assert relay.relay_usage.bytes_relayed > 2 * len(DATA)


async def test_kubo_reserves_at_our_relay_and_is_reached_there(kubo):
    async with AsyncNode(listen=f"{RELAYS_HOST}:0", **OPEN) as relay:
        allow_only(relay.addresses[0])
        circuit = await start_behind(kubo, relay)
        assert relay.relay_usage.reservations == 1
        async with AsyncNode(circuit, listen=(), **OPEN) as node:
            await check_echo(node, kubo.peer_id, PING)
            assert node.is_relayed(kubo.peer_id)
            assert relay.relay_usage.bytes_relayed > 2 * len(DATA)


@pytest.mark.parametrize("caller", ["ours", "kubo"])
async def test_a_hole_is_punched_with_kubo(kubo, caller):
    """The callee begins the punch, and the caller is the client of the new connection."""
    async with AsyncNode(listen=f"{RELAYS_HOST}:0", **OPEN) as relay:
        allow_only_punches_and(relay.addresses[0])
        circuit = await start_behind(kubo, relay)
        async with AsyncNode(listen=(), relays=relay.addresses, **OPEN) as node:
            if caller == "ours":
                await node.connect(circuit)
            else:
                await kubo.call("swarm", "connect", str(node.addresses[0]))
            await wait_until(lambda: relay.relay_usage.circuits == 0)
            await check_echo(node, kubo.peer_id, PING)
            mapping = (await node.identify(relay.peer_id)).observed_address
            assert links(kubo, node) == [str(mapping)]
            assert 0 < relay.relay_usage.bytes_relayed < 20_000


async def test_kubo_dials_us_back(kubo):
    kubo.start(LISTENING | PUBLIC)
    async with AsyncNode(kubo.address, listen="0.0.0.0:0", **OPEN) as node:
        await wait_until(lambda: node.reachability == Reachability.DIRECT)
        assert node.addresses[0].host == OUR_HOST
        assert await node.can_be_dialled_by(kubo.peer_id)


async def test_kubo_will_not_dial_a_private_address_so_it_relays_instead(kubo):
    kubo.start(PUBLIC)
    async with AsyncNode(kubo.address, **OPEN) as node:
        with pytest.raises(BrokenStreamError, match="would not dial back: refusing to dial"):
            await node.can_be_dialled_by(kubo.peer_id)
        assert node.reachability == Reachability.RELAYED
        assert [address.relay for address in node.addresses] == [kubo.peer_id]


@pytest.mark.parametrize("verdict", ["Public", "Private"])
async def test_kubo_learns_its_reachability_from_us(kubo, verdict):
    kubo.start(LISTENING)
    if verdict == "Private":
        add_rule(f"tcp dport {kubo.address.port} ct state new reject with tcp reset")
    async with AsyncNode(listen=f"{OUR_HOST}:0", **OPEN) as node:
        await kubo.call("swarm", "connect", str(node.addresses[0]))
        await wait_until(
            lambda: f"Reachability: {verdict}" in kubo.run("swarm", "addrs", "autonat")
        )


async def test_a_node_with_no_secret_takes_no_place_at_a_stock_relay_next_door(kubo, caplog):
    kubo.start(PUBLIC)
    async with AsyncNode(listen=(), relays=kubo.address) as node:
        assert node.addresses == ()
    assert "the relay may lead beyond loopback" in caplog.text
