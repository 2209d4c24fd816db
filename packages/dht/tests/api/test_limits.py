"""Each bound of the table, and that a node past it serves others."""

import asyncio

import pytest

from peergrad.dht import AsyncDHT, StorageFullError
from peergrad.dht._limits import DHTLimits
from peergrad.dht._records._entry import MAX_VALUE_BYTES, OVERHEAD_BYTES
from peergrad.dht._serving._service import DHTService
from peergrad.dht._serving._storage import MAX_BYTES_PER_KEY
from peergrad.dht._wire_pb2 import FindReply, FindRequest, Query, StoreRequest, Write
from peergrad.p2p import RemoteError
from peergrad.utils import UsageError

# What a record takes whose key and value are small integers.
SMALL = OVERHEAD_BYTES + 2


async def server_and_clients(tables, count, **bounds):
    limits = DHTLimits(**bounds)
    server = await tables.join(limits=limits)
    return server, *[await tables.join(server, listen=(), limits=limits) for _ in range(count)]


async def test_a_value_and_a_key_may_fill_their_limits_and_no_more(tables):
    _, client = await server_and_clients(tables, 1)
    largest = bytes(MAX_VALUE_BYTES - 5)  # Its header takes the rest.
    assert await client.store(0, largest, subkey=1)
    with pytest.raises(UsageError, match="limit is 2,097,152"):
        await client.store(0, largest + b"!", subkey=1)
    rest = bytes(MAX_BYTES_PER_KEY - MAX_VALUE_BYTES - 2 * SMALL - 5)
    with pytest.raises(StorageFullError, match="the key and its subkeys would exceed 3,145,728"):
        await client.store(0, rest + b"!", subkey=2)
    assert list(await client.get_subkeys(0)) == [1]
    assert await client.store(0, rest, subkey=2)
    assert [each.value for each in (await client.get_subkeys(0)).values()] == [largest, rest]


async def test_a_peer_past_its_share_is_refused_and_others_are_not(tables):
    server, greedy, other = await server_and_clients(tables, 2, max_bytes_per_account=3 * SMALL)
    with pytest.raises(StorageFullError, match="cannot store 3: one peer's records") as refusal:
        await greedy.store_many({key: key for key in range(5)}, ttl=10)
    assert refusal.value.__notes__ == ["2 of 5 failed; the others were sent"]
    assert [bool(each) for each in (await server.get_many(range(5))).values()] == [1, 1, 1, 0, 0]
    assert await greedy.store(0, 1, ttl=10)
    assert await other.store(3, 3)
    await asyncio.sleep(10)
    assert await greedy.store(4, 4)


async def test_a_full_node_keeps_serving_and_frees_what_is_withdrawn(tables):
    _, one, other = await server_and_clients(tables, 2, max_stored_bytes=2 * SMALL + 1000)
    assert await one.store(1, bytes(998))
    assert await other.store(2, 2)
    with pytest.raises(StorageFullError, match="a node's records would exceed"):
        await other.store(2, "a")
    assert (await one.get(2)).value == 2
    assert await other.withdraw(1)
    assert await other.store(3, 3)


async def test_a_request_may_have_256_keys_and_no_more(tables):
    server, client = await server_and_clients(tables, 1)
    stub, query = DHTService.stub(client.node, server.peer_id), Query(position=bytes(32))
    for call in (
        stub.find(FindRequest(queries=[query] * 257)),
        stub.store(StoreRequest(writes=[Write()] * 257)),
    ):
        with pytest.raises(RemoteError, match="257 keys, and the limit is 256"):
            await call
    assert len((await stub.find(FindRequest(queries=[query] * 256))).answers) == 256
    assert len((await stub.store(StoreRequest(writes=[Write()] * 256))).receipts) == 256


async def test_the_cache_drops_its_oldest_past_its_size(sim, tables):
    _, client = await server_and_clients(tables, 1, max_cached_bytes=2 * (OVERHEAD_BYTES + 1))

    async def is_cached(key):
        read_at = sim.now
        await client.get(key, max_age=100)
        return sim.now == read_at

    assert [await is_cached(key) for key in (1, 2, 1, 2, 3, 2, 1)] == [0, 0, 1, 1, 0, 1, 0]


@pytest.mark.parametrize(
    "reply",
    [
        FindReply(),
        FindReply(answers=[{}, {}]),
        FindReply(answers=[{"nearest": [1]}]),
        FindReply(answers=[{}], contacts=[b"\xff"]),
        FindReply(answers=[{}], sender=b"\xff"),
        FindReply(answers=[{"entries": [{"ttl": -1}]}]),
    ],
    ids=range(6),
)
async def test_a_peer_with_malformed_replies_is_passed_over(tables, reply):
    dht, broken, _ = await tables.swarm(3)

    async def find(request):
        return reply

    broken._service.find = find
    assert await dht.store("key", "value")
    assert (await dht.get("key")).value == "value"
    assert broken.peer_id not in await dht.nearest_peers("key")


@pytest.mark.parametrize("replicas", [0, 21, 2.0])
def test_a_bad_number_of_replicas_is_refused(replicas):
    with pytest.raises(UsageError, match="replicas must be"):
        AsyncDHT(replicas=replicas)


async def test_a_value_takes_no_room_once_it_has_expired(tables):
    _, client = await server_and_clients(tables, 1)
    for ttl in 9999, 1:
        await client.store("key", bytes(2_000_000), subkey=1, ttl=ttl)
    await asyncio.sleep(2)
    assert await client.store("key", bytes(2_000_000), subkey=2)
