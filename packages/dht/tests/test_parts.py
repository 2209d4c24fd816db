"""Routing, merging and storage, with no network."""

import itertools
import math
from functools import reduce
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.dht import _storage
from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._entry import OVERHEAD_BYTES, Entry
from peergrad.dht._routing import BUCKET_SIZE, Contact, RoutingTable
from peergrad.dht._storage import Storage
from peergrad.utils import ProtocolError

STORED, SUPERSEDED, FULL = wire.StoreReply.STORED, wire.StoreReply.SUPERSEDED, wire.StoreReply.FULL


def contact(position):
    return Contact(None, position, ())


def entry(version=1, ttl=10, value=b"\x01", subkey=b"", writer=b"a"):
    return Entry(
        subkey=subkey,
        version=version,
        writer=writer,
        value=value,
        expires_at=ttl,
        guarded_until=ttl,
    )


@given(st.integers(0, 1000), st.integers(0, 300), st.sampled_from([10, 256]))
def test_the_nearest_contacts_are_those_that_brute_force_finds(seed, size, bits):
    random = Random(seed)
    ours, target = random.getrandbits(bits), random.getrandbits(bits)
    table = RoutingTable(ours)
    others = {random.getrandbits(bits) for _ in range(size)} - {ours}
    members = [position for position in others if table.add(contact(position))]
    expected = sorted(members, key=lambda position: position ^ target)[:25]
    assert [each.position for each in table.nearest(target, 25)] == expected


def test_a_full_bucket_keeps_its_members_and_replaces_a_failed_one_with_the_newest_spare():
    table, far = RoutingTable(0), [contact(1024 + index) for index in range(BUCKET_SIZE + 2)]
    assert [table.add(each) for each in far] == [True] * BUCKET_SIZE + [False] * 2
    table.remove(far[0])
    assert table.nearest(0, 100) == [*far[1:BUCKET_SIZE], far[-1]]


entries = st.builds(
    entry,
    version=st.integers(1, 2),
    ttl=st.integers(1, 3),
    value=st.sampled_from([b"", b"\x01", b"\x02"]),
    writer=st.sampled_from([b"a", b"b"]),
)


@given(st.lists(entries, min_size=1, max_size=4))
def test_merging_ignores_order_and_repetition(writes):
    [merged] = {reduce(Entry.merge, order * 2) for order in itertools.permutations(writes)}
    assert merged.order == max(write.order for write in writes)


def test_a_replaced_record_cannot_come_back_while_it_would_have_lived():
    now = 0
    storage = Storage(lambda: now)
    old = entry(version=1, ttl=100)
    assert (storage.put(7, old), storage.put(7, entry(version=2, ttl=5))) == (STORED, STORED)
    now = 99
    assert storage.put(7, old) == SUPERSEDED
    assert not storage.entries(7)[b""].is_live(now)
    now = 100
    assert storage.positions() == []


def test_a_full_store_refuses_growth_and_frees_what_expires(monkeypatch):
    monkeypatch.setattr(_storage, "MAX_STORED_BYTES", 2 * (OVERHEAD_BYTES + 1))
    now = 0
    storage = Storage(lambda: now)
    assert [storage.put(key, entry(ttl=key)) for key in (1, 2, 3)] == [STORED, STORED, FULL]
    assert storage.put(2, entry(version=2, value=b"\xcc\x80")) == FULL
    assert storage.entries(2)[b""].version == 1
    assert storage.put(2, entry(version=2)) == STORED
    now = 1
    assert storage.put(3, entry()) == STORED


@pytest.mark.parametrize(
    "fields",
    [
        {"ttl": math.nan},
        {"ttl": -1},
        {"ttl": 11},
        {"guard_ttl": math.inf},
        {"version": 2**64 - 1},
        {"writer": bytes(65)},
        {"subkey": b"\xc0"},
        {"subkey": b"\xcc\x01"},
        {"value": b"\xc1"},
    ],
    ids=str,
)
def test_a_malformed_entry_is_refused(fields):
    good = {"version": 1, "value": b"\x01", "ttl": 10, "guard_ttl": 10}
    assert Entry.from_wire(wire.Entry(**good), 5).expires_at == 15
    with pytest.raises(ProtocolError):
        Entry.from_wire(wire.Entry(**good | fields), 5)
