"""Keys, contacts, entries and requests: they come back, and damage to them is noticed."""

import asyncio
from dataclasses import replace
from random import Random

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._limits import DHTLimits
from peergrad.dht._records._entry import MAX_TTL_SECONDS, MAX_VERSION, Entry
from peergrad.dht._records._keys import POSITION_BYTES, decode_key, encode_key, position_of
from peergrad.dht._records._validation import Validators
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import MAX_ADDRESSES, Contact
from peergrad.dht._serving._service import DHTService
from peergrad.dht._serving._storage import Storage
from peergrad.p2p import Address, AsyncNode, Identity
from peergrad.utils import ProtocolError, Runtime, deserialize, serialize

OWNER, STRANGER = Identity(random=Random(0)), Identity(random=Random(1))
STOPPED = Runtime(clock=lambda: 0, wall_clock=lambda: 0)
KEY = encode_key(("key", 1000, b"\xff"))
VALUE = serialize({"list": [None, True, -1, 0.5], (1, "tuple"): b"bytes"})
ADDRESSES = [
    Address.parse(text).with_peer(OWNER.peer_id)
    for text in ("192.0.2.1:80", "[2001:db8::1]:80", "seed.example:80")
]
CONTACT = Contact.of(OWNER.peer_id, ADDRESSES, instance=7)
OWNED = Entry(
    subkey=encode_key("subkey"),
    version=3,
    writer=bytes(OWNER.peer_id),
    value=VALUE,
    expires_at=60,
    guarded_until=90,
).signed_by(OWNER, KEY, lifetime=100)
POSITION = position_of(KEY).to_bytes(POSITION_BYTES)
STORE = wire.StoreRequest(
    sender=CONTACT.encoded, writes=[wire.Write(key=KEY, entry=OWNED.to_wire(0))]
).SerializeToString()
FIND = wire.FindRequest(
    queries=[wire.Query(want=wire.Query.SUBKEYS, position=POSITION)]
).SerializeToString()

keys = st.recursive(
    st.text(max_size=8) | st.binary(max_size=8) | st.integers(-(2**63), 2**64 - 1),
    lambda items: st.lists(items, max_size=3).map(tuple),
    max_leaves=4,
)
versions = st.integers(0, MAX_VERSION - 1)


@st.composite
def mutated(draw, data):
    """`data`, with a few short runs replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.integers(0, 3)) :]
    return data


def prefixes(data):
    return [data[:size] for size in range(len(data))]


def with_each_byte_altered(data):
    return [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]


def accepted(parse, inputs):
    """The results for those of `inputs` that `parse` does not refuse."""
    results = []
    for data in inputs:
        try:
            results.append(parse(data))
        except ProtocolError:
            continue
    return results


def parse_message(kind, data):
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ProtocolError("the RPC layer would refuse it") from None


def read_entry(data):
    entry = Entry.from_wire(parse_message(wire.Entry, data), now=0)
    entry.verify(KEY)
    return entry


def is_forged(entry):
    """The time that is left is not signed, since it shrinks on the way."""
    return entry.ownership and replace(entry, expires_at=60, guarded_until=90) != OWNED


@given(keys)
@pytest.mark.large
def test_a_key_comes_back_but_not_if_cut_short_or_extended(key):
    data = encode_key(key)
    assert repr(decode_key(data)) == repr(key)
    assert not accepted(decode_key, [*prefixes(data), data + b"\0"])


@given(mutated(KEY) | st.binary(max_size=6))
def test_a_key_has_only_one_encoding(data):
    for key in accepted(decode_key, [data]):
        assert encode_key(key) == data


@pytest.mark.parametrize(
    "data", [b"\xcc\x01", b"\xd9\x01a", *map(serialize, [True, None, 1.0, [1], ({},)])]
)
def test_a_value_that_no_key_encodes_to_is_refused(data):
    with pytest.raises(ProtocolError, match="canonical"):
        decode_key(data)


def test_a_value_cut_short_is_refused():
    assert not accepted(deserialize, prefixes(VALUE))


@given(mutated(VALUE))
def test_a_damaged_value_is_refused_or_can_be_sent_again(data):
    for value in accepted(deserialize, [data]):
        assert repr(deserialize(serialize(value))) == repr(value)


@given(st.lists(st.sampled_from(ADDRESSES), max_size=12), st.integers(0, 2**64 - 1))
def test_a_contact_comes_back_with_its_first_addresses(addresses, instance):
    contact = Contact.decode(Contact.of(OWNER.peer_id, addresses, instance).encoded)
    assert (contact.peer_id, contact.position) == (OWNER.peer_id, position_of(bytes(OWNER.peer_id)))
    assert contact.addresses() == tuple(addresses[:MAX_ADDRESSES])


def test_a_contact_cut_short_is_refused_or_keeps_only_whole_addresses():
    contacts = accepted(Contact.decode, prefixes(CONTACT.encoded))
    assert [list(each.addresses()) for each in contacts] == [ADDRESSES[:n] for n in range(4)]


@given(mutated(CONTACT.encoded))
def test_a_damaged_contact_is_refused_or_gives_addresses_of_its_own_peer(data):
    for contact in accepted(Contact.decode, [data]):
        assert contact.encoded == data
        assert all(each.port and each.peer_id == contact.peer_id for each in contact.addresses())


@given(keys, versions, keys, st.integers(1, int(MAX_TTL_SECONDS)), st.booleans())
def test_an_entry_comes_back_on_the_receivers_clock(subkey, version, value, ttl, is_owned):
    entry = Entry(
        subkey=encode_key(subkey),
        version=version,
        writer=bytes(OWNER.peer_id),
        value=serialize(value),
        expires_at=1000 + ttl,
        guarded_until=1000 + MAX_TTL_SECONDS,
    )
    entry = entry.signed_by(OWNER, KEY, lifetime=ttl) if is_owned else entry
    received = read_entry(entry.to_wire(now=1000).SerializeToString())
    assert received == replace(entry, expires_at=ttl, guarded_until=MAX_TTL_SECONDS)


def test_an_entry_cut_short_or_altered_at_any_byte_is_never_a_forgery():
    data = OWNED.to_wire(0).SerializeToString()
    assert read_entry(data) == OWNED
    assert not any(entry.ownership for entry in accepted(read_entry, prefixes(data)))
    assert not any(map(is_forged, accepted(read_entry, with_each_byte_altered(data))))


@given(mutated(OWNED.to_wire(0).SerializeToString()))
def test_a_damaged_entry_is_refused_or_is_no_forgery(data):
    for entry in accepted(read_entry, [data]):
        assert 0 <= entry.expires_at <= entry.guarded_until <= MAX_TTL_SECONDS
        assert not is_forged(entry)


# Each is well formed, so that only the signature can give it away.
SIGNED_FIELDS = {
    "key": keys.map(encode_key),
    "subkey": st.just(b"") | keys.map(encode_key),
    "version": versions,
    "value": st.just(b"") | keys.map(serialize),
    "lifetime": st.floats(60, MAX_TTL_SECONDS),
    "owner": st.just(bytes(STRANGER.peer_id)),
    "signature": st.sampled_from(with_each_byte_altered(OWNED.ownership.signature)),
}


@pytest.mark.parametrize("field", SIGNED_FIELDS)
@settings(max_examples=20)
@given(st.data())
def test_an_owned_entry_with_any_signed_field_altered_fails_to_verify(field, data):
    write = wire.Write(key=KEY, entry=OWNED.to_wire(0))
    [part] = [each for each in (write, write.entry, write.entry.ownership) if hasattr(each, field)]
    original = getattr(part, field)
    setattr(part, field, data.draw(SIGNED_FIELDS[field].filter(lambda new: new != original)))
    entry = Entry.from_wire(write.entry, now=0)
    with pytest.raises(ProtocolError, match="signature"):
        entry.verify(write.key)


class Server(DHTService):
    caller = OWNER.peer_id

    def __init__(self):
        neighbours = Neighbours(AsyncNode(identity=STRANGER), 1, DHTLimits())
        neighbours.is_server = True
        validators = Validators(lambda _: True)  # With one, the service decodes each record.
        super().__init__(neighbours, Storage(STOPPED.clock, DHTLimits()), validators, STOPPED)


async def store_and_find(store, find):
    """The entries that a reader gets, which must all verify. None if a request is refused."""
    server = Server()
    try:
        await server.store(parse_message(wire.StoreRequest, store))
        reply = await server.find(parse_message(wire.FindRequest, find))
    except ProtocolError:
        return None
    entries = [entry for answer in reply.answers for entry in answer.entries]
    return [read_entry(entry.SerializeToString()) for entry in entries]


async def test_requests_cut_short_or_altered_at_any_byte_never_give_a_forgery():
    assert await store_and_find(STORE, FIND) == [OWNED]
    assert not any([await store_and_find(store, FIND) for store in prefixes(STORE)])
    assert not any([await store_and_find(STORE, find) for find in prefixes(FIND)])
    for store in with_each_byte_altered(STORE):
        assert not any(map(is_forged, await store_and_find(store, FIND) or []))


@given(st.tuples(mutated(STORE), st.just(FIND)) | st.tuples(st.just(STORE), mutated(FIND)))
def test_a_damaged_request_is_refused_or_gives_no_forgery(requests):
    assert not any(map(is_forged, asyncio.run(store_and_find(*requests)) or []))
