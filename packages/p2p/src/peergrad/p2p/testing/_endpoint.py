"""One simulated TCP connection: ordered and lossless, with delay, bandwidth and back-pressure."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from enum import Enum, auto
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from peergrad.p2p.testing._host import Host

Port: TypeAlias = tuple[str, int]

# The unit in which a host's connections take turns on its link: this much of the slower link's
# time, within these sizes.
SEGMENT_SECONDS = 0.02
MIN_SEGMENT_BYTES = 1460
MAX_SEGMENT_BYTES = 2**15
# What the kernels at both ends would hold before the sender is slowed.
MAX_IN_FLIGHT_BYTES = 4 * 2**20


class Signal(Enum):
    END = auto()
    RESET = auto()


class Endpoint(asyncio.Transport):
    """One end of a connection. What is sent while the path is blocked arrives once it heals."""

    other: "Endpoint"

    def __init__(
        self, host: "Host", protocol: asyncio.BufferedProtocol, local: Port, peer: Port
    ) -> None:
        super().__init__({"sockname": local, "peername": peer})
        self.host = host
        self.is_stranded = False
        """Whether nothing gets through any more, since one of the ends has changed its address."""
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[bytes | Signal] = deque()
        self._unsent_bytes = self._in_flight_bytes = 0
        self._written_bytes = self._assured_bytes = 0
        self._transmitting = False
        self._travelling: deque[bytes | Signal] = deque()
        self._last_arrival = 0.0
        self._arrived: deque[bytes | Signal] = deque()
        self._high_water = 2**16
        self._writing_paused = self._reading_paused = self._closed = False

    def open(self) -> None:
        self.host._endpoints[self] = None
        self.host._in_context(self._protocol.connection_made, self)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._closed:
            return
        view = memoryview(data)
        bandwidth = min(self.host.bandwidth, self.other.host.bandwidth)
        size = int(min(max(SEGMENT_SECONDS * bandwidth, MIN_SEGMENT_BYTES), MAX_SEGMENT_BYTES))
        for start in range(0, len(view), size):
            self._unsent.append(bytes(view[start : start + size]))
        self._unsent_bytes += len(view)
        self._written_bytes += len(view)
        self._transmit()
        if not self._writing_paused and self._unsent_bytes > self._high_water:
            self._writing_paused = True
            self._protocol.pause_writing()

    def write_eof(self) -> None:
        self._unsent.append(Signal.END)
        self._transmit()

    def close(self) -> None:
        if not self._closed:
            self.write_eof()
            self._lose(None)

    def abort(self) -> None:
        self.reset(None)

    def reset(self, error: OSError | None) -> None:
        if not self._closed:
            if self._assured_bytes < self._written_bytes:
                self._unsent.clear()
                self._unsent_bytes = 0
            self._unsent.append(Signal.RESET)
            self._transmit()
            self._lose(error)

    def is_closing(self) -> bool:
        return self._closed

    def get_write_buffer_size(self) -> int:
        return self._unsent_bytes

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._high_water = self._high_water if high is None else high

    def pause_reading(self) -> None:
        self._reading_paused = True

    def resume_reading(self) -> None:
        if self._reading_paused:
            self._reading_paused = False
            self.retry_delivery()

    def retry_delivery(self) -> None:
        self._loop.call_soon(self._deliver, context=Context())

    @contextmanager
    def assuring_delivery(self) -> Iterator[None]:
        """Lets what has been written arrive, though the block resets or blocks this connection."""
        before = self._assured_bytes
        if self.host._reaches(self.other.host):
            self._assured_bytes = self._written_bytes
        yield
        if not self._closed and self.host._reaches(self.other.host):
            self._assured_bytes = before

    @property
    def _gets_through(self) -> bool:
        delivered = self._written_bytes - self._unsent_bytes - self._in_flight_bytes
        return delivered < self._assured_bytes or self.host._reaches(self.other.host)

    def _transmit(self) -> None:
        """Puts the next segment on our host's uplink, if the last one has left."""
        if self._transmitting or not self._unsent:
            return
        size = _size(self._unsent[0])
        if size and self._in_flight_bytes >= MAX_IN_FLIGHT_BYTES:
            return
        self._travelling.append(self._unsent.popleft())
        self._unsent_bytes -= size
        self._in_flight_bytes += size
        self._transmitting = True
        sent_at, arrival = self.host._carry(size, self.other.host)
        self._last_arrival = max(self._last_arrival, arrival)
        # The network belongs to no process, so it goes on while a host is frozen.
        self._loop.call_at(sent_at, self._segment_left, context=Context())
        self._loop.call_at(self._last_arrival, self._segment_arrived, context=Context())

    def _segment_left(self) -> None:
        self._transmitting = False
        self._transmit()
        if self._writing_paused and self._unsent_bytes <= self._high_water // 4:
            self._writing_paused = False
            self.host._call_soon(self._resume_writing)

    def _resume_writing(self) -> None:
        if not self._closed and not self._writing_paused:
            self._protocol.resume_writing()

    def _segment_arrived(self) -> None:
        self.other._arrived.append(self._travelling.popleft())
        self.other._deliver()

    def _deliver(self) -> None:
        while self._arrived and not self.is_stranded and self.other._gets_through:
            if not self._closed and (self._reading_paused or self.host.frozen):
                return
            item = self._arrived.popleft()
            self.other._in_flight_bytes -= _size(item)
            self.other._transmit()
            if not self._closed:
                self.host._in_context(self._receive, item)

    def _receive(self, item: bytes | Signal) -> None:
        if item is Signal.RESET:
            self._lose(ConnectionResetError("connection reset by peer"))
        elif item is Signal.END:
            if not self._protocol.eof_received():
                self.close()
        else:
            space = memoryview(self._protocol.get_buffer(-1))
            size = min(len(space), len(item))
            space[:size] = item[:size]
            if size < len(item):
                self._arrived.appendleft(item[size:])
                self.other._in_flight_bytes += len(item) - size
            self._protocol.buffer_updated(size)

    def _lose(self, error: OSError | None) -> None:
        self._closed = True
        del self.host._endpoints[self]
        self.host._call_soon(lambda: self._protocol.connection_lost(error))


def _size(item: bytes | Signal) -> int:
    return 0 if isinstance(item, Signal) else len(item)
