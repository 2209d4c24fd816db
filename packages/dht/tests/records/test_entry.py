"""Entries merge in any order, and malformed ones are refused."""

import itertools
import math
from functools import reduce
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._records._entry import Entry, Ownership
from peergrad.p2p import Identity
from peergrad.utils import ProtocolError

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


open_entries = entries(writer=st.sampled_from([b"a", b"b"]))
owned_entries = entries(
    ownership=st.sampled_from([Ownership(PEERS[0], 3, s) for s in (b"a", b"b")])
)


@given(st.one_of(st.lists(kind, min_size=1, max_size=4) for kind in (open_entries, owned_entries)))
def test_merging_ignores_order_and_repetition(writes):
    [merged] = {reduce(Entry.merge, order * 2) for order in itertools.permutations(writes)}
    assert merged.order == max(write.order for write in writes)
    assert merged.guarded_until == max(write.guarded_until for write in writes)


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
