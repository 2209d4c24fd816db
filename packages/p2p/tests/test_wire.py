"""The parts of the stack that do no I/O."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.p2p import Identity
from peergrad.p2p._base._framing import encode_varint, split_varint
from peergrad.p2p._muxer._frames import (
    FIN,
    INITIAL_WINDOW_BYTES,
    SYN,
    FrameDecoder,
    FrameType,
    Header,
)
from peergrad.p2p._muxer._limits import MuxerLimits
from peergrad.p2p._muxer._receive_buffer import ReceiveBuffer, WindowBudget
from peergrad.p2p._muxer._writer import MAX_BURST_BYTES, SendPacer
from peergrad.p2p._security._noise import SUITES, Handshake
from peergrad.p2p._transport._socket import UNSENT_BYTES
from peergrad.utils import ProtocolError

MAX_WINDOW_BYTES = MuxerLimits().max_window_bytes


@given(st.integers(0, 2**63 - 1), st.binary(max_size=3))
def test_a_varint_comes_back(number, rest):
    assert split_varint(encode_varint(number) + rest) == (number, rest)


def shake_hands(suite, identities, alter=lambda index, message: message):
    sides = [
        Handshake(suite, identity, Random(index), initiator=index == 0, muxer="/muxer")
        for index, identity in enumerate(identities)
    ]
    for index in range(3):
        assert sides[index % 2].our_turn
        sides[1 - index % 2].read_message(alter(index, sides[index % 2].write_message()))
    return sides


@pytest.mark.parametrize("suite", SUITES.values(), ids=list(SUITES))
def test_a_handshake_proves_both_ids_and_agrees_on_keys(suite):
    identities = Identity(), Identity()
    dialler, listener = shake_hands(suite, identities)
    assert (listener.remote_id, dialler.remote_id) == tuple(each.peer_id for each in identities)
    (send, receive), (their_send, their_receive) = dialler.ciphers(), listener.ciphers()
    first, second = send.encrypt(b"same"), send.encrypt(b"same")
    assert first != second
    assert their_receive.decrypt(first) == receive.decrypt(their_send.encrypt(b"same")) == b"same"
    with pytest.raises(ProtocolError, match="altered"):
        their_receive.decrypt(first)


@given(st.integers(0, 2), st.integers(0, 300), st.booleans())
def test_any_damage_to_a_handshake_is_noticed(target, position, cut):
    def damage(index, message):
        if index != target:
            return message
        at = position % len(message)
        return message[:at] if cut else message[:at] + bytes([message[at] ^ 1]) + message[at + 1 :]

    with pytest.raises(ProtocolError):
        shake_hands(SUITES["/noise"], (Identity(), Identity()), damage)


def test_an_id_cannot_be_claimed_without_its_key():
    impostor = Identity()
    impostor._peer_id = Identity().peer_id
    with pytest.raises(ProtocolError, match="signature"):
        shake_hands(SUITES["/noise"], (impostor, Identity()))


class FrameLog:
    def __init__(self):
        self.frames = []

    def frame_began(self, header):
        self.payload = b""

    def frame_data(self, header, data):
        self.payload += data

    def frame_ended(self, header):
        self.frames.append((header, self.payload))


def test_frames_decode_however_the_bytes_are_split():
    frames = [
        (Header(FrameType.DATA, SYN, 1, 5), b"hello"),
        (Header(FrameType.WINDOW_UPDATE, 0, 1, 999), b""),
        (Header(FrameType.PING, SYN, 0, 7), b""),
        (Header(FrameType.DATA, FIN, 1, 0), b""),
    ]
    data = b"".join(header.encode() + payload for header, payload in frames)
    assert data[:12].hex() == "000000010000000100000005"
    for size in range(1, len(data) + 1):
        log = FrameLog()
        decoder = FrameDecoder(log)
        for start in range(0, len(data), size):
            decoder.feed(data[start : start + size])
        assert log.frames == frames


@pytest.mark.parametrize("header", [b"\1" + bytes(11), b"\0\4" + bytes(10)])
def test_an_unknown_frame_is_refused(header):
    with pytest.raises(ProtocolError, match="unknown yamux frame"):
        FrameDecoder(FrameLog()).feed(header)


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
            pacer.note_sent(pacer.frame_bytes)
        return pacer.unsent_bytes, pacer.frame_bytes

    assert send(100, rate=2.5e6) == (UNSENT_BYTES, smallest_frame)
    assert send(100, rate=1e9) == (MAX_BURST_BYTES, 4 * smallest_frame)
    assert send(4, rate=1e6) == (UNSENT_BYTES, smallest_frame)
