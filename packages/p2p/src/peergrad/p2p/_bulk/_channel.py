"""Gives each chunk of a connection's bulk data to whichever of its subflows is free.

The control connection announces every chunk in its place among a stream's frames, so it alone
decides their order. A chunk is kept until it is acknowledged. When a subflow is lost, its chunks go
over the others, or over the control connection if there is none. So only the loss of the control
connection breaks a stream, and that ends the subflows too.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Protocol

from peergrad.p2p._bulk._chunks import HEADER, MAX_CHUNK_BYTES, MIN_CHUNK_BYTES, ChunkDecoder
from peergrad.p2p._bulk._inbox import ChunkInbox
from peergrad.p2p._bulk._limits import BulkLimits
from peergrad.p2p._bulk._subflow import NumberedChunk, Subflow
from peergrad.p2p._security._secure_channel import SecureChannel

# A chunk takes about this long on its subflow, which is also how much may wait in the kernel.
CHUNK_SECONDS = 0.02
# Chunks that are sent again wait while the control connection has more than this to send.
MAX_CONTROL_BACKLOG_BYTES = 2**22


class ControlConnection(Protocol):
    """Names what a channel needs of the connection that it serves."""

    @property
    def is_backlogged(self) -> bool:
        """Tells whether bulk data is waiting for the network."""

    @property
    def backlog(self) -> int:
        """This much waits in its socket's buffer."""

    @property
    def bytes_left(self) -> int:
        """This much has left through the control connection itself."""

    @property
    def round_trip(self) -> float: ...

    @property
    def min_round_trip(self) -> float:
        """This is the path's own, without any queue."""

    def send_chunk(self, message: bytes) -> None:
        """Has the peer's channel get `message` in `receive_by_control`."""


class BulkChannel:
    """It sends over its first `width` subflows, and receives over all."""

    def __init__(self, control: ControlConnection, limits: BulkLimits) -> None:
        self.control = control
        self.inbox = ChunkInbox(limits)
        self._limits = limits
        self._decoder = ChunkDecoder(self.inbox.put_announced)
        self._subflows: list[Subflow] = []
        self._width = self._next_number = 0
        self._to_resend: deque[NumberedChunk] = deque()
        self._unacknowledged_bytes = self._acknowledged_bytes = self._bytes_at_last_tick = 0
        self._has_changed = asyncio.Event()
        self.is_closed = False
        self.bytes_arrived = 0
        """This much has come over its subflows."""
        self.chunk_bytes = MIN_CHUNK_BYTES
        self.on_activity: Callable[[], None] = lambda: None
        """It is called whenever the channel may need its `tick`. The controller sets it."""

    @property
    def subflow_count(self) -> int:
        return len(self._subflows)

    @property
    def width(self) -> int:
        return self._width

    @width.setter
    def width(self, width: int) -> None:
        self._width = width
        self._dispatch()

    @property
    def is_in_use(self) -> bool:
        """Tells whether bulk data goes this way now."""
        return bool(self._width and self._subflows)

    @property
    def needs_ticks(self) -> bool:
        return bool(self._subflows or self._to_resend)

    @property
    def has_room(self) -> bool:
        is_within_limit = self._unacknowledged_bytes < self._limits.max_unacknowledged_bytes
        return is_within_limit and self._free_subflow() is not None

    @property
    def bytes_delivered(self) -> int:
        """This much has got through to the peer, by any way."""
        return self._acknowledged_bytes + self.control.bytes_left

    def add_subflow(self, connection: SecureChannel) -> None:
        assert not self.is_closed
        self._subflows.append(subflow := Subflow(connection, self, self._limits))
        subflow.start()
        self._dispatch()
        self.on_activity()

    async def wait_for_room(self) -> None:
        """Returns once there is room, or the channel is no longer in use."""
        while self.is_in_use and not self.has_room:
            self._has_changed.clear()
            await self._has_changed.wait()

    def send(self, data: memoryview) -> None:
        """Sends a copy of the chunk that the control connection has just announced."""
        assert 0 < len(data) <= MAX_CHUNK_BYTES
        subflow = self._free_subflow()
        assert subflow is not None
        self._unacknowledged_bytes += len(data)
        subflow.send(NumberedChunk(self._next_number, bytes(data)), unsent_bytes=self.chunk_bytes)
        self._next_number += 1

    def receive_by_control(self, data: memoryview) -> None:
        self._decoder.feed(data)

    def tick(self) -> None:
        """Sizes the chunks, and drops the subflows that are silent or idle."""
        acknowledged = self._acknowledged_bytes - self._bytes_at_last_tick
        self._bytes_at_last_tick = self._acknowledged_bytes
        if acknowledged and (used := min(self._width, len(self._subflows))):
            size = int(acknowledged / self._limits.tick_seconds / used * CHUNK_SECONDS)
            self.chunk_bytes = min(max(size, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)
        for subflow in list(self._subflows):
            subflow.tick(self.control.round_trip)
        self._dispatch()

    async def wait_until_acknowledged(self) -> None:
        """Returns once the subflows have delivered all that they were given, or are gone."""
        while self._unacknowledged_bytes and self.is_in_use:
            self._has_changed.clear()
            await self._has_changed.wait()

    def drop_subflows(self) -> None:
        """Gives the control connection all that is unacknowledged, ahead of its last words."""
        self._width = 0
        for subflow in list(self._subflows):
            subflow.abort("its connection is closing")
        while self._to_resend:
            self._resend_by_control()

    def close(self) -> None:
        """Call it once the control connection is gone."""
        self.is_closed = True
        self._to_resend.clear()
        self.drop_subflows()
        self.inbox.clear()

    # These make it each subflow's `SubflowListener`.

    def chunk_arrived(self, number: int, data: bytes) -> None:
        self.bytes_arrived += len(data)
        self.inbox.put(number, data)

    def chunk_acknowledged(self, chunk: NumberedChunk) -> None:
        self._unacknowledged_bytes -= len(chunk.data)
        self._acknowledged_bytes += len(chunk.data)
        self._dispatch()

    def subflow_freed(self) -> None:
        self._dispatch()

    def subflow_lost(self, subflow: Subflow) -> None:
        self._subflows.remove(subflow)
        if not self.is_closed:
            self._to_resend += subflow.unacknowledged
        subflow.unacknowledged.clear()
        self._dispatch()

    def _free_subflow(self) -> Subflow | None:
        """Of the free ones, that with the least under way is the least likely to be held up."""
        free = (each for each in self._subflows[: self._width] if each.is_free)
        return min(free, key=lambda each: len(each.unacknowledged), default=None)

    def _dispatch(self) -> None:
        """Sends again what was lost, ahead of any new chunk, and wakes the writer."""
        while self._to_resend:
            if subflow := self._free_subflow():
                subflow.send(self._to_resend.popleft(), unsent_bytes=self.chunk_bytes)
            elif not self.is_in_use and self.control.backlog < MAX_CONTROL_BACKLOG_BYTES:
                self._resend_by_control()
            else:
                break
        self._has_changed.set()

    def _resend_by_control(self) -> None:
        number, data = self._to_resend.popleft()
        self._unacknowledged_bytes -= len(data)
        self.control.send_chunk(HEADER.pack(number, len(data)) + data)
