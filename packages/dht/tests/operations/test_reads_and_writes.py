"""Storing and reading, in whole swarms on the simulated network."""

import asyncio
import math
from dataclasses import replace

import pytest

from peergrad.dht._records._entry import MAX_VERSION
from peergrad.p2p import AsyncNode
from peergrad.utils import UsageError


def values(records):
    return {subkey: record.value for subkey, record in records.items()}


async def test_a_lone_node_stores_and_gets(tables):
    dht = await tables.join()
    assert await dht.get("key") is None
    assert await dht.store("key", "value") is True
    assert (await dht.get("key")).value == "value"


async def test_keys_and_values_of_every_kind_stay_apart(tables):
    writer, reader = await tables.swarm(2)
    keys = ["", b"", 0, (), "0", b"0", (0,), ((),), -1, ("a", (b"b", 2))]
    stored = [None, False, 0, "", [], (), {}, 1.5, {"a": [(1, 2)]}, bytes(2**20)]
    for key, value in zip(keys, stored, strict=True):
        await writer.store(key, value)
        await writer.store("map", value, subkey=key)
    assert repr([(await reader.get(key)).value for key in keys]) == repr(stored)
    assert values(await reader.get_subkeys("map")) == dict(zip(keys, stored, strict=True))
    assert await reader.get("map") is None
    assert await reader.get_subkeys("") == {}


async def test_each_record_lives_for_its_own_time(tables):
    writer, reader, _ = await tables.swarm(3)
    await writer.store("key", "plain", ttl=10)
    await writer.store("key", "short", subkey="a", ttl=5)
    await reader.store("key", "long", subkey="b", ttl=20)
    await asyncio.sleep(6)
    assert (await reader.get("key")).ttl == pytest.approx(4, abs=0.4)
    assert values(await reader.get_subkeys("key")) == {"b": "long"}
    await asyncio.sleep(15)
    assert (await reader.get("key"), await reader.get_subkeys("key")) == (None, {})


async def test_a_later_write_wins_even_with_a_shorter_life(tables):
    dhts = await tables.swarm(4)
    for index, dht in enumerate(dhts):
        assert await dht.store("key", index, ttl=1000 / 10**index)
        assert (await dhts[0].get("key")).value == index
    await asyncio.sleep(2)
    assert await dhts[0].get("key") is None


async def test_simultaneous_writes_end_with_one_winner(tables):
    dhts = await tables.swarm(5)
    won = await asyncio.gather(*(dht.store("key", index) for index, dht in enumerate(dhts)))
    [winner] = {(await dht.get("key")).value for dht in dhts}
    assert won[winner]
    assert not all(won)


async def test_a_withdrawn_record_stays_away_though_a_replica_missed_that(sim, tables):
    writer, reader, absent = await tables.swarm(3)
    await writer.store("key", 1, subkey="gone", ttl=1000)
    await writer.store("key", 2, subkey="kept", ttl=1000)
    sim.partition([absent.host], [writer.host, reader.host])
    assert await writer.withdraw("key", subkey="gone")
    sim.heal()
    await asyncio.sleep(900)
    assert values(await absent.get_subkeys("key")) == {"kept": 2}


async def test_a_later_write_wins_from_a_peer_whose_clocks_are_an_hour_behind(sim, tables):
    first, host = await tables.join(), sim.add_host()
    clocks = first.node.runtime
    behind = replace(
        host.runtime,
        clock=lambda: clocks.clock() - 3600,
        wall_clock=lambda: clocks.wall_clock() - 3600,
    )
    second = await tables.join(first, host=host, runtime=behind)
    await first.store("key", "earlier", ttl=1000)
    assert await second.store("key", "later", ttl=10)
    record = await first.get("key")
    assert (record.value, record.ttl) == ("later", pytest.approx(10, abs=0.2))


async def test_an_absurd_version_blocks_no_key(tables):
    writer, broken, _ = await tables.swarm(3)
    await writer.store("key", 1)
    entries = broken._storage.stored_keys()[0].entries
    entries[b"", None] = replace(entries[b"", None], version=MAX_VERSION - 1)
    assert (await writer.get("key")).value == 1
    await writer.store("key", 2)
    assert (await writer.get("key")).value == 2


@pytest.mark.parametrize("owned", [False, True])
async def test_what_a_node_writes_while_cut_off_holds_once_it_is_back(sim, tables, owned):
    *replicas, loner = tables.by_distance(await tables.swarm(4, replicas=2), "key")
    for value in range(3):
        await replicas[0].store("key", value, ttl=9999)
    await loner.store("key", "ours", subkey=1, ttl=9999, owned=owned)
    sim.partition([loner.host], [dht.host for dht in replicas])
    assert await loner.store("key", "later", ttl=9999)
    assert await loner.withdraw("key", subkey=1)
    await asyncio.sleep(300)
    sim.heal()
    await asyncio.sleep(70)
    assert (await replicas[0].get("key")).value == "later"
    assert await replicas[0].get_subkeys("key") == {}


async def test_a_node_that_was_cut_off_reads_the_swarm_as_soon_as_it_can(sim, tables):
    other, loner = await tables.swarm(2)
    sim.partition([loner.host], [other.host])
    await asyncio.gather(loner.get("key"), other.store("key", "value", ttl=999))
    await asyncio.sleep(200)
    started_at = sim.now
    assert await loner.get("key") is None
    assert sim.now - started_at <= 1.01
    sim.heal()
    await asyncio.sleep(1)  # TCP's own pause before it tries again.
    assert (await loner.get("key")).value == "value"


@pytest.mark.parametrize("owned", [False, True])
async def test_a_withdrawal_beats_our_own_store_that_is_still_on_its_way(sim, tables, owned):
    server = await tables.join()
    client = await tables.join(server, listen=(), host=sim.add_host(bandwidth=1e5))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.store("key", bytes(10**6), ttl=999, owned=owned), 1)
    assert await client.withdraw("key")
    await asyncio.sleep(20)
    assert await server.get("key") is None


@pytest.mark.large
async def test_many_keys_share_their_requests(tables):
    writer, reader, *_ = await tables.swarm(10)
    stored = {key: str(key) for key in range(600)}
    requests, open_stream = [], AsyncNode.open_stream

    def count(node, *arguments):
        requests.append(node)
        return open_stream(node, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AsyncNode, "open_stream", count)
        assert await writer.store_many(stored) == dict.fromkeys(stored, True)
        records = await reader.get_many([*stored, "missing"])
    assert records.pop("missing") is None
    assert values(records) == stored
    # One at a time, they would take 8,400 and 4,200.
    assert requests.count(writer.node) < 100
    assert requests.count(reader.node) < 50


async def test_many_large_values_arrive_though_no_one_message_holds_them(tables):
    writer = await tables.join(listen=(), through=(seed := await tables.join()))
    stored = {key: bytes([key]) * 1_500_000 for key in range(6)}
    await writer.store_many(stored, subkey="part")
    await writer.store_many(stored)
    assert values(await writer.get_many(stored)) == stored
    assert values(await seed.get_subkeys(5)) == {"part": stored[5]}


async def test_a_bad_item_stops_a_whole_batch_before_it_is_sent(tables):
    dht, _ = await tables.swarm(2)
    with pytest.raises(UsageError, match="set is not supported"):
        await dht.store_many({"good": 1, "bad": {1}})
    assert await dht.get_many(["good"]) == {"good": None}
    assert (await dht.store_many({}), await dht.get_many([])) == ({}, {})
    with pytest.raises(UsageError, match="a list of keys"):
        await dht.get_many("good")
    with pytest.raises(UsageError, match="a dict"):
        await dht.store_many([("good", 1)])


async def test_a_first_answer_is_quick_and_may_be_old(sim, tables):
    writer, absent, frozen = await tables.swarm(3)
    client = await tables.join(writer, listen=())
    await writer.store("key", "old", ttl=1000)
    sim.partition([absent.host], [writer.host, frozen.host])
    await writer.store("key", "new", ttl=1000)
    assert (await absent.get("key", first_answer=True)).value == "old"
    assert (await client.get("key")).value == "new"
    frozen.host.freeze()
    started_at = sim.now
    assert await client.get("key", first_answer=True)
    assert sim.now - started_at < 0.1
    assert await client.get("missing", first_answer=True) is None


async def test_a_cached_read_costs_nothing_until_it_is_too_old(sim, tables):
    writer, reader = await tables.swarm(2)
    await writer.store("key", ["old"])
    (await reader.get("key", max_age=10)).value.append("changed by the caller")
    await writer.store("key", ["new"])
    await asyncio.sleep(5)
    read_at = sim.now
    record = await reader.get("key", max_age=10)
    assert (record.value, record.ttl, sim.now) == (["old"], pytest.approx(55, abs=0.3), read_at)
    assert (await reader.get("key")).value == ["new"]
    assert (await reader.get("key", max_age=4)).value == ["new"]


async def test_the_cache_hides_neither_our_own_write_nor_a_renewal(tables):
    writer, reader = await tables.swarm(2)
    assert await reader.get_subkeys("key", max_age=100) == {}
    await reader.store("key", "ours", subkey=1, ttl=5)
    assert values(await reader.get_subkeys("key", max_age=100)) == {1: "ours"}
    await writer.store("key", "renewed", subkey=1)
    await asyncio.sleep(5)
    assert values(await reader.get_subkeys("key", max_age=100)) == {1: "renewed"}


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
async def test_a_bad_argument_is_refused_before_anything_is_sent(tables, arguments, cause):
    dht, _ = await tables.swarm(2)
    sent = dht.host.bytes_sent
    with pytest.raises(UsageError, match=cause):
        await dht.store(**{"key": "key", "value": 1} | arguments)
    assert dht.host.bytes_sent == sent
