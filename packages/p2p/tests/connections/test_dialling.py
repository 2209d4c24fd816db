"""Connections are made, and made again, among dead addresses and restarting peers."""

import asyncio

import pytest

from peergrad.p2p import Identity, UnreachableError

SINK = "/sink/1"


async def sink(stream):
    while await stream.read():
        pass


async def connected(sim, **link):
    hosts = sim.add_host(**link), sim.add_host(**link)
    server = await hosts[0].start_node()
    server.add_handler(SINK, sink)
    return hosts, server, await hosts[1].start_node(server.addresses)


async def test_a_reset_connection_is_made_again(sim):
    hosts, server, client = await connected(sim)
    hosts[1].reset_connections()
    await asyncio.sleep(1)
    assert client.peers == ()
    assert await client.ping(server.peer_id) > 0


@pytest.mark.parametrize("sim", range(4), indirect=True)
async def test_a_peer_that_restarts_with_its_key_is_usable_at_once(sim):
    identity, old_host = Identity(random=sim.random), sim.add_host()
    old = await old_host.start_node(identity=identity)
    other = await sim.add_host().start_node(old.addresses)
    old_host.freeze()
    new = await sim.add_host().start_node(other.addresses, identity=identity)
    await new.ping(other.peer_id)
    assert (await other.identify(identity.peer_id)).addresses == new.addresses


async def test_one_live_seed_among_dead_and_silent_ones_is_enough(sim):
    hosts = [sim.add_host() for _ in range(3)]
    seeds = [await host.start_node() for host in hosts]
    hosts[0].crash()
    hosts[1].freeze()
    node = await sim.add_host().start_node([seed.addresses[0] for seed in seeds])
    assert node.peers == (seeds[2].peer_id,)
    assert sim.now < 1


async def test_a_peer_may_start_before_its_seed(sim):
    seed_host = sim.add_host()
    joining = asyncio.create_task(sim.add_host().start_node(f"{seed_host.ip}:4001"))
    await asyncio.sleep(4)
    seed = await seed_host.start_node(listen="0.0.0.0:4001")
    assert (await joining).peers == (seed.peer_id,)


async def test_with_no_live_seed_each_failure_is_listed(sim):
    closed, frozen = sim.add_host(), sim.add_host()
    await frozen.start_node(listen="0.0.0.0:2")
    frozen.freeze()
    with pytest.raises(UnreachableError) as caught:
        await sim.add_host().start_node([f"{closed.ip}:1", f"{frozen.ip}:2", "10.0.0.9:3"])
    assert str(caught.value).splitlines()[1:] == [
        f"  /ip4/{closed.ip}/tcp/1: connection refused; nothing is listening there",
        f"  /ip4/{frozen.ip}/tcp/2: no handshake within 10 s",
        "  /ip4/10.0.0.9/tcp/3: no answer within 5 s",
    ]


async def test_a_new_address_is_tried_though_a_dial_to_the_old_one_is_under_way(sim):
    server, client = await sim.add_host().start_node(), await sim.add_host().start_node()
    stale = asyncio.create_task(client.connect(f"/ip4/10.0.0.9/tcp/1/p2p/{server.peer_id}"))
    await asyncio.sleep(1)
    assert await client.connect(server.addresses) == await stale == server.peer_id


async def test_a_silent_address_does_not_hold_up_a_live_one_of_the_same_peer(sim):
    identity, frozen = Identity(random=sim.random), sim.add_host()
    silent = await frozen.start_node(identity=identity)
    frozen.freeze()
    live = await sim.add_host().start_node(identity=identity)
    await sim.add_host().start_node(silent.addresses + live.addresses)
    assert sim.now < 1
