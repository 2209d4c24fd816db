"""Frames decode however they arrive, and unknown ones are refused."""

import pytest

from peergrad.p2p._muxer._frames import (
    FIN,
    SYN,
    FrameDecoder,
    FrameType,
    Header,
)
from peergrad.utils import ProtocolError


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
