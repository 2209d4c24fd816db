"""Circuits, reservations and hole punching."""

import asyncio
from random import Random

import pytest

from peergrad.p2p import (
    Address,
    Admission,
    AdmissionError,
    BrokenStreamError,
    Reachability,
    RelayLimits,
    UnreachableError,
    UnsupportedProtocolError,
)
from peergrad.p2p._connections._limits import ConnectionLimits
from peergrad.p2p._nat import _circuits, _hole_punch
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._nat._messages import receive, send
from peergrad.p2p._nat._relay import Relay
from peergrad.p2p._nat._wire_pb2 import HolePunch, Hop, Stop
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


def relays_of(node):
    return {address.relay for address in node.addresses}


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


@pytest.mark.parametrize("sim", range(3), indirect=True)
@pytest.mark.parametrize("delay", [0, 0.01, 0.05])
async def test_a_hole_is_punched_before_the_first_stream_opens(sim, delay):
    seed = await start(sim)
    link = {"behind_nat": True, "delay": delay, "jitter": delay / 2}
    one, other = await start(sim, seed, link), await start(sim, seed, link)
    await one.connect(other.addresses)
    await check_echo(one, other)
    assert not one.is_relayed(other.peer_id)
    assert not other.is_relayed(one.peer_id)
    assert seed.relay_usage.bytes_relayed < 5000
    await asyncio.sleep(1)
    assert seed.relay_usage.circuits == 0


@pytest.mark.parametrize("sim", range(5), indirect=True)
@pytest.mark.parametrize("keeps_ports", [False, True])
async def test_hidden_peers_that_dial_each_other_at_once_end_with_one_connection(sim, keeps_ports):
    one, other = await hidden_pair(sim, await start(sim), keeps_ports=keeps_ports)
    other.add_addresses(one.peer_id, one.addresses)
    one.host.jitter = other.host.jitter = 0.02
    await asyncio.gather(check_echo(one, other, b"x"), check_echo(other, one, b"y"))
    await asyncio.sleep(30)
    for node, peer in (one, other), (other, one):
        [connection] = node._connections.pool._by_peer[peer.peer_id]
        assert connection.is_relayed != keeps_ports


async def test_closing_at_any_point_of_a_hole_punch_logs_no_error(sim):
    seed = await start(sim)
    for step in range(30):
        one, other = await hidden_pair(sim, seed, keeps_ports=True, admission=lambda _: True)
        await one.connect(other.addresses)
        await asyncio.sleep(step * 0.02)
        await one.close()
        await other.close()


async def test_a_peer_gets_one_hole_punch_at_a_time(sim):
    one, other = await hidden_pair(sim, await start(sim))
    await one.ping(other.peer_id)
    await asyncio.sleep(60)
    circuit = other._connections.pool.usable(one.peer_id)
    silent = sim.add_host(behind_nat=True).ip
    for port in range(1, 21):
        with await circuit.open_own_stream(_hole_punch.PROTOCOL) as stream:
            await send(stream, _hole_punch._connect([Address.parse(f"{silent}:{port}")]))
            await receive(stream, HolePunch)
            await send(stream, HolePunch(type=HolePunch.SYNC))
    await asyncio.sleep(0.1)
    assert [target for _, target in sim._internet.dials] == [(silent, 20)]


async def test_a_hidden_peer_dials_back_a_caller_that_can_be_dialled(sim):
    seed = await start(sim)
    caller, callee = await start(sim, seed), await hidden(sim, seed)
    await caller.connect(callee.addresses)
    await check_echo(caller, callee)
    assert seed.relay_usage.bytes_relayed < 5000


async def test_the_relay_is_the_fallback_when_a_direct_connection_dies(sim):
    seed = await start(sim)
    one, other = await hidden_pair(sim, seed, keeps_ports=True)
    await check_echo(one, other, b"x")
    sim.partition([one.host], [other.host])
    with pytest.raises(BrokenStreamError):
        await one.ping(other.peer_id)
    await check_echo(one, other)  # The other has not noticed that the old connection is dead.
    await asyncio.sleep(30)
    assert one.is_relayed(other.peer_id)
    assert other.is_relayed(one.peer_id)
    sim.heal()
    await one.open_stream(other.peer_id, ECHO)  # Or the circuit would end for being idle.
    await asyncio.sleep(620)
    assert one.is_connected(other.peer_id)
    assert not one.is_relayed(other.peer_id)


@pytest.mark.parametrize("fault", ["crash", "freeze"])
async def test_a_node_holds_two_relays_and_replaces_one_that_dies(sim, fault):
    relays = [await start(sim) for _ in range(3)]
    node, caller = await hidden(sim, relays[0]), await hidden(sim)
    for relay in relays[1:]:
        await node.connect(relay.addresses)
    await asyncio.sleep(1)
    old_addresses = node.addresses
    assert relays_of(node) == {relays[0].peer_id, relays[1].peer_id}
    getattr(relays[0].host, fault)()
    assert await caller.connect(old_addresses) == node.peer_id
    await asyncio.sleep(30)
    assert relays_of(node) == {relays[1].peer_id, relays[2].peer_id}


@pytest.mark.parametrize("fault", ["reset", "new address", "long outage"])
async def test_a_reservation_comes_back_by_itself(sim, fault):
    seed = await start(sim)
    one, other = await hidden_pair(sim, seed)
    await asyncio.sleep(5)
    if fault == "reset":
        other.host.reset_connections()
    elif fault == "new address":
        sim.change_address(other.host)
    else:
        sim.partition([other.host], [seed.host])
        await asyncio.sleep(100)
        assert other.reachability == Reachability.UNREACHABLE
        sim.heal()
        await asyncio.sleep(100)
    await asyncio.sleep(20)
    assert other.reachability == Reachability.RELAYED
    await check_echo(one, other, b"x")


async def test_a_reservation_outlasts_its_expiry_and_ends_with_its_holder(sim):
    seed = await start(sim)
    one, other = await hidden_pair(sim, seed)
    await asyncio.sleep(4000)
    await check_echo(one, other, b"x")
    await other.close()
    await asyncio.sleep(1)
    assert (seed.relay_usage.reservations, seed.relay_usage.circuits) == (1, 0)
    with pytest.raises(UnreachableError, match="holds no reservation there"):
        await one.ping(other.peer_id)


async def test_a_frozen_peer_at_the_end_of_a_circuit_is_noticed_within_seconds(sim):
    one, other = await hidden_pair(sim, await start(sim))
    stream = await one.open_stream(other.peer_id, ECHO)
    other.host.freeze()
    frozen_at = sim.now
    with pytest.raises(BrokenStreamError):
        await stream.read()
    assert sim.now - frozen_at < 6


async def test_a_relay_that_the_user_names_needs_no_admission_and_gets_no_service(sim):
    relay = await start(sim)
    callee = await hidden(sim, relays=relay.addresses, secret=SECRET, listen=())
    caller = await hidden(sim, callee, secret=SECRET)
    await check_echo(caller, callee)
    assert (caller.peers, callee.peers) == ((callee.peer_id,), (caller.peer_id,))
    for node in caller, callee:
        with pytest.raises(UnsupportedProtocolError):
            await check_echo(relay, node)
        assert ECHO not in (await relay.identify(node.peer_id)).protocols
        with pytest.raises(AdmissionError, match="secret is missing"):
            await node.ping(relay.peer_id)
    with pytest.raises(AdmissionError, match="secret is wrong"):
        await hidden(sim, callee, secret=SECRET + "!")


async def test_the_relay_in_an_initial_peers_address_needs_no_admission_either(sim):
    relay = await start(sim)
    first = await hidden(sim, relays=relay.addresses, secret=SECRET, listen=())
    node = await hidden(sim, first, secret=SECRET)
    assert relays_of(node) == {relay.peer_id}


async def test_a_relay_serves_only_the_peers_that_it_admits(sim, caplog):
    seed = await start(sim, secret=SECRET)
    member = await hidden(sim, seed, secret=SECRET)
    stranger = await hidden(sim, relays=seed.addresses)
    assert f"cannot use {seed.peer_id} as a relay" in caplog.text
    with pytest.raises(UnreachableError, match=r"the relay failed.*secret is missing"):
        await stranger.connect(member.addresses)
    assert (seed.relay_usage.reservations, seed.relay_usage.bytes_relayed) == (1, 0)


class Blocklist(Admission):
    def __init__(self):
        self.blocked = set()

    async def check(self, applicant):
        return applicant.peer_id not in self.blocked


async def test_a_node_leaves_a_relay_that_it_admits_no_longer(sim):
    relays, rule = [await start(sim) for _ in range(3)], Blocklist()
    node = await hidden(sim, relays[0], admission=rule)
    for relay in relays[1:]:
        await node.connect(relay.addresses)
    await asyncio.sleep(10)
    assert relays_of(node) == {relays[0].peer_id, relays[1].peer_id}
    rule.blocked.add(relays[0].peer_id)
    rule.changed()
    await asyncio.sleep(10)
    assert relays_of(node) == {relays[1].peer_id, relays[2].peer_id}
    relays[1].host.crash()
    await asyncio.sleep(300)
    assert relays_of(node) == {relays[2].peer_id}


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


async def test_places_that_far_nodes_took_in_doubt_are_soon_free_again(sim):
    seed = await start(sim, act_as_relay=RelayLimits(reservations=2))
    far = [await start(sim, seed, {"delay": 0.3}) for _ in range(2)]
    node = await hidden(sim, seed)
    await asyncio.sleep(60)
    assert [each.reachability for each in far] == [Reachability.DIRECT] * 2
    assert node.reachability == Reachability.RELAYED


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
