"""Carries chunks over one further connection, and keeps each until the peer has it."""

from collections import deque
from typing import NamedTuple, Protocol

from peergrad.p2p._bulk._chunks import HEADER, ChunkDecoder
from peergrad.p2p._bulk._limits import BulkLimits
from peergrad.p2p._security._secure_channel import SecureChannel
from peergrad.utils import ProtocolError


class NumberedChunk(NamedTuple):
    """Holds a copy of some bulk data, which may have to be sent again."""

    number: int
    data: bytes


class SubflowListener(Protocol):
    """Hears what happens on a subflow."""

    def chunk_arrived(self, number: int, data: bytes) -> None: ...

    def chunk_acknowledged(self, chunk: NumberedChunk) -> None: ...

    def subflow_freed(self) -> None: ...

    def subflow_lost(self, subflow: "Subflow") -> None: ...


class Subflow:
    """It is free whenever the kernel has taken all that it was given."""

    def __init__(
        self, channel: SecureChannel, listener: SubflowListener, limits: BulkLimits
    ) -> None:
        self._channel, self._socket = channel, channel.socket
        self._listener = listener
        self._limits = limits
        self._decoder = ChunkDecoder(self._take)
        self._unsent_limit = self._bytes_seen = 0
        self._silent_seconds = self._idle_seconds = 0.0
        self.unacknowledged: deque[NumberedChunk] = deque()

    def start(self) -> None:
        """The listener may hear of chunks, or of the loss, before this returns."""
        self._socket.report_drains(self._listener.subflow_freed)
        self._channel.attach(self, lambda _: self._listener.subflow_lost(self))

    @property
    def is_free(self) -> bool:
        return not self._socket.backlog

    def send(self, chunk: NumberedChunk, *, unsent_bytes: int) -> None:
        """What waits in the kernel cannot go another way, so `unsent_bytes` bounds that."""
        if unsent_bytes != self._unsent_limit:
            self._unsent_limit = unsent_bytes
            self._socket.limit_unsent(unsent_bytes)
        self.unacknowledged.append(chunk)
        self._channel.send(HEADER.pack(chunk.number, len(chunk.data)), memoryview(chunk.data))

    def tick(self, round_trip: float) -> None:
        """Drops the subflow if it has gone silent, or if neither side uses it."""
        limits, seen = self._limits, self._bytes_seen
        self._bytes_seen = self._socket.bytes_received
        if self._bytes_seen > seen:
            self._silent_seconds = self._idle_seconds = 0
        elif self.unacknowledged:
            self._silent_seconds += limits.tick_seconds
        else:
            self._idle_seconds += limits.tick_seconds
        if self._silent_seconds > limits.silent_seconds + limits.extra_round_trips * round_trip:
            self.abort("the subflow went silent")
        elif self._idle_seconds > limits.idle_seconds:
            self.abort("the subflow was idle")

    def abort(self, reason: str) -> None:
        self._socket.abort(reason)

    # These make it the secure channel's `PlaintextSink`. A chunk's reader is never known here.

    def receive(self, data: bytes) -> None:
        self._decoder.feed(data)

    def offer_space(self) -> memoryview:
        return memoryview(b"")

    def filled_space(self, size: int) -> None:
        raise AssertionError("no space was offered")

    def expects_space(self) -> bool:
        return False

    def _take(self, number: int, data: bytes) -> None:
        if data:
            self._listener.chunk_arrived(number, data)
            self._channel.send(HEADER.pack(number, 0))
        elif self.unacknowledged and self.unacknowledged[0].number == number:
            self._listener.chunk_acknowledged(self.unacknowledged.popleft())
        else:
            raise ProtocolError(f"the peer acknowledged chunk {number}, which it was not sent")
