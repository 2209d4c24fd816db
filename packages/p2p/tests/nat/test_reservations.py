"""A node holds places at relays that it may use, and replaces those that fail."""

import asyncio
from random import Random
from unittest.mock import AsyncMock

import pytest

from peergrad.p2p import (
    Admission,
    AdmissionError,
    BrokenStreamError,
    Reachability,
    RelayLimits,
    UnreachableError,
    UnsupportedProtocolError,
)
from peergrad.p2p._nat import _circuits
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._node._limits import NodeLimits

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


def relays_of(node):
    return {address.relay for address in node.addresses}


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


async def test_places_that_far_nodes_took_in_doubt_are_soon_free_again(sim):
    seed = await start(sim, act_as_relay=RelayLimits(reservations=2))
    far = [await start(sim, seed, {"delay": 0.3}) for _ in range(2)]
    node = await hidden(sim, seed)
    await asyncio.sleep(60)
    assert [each.reachability for each in far] == [Reachability.DIRECT] * 2
    assert node.reachability == Reachability.RELAYED


@pytest.mark.seeds(5)
async def test_relays_with_limits_are_used_only_if_there_is_no_other(sim):
    limits = RelayLimits(circuit_bytes=2**17)
    seed, *stock = await start(sim), *[await start(sim, act_as_relay=limits) for _ in range(2)]
    callee = await hidden(sim, seed, relays=[each.addresses[0] for each in stock])
    await asyncio.sleep(30)
    assert {each.relay for each in callee.addresses} == {each.peer_id for each in (seed, *stock)}
    for _ in range(4):
        await (caller := await hidden(sim)).connect(callee.addresses)
        assert caller.relay_to(callee.peer_id) == seed.peer_id
    await seed.close()
    await caller.connect(callee.addresses)
    with pytest.raises(BrokenStreamError, match="ends each circuit after 131,072 bytes"):
        await check_echo(caller, callee)


async def test_a_short_reservation_is_renewed_before_it_expires(sim):
    relay = await start(sim, limits=NodeLimits(nat=NatLimits(reservation_seconds=4)))
    await hidden(sim, relays=relay.addresses)
    for _ in range(600):
        await asyncio.sleep(0.1)
        assert relay.relay_usage.reservations == 1


async def limited_relays(sim, count):
    return [await start(sim, act_as_relay=RelayLimits(circuit_bytes=2**17)) for _ in range(count)]


@pytest.mark.seeds(3)
async def test_relays_with_limits_that_were_met_first_give_way_to_those_with_none(sim):
    limited, full = await limited_relays(sim, 2), [await start(sim) for _ in range(2)]
    callee = await hidden(sim, limited[0])
    await callee.connect(limited[1].addresses)
    await asyncio.sleep(10)
    assert relays_of(callee) == {each.peer_id for each in limited}
    await callee.connect(full[0].addresses)
    await asyncio.sleep(10)
    assert relays_of(callee) == {limited[0].peer_id, full[0].peer_id}
    await check_echo(await hidden(sim, callee), callee)
    await callee.connect(full[1].addresses)
    await asyncio.sleep(10)
    assert relays_of(callee) == {each.peer_id for each in full}
    for each in full:
        each.host.crash()
    await asyncio.sleep(60)
    assert relays_of(callee) == {each.peer_id for each in limited}


async def test_among_many_relays_with_limits_a_node_asks_each_once_and_keeps_two(sim, monkeypatch):
    relays = await limited_relays(sim, 8)
    monkeypatch.setattr(_circuits, "reserve", reserve := AsyncMock(wraps=_circuits.reserve))
    node = await hidden(sim, relays[0])
    for relay in relays[1:]:
        await node.connect(relay.addresses)
    for _ in range(200):
        await asyncio.sleep(0.01)
        assert len(relays_of(node)) <= 2
    await asyncio.sleep(NatLimits().renewal_seconds + 30)
    assert [each.relay_usage.reservations for each in relays] == [1, 1, 0, 0, 0, 0, 0, 0]
    assert reserve.call_count == len(relays) + 2  # The two have been renewed.
