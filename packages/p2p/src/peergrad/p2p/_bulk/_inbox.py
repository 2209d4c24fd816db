"""Pairs each chunk with its announcement, whichever of the two comes first. It does no I/O."""

from collections.abc import Callable
from typing import NamedTuple

from peergrad.p2p._bulk._limits import BulkLimits
from peergrad.utils import ProtocolError


class _Announcement(NamedTuple):
    """Says how large a chunk is, and who takes it."""

    size: int
    deliver: Callable[[bytes], None]


class ChunkInbox:
    """Chunks are numbered in the order of their announcements. One that comes twice counts once."""

    def __init__(self, limits: BulkLimits) -> None:
        self._limits = limits
        self._announced = 0
        self._awaited: dict[int, _Announcement] = {}
        self._early: dict[int, bytes] = {}
        self._early_bytes = 0

    def expect(self, size: int, deliver: Callable[[bytes], None]) -> None:
        """Has `deliver` get the next chunk, perhaps at once."""
        if len(self._awaited) >= self._limits.max_pending_chunks:
            raise ProtocolError("the peer announces chunks that it does not send")
        number, self._announced = self._announced, self._announced + 1
        self._awaited[number] = _Announcement(size, deliver)
        if (data := self._early.pop(number, None)) is not None:
            self._early_bytes -= len(data)
            self.put(number, data)

    def put(self, number: int, data: bytes) -> None:
        if announcement := self._awaited.get(number):
            if len(data) != announcement.size:
                raise ProtocolError(f"chunk {number} does not have the size that was announced")
            self._awaited.pop(number).deliver(data)
        elif number >= self._announced and number not in self._early:
            is_full = self._early_bytes + len(data) > self._limits.max_early_bytes
            if is_full or len(self._early) >= self._limits.max_pending_chunks:
                raise ProtocolError("the peer sends chunks that it does not announce")
            self._early[number] = data
            self._early_bytes += len(data)

    def put_announced(self, number: int, data: bytes) -> None:
        """Takes a chunk that came the same way as its announcement, and so cannot be early."""
        if number >= self._announced:
            raise ProtocolError("the peer sends chunks that it does not announce")
        self.put(number, data)

    def clear(self) -> None:
        self._awaited.clear()
        self._early.clear()
