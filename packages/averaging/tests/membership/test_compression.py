"""A link sends only what has changed since the last frames on a subject."""

import zlib
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.averaging._membership._compression import (
    MAX_DEFLATED_BYTES,
    MAX_SUBJECTS,
    FrameCompressor,
    new_deflate,
)
from peergrad.averaging._membership._wire_pb2 import Frame
from peergrad.utils import ProtocolError

SUBJECTS = [{"attribute": "a"}, {"attribute": "b"}, {"channel": "a"}]


def link():
    return FrameCompressor(new_deflate()), FrameCompressor(new_deflate())


@given(st.lists(st.tuples(st.sampled_from(SUBJECTS), st.binary(), st.sampled_from([1, 9, 9000]))))
def test_every_frame_arrives_as_it_was(frames):
    sender, receiver = link()
    for subject, data, repeats in frames:
        encoded = sender.encode(data * repeats, **subject)
        assert receiver.decode(encoded) == Frame(data=data * repeats, **subject)


def test_a_table_with_one_change_costs_little():
    sender, _ = link()
    table = Random(0).randbytes(10_000)
    assert len(sender.encode(table, channel="a")) > 10_000
    assert len(sender.encode(table[:5000] + b"new" + table[5003:], channel="a")) < 200


@pytest.mark.parametrize(
    "deflated",
    [
        b"\xff",
        zlib.compress(bytes(1000), wbits=-15)[:-2],
        zlib.compress(bytes(MAX_DEFLATED_BYTES + 1), wbits=-15),
    ],
    ids=["malformed", "cut short", "too large"],
)
def test_a_bad_frame_is_refused(deflated):
    with pytest.raises(ProtocolError):
        link()[1].decode(Frame(channel="a", deflated=deflated).SerializeToString())


def test_a_peers_histories_are_bounded():
    sender, receiver = link()
    for index in range(MAX_SUBJECTS):
        receiver.decode(sender.encode(bytes(100), channel=str(index)))
    with pytest.raises(ProtocolError, match="attributes and channels"):
        receiver.decode(sender.encode(bytes(100), channel="one more"))
