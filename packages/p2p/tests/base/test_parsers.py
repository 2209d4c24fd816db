"""Addresses and peer ids come back, and damage to them is noticed."""

import base64
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.p2p import Address, Identity, PeerId
from peergrad.utils import ProtocolError, UsageError

ORGANISER, MEMBER, OUTCAST = (Identity(random=Random(seed)) for seed in range(3))
ADDRESSES = [
    Address.parse(f"{host}/tcp/443/p2p/{MEMBER.peer_id}")
    for host in ("/ip4/192.0.2.1", "/ip6/2001:db8::1", "/dns4/seed.example")
]

peer_ids = st.builds(
    lambda start, rest: PeerId(bytes.fromhex(start) + rest),
    st.sampled_from(["002408011220", "00250802122102", "1220"]),  # Ed25519, secp256k1 and a hash.
    st.binary(min_size=32, max_size=32),
)
# Three labels of this size take a two-byte length.
labels = st.text("az-_", min_size=1, max_size=8) | st.just("x" * 63)
hosts = st.one_of(
    st.tuples(st.just("ip4"), st.ip_addresses(v=4).map(str)),
    st.tuples(st.just("ip6"), st.ip_addresses(v=6).map(str)),
    st.tuples(
        st.sampled_from(["dns", "dns4", "dns6"]),
        st.lists(labels, min_size=1, max_size=3).map(".".join),
    ),
)
addresses = st.builds(
    lambda host, port, peer_id: Address(kind=host[0], host=host[1], port=port, peer_id=peer_id),
    hosts,
    st.integers(0, 65535),
    st.none() | peer_ids,
)
# Punctuation that the formats use, a digit that is not ASCII, and half of a surrogate pair.
insertions = st.text(st.sampled_from("/:[].%=-_ \n\x00019abOl\u0663\ud800"), max_size=3)


@st.composite
def mutated(draw, originals, insertions):
    """One of `originals`, with a few short runs replaced."""
    data = draw(st.sampled_from(originals))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(insertions) + data[start + draw(st.integers(0, 3)) :]
    return data


def accepted(parse, inputs, error):
    """The results for those of `inputs` that `parse` does not refuse with `error`."""
    results = []
    for data in inputs:
        try:
            results.append(parse(data))
        except error:
            continue
    return results


def prefixes(data):
    return [data[:size] for size in range(len(data))]


def as_cid(peer_id):
    return "b" + base64.b32encode(b"\x01\x72" + bytes(peer_id)).decode().rstrip("=").lower()


@given(addresses)
def test_an_address_comes_back_from_text_and_from_bytes(address):
    assert Address.parse(str(address)) == address == Address.from_bytes(bytes(address))


@pytest.mark.parametrize("address", ADDRESSES, ids=lambda address: address.kind)
def test_an_address_cut_short_is_refused_unless_it_is_a_whole_one(address):
    bare = address.with_peer(None)
    assert accepted(Address.from_bytes, prefixes(bytes(address)), ProtocolError) == [bare]
    from_text = accepted(Address.parse, prefixes(str(bare)), UsageError)
    assert [(each.host, each.port) for each in from_text] == [(bare.host, 4), (bare.host, 44)]


@given(mutated([bytes(address) for address in ADDRESSES], st.binary(max_size=3)))
def test_an_address_has_only_one_encoding(data):
    for address in accepted(Address.from_bytes, [data], ProtocolError):
        assert bytes(address) == data


@given(mutated([*map(str, ADDRESSES), "[::1]:80", "192.0.2.1:80", "seed.example:80"], insertions))
def test_damaged_text_gives_a_sound_address_or_a_usage_error(text):
    for address in accepted(Address.parse, [text], UsageError):
        assert Address.parse(str(address)) == address == Address.from_bytes(bytes(address))
    for several in accepted(Address.parse_all, [text], UsageError):
        assert Address.parse_all(repr(several)) == several


@given(peer_ids)
def test_a_peer_id_comes_back_from_each_form(peer_id):
    assert PeerId.parse(str(peer_id)) == PeerId.parse(as_cid(peer_id)) == peer_id


@pytest.mark.parametrize(
    "peer_id", [MEMBER.peer_id, PeerId(b"\x12\x20" + bytes(range(32)))], ids=["key", "hash"]
)
def test_a_peer_id_cut_short_is_refused(peer_id):
    assert not accepted(PeerId, prefixes(bytes(peer_id)), UsageError)
    assert not accepted(PeerId.parse, prefixes(as_cid(peer_id)), UsageError)
    assert not accepted(PeerId.parse, prefixes(str(peer_id)), UsageError)


@given(mutated([str(MEMBER.peer_id), as_cid(MEMBER.peer_id)], insertions))
def test_damaged_text_gives_the_peer_id_that_it_spells_or_a_usage_error(text):
    for peer_id in accepted(PeerId.parse, [text], UsageError):
        assert PeerId.parse(str(peer_id)) == peer_id
        assert text.strip().startswith("b") or str(peer_id) == text.strip()
