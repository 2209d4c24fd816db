"""Implements a stream as yamux frames: ordered, flow-controlled, and ended each way by itself.

A reader gets every byte that arrived before a failure, and then the error. A read or a write that
stops part of the way through resets the stream, so that neither end takes a part for the whole.
A stream holds its place in the session until both sides have finished, or either has reset it.
"""

import asyncio
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from peergrad.p2p._base import _multistream
from peergrad.p2p._base._errors import BrokenStreamError, UnsupportedProtocolError
from peergrad.p2p._base._framing import find_frame, read_frame
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._frames import ACK, FIN, INITIAL_WINDOW_BYTES, RST, SYN, FrameType, Header
from peergrad.p2p._muxer._head_start import HeadStart
from peergrad.p2p._muxer._limits import MuxerLimits
from peergrad.p2p._muxer._liveness import Pinger
from peergrad.p2p._muxer._receive_buffer import NO_SPACE, ReceiveBuffer, WindowBudget
from peergrad.p2p._muxer._stream import DEFAULT_MAX_MESSAGE_BYTES, PIECE_BYTES, Bytes, Stream
from peergrad.p2p._muxer._writer import FrameWriter
from peergrad.utils import (
    Clock,
    ClosedError,
    PeergradError,
    ProcessOwner,
    ProtocolError,
    UsageError,
    require_int,
)


@dataclass(frozen=True, kw_only=True)
class StreamContext:
    """Holds all that the streams of one session may use of it."""

    peer_id: PeerId
    writer: FrameWriter
    pinger: Pinger
    budget: WindowBudget
    head_start: HeadStart
    clock: Clock
    limits: MuxerLimits
    process: ProcessOwner
    on_released: Callable[[int], None]
    """It gets the id of a stream that will send and take no more frames."""


class YamuxStream(Stream):
    """Adds to `Stream` what its session, the router and remote calls need."""

    def __init__(self, context: StreamContext, stream_id: int, is_outbound: bool) -> None:
        self._context = context
        self._writer = context.writer
        self._id = stream_id
        self._is_outbound = is_outbound
        self._buffer = ReceiveBuffer(context.budget, context.clock, context.limits.max_window_bytes)
        self._first_flags = SYN if is_outbound else ACK
        self._send_window = INITIAL_WINDOW_BYTES
        self._write_lock = asyncio.Lock()
        self._window_opened = asyncio.Event()
        self._reader: asyncio.Future[None] | None = None
        self._linger_timer: asyncio.TimerHandle | None = None
        self._protocol = _multistream.PROTOCOL
        self._awaited_echo = b""
        self._sent_fin = self._received_fin = self._released = False
        self._error: PeergradError | None = None
        self.on_broken: Callable[[], object] | None = None
        """It is called when the stream fails, or is closed or reset by us."""

    @property
    def peer_id(self) -> PeerId:
        return self._context.peer_id

    @property
    def protocol(self) -> str:
        return self._protocol

    @property
    def is_outbound(self) -> bool:
        return self._is_outbound

    @property
    def bytes_received(self) -> int:
        return self._buffer.received

    def limit_window(self, max_bytes: int) -> None:
        max_bytes = require_int("max_bytes", max_bytes, minimum=1)
        self._buffer.max_window = min(max_bytes, self._context.limits.max_window_bytes)

    def widen_window(self, size: int) -> None:
        size = require_int("size", size, minimum=0)
        if self._released or self._received_fin:
            return
        if growth := self._buffer.widen(size):
            self._send(FrameType.WINDOW_UPDATE, length=growth)

    def take_head_start(self) -> None:
        self._context.process.require("stream")
        if not (self._released or self._sent_fin):
            self._send_window += self._context.head_start.claim(self._id)
            self._window_opened.set()

    async def at_end(self) -> bool:
        self._require_readable()
        while not self._buffer.buffered:
            if self._received_fin:
                return True
            await self._wait_for_peer()
        return False

    async def read(self, max_bytes: int = PIECE_BYTES) -> bytes:
        require_int("max_bytes", max_bytes, minimum=1)
        await self.at_end()
        return await self.read_exactly(min(max_bytes, self._buffer.buffered))

    async def read_exactly(self, size: int) -> bytes:
        self._require_readable()
        if 0 < size <= len(arrived := self._buffer.peek()):
            self._buffer.skip(size)
            self._send_credit()
            return bytes(arrived[:size])
        # It reads a piece at a time, so that a length which the peer only claims takes no memory.
        pieces = []
        with self._all_or_reset():
            while True:
                pieces.append(piece := bytearray(min(size, PIECE_BYTES)))
                await self.read_into(piece)
                if not (size := size - len(piece)):
                    return b"".join(pieces)

    async def read_into(self, buffer: bytearray | memoryview) -> None:
        space, received = _as_bytes(buffer), self._buffer
        if space.readonly:
            raise UsageError("read_into needs a writable buffer")
        self._require_readable()
        received.fill(space)
        try:
            self._send_credit()
            while received.space:
                if self._received_fin:
                    raise ProtocolError(f"{self.peer_id} ended its stream too early")
                await self._wait_for_peer()
        except asyncio.CancelledError:  # `_all_or_reset` would cost too much for each chunk.
            if len(received.space) < len(space):
                self.reset()
            raise
        finally:
            received.space = NO_SPACE

    async def read_message(self, *, max_bytes: int = DEFAULT_MAX_MESSAGE_BYTES) -> bytes:
        await self.at_end()
        if (message := self.take_message(max_bytes)) is not None:
            return message
        with self._all_or_reset():
            return await read_frame(self, max_bytes)

    async def write(self, data: Bytes) -> None:
        self._context.process.require("stream")
        whole = rest = _as_bytes(data)
        if self._can_send_now(len(whole)):
            self._send_data(whole)
            return
        async with self._write_lock:
            try:
                while rest:
                    window = self._send_window or await self._wait_for_window()
                    if not self._writer.is_clear:
                        await self._writer.wait_for_turn(min(len(rest), window))
                    size = min(len(rest), self._writer.frame_bytes, window)
                    self._send_data(rest[:size])
                    rest = rest[size:]
            except asyncio.CancelledError:
                if len(rest) < len(whole):
                    self.reset()
                raise

    def close_write(self) -> None:
        self._context.process.require("stream")
        if self._write_lock.locked():
            self.reset()  # The peer must not take half of a write for the whole.
        elif not self._sent_fin and not self._released:
            self._sent_fin = True
            self._send(FrameType.WINDOW_UPDATE, flags=FIN)
            if self._received_fin:
                self._release()

    def close(self) -> None:
        if not self._context.process.is_current():
            return
        self.close_write()
        if self._buffer.buffered:
            self.reset()  # The peer may be waiting for a window that will never open.
        if self._error is None and not self._released:
            # The stream counts against our limit until the peer has finished with it too.
            self._linger_timer = asyncio.get_running_loop().call_later(
                self._context.limits.linger_seconds,
                self._abort,
                ClosedError("the stream is closed"),
            )
        self._fail(ClosedError("the stream is closed"))

    def reset(self) -> None:
        if self._linger_timer is None and self._context.process.is_current():
            self._abort(ClosedError("the stream was reset, or a read or write on it was cancelled"))

    # These serve the router and remote calls.

    @property
    def is_broken(self) -> bool:
        return self._error is not None

    @property
    def bytes_buffered(self) -> int:
        """This much can be read without waiting."""
        return self._buffer.buffered

    def peek(self) -> memoryview:
        """Returns the start of what can be read without waiting, and leaves it unread."""
        return self._buffer.peek()

    def take_message(self, max_bytes: int) -> bytes | None:
        """Reads a message without waiting, if it has arrived whole and in one piece."""
        arrived = self._buffer.peek()
        if (bounds := find_frame(arrived, max_bytes)) is None:
            return None
        self._buffer.skip(bounds.stop)
        self._send_credit()
        return bytes(arrived[bounds])

    def accept(self, protocol: str) -> None:
        """Records the protocol that the peer has proposed, and we have agreed to."""
        assert not self._is_outbound
        self._protocol = protocol

    # These serve the session.

    @property
    def is_reader_waking(self) -> bool:
        return self._reader is not None and self._reader.done()

    def propose(self, protocol: str) -> None:
        """Opens the stream. The echo is checked as it arrives, so data may follow at once."""
        assert self._is_outbound
        self._protocol = protocol
        self._awaited_echo = opening = _multistream.opening(protocol)
        self._send_data(memoryview(opening))

    async def wait_until_accepted(self) -> None:
        while self._awaited_echo:
            if self._received_fin:
                raise ProtocolError(f"{self.peer_id} did not answer the proposal of a protocol")
            await self._wait_for_peer()

    def expect_data(self, size: int) -> None:
        """Checks that the peer may send a frame with a payload of `size` bytes."""
        if self._received_fin:
            raise ProtocolError("the peer wrote to a stream that it had finished")
        self._buffer.expect(size)

    def add_head_start(self, size: int) -> None:
        self._buffer.add_head_start(size)

    def offer_space(self) -> memoryview:
        """Returns the memory in which a reader awaits the next bytes, if one does."""
        return NO_SPACE if self._awaited_echo else self._buffer.space

    def filled_space(self, size: int) -> None:
        self._buffer.filled(size)
        self._on_progress()

    def receive_data(self, data: memoryview) -> None:
        if echo := self._awaited_echo[: len(data)]:
            if data[: len(echo)] != echo:
                refusal = f"{self.peer_id} does not serve {self._protocol}"
                self._abort(UnsupportedProtocolError(refusal))
                return
            self._awaited_echo, data = self._awaited_echo[len(echo) :], data[len(echo) :]
            self._buffer.discard(len(echo))
        if data and self._error is not None:
            self._abort(self._error)  # We have closed it, and the peer is still writing.
        else:
            self._buffer.put(data)
            self._on_progress()

    def receive_frame_end(self, header: Header) -> None:
        if header.type == FrameType.WINDOW_UPDATE and header.length:
            self._send_window += header.length
            self._window_opened.set()
        if header.flags & RST:
            self.break_off(BrokenStreamError(f"{self.peer_id} reset the stream"))
        elif header.flags & FIN:
            self._received_fin = True
            self._wake_reader()
            if self._sent_fin:
                self._release()

    def break_off(self, error: PeergradError) -> None:
        """Ends the stream without a word to the peer."""
        self._release()
        self._fail(error)

    def _on_progress(self) -> None:
        self._send_credit()
        if not self._buffer.space:
            self._wake_reader()

    def _abort(self, error: PeergradError) -> None:
        if not self._released:
            self._send(FrameType.WINDOW_UPDATE, flags=RST)
        self.break_off(error)

    def _fail(self, error: PeergradError) -> None:
        if self._error is None or isinstance(error, ClosedError):
            self._error = error
            if isinstance(error, ClosedError):
                self._buffer.clear()
            self._wake_reader()
            self._window_opened.set()
            if self.on_broken is not None:
                self.on_broken()

    def _release(self) -> None:
        if not self._released:
            self._released = True
            if self._linger_timer is not None:
                self._linger_timer.cancel()
            used = self._buffer.release()
            # Whoever opens a stream can widen its own window at once.
            if used and not self._is_outbound and self._context.pinger.is_path_long:
                self._context.head_start.grant(used)
            self._context.on_released(self._id)

    def _send(
        self, kind: int, *, flags: int = 0, length: int = 0, payload: memoryview | None = None
    ) -> None:
        flags, self._first_flags = flags | self._first_flags, 0
        self._writer.send(Header(kind, flags, self._id, length), payload)

    def _can_send_now(self, size: int) -> bool:
        fits = 0 < size <= self._send_window and not self._write_lock.locked()
        return fits and not self._writer.must_take_turns(size)

    def _send_data(self, data: memoryview) -> None:
        self._require_writable()
        self._send(FrameType.DATA, length=len(data), payload=data)
        self._send_window -= len(data)
        assert self._send_window >= 0

    def _send_credit(self) -> None:
        if self._released or self._received_fin:
            return
        if credit := self._buffer.take_credit(self._context.pinger.round_trip):
            self._send(FrameType.WINDOW_UPDATE, length=credit)
            self._context.pinger.measure()

    async def _wait_for_peer(self) -> None:
        self._raise_if_broken()
        self._reader = asyncio.get_running_loop().create_future()
        try:
            await self._reader
        finally:
            self._reader = None

    def _wake_reader(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def _wait_for_window(self) -> int:
        while True:
            self._require_writable()
            if self._send_window > 0:
                return self._send_window
            self._window_opened.clear()
            await self._window_opened.wait()

    @contextmanager
    def _all_or_reset(self) -> Iterator[None]:
        position = self._buffer.taken
        try:
            yield
        except asyncio.CancelledError:
            if self._buffer.taken != position:
                self.reset()
            raise

    def _require_readable(self) -> None:
        self._context.process.require("stream")
        if isinstance(self._error, ClosedError):
            self._raise_if_broken()
        if self._reader is not None:
            raise UsageError("another task is already reading from this stream")

    def _require_writable(self) -> None:
        self._raise_if_broken()
        if self._sent_fin:
            raise ClosedError("the stream is closed for writing")

    def _raise_if_broken(self) -> None:
        if self._error is not None:
            # A traceback on our own error, not a copy, would keep the callers' buffers alive.
            raise copy.copy(self._error)


def _as_bytes(data: Bytes) -> memoryview:
    try:
        view = memoryview(data)
        return view.cast("B") if view.nbytes else memoryview(bytearray())
    except TypeError:
        raise UsageError(f"a stream carries contiguous bytes, not {type(data).__name__}") from None
