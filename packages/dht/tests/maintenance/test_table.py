"""Routes stay good as nodes come, go, move and fall silent."""

import asyncio

import pytest

from peergrad.p2p import Identity, UnreachableError

DAY = 24 * 3600


def lose(dhts):
    for index, dht in enumerate(dhts):
        dht.host.crash() if index % 2 else dht.host.freeze()


async def test_a_silent_peer_delays_one_read_and_is_then_left_alone(sim, tables):
    reader, informer, silent = await tables.swarm(3)
    sim.partition([reader.host], [silent.host])
    delays = []
    for _ in range(60):
        started_at = sim.now
        await reader.get("key")
        delays.append(sim.now - started_at)
        await asyncio.sleep(1)
    assert informer._neighbours.table.get(silent._neighbours.us.position)  # It is still suggested.
    assert 5 <= delays[0] < 6
    assert max(delays[1:]) < 1.1
    assert sum(delay > 0.1 for delay in delays[1:]) <= 3
    sim.heal()
    await asyncio.sleep(70)
    assert len(await reader.nearest_peers("key")) == 3


async def test_an_idle_node_drops_the_dead_from_its_table(tables):
    dht, *others = await tables.swarm(6)
    lose(others[:3])
    await asyncio.sleep(1500)
    members = dht._neighbours.table.members()
    assert {each.peer_id for each in members} == {each.peer_id for each in others[3:]}


@pytest.mark.parametrize("kind", ["not listening", "behind NAT"])
async def test_a_node_that_cannot_be_dialled_is_a_client(sim, tables, kind):
    server, host = await tables.join(), sim.add_host(behind_nat=kind == "behind NAT")
    client = await tables.join(server, host=host, **({"listen": ()} if "not" in kind else {}))
    assert sim.now < 1.5
    assert await client.store("key", "value", ttl=DAY)
    await asyncio.sleep(700)
    assert (client.is_client, server.is_client) == (True, False)
    assert tables.holders([client, server], "key") == [server]
    assert await server.nearest_peers("key") == [server.peer_id]
    assert await server.find_peer(client.peer_id) == client.addresses
    assert [each.relay for each in client.addresses] == [server.peer_id] * (kind == "behind NAT")

    sim.partition([host], [server.host])
    for call in client.get("key"), client.store("key", "other"):
        with pytest.raises(UnreachableError, match="no peer that holds records"):
            await call
    sim.heal()
    assert (await client.get("key")).value == "value"


async def test_a_node_on_a_slow_path_becomes_a_server_after_it_has_joined(sim, tables):
    seed = await tables.join()
    await seed.store("key", "value")
    far = await tables.join(seed, host=sim.add_host(delay=0.3))
    await asyncio.sleep(10)
    assert not far.is_client
    assert tables.holders([far], "key")


@pytest.mark.large
async def test_any_peer_can_be_dialled_by_its_id_alone_also_after_it_moved(sim, tables):
    dhts = await tables.swarm(30)
    client = await tables.join(dhts[0], listen=())
    strangers = [dht for dht in dhts if not client.node.is_connected(dht.peer_id)]
    assert len(strangers) >= 3
    for dht in strangers:
        assert await client.find_peer(dht.peer_id) == dht.addresses
        assert await client.node.connect(str(dht.peer_id)) == dht.peer_id
    old = strangers[0]
    old.host.crash()
    new = await tables.join(strangers[1], identity=old.node.identity)
    for dht in client, *dhts:
        if dht is not old:
            assert (await dht.node.identify(new.peer_id)).addresses == new.addresses
    with pytest.raises(UnreachableError, match="no address of it is known"):
        await client.node.ping(Identity().peer_id)


async def test_a_peer_that_asks_but_never_answers_delays_one_read(sim, tables):
    reader, stuck = await tables.swarm(2)
    stuck._service.find = lambda request: asyncio.Future()
    await reader.get("key")
    for _ in range(5):
        await stuck.get("key")
        started_at = sim.now
        await reader.get("key")
        assert sim.now - started_at <= 1.01
