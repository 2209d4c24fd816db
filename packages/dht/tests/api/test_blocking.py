import threading

import pytest

from peergrad.dht import DHT, AsyncDHT
from peergrad.p2p import Node
from peergrad.utils import ClosedError, UsageError


def test_records_cross_real_sockets():
    threads = set(threading.enumerate())
    with DHT() as first, DHT(str(first.addresses[0])) as second, DHT(second.addresses) as third:
        assert first.store("key", (1, 2))
        assert second.store("key", "b", subkey="b")
        first.close()
        assert third.get("key").value == (1, 2)
        assert third.get_subkeys("key")["b"].value == "b"
        assert third.withdraw("key")
        assert second.get("key") is None
    assert set(threading.enumerate()) <= threads


async def test_an_async_table_can_own_its_node():
    async with AsyncDHT() as first, AsyncDHT(first.addresses) as second:
        await first.store("key", "value")
        assert (await second.get("key")).value == "value"
        await second.node.close()
        with pytest.raises(ClosedError, match="node is closed"):
            await second.store("key", "other")
    assert first.node.closed


def test_a_shared_node_outlives_its_table_and_they_close_in_either_order():
    with Node() as node:
        with DHT(node=node) as dht:
            with pytest.raises(UsageError, match="already serves"):
                DHT(node=node)
            with DHT(node.addresses) as other:
                assert other.store("key", 1)
        with pytest.raises(ClosedError):
            dht.get("key")
        again = DHT(node=node)
    again.close()


def test_a_node_and_its_options_exclude_each_other():
    with Node() as node:
        with pytest.raises(UsageError, match="`listen` belongs to the node"):
            DHT(node=node, listen="127.0.0.1:0")
        with pytest.raises(UsageError, match="must be a Node here, not AsyncNode"):
            DHT(node=node.core)


def test_every_call_has_a_blocking_twin():
    with DHT(replicas=2) as first, DHT(first.addresses, replicas=2) as second:
        assert first.store_many({1: "a", 2: "b"}, owned=True) == {1: True, 2: True}
        records = second.get_many([1, 2], owner=first.peer_id, first_answer=True, max_age=1)
        assert [(each.value, each.owner) for each in records.values()] == [
            ("a", first.peer_id),
            ("b", first.peer_id),
        ]
        assert second.get(1, owner=second.peer_id) is None
        assert second.find_peer(first.peer_id) == first.addresses
        assert first.peer_id in second.nearest_peers(1)
        assert not first.is_client
        second.add_validator(lambda record: record.value != "a")
        assert second.get(1) is None


def test_a_bad_option_leaves_no_thread_behind():
    threads = set(threading.enumerate())
    with pytest.raises(UsageError, match="replicas"):
        DHT(replicas=0)
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("listen", "paste"), [("[::1]:0", "[::1]:{}/"), (None, " 'localhost:{}',\r\n")]
)
def test_a_pasted_ipv6_address_or_host_name_joins(listen, paste):
    try:
        first = DHT(listen=listen)
    except UsageError:
        pytest.skip("this machine has no IPv6 loopback")
    with first, DHT(paste.format(first.addresses[0].port)) as second:
        assert first.store("key", "value")
        assert second.get("key").value == "value"
