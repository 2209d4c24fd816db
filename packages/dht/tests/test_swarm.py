"""Whole swarms on the simulated network, where every host's clock differs by hours."""

import asyncio
import math

import pytest

from peergrad.dht import AsyncDHT, StorageFullError
from peergrad.dht._keys import encode_key, position_of
from peergrad.dht._overlay import REPLICAS
from peergrad.p2p import UnreachableError
from peergrad.utils import UsageError


async def join(sim, through=None, **options):
    host = sim.add_host(delay=0.01)
    node = await host.start_node(through.addresses if through else (), **options)
    dht = await host.spawn(AsyncDHT(node=node).start())
    dht.host = host
    return dht


async def swarm(sim, size):
    dhts = [await join(sim)]
    while len(dhts) < size:
        dhts.append(await join(sim, sim.random.choice(dhts)))
    return dhts


def values(records):
    return {subkey: record.value for subkey, record in records.items()}


async def test_a_lone_node_stores_and_gets(sim):
    dht = await join(sim)
    assert await dht.get("key") is None
    assert await dht.store("key", "value") is True
    assert (await dht.get("key")).value == "value"


async def test_keys_and_values_of_every_kind_stay_apart(sim):
    writer, reader = await swarm(sim, 2)
    keys = ["", b"", 0, (), "0", b"0", (0,), ((),), -1, ("a", (b"b", 2))]
    stored = [None, False, 0, "", [], (), {}, 1.5, {"a": [(1, 2)]}, bytes(2**20)]
    for key, value in zip(keys, stored, strict=True):
        await writer.store(key, value)
        await writer.store("map", value, subkey=key)
    assert repr([(await reader.get(key)).value for key in keys]) == repr(stored)
    assert values(await reader.get_subkeys("map")) == dict(zip(keys, stored, strict=True))
    assert await reader.get("map") is None
    assert await reader.get_subkeys("") == {}


async def test_each_record_lives_for_its_own_time(sim):
    writer, reader, _ = await swarm(sim, 3)
    await writer.store("key", "plain", ttl=10)
    await writer.store("key", "short", subkey="a", ttl=5)
    await reader.store("key", "long", subkey="b", ttl=20)
    await asyncio.sleep(6)
    assert (await reader.get("key")).ttl == pytest.approx(4, abs=0.4)
    assert values(await reader.get_subkeys("key")) == {"b": "long"}
    await asyncio.sleep(15)
    assert (await reader.get("key"), await reader.get_subkeys("key")) == (None, {})


async def test_a_later_write_wins_even_with_a_shorter_life(sim):
    dhts = await swarm(sim, 4)
    for index, dht in enumerate(dhts):
        assert await dht.store("key", index, ttl=1000 / 10**index)
        assert (await dhts[0].get("key")).value == index
    await asyncio.sleep(2)
    assert await dhts[0].get("key") is None


async def test_simultaneous_writes_end_with_one_winner(sim):
    dhts = await swarm(sim, 5)
    won = await asyncio.gather(*(dht.store("key", index) for index, dht in enumerate(dhts)))
    [winner] = {(await dht.get("key")).value for dht in dhts}
    assert won[winner]
    assert not all(won)


async def test_a_withdrawn_record_stays_away_though_a_replica_missed_that(sim):
    writer, reader, absent = await swarm(sim, 3)
    await writer.store("key", 1, subkey="gone", ttl=1000)
    await writer.store("key", 2, subkey="kept", ttl=1000)
    sim.partition([absent.host], [writer.host, reader.host])
    assert await writer.withdraw("key", subkey="gone")
    sim.heal()
    await asyncio.sleep(900)
    assert values(await absent.get_subkeys("key")) == {"kept": 2}


async def test_records_go_to_the_nearest_nodes_and_survive_losses(sim):
    dhts = await swarm(sim, 80)
    for key in range(30):
        await sim.random.choice(dhts).store(key, str(key), ttl=3600)
        position = position_of(encode_key(key))
        by_distance = sorted(dhts, key=lambda dht: position_of(bytes(dht.peer_id)) ^ position)
        holders = [dht for dht in by_distance if dht._overlay._storage.entries(position)]
        assert holders == by_distance[:REPLICAS]
    for index, dht in enumerate(dhts[:24]):
        dht.host.crash() if index % 2 else dht.host.freeze()
    for key in range(30):
        assert (await sim.random.choice(dhts[24:]).get(key)).value == str(key)


async def test_records_follow_a_growing_swarm_and_outlive_its_first_node(sim):
    first = await join(sim)
    for key in range(20):
        await first.store(key, key, ttl=3600)
    stored_at = sim.now
    others = [await join(sim, first) for _ in range(30)]
    await first.close()
    records = [await others[key].get(key) for key in range(20)]
    assert [record.value for record in records] == list(range(20))
    assert records[-1].ttl == pytest.approx(3600 - (sim.now - stored_at), abs=1)


async def test_peers_that_join_at_once_find_each_others_subkeys(sim):
    seed = await join(sim)

    async def announce(index):
        dht = await join(sim, seed)
        await dht.store("run", index, subkey=index)
        return dht

    dhts = await asyncio.gather(*map(announce, range(24)))
    for dht in dhts:
        assert sorted(await dht.get_subkeys("run")) == list(range(24))


async def test_a_node_that_does_not_listen_holds_nothing_and_says_when_nobody_answers(sim):
    server = await join(sim)
    client = await join(sim, server, listen=())
    assert await client.store("key", "value")
    assert (await server.get("key")).value == (await client.get("key")).value == "value"
    server.host.crash()
    with pytest.raises(UnreachableError, match="no peer that holds records"):
        await client.get("key")
    with pytest.raises(UnreachableError):
        await client.store("key", "other")


async def test_joining_through_a_node_with_no_dht_is_an_error(sim):
    with pytest.raises(UnreachableError, match="does not serve /peergrad/dht/1"):
        await join(sim, await sim.add_host().start_node())


async def test_a_key_that_is_full_refuses_more_and_keeps_what_it_has(sim):
    writer, reader = await swarm(sim, 2)
    await writer.store("key", bytes(2_000_000), subkey=1)
    with pytest.raises(StorageFullError):
        await writer.store("key", bytes(2_000_000), subkey=2)
    assert list(await reader.get_subkeys("key")) == [1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"key": 1.5}, "bad key: .* not float"),
        ({"key": ["a"]}, "bad key: .* not list"),
        ({"key": None}, "bad key: .* not NoneType"),
        ({"key": "k" * 2000}, "bad key: .* limit is 1,024"),
        ({"subkey": ("a", None)}, "bad subkey"),
        ({"value": {1, 2}}, "set is not supported"),
        ({"value": bytes(2 * 2**20)}, "limit is 2,097,152"),
        ({"ttl": 0}, "ttl must be"),
        ({"ttl": math.nan}, "ttl must be"),
        ({"ttl": 1.8e9}, "30 days"),
    ],
    ids=lambda item: str(item)[:30],
)
async def test_a_bad_argument_is_refused_before_anything_is_sent(sim, arguments, cause):
    dht, _ = await swarm(sim, 2)
    sent = dht.host.bytes_sent
    with pytest.raises(UsageError, match=cause):
        await dht.store(**{"key": "key", "value": 1} | arguments)
    assert dht.host.bytes_sent == sent
