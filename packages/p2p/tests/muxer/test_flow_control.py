"""Buffers, windows and the sizes of bursts behave as they should, with no network."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.p2p._muxer._frames import (
    INITIAL_WINDOW_BYTES,
)
from peergrad.p2p._muxer._limits import MuxerLimits
from peergrad.p2p._muxer._receive_buffer import ReceiveBuffer, WindowBudget
from peergrad.p2p._muxer._writer import MAX_BURST_BYTES, SendPacer
from peergrad.p2p._transport._socket import UNSENT_BYTES
from peergrad.utils import ProtocolError

MAX_WINDOW_BYTES = MuxerLimits().max_window_bytes


@given(st.lists(st.sampled_from([1, 100, 20_000, 60_000])), st.sampled_from([7, 5000, 70_000]))
def test_a_receive_buffer_keeps_bytes_in_order(sizes, read_size):
    buffer, random = ReceiveBuffer(WindowBudget(0), lambda: 0.0, MAX_WINDOW_BYTES), Random(0)
    pieces = [random.randbytes(size) for size in sizes]
    received = bytearray(sum(sizes))
    for piece in pieces:
        buffer.put(memoryview(piece))
    buffer.fill(memoryview(received)[:read_size])
    buffer.fill(memoryview(received)[read_size:])
    assert (received, buffer.buffered) == (b"".join(pieces), 0)


def test_a_peer_may_fill_its_window_and_no_more():
    buffer = ReceiveBuffer(WindowBudget(0), lambda: 0.0, MAX_WINDOW_BYTES)
    buffer.expect(INITIAL_WINDOW_BYTES)
    with pytest.raises(ProtocolError, match="window"):
        buffer.expect(1)


@pytest.mark.parametrize(
    ("budget_bytes", "expected"), [(0, INITIAL_WINDOW_BYTES), (2**30, MAX_WINDOW_BYTES)]
)
def test_a_window_grows_within_the_budget_and_gives_it_back(budget_bytes, expected):
    budget = WindowBudget(budget_bytes)
    buffer, window = ReceiveBuffer(budget, lambda: 0.0, MAX_WINDOW_BYTES), INITIAL_WINDOW_BYTES
    for _ in range(10):
        buffer.expect(window)
        buffer.discard(window)
        window = buffer.take_credit(round_trip=0.1)
    assert window == expected == INITIAL_WINDOW_BYTES + budget_bytes - budget.left
    buffer.release()
    assert budget.left == budget_bytes


def test_bursts_grow_on_a_fast_link_and_fall_when_it_slows():
    now = 0.0
    pacer = SendPacer(lambda: now)
    smallest_frame = pacer.frame_bytes

    def send(frames, rate):
        nonlocal now
        for _ in range(frames):
            now += pacer.frame_bytes / rate
            pacer.note_sent(size := pacer.frame_bytes)
            pacer.note_backlog(size, backlog=1)
        return pacer.unsent_bytes, pacer.frame_bytes

    assert send(100, rate=2.5e6) == (UNSENT_BYTES, smallest_frame)
    assert send(100, rate=1e9) == (MAX_BURST_BYTES, 8 * smallest_frame)
    assert send(4, rate=1e6) == (UNSENT_BYTES, smallest_frame)


def test_frames_grow_while_the_kernel_takes_them_whole():
    pacer = SendPacer(lambda: 0.0)
    smallest_frame = pacer.frame_bytes
    pacer.note_backlog(smallest_frame // 2, backlog=0)
    assert pacer.frame_bytes == smallest_frame
    for _ in range(5):
        pacer.note_backlog(pacer.frame_bytes, backlog=0)
    assert (pacer.frame_bytes, pacer.unsent_bytes) == (8 * smallest_frame, UNSENT_BYTES)
    pacer.note_backlog(pacer.frame_bytes, backlog=1)
    assert pacer.frame_bytes == smallest_frame
