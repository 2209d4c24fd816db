"""Chunks and their announcements may come in any order, and broken ones are refused."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.p2p._bulk._chunks import HEADER, MAX_CHUNK_BYTES, ChunkDecoder
from peergrad.p2p._bulk._inbox import ChunkInbox
from peergrad.p2p._bulk._limits import BulkLimits
from peergrad.utils import ProtocolError


@given(st.lists(st.binary(min_size=1, max_size=20), max_size=8), st.randoms())
def test_each_chunk_reaches_its_announcement_once(chunks, random):
    inbox, delivered = ChunkInbox(BulkLimits()), [[] for _ in chunks]
    announcements = iter(enumerate(chunks))
    events = [*[None] * len(chunks), *enumerate(chunks), *enumerate(chunks)]
    random.shuffle(events)
    for event in events:
        if event is None:
            number, chunk = next(announcements)
            inbox.expect(len(chunk), delivered[number].append)
        else:
            inbox.put(*event)
    assert delivered == [[chunk] for chunk in chunks]
    assert not inbox._early


@given(st.lists(st.binary(max_size=40), max_size=8), st.integers(1, 50))
def test_messages_are_decoded_however_they_are_cut(chunks, step):
    wire = b"".join(HEADER.pack(number, len(each)) + each for number, each in enumerate(chunks))
    decoded = []
    decoder = ChunkDecoder(lambda *message: decoded.append(message))
    for start in range(0, len(wire), step):
        decoder.feed(wire[start : start + step])
    assert decoded == list(enumerate(chunks))


def test_a_chunk_that_is_too_large_is_refused_by_its_header():
    with pytest.raises(ProtocolError, match="the limit is"):
        ChunkDecoder(print).feed(HEADER.pack(0, MAX_CHUNK_BYTES + 1))


def test_a_chunk_of_another_size_than_was_announced_is_refused():
    (inbox := ChunkInbox(BulkLimits())).expect(3, print)
    with pytest.raises(ProtocolError, match="the size that was announced"):
        inbox.put(0, b"four")


@pytest.mark.parametrize("limit", [{"max_early_bytes": 2}, {"max_pending_chunks": 2}], ids=str)
def test_chunks_that_are_never_announced_are_bounded(limit):
    inbox = ChunkInbox(BulkLimits(**limit))
    inbox.put(5, b"a")
    inbox.put(6, b"b")
    with pytest.raises(ProtocolError, match="does not announce"):
        inbox.put(7, b"c")


def test_announcements_that_are_never_kept_are_bounded():
    (inbox := ChunkInbox(BulkLimits(max_pending_chunks=1))).expect(1, print)
    with pytest.raises(ProtocolError, match="does not send"):
        inbox.expect(1, print)
