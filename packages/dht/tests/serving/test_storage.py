"""The storage keeps to its quotas, and keeps replaced records away."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._limits import DHTLimits
from peergrad.dht._records._entry import Entry
from peergrad.dht._records._keys import position_of
from peergrad.dht._serving._storage import Storage
from peergrad.p2p import Identity

STORED, SUPERSEDED, FULL = wire.Receipt.STORED, wire.Receipt.SUPERSEDED, wire.Receipt.FULL
PEERS = [Identity(random=Random(seed)).peer_id for seed in range(2)]


def entry(version=1, ttl=10, value=b"\x01", subkey=b"", writer=b"a", ownership=None):
    return Entry(
        subkey=subkey,
        version=version,
        writer=writer,
        value=value,
        expires_at=ttl,
        guarded_until=ttl,
        ownership=ownership,
    )


def entries(**fields):
    values = st.sampled_from([b"", b"\x01", b"\xcc\x80"])
    return st.builds(
        entry, version=st.integers(1, 2), ttl=st.integers(1, 3), value=values, **fields
    )


writes = st.tuples(
    st.sampled_from([b"\1", b"\2"]),
    entries(writer=st.sampled_from(list(map(bytes, PEERS))), subkey=st.sampled_from([b"", b"\1"])),
    st.sampled_from(PEERS),
)


@given(st.lists(writes, max_size=20))
def test_a_refused_write_changes_nothing_and_all_space_comes_back(writes):
    def contents():
        return {
            (stored_key.key, slot): (each.order, each.value, each.expires_at)
            for stored_key in storage.stored_keys()
            for slot, each in stored_key.entries.items()
        }

    now = 0
    storage = Storage(lambda: now, DHTLimits(max_stored_bytes=1600, max_bytes_per_account=1030))
    for write in writes:
        before = contents()
        assert storage.put(*write).outcome == STORED or contents() == before
        assert sum(storage._balances.values()) == storage._size <= 1600
        now += 0.2
    now += 3
    assert (storage.stored_keys(), storage._size, storage._balances) == ([], 0, {})


def test_a_replaced_record_cannot_come_back_while_it_would_have_lived():
    def put(write):
        return storage.put(b"\7", write, PEERS[0]).outcome

    now = 0
    storage = Storage(lambda: now, DHTLimits())
    old = entry(version=1, ttl=100)
    assert (put(old), put(entry(version=2, ttl=5))) == (STORED, STORED)
    now = 99
    assert put(old) == SUPERSEDED
    assert not storage.stored_key(position_of(b"\7")).entries[old.slot].is_live(now)
    now = 100
    assert storage.stored_keys() == []


def test_passing_on_the_records_of_others_uses_up_nobodys_own_share():
    storage = Storage(lambda: 0, DHTLimits(max_bytes_per_account=entry().size + 1))
    sender, other = PEERS
    attempts = [(other, sender), (other, sender), (sender, sender), (other, other)]
    assert [
        storage.put(bytes([key]), entry(writer=bytes(writer)), by).outcome
        for key, (writer, by) in enumerate(attempts)
    ] == [STORED, FULL, STORED, STORED]


def test_only_the_thread_that_owns_the_storage_may_use_it():
    storage = Storage(lambda: 0, DHTLimits())
    storage.put(b"\7", entry(), PEERS[0])
    with ThreadPoolExecutor() as pool, pytest.raises(AssertionError):
        pool.submit(storage.stored_keys).result()
