"""Varints come back as they were."""

from hypothesis import given
from hypothesis import strategies as st

from peergrad.p2p._base._framing import encode_varint, split_varint


@given(st.integers(0, 2**63 - 1), st.binary(max_size=3))
def test_a_varint_comes_back(number, rest):
    assert split_varint(encode_varint(number) + rest) == (number, rest)
