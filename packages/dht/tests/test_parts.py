"""Routing, lookups, merging and storage, with no network."""

import itertools
import math
from functools import reduce
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._records._entry import Entry, Ownership
from peergrad.dht._records._keys import position_of
from peergrad.dht._routing._lookup import MAX_REQUESTS, Lookup
from peergrad.dht._routing._table import BUCKET_SIZE, Contact, RoutingTable
from peergrad.dht._serving import _storage
from peergrad.dht._serving._storage import Storage
from peergrad.p2p import Identity
from peergrad.utils import ProtocolError

STORED, SUPERSEDED, FULL = wire.Receipt.STORED, wire.Receipt.SUPERSEDED, wire.Receipt.FULL
PEERS = [Identity(random=Random(seed)).peer_id for seed in range(2)]


def contact(position):
    return Contact(None, position, position.to_bytes(32))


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
    assert table.remove(far[0].position) == far[-1]
    assert table.nearest(0, 100) == [*far[1:BUCKET_SIZE], far[-1]]


@given(st.integers(0, 1000), st.integers(1, 100), st.integers(1, 8), st.sampled_from([0, 0.3]))
def test_a_lookup_finds_the_live_nodes_that_brute_force_finds(seed, size, width, dead_part):
    random = Random(seed)
    everyone = [contact(position) for position in random.sample(range(2**40), size)]
    live = everyone[: math.ceil(size * (1 - dead_part))]
    target, waiting = random.getrandbits(40), []
    lookup = Lookup(target, width)
    lookup.suggest(live[:1])
    while not lookup.is_done:
        waiting += lookup.next_contacts()
        if random.random() < 0.1:
            lookup.time_passed()
        asked = waiting.pop(random.randrange(len(waiting)))
        if asked in live:
            table = RoutingTable(asked.position)
            for each in everyone:
                if each != asked:
                    table.add(each)
            lookup.answered(asked)
            lookup.suggest(table.nearest(target, BUCKET_SIZE))
        else:
            lookup.failed(asked)
    assert lookup.nearest() == sorted(live, key=lambda each: each.position ^ target)[:width]


def test_a_lookup_that_is_fed_ever_nearer_contacts_ends():
    lookup, asked = Lookup(0, 1), 0
    lookup.suggest([contact(10_000)])
    while not lookup.is_done:
        [nearest] = lookup.next_contacts()
        asked += 1
        lookup.answered(nearest)
        lookup.suggest([contact(nearest.position - 1)])
    assert asked == MAX_REQUESTS


def entries(**fields):
    values = st.sampled_from([b"", b"\x01", b"\xcc\x80"])
    return st.builds(
        entry, version=st.integers(1, 2), ttl=st.integers(1, 3), value=values, **fields
    )


open_entries = entries(writer=st.sampled_from([b"a", b"b"]))
owned_entries = entries(
    ownership=st.sampled_from([Ownership(PEERS[0], 3, s) for s in (b"a", b"b")])
)


@given(st.one_of(st.lists(kind, min_size=1, max_size=4) for kind in (open_entries, owned_entries)))
def test_merging_ignores_order_and_repetition(writes):
    [merged] = {reduce(Entry.merge, order * 2) for order in itertools.permutations(writes)}
    assert merged.order == max(write.order for write in writes)
    assert merged.guarded_until == max(write.guarded_until for write in writes)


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
    storage = Storage(lambda: now)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_storage, "MAX_STORED_BYTES", 1600)
        patch.setattr(_storage, "MAX_BYTES_PER_ACCOUNT", 1030)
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
    storage = Storage(lambda: now)
    old = entry(version=1, ttl=100)
    assert (put(old), put(entry(version=2, ttl=5))) == (STORED, STORED)
    now = 99
    assert put(old) == SUPERSEDED
    assert not storage.stored_key(position_of(b"\7")).entries[old.slot].is_live(now)
    now = 100
    assert storage.stored_keys() == []


def test_passing_on_the_records_of_others_uses_up_nobodys_own_share(monkeypatch):
    monkeypatch.setattr(_storage, "MAX_BYTES_PER_ACCOUNT", entry().size + 1)
    storage, (sender, other) = Storage(lambda: 0), PEERS
    attempts = [(other, sender), (other, sender), (sender, sender), (other, other)]
    assert [
        storage.put(bytes([key]), entry(writer=bytes(writer)), by).outcome
        for key, (writer, by) in enumerate(attempts)
    ] == [STORED, FULL, STORED, STORED]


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
        Entry.from_wire(wire.Entry(**good | fields), 5).verify(b"\0")
