"""Simulates TCP: ordered and reliable, with delay, bandwidth, loss and back-pressure.

A lost packet holds its segment up for a round trip. Loss also limits each connection's rate, as it
does on average under Reno or CUBIC (Mathis, Semke, Mahdavi and Ott, 1997).
"""

import asyncio
import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from enum import Enum, auto
from random import Random
from typing import Protocol, TypeAlias

from peergrad.p2p.testing._loop import Process

Port: TypeAlias = tuple[str, int]

# A host's connections take turns on its link, each for this much of the slower link's time, within
# these sizes.
SEGMENT_SECONDS = 0.02
PACKET_BYTES = 1460
MAX_SEGMENT_BYTES = 2**15
# The kernels at both ends would hold this much before the sender is slowed.
MAX_IN_FLIGHT_BYTES = 4 * 2**20


class LinkSettings(Protocol):
    """Names the attributes of a host that its link reads and counts in, as `Host` describes."""

    delay: float
    jitter: float
    loss: float
    bandwidth: float
    bytes_sent: int
    bytes_received: int


class Link:
    """Carries all the connections of one host, which share its bandwidth."""

    def __init__(self, settings: LinkSettings, process: Process, random: Random) -> None:
        self.settings = settings
        self.process = process
        self.endpoints: dict[Endpoint, None] = {}
        self._random = random
        self._blocked: set[Link] = set()
        self._uplink_free_at = self.downlink_free_at = 0.0

    def reaches(self, other: "Link") -> bool:
        return other not in self._blocked

    def block(self, other: "Link") -> None:
        self._blocked.add(other)

    def unblock_all(self) -> None:
        self._blocked.clear()

    def carry(self, size: int, target: "Link") -> tuple[float, float]:
        """Books both links for a segment. Returns when the next may leave, and when it arrives."""
        now, ours, theirs = asyncio.get_running_loop().time(), self.settings, target.settings
        ours.bytes_sent += size
        theirs.bytes_received += size
        self._uplink_free_at = max(now, self._uplink_free_at) + size / ours.bandwidth
        target.downlink_free_at = max(now, target.downlink_free_at) + size / theirs.bandwidth
        sent_at = max(self._uplink_free_at, target.downlink_free_at)
        jitter = self._random.uniform(0, ours.jitter + theirs.jitter)
        delay = ours.delay + theirs.delay
        arrival = sent_at + delay + jitter
        if loss := 1 - (1 - ours.loss) * (1 - theirs.loss):
            packets = size / PACKET_BYTES
            packets_per_round_trip = math.sqrt(1.5 / loss)
            sent_at = max(sent_at, now + packets / packets_per_round_trip * 2 * delay)
            if self._random.random() >= (1 - loss) ** math.ceil(packets):
                arrival += 2 * delay
        return sent_at, arrival

    def retry_deliveries(self) -> None:
        for endpoint in self.endpoints:
            endpoint.retry_delivery()

    def strand(self) -> None:
        """Makes every open connection go silent for good, as a change of address does."""
        for endpoint in self.endpoints:
            endpoint.is_stranded = endpoint.other.is_stranded = True

    @contextmanager
    def assuring_delivery(self) -> Iterator[None]:
        """Lets all that has been written arrive, though the block crashes or cuts off the host."""
        with ExitStack() as stack:
            for endpoint in self.endpoints:
                stack.enter_context(endpoint.assuring_delivery())
            yield


class Signal(Enum):
    """Travels in the place of a segment, to end a connection."""

    END = auto()
    RESET = auto()


class Endpoint(asyncio.Transport):
    """Acts as one end of a connection. What a blocked path holds back arrives once it heals."""

    other: "Endpoint"

    def __init__(
        self, link: Link, protocol: asyncio.BufferedProtocol, local: Port, peer: Port
    ) -> None:
        super().__init__({"sockname": local, "peername": peer})
        self.link = link
        self.is_stranded = False
        """It is True once nothing gets through, since one of the ends has changed its address."""
        self._protocol = protocol
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[bytes | Signal] = deque()
        self._unsent_bytes = self.in_flight_bytes = 0
        self._written_bytes = self._assured_bytes = 0
        self._transmitting = False
        self._travelling: deque[bytes | Signal] = deque()
        self._last_arrival = 0.0
        self._arrived: deque[bytes | Signal] = deque()
        self._high_water = 2**16
        self._writing_paused = self._reading_paused = self._closed = False

    def open(self) -> None:
        self.link.endpoints[self] = None
        self.link.process.new_context().run(self._protocol.connection_made, self)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._closed:
            return
        view = memoryview(data)
        bandwidth = min(self.link.settings.bandwidth, self.other.link.settings.bandwidth)
        size = int(min(max(SEGMENT_SECONDS * bandwidth, PACKET_BYTES), MAX_SEGMENT_BYTES))
        may_join = bandwidth < math.inf and self._assured_bytes < self._written_bytes
        last = self._unsent[-1] if self._unsent and may_join else None
        if isinstance(last, bytes) and len(last) + len(view) <= size:
            self._unsent[-1] = last + view  # Or each small write would wait for a turn of its own.
        else:
            self._unsent += (bytes(view[at : at + size]) for at in range(0, len(view), size))
        self._unsent_bytes += len(view)
        self._written_bytes += len(view)
        self.transmit()
        if not self._writing_paused and self._unsent_bytes > self._high_water:
            self._writing_paused = True
            self._protocol.pause_writing()

    def write_eof(self) -> None:
        self._unsent.append(Signal.END)
        self.transmit()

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
            self.transmit()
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

    def arrive(self, item: bytes | Signal) -> None:
        """Takes a segment from the other end."""
        self._arrived.append(item)
        self._deliver()

    def retry_delivery(self) -> None:
        self._loop.call_soon(self._deliver, context=Context())

    @contextmanager
    def assuring_delivery(self) -> Iterator[None]:
        """Lets what has been written arrive, though the block resets or blocks this connection."""
        before = self._assured_bytes
        if self.link.reaches(self.other.link):
            self._assured_bytes = self._written_bytes
        yield
        if not self._closed and self.link.reaches(self.other.link):
            self._assured_bytes = before

    @property
    def gets_through(self) -> bool:
        delivered = self._written_bytes - self._unsent_bytes - self.in_flight_bytes
        return delivered < self._assured_bytes or self.link.reaches(self.other.link)

    def transmit(self) -> None:
        """Puts the next segment on our host's uplink, if the last one has left."""
        if self._transmitting or not self._unsent:
            return
        size = _size(self._unsent[0])
        if size and self.in_flight_bytes >= MAX_IN_FLIGHT_BYTES:
            return
        self._travelling.append(self._unsent.popleft())
        self._unsent_bytes -= size
        self.in_flight_bytes += size
        self._transmitting = True
        sent_at, arrival = self.link.carry(size, self.other.link)
        self._last_arrival = max(self._last_arrival, arrival)
        # The network belongs to no process, so it goes on while a host is frozen.
        self._loop.call_at(sent_at, self._segment_left, context=Context())
        self._loop.call_at(self._last_arrival, self._segment_arrived, context=Context())

    def _segment_left(self) -> None:
        self._transmitting = False
        self.transmit()
        if self._writing_paused and self._unsent_bytes <= self._high_water // 4:
            self._writing_paused = False
            self.link.process.call_soon(self._resume_writing)

    def _resume_writing(self) -> None:
        if not self._closed and not self._writing_paused:
            self._protocol.resume_writing()

    def _segment_arrived(self) -> None:
        self.other.arrive(self._travelling.popleft())

    def _deliver(self) -> None:
        while self._arrived and not self.is_stranded and self.other.gets_through:
            if not self._closed and (self._reading_paused or self.link.process.frozen):
                return
            item = self._arrived.popleft()
            self.other.in_flight_bytes -= _size(item)
            self.other.transmit()
            if not self._closed:
                self.link.process.new_context().run(self._receive, item)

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
                self.other.in_flight_bytes += len(item) - size
            self._protocol.buffer_updated(size)

    def _lose(self, error: OSError | None) -> None:
        self._closed = True
        del self.link.endpoints[self]
        self.link.process.call_soon(lambda: self._protocol.connection_lost(error))


def _size(item: bytes | Signal) -> int:
    return 0 if isinstance(item, Signal) else len(item)
