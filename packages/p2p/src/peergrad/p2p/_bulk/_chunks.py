"""Defines what travels on a subflow, and decodes it with no I/O.

Each message is a chunk's number and size, followed by its bytes. One with a size of zero
acknowledges the oldest chunk that is still unacknowledged on that subflow.
"""

import struct
from collections.abc import Callable

from peergrad.utils import ProtocolError

PROTOCOL = "/peergrad/bulk/2"
MIN_CHUNK_BYTES = 2**15
MAX_CHUNK_BYTES = 2**18
HEADER = struct.Struct(">QI")


class ChunkDecoder:
    """Cuts the bytes of one connection into messages, and holds at most one of them."""

    def __init__(self, on_message: Callable[[int, bytes], None]) -> None:
        self._on_message = on_message
        self._held = bytearray()

    def feed(self, data: bytes | memoryview) -> None:
        held = self._held
        held += data
        while len(held) >= HEADER.size:
            number, size = HEADER.unpack_from(held)
            if size > MAX_CHUNK_BYTES:
                raise ProtocolError(f"a chunk has {size:,} bytes; the limit is {MAX_CHUNK_BYTES:,}")
            if len(held) < (end := HEADER.size + size):
                return
            chunk = bytes(memoryview(held)[HEADER.size : end])
            del held[:end]
            self._on_message(number, chunk)
