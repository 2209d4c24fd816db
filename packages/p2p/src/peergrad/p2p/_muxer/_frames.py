"""Defines the frames of yamux, and decodes them with no I/O."""

import struct
from enum import IntEnum
from typing import NamedTuple, Protocol

from peergrad.utils import ProtocolError

PROTOCOL = "/yamux/1.0.0"
INITIAL_WINDOW_BYTES = 256 * 2**10
MAX_STREAM_ID = 2**32 - 1

# The flags are plain ints, since operations on `IntFlag` are slow.
SYN, ACK, FIN, RST = 1, 2, 4, 8

_HEADER = struct.Struct(">BBHII")
_VERSION = 0


class FrameType(IntEnum):
    """Names the kinds of frame. The last three are our own, for a session with a bulk channel."""

    DATA = 0
    WINDOW_UPDATE = 1
    PING = 2
    GO_AWAY = 3
    ANNOUNCEMENT = 4
    """It is a `DATA` frame whose payload is the bulk channel's next chunk."""
    CHUNK = 5
    """Its payload is a chunk that has no subflow left to travel on."""
    HEAD_START = 6
    """It grants the session some window, or claims that for a stream."""


_WITH_PAYLOAD = FrameType.DATA, FrameType.CHUNK


class Header(NamedTuple):
    """Holds the twelve bytes that start every frame."""

    type: int
    flags: int
    stream_id: int
    length: int
    """It is the payload's size, the window's growth, the ping's value or the reason to go away."""

    def encode(self) -> bytes:
        return _HEADER.pack(_VERSION, *self)


class FrameHandler(Protocol):
    """Hears of each frame's start, of each piece of its payload, and of its end."""

    def frame_began(self, header: Header) -> None: ...

    def frame_data(self, header: Header, data: memoryview) -> None: ...

    def frame_ended(self, header: Header) -> None: ...


class FrameDecoder:
    """Passes payloads on as they arrive, so that it never holds more than one header."""

    def __init__(self, handler: FrameHandler, *, has_bulk_channel: bool = False) -> None:
        self._last_type = FrameType.HEAD_START if has_bulk_channel else FrameType.GO_AWAY
        self._handler = handler
        self._partial_header = b""
        self.header = Header(FrameType.DATA, 0, 0, 0)
        self.payload_left = 0

    def feed(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self.payload_left:
                payload, rest = rest[: self.payload_left], rest[self.payload_left :]
                self._handler.frame_data(self.header, payload)
                self.skip_payload(len(payload))
            elif not self._partial_header and len(rest) >= _HEADER.size:
                header, rest = rest[: _HEADER.size], rest[_HEADER.size :]
                self._begin_frame(header)
            else:
                missing = _HEADER.size - len(self._partial_header)
                self._partial_header += rest[:missing]
                rest = rest[missing:]
                if len(self._partial_header) == _HEADER.size:
                    whole, self._partial_header = self._partial_header, b""
                    self._begin_frame(whole)

    def skip_payload(self, size: int) -> None:
        """Accounts for payload that reached its reader by another way."""
        self.payload_left -= size
        if not self.payload_left:
            self._handler.frame_ended(self.header)

    def _begin_frame(self, data: bytes | memoryview) -> None:
        version, *fields = _HEADER.unpack(data)
        self.header = header = Header._make(fields)
        if version != _VERSION or header.type > self._last_type:
            raise ProtocolError(f"unknown yamux frame: version {version}, type {header.type}")
        self._handler.frame_began(header)
        self.payload_left = header.length if header.type in _WITH_PAYLOAD else 0
        self.skip_payload(0)
