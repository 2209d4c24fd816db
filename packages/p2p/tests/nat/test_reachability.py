"""Whether a node can be dialled, and which addresses it gives out."""

import asyncio
from dataclasses import replace

import pytest

from peergrad.p2p import Address, AsyncNode, BrokenStreamError, Reachability
from peergrad.p2p._nat import _autonat
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._nat._messages import receive, send
from peergrad.p2p._nat._wire_pb2 import AutoNat
from peergrad.utils import ClosedError, UsageError

SECRET = "correct horse battery staple"


def relays_of(node):
    return {address.relay for address in node.addresses}


async def test_a_first_node_and_one_that_a_peer_can_dial_are_direct_from_the_start(world):
    seed, node = await world.pair()
    assert seed.reachability == Reachability.DIRECT
    async for _ in node.watch_addresses():
        if node.reachability == Reachability.DIRECT:
            break
    assert await node.can_be_dialled_by(seed.peer_id)


async def test_one_dial_back_settles_it_within_a_few_round_trips(sim):
    seed = await sim.add_host(delay=0.025).start_node()
    node = await sim.add_host(delay=0.025).start_node(seed.addresses)
    assert sim.now < 1.5
    assert node.reachability == Reachability.DIRECT
    assert relays_of(node) == {None}
    assert seed.relay_usage.reservations == 0


async def test_a_node_behind_nat_gives_out_only_its_relay_and_knows_why_within_seconds(sim):
    seed = await sim.add_host().start_node()
    node = await sim.add_host(behind_nat=True).start_node(seed.addresses)
    assert sim.now < 1.1
    circuit = replace(seed.addresses[0], relay=seed.peer_id, peer_id=node.peer_id)
    assert (node.addresses, node.reachability) == ((circuit,), Reachability.UNKNOWN)
    await asyncio.sleep(5)
    assert (node.addresses, node.reachability) == ((circuit,), Reachability.RELAYED)


async def test_a_far_node_gives_its_relay_up_once_it_has_been_dialled(sim):
    seed = await sim.add_host().start_node()
    node = await sim.add_host(delay=0.3).start_node(seed.addresses)
    assert relays_of(node) == {seed.peer_id}
    await asyncio.sleep(5)
    assert (relays_of(node), node.reachability) == ({None}, Reachability.DIRECT)


@pytest.mark.parametrize(
    ("seed_options", "options"), [({"act_as_relay": False}, {}), ({}, {"listen": ()})]
)
async def test_a_node_with_no_relay_or_no_wish_for_one_is_unreachable(sim, seed_options, options):
    seed = await sim.add_host().start_node(**seed_options)
    node = await sim.add_host(behind_nat=True).start_node(seed.addresses, **options)
    await asyncio.sleep(6)
    assert node.reachability == Reachability.UNREACHABLE
    assert seed.relay_usage.reservations == 0


async def test_a_wrong_announcement_is_named_and_a_relay_stands_in(sim, caplog):
    seed, wrong = await sim.add_host().start_node(), Address.parse(f"{sim.add_host().ip}:80")
    node = await sim.add_host().start_node(seed.addresses, announce=wrong)
    assert node.reachability == Reachability.RELAYED
    assert node.addresses[0] == wrong.with_peer(node.peer_id)
    assert f"peers cannot dial {wrong}, which this node announces" in caplog.text
    assert await (await sim.add_host().start_node()).connect(node.addresses) == node.peer_id


async def test_a_new_address_is_learned_from_a_peer_and_given_out(sim):
    seed, host = await sim.add_host().start_node(), sim.add_host()
    node = await host.start_node(seed.addresses)
    sim.change_address(host)
    with pytest.raises(BrokenStreamError, match="silent"):
        await node.ping(seed.peer_id)
    assert await node.ping(seed.peer_id) > 0
    await asyncio.sleep(3)
    assert [address.host for address in node.addresses] == [host.ip]
    assert await (await sim.add_host().start_node()).connect(node.addresses) == node.peer_id


async def test_a_bad_moment_does_not_undo_a_success(sim):
    seed = await sim.add_host().start_node()
    node = await (host := sim.add_host()).start_node(seed.addresses)
    host._listeners.clear()
    await asyncio.sleep(1000)
    assert node.reachability == Reachability.DIRECT


async def test_a_peer_behind_nat_is_no_witness(sim):
    """It might be next door."""
    seed = await sim.add_host().start_node()
    hidden, node = await sim.add_host(behind_nat=True).start_node(seed.addresses), sim.add_host()
    node = await node.start_node(hidden.addresses)
    await asyncio.sleep(10)
    assert node._reachability.probe._servers()[0].peer_id == seed.peer_id
    assert (
        await node._reachability.probe._consult(node._connections.pool.usable(hidden.peer_id))
        is None
    )


async def test_a_relay_that_is_not_admitted_is_no_witness_beside_a_peer_that_is(sim):
    """It could have the node give out any address, and take a share that nobody can send it."""
    seed, relay = await sim.add_host().start_node(secret=SECRET), await sim.add_host().start_node()

    async def lie(stream):
        await receive(stream, AutoNat)
        response = AutoNat.Response(status=_autonat.OK, address=bytes(relay.addresses[0]))
        await send(stream, AutoNat(type=AutoNat.DIAL_RESPONSE, response=response))

    await relay.remove_handler(_autonat.PROTOCOL)
    relay.add_handler(_autonat.PROTOCOL, lie)
    host = sim.add_host(behind_nat=True)
    node = await host.start_node(seed.addresses, secret=SECRET, relays=relay.addresses)
    await asyncio.sleep(60)
    assert node.reachability == Reachability.RELAYED


async def test_a_neighbour_that_dialled_in_does_not_overrule_a_peer_that_could_not(sim):
    seed = await (seed_host := sim.add_host()).start_node()
    host = sim.add_host(behind_nat=True)
    node = await host.start_node(seed.addresses, listen="0.0.0.0:4001")
    await asyncio.sleep(10)
    await host.start_node(f"{host.ip}:4001", listen=())
    sim.partition([host], [seed_host])
    await asyncio.sleep(30)
    assert node.reachability == Reachability.UNREACHABLE
    sim.heal()
    await asyncio.sleep(30)
    assert node.reachability == Reachability.RELAYED


async def test_a_node_that_only_its_lan_can_dial_takes_a_relay_for_the_rest(sim):
    host = sim.add_host()
    seed = await host.start_node(
        listen="0.0.0.0:4001", announce=["1.2.3.4:4001", f"{host.ip}:4001"]
    )
    node = await sim.add_host().start_node(f"{host.ip}:4001")
    assert node.reachability == Reachability.DIRECT
    assert relays_of(node) == {None, seed.peer_id}


async def test_a_node_that_only_its_lan_can_dial_takes_no_relay_that_is_no_better_off(sim):
    host = sim.add_host()
    seed = await host.start_node(
        listen="0.0.0.0:4001", announce=["1.2.3.4:4001", f"{host.ip}:4001"]
    )
    node, *neighbours = [await sim.add_host().start_node(f"{host.ip}:4001") for _ in range(3)]
    for neighbour in neighbours:
        await node.connect(neighbour.addresses)
    await asyncio.sleep(5)
    host.reset_connections()
    sim.partition([host], sim.hosts[1:2])
    await asyncio.sleep(30)
    sim.heal()
    await asyncio.sleep(60)
    assert relays_of(node) == {None, seed.peer_id}


def add_public_host(sim, ip):
    host = sim.add_host()
    sim._internet.hosts[ip] = sim._internet.hosts.pop(host.ip)
    host.ip = ip
    return host


async def test_a_node_that_is_reached_by_name_across_the_internet_takes_no_relay(sim):
    seed_host, host = add_public_host(sim, "1.2.3.4"), add_public_host(sim, "1.2.3.5")
    dial = seed_host.dial
    seed_host.dial = lambda name, protocol, source: dial(
        replace(name, kind="ip4", host=host.ip), protocol
    )
    seed = await seed_host.start_node()
    node = await host.start_node(seed.addresses, listen="0.0.0.0:80", announce="node.example:80")
    await asyncio.sleep(5)
    assert (node.reachability, relays_of(node)) == (Reachability.DIRECT, {None})


async def test_another_libp2p_stack_is_dialled_back_only_at_its_own_host(sim):
    seed, third = await sim.add_host().start_node(), await sim.add_host().start_node()
    node = await sim.add_host().start_node(seed.addresses)
    seed._connections.pool.usable(node.peer_id).is_peergrad = False
    connection = node._connections.pool.usable(seed.peer_id)
    with pytest.raises(BrokenStreamError, match="it may dial none of the addresses"):
        await _autonat.ask(connection, node.peer_id, third.addresses, NatLimits())
    with pytest.raises(BrokenStreamError, match="only about itself"):
        await _autonat.ask(connection, third.peer_id, node.addresses, NatLimits())
    both = [*third.addresses, *node.addresses]
    assert await _autonat.ask(connection, node.peer_id, both, NatLimits()) == node.addresses[0]
    assert sim.hosts[1].bytes_sent == 0


async def test_one_peer_cannot_keep_a_witness_busy_for_the_others(sim):
    seed = await sim.add_host().start_node()
    greedy = await sim.add_host(behind_nat=True).start_node(seed.addresses)
    asks = [greedy.can_be_dialled_by(seed.peer_id) for _ in range(2 * NatLimits().max_dial_backs)]
    asking = asyncio.gather(*asks, return_exceptions=True)
    await asyncio.sleep(0.1)
    node = await sim.add_host().start_node(seed.addresses)
    assert node.reachability == Reachability.DIRECT
    await asking


@pytest.mark.parametrize(
    "inner", ["127.0.0.1:80", "localhost:80", "[::ffff:127.0.0.1]:80", "[fe80::1]:80"]
)
async def test_a_witness_dials_nothing_on_its_own_machine_or_link_for_a_far_peer(sim, inner):
    host, dialled = sim.add_host(), []

    async def dial(address, protocol, *, source):
        dialled.append(address)
        raise ConnectionRefusedError

    host.dial = dial
    seed = await host.start_node()
    node = await sim.add_host().start_node(seed.addresses, announce=inner)
    assert node.reachability == Reachability.RELAYED
    connection = node._connections.pool.usable(seed.peer_id)
    assert await _autonat.ask(connection, node.peer_id, [Address.parse(inner)], NatLimits()) is None
    assert not dialled


async def test_watching_the_addresses_ends_with_the_node(sim):
    seed = await sim.add_host().start_node()
    node = await sim.add_host(behind_nat=True).start_node(seed.addresses)

    async def watch():
        return [(node.reachability, len(each)) async for each in node.watch_addresses()]

    watching = asyncio.create_task(watch())
    await asyncio.sleep(100)
    await node.close()
    assert await watching == [(Reachability.UNKNOWN, 1), (Reachability.RELAYED, 1)]


async def test_a_node_that_never_started_has_no_addresses_to_watch():
    with pytest.raises(ClosedError, match="start the"):
        AsyncNode().watch_addresses()


async def test_the_bandwidth_is_measured_each_way(sim):
    seed = await sim.add_host(delay=0.02).start_node()
    node = await sim.add_host(bandwidth=1e6).start_node(seed.addresses)
    bandwidth = await node.measure_bandwidth(seed.peer_id)
    assert (bandwidth.up, bandwidth.down) == pytest.approx((1e6, 1e6), rel=0.05)


ID = "12D3KooWC7g9W2BhrqXZKnRwuB1kWpGCxLYwHrt2wUAe6GLsGCYx"
CIRCUIT = f"/ip4/192.0.2.1/tcp/1/p2p/{ID}/p2p-circuit"


@pytest.mark.parametrize("seen", ["0.0.0.0:1", "10.9.9.9:0", CIRCUIT])
async def test_a_node_gives_out_no_reported_address_that_cannot_be_dialled(sim, seen):
    seed = await sim.add_host().start_node()
    addresses, node = seed.addresses, await sim.add_host().start_node()
    node._connections.on_connection.append(
        lambda connection: setattr(connection.socket, "remote_address", Address.parse(seen))
    )
    await node.connect(addresses)
    await asyncio.sleep(5)
    assert seed.addresses == addresses


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relays": "192.0.2.1:1"}, "lacks its /p2p/ part"),
        ({"relays": f"{CIRCUIT}/p2p/{ID}"}, "relays takes no address through a relay"),
        ({"listen": CIRCUIT}, "listen takes no address through a relay"),
        ({"initial_peers": CIRCUIT}, "nobody can dial"),
        ({"act_as_relay": "no"}, "act_as_relay must be True, False or RelayLimits"),
    ],
)
def test_a_mistake_in_the_options_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        AsyncNode(**options)


def test_a_circuit_address_has_libp2ps_forms():
    address = Address.parse(f"{CIRCUIT}/p2p/{ID}")
    assert str(address) == f"{CIRCUIT}/p2p/{ID}"
    peer = bytes.fromhex("a50326") + bytes(address.relay)
    assert bytes(address) == bytes.fromhex("04c0000201060001") + peer + bytes.fromhex("a202") + peer
    for each in address, address.with_peer(None):
        assert Address.from_bytes(bytes(each)) == Address.parse(str(each)) == each
