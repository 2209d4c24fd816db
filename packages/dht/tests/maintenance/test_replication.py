"""Records stay on their nearest nodes as nodes come and go."""

import asyncio

import pytest

from peergrad.dht._records._entry import Entry
from peergrad.dht._records._keys import encode_key
from peergrad.p2p import Identity
from peergrad.utils import serialize

DAY = 24 * 3600


def lose(dhts):
    for index, dht in enumerate(dhts):
        dht.host.crash() if index % 2 else dht.host.freeze()


async def read_values(dht, keys):
    return [record and record.value for record in (await dht.get_many(keys)).values()]


@pytest.mark.large
@pytest.mark.parametrize("size", [32, 100])
async def test_records_go_to_the_nearest_nodes_survive_losses_and_are_repaired(sim, tables, size):
    dhts, keys = await tables.swarm(size), list(range(30))
    for key in keys * 2:  # Rewriting adds no copies.
        await sim.random.choice(dhts).store(key, key, ttl=DAY)
    await asyncio.sleep(5)
    # A holder that does not know all the others yet may forward a key to the next nearest node.
    assert sum(len(tables.holders(dhts, key)) - 8 for key in keys) <= 2
    for key in keys:
        nearest = tables.by_distance(dhts, key)[:8]
        assert tables.holders(dhts, key)[:8] == nearest
        assert await sim.random.choice(dhts).nearest_peers(key) == [dht.peer_id for dht in nearest]
    for _ in range(2):
        lose(dhts[: (lost := round(0.3 * len(dhts)))])
        dhts = dhts[lost:]
        assert await read_values(sim.random.choice(dhts), keys) == keys
        await asyncio.sleep(120)
        for key in keys:
            assert tables.holders(dhts, key)[:8] == tables.by_distance(dhts, key)[:8]


# With 200 and 400, a new holder has dead nodes in its table, and thinks itself displaced.
@pytest.mark.parametrize(
    "sim", [200, *(pytest.param(seed, marks=pytest.mark.large) for seed in (0, 400))], indirect=True
)
@pytest.mark.large
async def test_a_record_that_nobody_reads_outlives_all_its_first_holders(sim, tables):
    dhts = await tables.swarm(12, replicas=3)
    await dhts[0].store("key", "value", ttl=DAY, owned=True)
    stored_at = sim.now
    while len(dhts) > 2:
        victims = tables.by_distance(dhts, "key")[:2]
        lose(victims)
        dhts = [dht for dht in dhts if dht not in victims]
        await asyncio.sleep(120)
    record = await dhts[0].get("key")
    assert (record.value, record.ttl) == ("value", pytest.approx(DAY - sim.now + stored_at, abs=1))


@pytest.mark.large
async def test_records_follow_a_growing_swarm_and_outlive_its_first_node(sim, tables):
    first, keys = await tables.join(replicas=3), list(range(20))
    await first.store_many({key: key for key in keys}, ttl=3600)
    stored_at = sim.now
    others = [await tables.join(first, replicas=3) for _ in range(16)]
    first.host.crash()
    assert await read_values(others[0], keys) == keys
    assert (await others[0].get(0)).ttl == pytest.approx(3600 - (sim.now - stored_at), abs=1)


async def test_a_node_that_closes_first_finishes_its_hand_over(sim, tables):
    first = await tables.join(host=sim.add_host(bandwidth=2e6))
    await first.store("key", bytes(2**20))
    second = await tables.join(first)
    await first.close()
    assert (await second.get("key")).value == bytes(2**20)


@pytest.mark.large
async def test_a_newcomer_gets_a_large_record_from_few_of_its_holders(tables):
    dhts = await tables.swarm(7)
    await dhts[0].store("key", bytes(2**20), ttl=DAY)
    sent = sum(dht.host.bytes_sent for dht in dhts)
    newcomer = await tables.join(dhts[0])
    await asyncio.sleep(1300)  # Through two comparisons of all replicas, too.
    assert tables.holders([newcomer], "key")
    assert sum(dht.host.bytes_sent for dht in dhts) - sent < 3.5 * 2**20


async def test_a_holder_that_restarts_with_its_key_is_filled_again(sim, tables):
    seed, identity = await tables.join(), Identity(random=sim.random)
    host, options = sim.add_host(), {"identity": identity, "listen": "0.0.0.0:1"}
    old = await tables.join(seed, host=host, **options)
    await seed.store("key", "value")
    await old.node.close()
    new = await tables.join(seed, host=host, **options)
    await asyncio.sleep(1)
    assert tables.holders([new], "key")


async def test_a_replica_that_the_writer_cannot_reach_hears_from_the_others(sim, tables):
    writer, _, far = await tables.swarm(3)
    sim.partition([writer.host], [far.host])
    await writer.store("key", "value")
    await asyncio.sleep(2)
    assert tables.holders([far], "key")


async def test_the_next_nearest_stands_in_for_a_replica_that_dies_during_a_store(tables):
    dhts = tables.by_distance(await tables.swarm(5, replicas=2), "key")
    writer, store = dhts[-1], dhts[-1]._overlay.store

    def crash_and_store(*arguments):
        dhts[0].host.crash()
        return store(*arguments)

    writer._overlay.store = crash_and_store
    assert await writer.store("key", "value")
    assert tables.holders(dhts, "key") == dhts[1:3]


async def test_no_record_is_lost_when_most_nodes_leave_one_soon_after_another(tables):
    dhts, keys = await tables.swarm(12, replicas=2), list(range(100))
    await dhts[0].store_many({key: key for key in keys})
    for dht in dhts[:10]:
        await dht.node.close()
    assert await read_values(dhts[-1], keys) == keys


async def test_a_displaced_holder_gives_up_its_copy_and_never_prefers_it(tables):
    first, keys = await tables.join(replicas=2), list(range(20))
    await first.store_many(dict.fromkeys(keys, "old"), ttl=DAY)
    dhts = [first, *[await tables.join(first, replicas=2) for _ in range(7)]]
    await first.store_many(dict.fromkeys(keys, "new"), ttl=DAY)
    assert {(await first.get(key, first_answer=True)).value for key in keys} == {"new"}
    await asyncio.sleep(700)
    for key in keys:
        assert tables.holders(dhts, key) == tables.by_distance(dhts, key)[:2]


@pytest.mark.parametrize("fault", ["fails stores", "refuses the record"])
async def test_a_replica_that_takes_nothing_is_not_sent_it_for_ever(tables, fault):
    async def fail(request):
        raise OSError

    holder, broken = await tables.swarm(2)
    if fault == "fails stores":
        broken._service.store = fail
    else:
        broken.add_validator(lambda record: False)
    holder._service.put(encode_key("key"), large_entry(holder), holder.peer_id, 0)
    await asyncio.sleep(1800)
    assert holder.host.bytes_sent < (14 if fault == "fails stores" else 1.1) * 2**20


def large_entry(dht):
    until = dht.node.runtime.clock() + DAY
    value = serialize(bytes(2**20))
    return Entry(
        subkey=b"", version=1, writer=b"", value=value, expires_at=until, guarded_until=until
    )
