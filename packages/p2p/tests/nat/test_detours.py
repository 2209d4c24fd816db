"""Two peers that cannot dial each other meet through a third."""

import asyncio

import pytest

from peergrad.p2p import RelayLimits, UnreachableError
from peergrad.p2p._nat._limits import NatLimits


async def parted_pair(sim, **options):
    third = await sim.add_host().start_node(**options)
    hosts = sim.add_host(), sim.add_host()
    sim.partition(hosts[:1], hosts[1:])
    return third, *[await host.start_node(third.addresses) for host in hosts]


async def test_a_detour_needs_no_reservation_and_gives_way_to_a_direct_connection(sim):
    third, one, other = await parted_pair(sim)
    await one.connect_by_detour(other.peer_id)
    assert await one.ping(other.peer_id)
    assert one.is_relayed(other.peer_id)
    assert third.relay_usage.reservations == 0
    one.add_handler("/hold/1", lambda stream: stream.read())
    with await other.open_stream(one.peer_id, "/hold/1"):
        await asyncio.sleep(60)
        sim.heal()
        await asyncio.sleep(NatLimits().punch_pause_seconds + 60)
        assert one.is_connected(other.peer_id)
        assert not one.is_relayed(other.peer_id)


async def test_a_node_that_acts_as_no_relay_gives_none(sim):
    _, one, other = await parted_pair(sim, act_as_relay=False)
    with pytest.raises(UnreachableError, match=r"through another peer: .* does not serve"):
        await one.connect_by_detour(other.peer_id)


async def test_a_relay_that_would_cut_the_circuit_off_gives_none(sim):
    _, one, other = await parted_pair(sim, act_as_relay=RelayLimits(circuit_bytes=10**6))
    with pytest.raises(UnreachableError, match="the relay refused"):
        await one.connect_by_detour(other.peer_id)


async def test_a_peer_that_has_gone_is_given_up_at_once(sim):
    _, one, other = await parted_pair(sim)
    await other.close()
    began_at = sim.now
    with pytest.raises(UnreachableError, match="the relay refused"):
        await one.connect_by_detour(other.peer_id)
    assert sim.now - began_at < 0.1
