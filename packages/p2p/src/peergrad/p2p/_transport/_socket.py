"""Puts a receive buffer and write back-pressure over one asyncio transport."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self, cast

from peergrad.p2p._base._address import Address, socket_address
from peergrad.p2p._base._errors import BrokenStreamError
from peergrad.p2p._base._framing import ByteChannel
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._transport._descriptors import private_descriptors
from peergrad.p2p._transport._network import ask_for_bbr, limit_unsent, tune
from peergrad.utils import ProtocolError, ThreadOwner

logger = logging.getLogger("peergrad.p2p")

# The buffer doubles whenever a read fills it, so that only busy connections pay for a large one.
MIN_BUFFER_BYTES = 2**12
MAX_BUFFER_BYTES = 2**19
# This much may wait ahead of a heartbeat in our buffer, and at first again in the kernel's.
UNSENT_BYTES = 2**17


@dataclass(frozen=True, kw_only=True)
class SocketLimits:
    """Bounds what one socket may hold, and how long it may take to close."""

    max_unclaimed_bytes: int = 2**17
    """Reading pauses here until the bytes are taken. No message of the handshake is longer."""
    max_backlog_bytes: int = 2**24
    """Replies to pings skip back-pressure, so a peer that never reads must be cut off."""
    linger_seconds: float = 2.0
    """A closing socket is given up once it has sent nothing for this long."""
    max_lingers: int = 10
    """It is also given up after so many such waits, however much it sends."""


class Socket(asyncio.BufferedProtocol, ByteChannel):
    """The handshake pulls bytes with `read_exactly`. After `attach`, they are pushed."""

    def __init__(
        self,
        limits: SocketLimits,
        *,
        on_connected: Callable[["Socket"], None],
        on_gone: Callable[["Socket"], None],
    ) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
        self._on_connected = on_connected
        self._on_gone = on_gone
        self._transport: asyncio.Transport | None = None
        self._buffer = memoryview(bytearray(MIN_BUFFER_BYTES))
        self._start = self._end = 0
        self._was_filled = self._is_held = False
        self._consume: Callable[[memoryview], int] | None = None
        self._on_lost: Callable[[str], None] | None = None
        self._on_drained: Callable[[], None] | None = None
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._failure: str | None = None
        self._linger_timer: asyncio.TimerHandle | None = None
        self.remote_address: Address | None = None
        self.local_address: Address | None = None
        self.relay_limit: str | None = None
        """If it is a circuit that its relay will cut, this says when."""
        self.bytes_received = 0
        self.bytes_sent = 0

    def attach(self, consume: Callable[[memoryview], int], on_lost: Callable[[str], None]) -> None:
        """Has `consume` get all unclaimed bytes, and say how many it has used."""
        assert self._owner.is_current()
        self._consume = consume
        self._push()
        if self._failure is not None:
            on_lost(self._failure)
        else:
            self._on_lost = on_lost
            self._resume_reading()

    def hold_for_a_turn(self) -> bool:
        """Tells `consume` whether it may leave the rest until the woken tasks have run."""
        if self._transport is None or self._is_held:
            return False
        self._is_held = True
        self._transport.pause_reading()
        asyncio.get_running_loop().call_soon(self.call_or_abort, self._end_hold)
        return True

    async def read_exactly(self, size: int) -> bytes:
        while self._end - self._start < size:
            if self._failure is not None:
                raise BrokenStreamError(self._failure)
            self._resume_reading()
            self._readable.clear()
            await self._readable.wait()
        self._start += size
        return bytes(self._buffer[self._start - size : self._start])

    async def wait_for_greeting(self) -> None:
        """Returns once the peer has sent something, or has gone."""
        await self._readable.wait()

    @property
    def is_finishing(self) -> bool:
        return self._linger_timer is not None

    @property
    def relay(self) -> PeerId | None:
        """This is the peer through which it runs, if it is a circuit."""
        return self.remote_address.relay if self.remote_address else None

    async def write(self, data: bytes) -> None:
        self.send(data)

    def send(self, data: bytes | bytearray | memoryview) -> None:
        """Queues `data`, which must not change while there is a `backlog`. A failure drops it."""
        if self._failure is not None or self._transport is None or self._transport.is_closing():
            return
        if not self._writable.is_set() and self.backlog > self._limits.max_backlog_bytes:
            self.abort("the peer does not read what it asks for")
            return
        self.bytes_sent += len(data)
        self._transport.write(data)

    @property
    def backlog(self) -> int:
        return self._transport.get_write_buffer_size() if self._transport else 0

    def limit_unsent(self, size: int) -> None:
        """Sets what may wait in the kernel."""
        transport = self._transport
        if transport and not transport.is_closing() and (raw := transport.get_extra_info("socket")):
            limit_unsent(raw, size)

    def report_drains(self, on_drained: Callable[[], None]) -> None:
        """Has `on_drained` called whenever a `backlog` has gone."""
        self._on_drained = on_drained
        if self._transport is not None and not self._transport.is_closing():
            self._transport.set_write_buffer_limits(high=0)

    async def wait_writable(self) -> None:
        await self._writable.wait()

    def finish(self, reason: str) -> None:
        """Sends what is queued, then the end of the data. The peer's close completes ours.

        Closing outright, with bytes still coming in, would make the kernel drop what is unsent.
        """
        if self._failure is None and self._transport and not self._transport.is_closing():
            with contextlib.suppress(OSError):
                self._transport.write_eof()
            self._linger(self._limits.max_lingers, math.inf)
        self._fail(reason)

    def abort(self, reason: str) -> None:
        try:
            self._fail(reason)
        finally:
            if self._transport is not None:
                self._transport.abort()

    @contextlib.contextmanager
    def dialling(self) -> Iterator[Self]:
        """Aborts the socket if the block fails, since it may be connected by then, or later."""
        try:
            yield self
        except BaseException:
            self.abort("the dial failed")
            raise

    def call_or_abort(self, callback: Callable[[], None]) -> None:
        """Runs a callback that the connection needs. The loop would only log its failure."""
        try:
            callback()
        except BaseException as error:
            logger.exception("dropping the connection with %s", self.remote_address)
            self.abort(f"this node failed with {error!r}")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert self._owner.is_current()
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=UNSENT_BYTES)
        if peer := transport.get_extra_info("peername"):
            self.remote_address = socket_address(*peer[:2])
        if local := transport.get_extra_info("sockname"):
            self.local_address = socket_address(*local[:2])
        if raw := transport.get_extra_info("socket"):
            private_descriptors.add([raw.fileno()])
            tune(raw)
            if self.remote_address and not self.remote_address.is_loopback:
                ask_for_bbr(raw)
        self.limit_unsent(UNSENT_BYTES)
        if self._failure is not None:
            self._transport.abort()
        else:
            self._on_connected(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        size, held = len(self._buffer), self._buffer[self._start : self._end]
        grow = self._was_filled and size < MAX_BUFFER_BYTES
        if grow or not held or size - self._end < size // 4:
            if grow:
                self._buffer = memoryview(bytearray(2 * size))
            self._buffer[: len(held)] = held
            self._start, self._end, self._was_filled = 0, len(held), False
        return self._buffer[self._end :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._failure is not None:
            return
        self._end += nbytes
        self._was_filled = self._end == len(self._buffer)
        self.bytes_received += nbytes
        if self._consume is not None:
            self._push()
            return
        self._readable.set()
        if self._end - self._start >= self._limits.max_unclaimed_bytes and self._transport:
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        self._push_what_is_held()
        self.abort(self._with_limit("the peer closed the connection"))
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.call_or_abort(self._push_what_is_held)
        if self._linger_timer is not None:
            self._linger_timer.cancel()
        try:
            reason = f"the connection was lost ({exc})" if exc else "the connection was closed"
            self._fail(self._with_limit(reason))
        finally:
            if self._consume is not None:  # Before `attach`, the handshake may still read from it.
                # A dead connection's objects refer to each other, and wait for the collector.
                self._buffer = memoryview(bytearray())
            self._on_gone(self)

    def pause_writing(self) -> None:
        if self._failure is None:
            self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
        if self._on_drained is not None:
            self.call_or_abort(self._on_drained)

    def _with_limit(self, reason: str) -> str:
        limit = self.relay_limit
        return f"{reason}; its relay ends each circuit after {limit}" if limit else reason

    def _linger(self, times_left: int, last_backlog: float) -> None:
        if times_left and self.backlog < last_backlog:
            self._linger_timer = asyncio.get_running_loop().call_later(
                self._limits.linger_seconds, self._linger, times_left - 1, self.backlog
            )
        else:
            self.abort("the peer did not close its side")

    def _push(self) -> None:
        assert self._consume is not None
        try:
            self._start += self._consume(self._buffer[self._start : self._end])
            assert self._start <= self._end
        except ProtocolError as error:
            logger.info("dropping the connection with %s: %s", self.remote_address, error)
            self.abort(str(error))

    def _push_what_is_held(self) -> None:
        if self._is_held and self._failure is None:
            self._push()

    def _end_hold(self) -> None:
        self._is_held = False
        try:
            if self._failure is None:
                self._push()
        finally:
            self._resume_reading()

    def _resume_reading(self) -> None:
        if self._transport and not self._transport.is_closing() and not self._is_held:
            self._transport.resume_reading()

    def _fail(self, reason: str) -> None:
        if self._failure is None:
            self._failure = reason
            self._readable.set()
            self._writable.set()
            if self._on_lost is not None:
                self._on_lost(reason)
