"""Finding one's place: own addresses among the seeds, a key in use twice, and being dialled."""

import asyncio

import pytest

from peergrad.p2p import Identity, IdentityInUseError, UnreachableError
from peergrad.utils import UsageError

SECRET = "correct horse battery staple"


async def test_a_second_live_node_with_one_key_is_refused_and_disturbs_nobody(world):
    seed, identity = await world.node(), Identity()
    first = await world.node(seed.addresses, identity=identity)
    for through in seed, first:
        with pytest.raises(IdentityInUseError, match="another live node has the same key"):
            await world.node(through.addresses, identity=identity)
    assert (await seed.identify(identity.peer_id)).addresses == first.addresses
    await first.close()
    second = await world.node(seed.addresses, identity=identity)
    assert (await seed.identify(identity.peer_id)).addresses == second.addresses


async def test_of_nodes_that_start_at_once_with_one_key_all_but_one_are_told(sim):
    seed, identity = await sim.add_host().start_node(), Identity(random=sim.random)
    starts = [sim.add_host().start_node(seed.addresses, identity=identity) for _ in range(3)]
    outcomes = await asyncio.gather(*starts, return_exceptions=True)
    winner, *losers = sorted(outcomes, key=lambda each: isinstance(each, Exception))
    assert list(map(type, losers)) == [IdentityInUseError] * 2
    assert await winner.ping(seed.peer_id) > 0


async def test_a_peer_whose_pong_waits_behind_its_upload_is_not_taken_for_dead(sim):
    seed, identity = await sim.add_host().start_node(), Identity(random=sim.random)
    seed.add_handler("/sink/1", lambda stream: stream.read_exactly(10**6))
    first = await sim.add_host(bandwidth=60_000).start_node(seed.addresses, identity=identity)
    stream = await first.open_stream(seed.peer_id, "/sink/1")
    uploading = asyncio.create_task(stream.write(bytes(10**6)))
    with pytest.raises(IdentityInUseError):
        await sim.add_host().start_node(seed.addresses, identity=identity)
    await uploading


@pytest.mark.parametrize(("fault", "seconds"), [("crash", 0.1), ("freeze", 1.1)])
async def test_a_restart_waits_only_for_a_forerunner_that_hangs(sim, fault, seconds):
    seed, host, identity = await sim.add_host().start_node(), sim.add_host(), Identity()
    await host.start_node(seed.addresses, identity=identity)
    await asyncio.sleep(1)
    getattr(host, fault)()
    restarted_at = sim.now
    await sim.add_host().start_node(seed.addresses, identity=identity)
    assert sim.now - restarted_at < seconds


async def test_all_peers_may_share_one_list_that_names_themselves(sim):
    hosts = [sim.add_host() for _ in range(2)]
    seeds = [f"{host.ip}:4001" for host in hosts]
    first = await hosts[0].start_node(seeds[:1], listen="0.0.0.0:4001")
    second = await hosts[1].start_node(seeds, listen="0.0.0.0:4001")
    assert (first.initial_peers, second.peers) == ((), (first.peer_id,))
    with pytest.raises(UsageError, match="itself"):
        await second.connect(seeds[1])


async def test_its_own_address_does_not_count_as_a_live_seed(sim):
    host, dead = sim.add_host(), sim.add_host()
    with pytest.raises(UnreachableError, match=f"peers:\n  /ip4/{dead.ip}/tcp/1: connection ref"):
        await host.start_node([f"{host.ip}:1", f"{dead.ip}:1"], listen="0.0.0.0:1")


async def test_dialling_back_tells_the_truth_and_leaves_the_connection_alone(sim):
    seed = await sim.add_host().start_node(secret=SECRET)
    cases = [
        (sim.add_host(), {}, True),
        (sim.add_host(behind_nat=True), {}, False),
        (sim.add_host(), {"listen": ()}, False),
        (sim.add_host(), {"announce": seed.addresses[0].with_peer(None)}, False),
    ]
    for host, options, expected in cases:
        node = await host.start_node(seed.addresses, secret=SECRET, **options)
        before = node._connections.pool.connections
        assert await node.can_be_dialled_by(seed.peer_id) is expected
        assert node._connections.pool.connections == before
        assert not before[0].session.retired


async def test_the_peer_finder_is_asked_only_when_the_known_addresses_fail(sim):
    target, node = await sim.add_host().start_node(), await sim.add_host().start_node()
    with pytest.raises(UnreachableError, match="no address of it is known"):
        await node.connect(target.peer_id)
    asked = []

    async def find(peer_id):
        asked.append(peer_id)
        return str(target.addresses[0])

    node.set_peer_finder(find)
    node.add_addresses(target.peer_id, f"{sim.add_host().ip}:1")
    assert await node.ping(target.peer_id) > 0
    assert await node.connect(f"/p2p/{target.peer_id}") == target.peer_id
    assert asked == [target.peer_id]
