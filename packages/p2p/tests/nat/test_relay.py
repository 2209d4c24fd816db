"""A relay carries circuits, within its limits and only for whom it admits."""

import asyncio
from random import Random

import pytest

from peergrad.p2p import (
    BrokenStreamError,
    Reachability,
    RelayLimits,
    UnreachableError,
)
from peergrad.p2p._connections._limits import ConnectionLimits
from peergrad.p2p._nat import _circuits
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._nat._messages import receive
from peergrad.p2p._nat._relay import Relay
from peergrad.p2p._nat._wire_pb2 import Hop, Stop
from peergrad.p2p._node._limits import NodeLimits
from peergrad.utils import UsageError

SECRET = "correct horse battery staple"

ECHO = "/echo/1"
DATA = Random(0).randbytes(2 * 2**20)


async def echo(stream):
    while data := await stream.read():
        await stream.write(data)


async def check_echo(node, peer, data=DATA):
    with await node.open_stream(peer.peer_id, ECHO) as stream:
        _, echoed = await asyncio.gather(stream.write(data), stream.read_exactly(len(data)))
    assert echoed == data


async def start(sim, seed=None, link=None, **options):
    host = sim.add_host(**{"delay": 0.01} | (link or {}))
    node = await host.start_node(seed.addresses if seed else (), **options)
    node.host = host
    node.add_handler(ECHO, echo)
    return node


async def hidden(sim, seed=None, *, keeps_ports=False, **options):
    return await start(sim, seed, {"behind_nat": True, "keeps_ports": keeps_ports}, **options)


async def hidden_pair(sim, seed, **options):
    one, other = [await hidden(sim, seed, **options) for _ in range(2)]
    one.add_addresses(other.peer_id, other.addresses)
    return one, other


def with_room_for(high_water, most):
    return NodeLimits(
        connections=ConnectionLimits(high_water_connections=high_water, max_connections=most)
    )


async def test_a_circuit_carries_bulk_data_and_last_words(world):
    """On loopback a hole punch might work, so it is kept from starting."""
    relay = await world.node()
    callee = await world.node(listen=(), relays=relay.addresses)
    callee._traversal.puncher._replace = lambda _: asyncio.sleep(0)
    callee.add_handler(ECHO, echo)
    caller = await world.node(callee.addresses, listen=())
    caller._traversal.puncher._awaited_until.clear()
    await check_echo(caller, callee)
    assert caller.is_relayed(callee.peer_id)
    assert 2 * len(DATA) < relay.relay_usage.bytes_relayed < 2.01 * len(DATA)

    words = asyncio.Queue()

    async def listen(stream):
        words.put_nowait(await stream.read_exactly(200_000))

    callee.add_handler("/words/1", listen)
    await (await caller.open_stream(callee.peer_id, "/words/1")).write(DATA[:200_000])
    await caller.close()
    assert await words.get() == DATA[:200_000]


async def test_the_relay_sees_only_ciphertext(sim, monkeypatch):
    seen, pump = bytearray(), Relay._pump

    async def spy(relay, source, sink):
        write = sink.write
        sink.write = lambda data: (seen.extend(data), write(data))[1]
        await pump(relay, source, sink)

    monkeypatch.setattr(Relay, "_pump", spy)
    one, other = await hidden_pair(sim, await start(sim))
    await check_echo(one, other, b"in confidence" * 1000)
    assert len(seen) > 26_000
    assert b"confidence" not in seen
    assert ECHO.encode() not in seen


async def test_a_frozen_peer_at_the_end_of_a_circuit_is_noticed_within_seconds(sim):
    one, other = await hidden_pair(sim, await start(sim))
    stream = await one.open_stream(other.peer_id, ECHO)
    other.host.freeze()
    frozen_at = sim.now
    with pytest.raises(BrokenStreamError):
        await stream.read()
    assert sim.now - frozen_at < 6


async def test_a_relay_serves_only_the_peers_that_it_admits(sim, caplog):
    seed = await start(sim, secret=SECRET)
    member = await hidden(sim, seed, secret=SECRET)
    stranger = await hidden(sim, relays=seed.addresses)
    assert f"cannot use {seed.peer_id} as a relay" in caplog.text
    with pytest.raises(UnreachableError, match=r"the relay failed.*secret is missing"):
        await stranger.connect(member.addresses)
    assert (seed.relay_usage.reservations, seed.relay_usage.bytes_relayed) == (1, 0)


async def test_a_node_that_cannot_be_dialled_relays_for_nobody(sim):
    seed = await start(sim)
    one, other = await hidden_pair(sim, seed, keeps_ports=True)
    assert _circuits.HOP in (await one.identify(seed.peer_id)).protocols
    assert _circuits.HOP not in (await one.identify(other.peer_id)).protocols
    with pytest.raises(UnreachableError, match="does not relay for this node"):
        await _circuits.reserve(one._connections.pool.direct(other.peer_id), NatLimits())


async def test_a_malformed_request_for_a_circuit_gets_the_status_that_libp2p_specifies(sim):
    seed = await start(sim)
    node = await start(sim, seed)
    for protocol, kind in (_circuits.HOP, Hop), (_circuits.STOP, Stop):
        for request in kind(type=kind.CONNECT).SerializeToString(), b"\xff":
            with await node.open_stream(seed.peer_id, protocol) as stream:
                await stream.write_message(request)
                reply = await receive(stream, kind)
            assert (reply.type, reply.status) == (
                kind.STATUS,
                _circuits.RelayStatus.MALFORMED_MESSAGE,
            )


async def test_a_full_relay_refuses_reservations_until_one_is_free(sim):
    seed = await start(sim, act_as_relay=RelayLimits(reservations=1))
    first, second = await hidden_pair(sim, seed)
    await asyncio.sleep(10)
    assert (first.reachability, second.reachability) == (
        Reachability.RELAYED,
        Reachability.UNREACHABLE,
    )
    await first.close()
    await asyncio.sleep(30)
    assert second.reachability == Reachability.RELAYED


@pytest.mark.parametrize("limit", ["circuits", "circuits_per_peer"])
async def test_a_full_relay_refuses_circuits_until_one_is_free(sim, limit):
    seed = await start(sim, act_as_relay=RelayLimits(**{limit: 1}))
    (first, callee), second = await hidden_pair(sim, seed), await hidden(sim, seed)
    await first.ping(callee.peer_id)
    with pytest.raises(UnreachableError, match="as many circuits as it may"):
        await second.connect(callee.addresses)
    await first.close()
    await asyncio.sleep(1)
    assert await second.connect(callee.addresses) == callee.peer_id


@pytest.mark.parametrize("limit", [{"circuit_bytes": 2**20}, {"circuit_seconds": 5}])
async def test_a_circuit_is_reset_at_its_limit_and_can_be_made_again(sim, limit):
    seed = await start(sim, link={"bandwidth": 2e5}, act_as_relay=RelayLimits(**limit))
    one, other = await hidden_pair(sim, seed)
    with pytest.raises(BrokenStreamError):
        await check_echo(one, other)
    assert seed.relay_usage.bytes_relayed <= 2 * 2**20
    await asyncio.sleep(5)
    await check_echo(one, other, b"x")


@pytest.mark.parametrize(("limit", "expected"), [(None, 2e6), (5e5, 5e5)])
async def test_a_circuit_fills_a_long_link_or_keeps_to_the_relays_limit(sim, limit, expected):
    link = {"bandwidth": 2e6, "delay": 0.04}
    seed = await start(sim, link=link, act_as_relay=RelayLimits(bandwidth=limit))
    one, other = await hidden_pair(sim, seed)
    await one.ping(other.peer_id)
    bandwidth = await one.measure_bandwidth(other.peer_id)
    assert 0.8 * expected < bandwidth.up < expected
    assert 0.8 * expected < bandwidth.down < expected


async def test_a_seed_serves_many_times_its_connections_and_keeps_the_reserved(sim):
    seed = await start(sim, limits=with_room_for(8, 16), act_as_relay=RelayLimits(reservations=4))
    nodes = []
    for _ in range(50):
        nodes.append(await hidden(sim, seed))
        assert len(seed._connections.pool.connections) <= 16
    await asyncio.sleep(60)
    assert [node.reachability == Reachability.RELAYED for node in nodes] == [True] * 4 + [
        False
    ] * 46
    for node in nodes:
        assert await node.ping(seed.peer_id) > 0
        await asyncio.sleep(1)


@pytest.mark.large
async def test_idle_circuits_end_so_that_a_seed_can_trim_their_callers(sim):
    seed = await start(sim, limits=with_room_for(3, 5), act_as_relay=RelayLimits(reservations=1))
    busy, callee = await hidden(sim, seed, listen=()), await hidden(sim, seed)
    stream = await busy.open_stream(await busy.connect(callee.addresses), ECHO)
    for _ in range(5):
        caller = await hidden(sim, seed, listen=())
        await caller.ping(await caller.connect(callee.addresses))
        await asyncio.sleep(200)
    assert seed.relay_usage.circuits == 1
    await stream.write(b"x")
    assert await stream.read() == b"x"
    await check_echo(caller, callee, b"x")


async def test_reservations_never_take_the_room_that_newcomers_need(sim):
    with pytest.raises(UsageError, match="reservations must be at most 512"):
        RelayLimits(reservations=ConnectionLimits().high_water_connections + 1)
    seed = await start(sim, limits=with_room_for(8, 16), act_as_relay=RelayLimits(reservations=8))
    for _ in range(30):
        await hidden(sim, seed)
    assert seed.relay_usage.reservations == 8


@pytest.mark.parametrize(
    "limits", [{"reservations": 0}, {"circuit_seconds": 2**32}, {"bandwidth": float("nan")}]
)
def test_a_bad_limit_is_named(limits):
    with pytest.raises(UsageError, match=next(iter(limits))):
        RelayLimits(**limits)
