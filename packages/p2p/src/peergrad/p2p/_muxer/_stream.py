"""One ordered, flow-controlled flow of bytes each way, among the many on a connection."""

import asyncio
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self, TypeAlias

from peergrad.p2p._base import _multistream
from peergrad.p2p._base._errors import BrokenStreamError, UnsupportedProtocolError
from peergrad.p2p._base._framing import ByteChannel, find_frame, frame, read_frame
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._frames import ACK, FIN, INITIAL_WINDOW_BYTES, RST, SYN, FrameType, Header
from peergrad.p2p._muxer._receive_buffer import MAX_WINDOW_BYTES, NO_SPACE, ReceiveBuffer
from peergrad.p2p._muxer._writer import MIN_FRAME_MESSAGES
from peergrad.p2p._security._noise import MAX_PLAINTEXT_BYTES
from peergrad.utils import ClosedError, PeergradError, ProtocolError, UsageError, require_int

if TYPE_CHECKING:
    from peergrad.p2p._connections._connection import Connection

Bytes: TypeAlias = bytes | bytearray | memoryview

# The usual frame of bulk data.
PIECE_BYTES = MIN_FRAME_MESSAGES * MAX_PLAINTEXT_BYTES
DEFAULT_MAX_MESSAGE_BYTES = 4 * 2**20
LINGER_SECONDS = 60.0


class Stream(ByteChannel):
    """A raw stream to a peer, from `AsyncNode.open_stream` or passed to a handler.

    Bytes that arrived before the peer reset it, or was lost, can still be read; after them, reads
    raise `BrokenStreamError`. A read or write that is cancelled part of the way through resets
    the stream. As a context manager, it is closed at the end, or reset if there was an exception.
    """

    def __init__(self, connection: "Connection", stream_id: int, inbox: ReceiveBuffer) -> None:
        self._connection = connection
        self._id = stream_id
        self._buffer = inbox
        self._first_flags = SYN if connection.is_ours(stream_id) else ACK
        self._send_window = INITIAL_WINDOW_BYTES
        self._write_lock = asyncio.Lock()
        self._window_opened = asyncio.Event()
        self._reader: asyncio.Future[None] | None = None
        self._linger_timer: asyncio.TimerHandle | None = None
        self._protocol = _multistream.PROTOCOL
        self._awaited_echo = b""
        self._sent_fin = self._received_fin = self._released = False
        self._error: PeergradError | None = None
        self._on_broken: Callable[[], object] | None = None

    @property
    def peer_id(self) -> PeerId:
        """The peer at the other end, as the handshake proved it."""
        return self._connection.peer_id

    @property
    def protocol(self) -> str:
        """The id of the protocol that is spoken on this stream."""
        return self._protocol

    @property
    def bytes_received(self) -> int:
        """How much has arrived so far, read or not. It shows progress during a long read."""
        return self._buffer.received

    def limit_window(self, max_bytes: int) -> None:
        """Keeps the window from growing past this, which bounds what can wait here unread.

        It starts at 256 KiB, never shrinks, and by default grows to 16 MiB.
        """
        self._buffer.max_window = min(
            require_int("max_bytes", max_bytes, minimum=1), MAX_WINDOW_BYTES
        )

    async def at_end(self) -> bool:
        """Waits for a byte or for the peer to finish, and tells whether it has finished."""
        self._require_readable()
        while not self._buffer.buffered:
            if self._received_fin:
                return True
            await self._wait_for_peer()
        return False

    async def read(self, max_bytes: int = PIECE_BYTES) -> bytes:
        """Returns at least one byte, or `b""` once the peer has finished."""
        require_int("max_bytes", max_bytes, minimum=1)
        await self.at_end()
        return await self.read_exactly(min(max_bytes, self._buffer.buffered))

    async def read_exactly(self, size: int) -> bytes:
        """Returns `size` bytes. If the peer finishes first, that is a `ProtocolError`."""
        self._require_readable()
        if 0 < size <= len(arrived := self._buffer.peek()):
            self._buffer.skip(size)
            self._send_credit()
            return bytes(arrived[:size])
        # A piece at a time, so that a length which the peer only claims takes no memory.
        pieces = []
        with self._all_or_reset():
            while True:
                pieces.append(piece := bytearray(min(size, PIECE_BYTES)))
                await self.read_into(piece)
                if not (size := size - len(piece)):
                    return b"".join(pieces)

    async def read_into(self, buffer: bytearray | memoryview) -> None:
        """Fills `buffer`. If the peer finishes first, that is a `ProtocolError`."""
        space, inbox = _as_bytes(buffer), self._buffer
        if space.readonly:
            raise UsageError("read_into needs a writable buffer")
        self._require_readable()
        inbox.fill(space)
        try:
            self._send_credit()
            while inbox.space:
                if self._received_fin:
                    raise ProtocolError(f"{self.peer_id} ended its stream too early")
                await self._wait_for_peer()
        except asyncio.CancelledError:  # As `_all_or_reset`, which costs too much for each chunk.
            if len(inbox.space) < len(space):
                self.reset()
            raise
        finally:
            inbox.space = NO_SPACE

    async def read_message(self, *, max_bytes: int = DEFAULT_MAX_MESSAGE_BYTES) -> bytes:
        """Reads what one `write_message` sent. A longer one is refused before it is read."""
        await self.at_end()
        if (message := self._take_message(max_bytes)) is not None:
            return message
        with self._all_or_reset():
            return await read_frame(self, max_bytes)

    async def write(self, data: Bytes) -> None:
        """Sends all of `data`, waiting while the peer or the link is behind.

        The memory is free for other use once this returns.
        """
        whole = rest = _as_bytes(data)
        if self._can_send_now(len(whole)):
            self._send_data(whole)
            return
        async with self._write_lock:
            try:
                while rest:
                    window = self._send_window or await self._wait_for_window()
                    size = min(len(rest), self._connection.burst.frame_bytes, window)
                    if not self._connection.is_clear:
                        await self._connection.wait_for_turn(size)
                    self._send_data(rest[:size])
                    rest = rest[size:]
            except asyncio.CancelledError:
                if len(rest) < len(whole):
                    self.reset()
                raise

    async def write_message(self, message: bytes) -> None:
        """Sends `message` behind its length, as a varint."""
        await self.write(frame(message))

    def close_write(self) -> None:
        """Tells the peer that we have finished writing. Reading goes on."""
        if self._write_lock.locked():
            self.reset()  # The peer must not take half of a write for the whole.
        elif not self._sent_fin and not self._released:
            self._sent_fin = True
            self._send(FrameType.WINDOW_UPDATE, flags=FIN)
            if self._received_fin:
                self._release()

    def close(self) -> None:
        """Finishes writing and stops reading. What was written is still delivered."""
        self.close_write()
        if self._buffer.buffered:
            self.reset()  # The peer may be waiting for a window that will never open.
        if self._error is None and not self._released:
            # The stream counts against our limit until the peer has finished with it too.
            self._linger_timer = asyncio.get_running_loop().call_later(
                LINGER_SECONDS, self._abort, ClosedError("the stream is closed")
            )
        self._fail(ClosedError("the stream is closed"))

    def reset(self) -> None:
        """Abandons the stream, so that the peer's reads and writes fail."""
        if self._linger_timer is None:
            self._abort(ClosedError("the stream was reset, or a read or write on it was cancelled"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.reset()

    # What follows is for the connection and the rest of this package.

    @property
    def _is_waking(self) -> bool:
        return self._reader is not None and self._reader.done()

    def _propose(self, protocol: str) -> None:
        """Opens the stream. The echo is checked as it arrives, so data may follow at once."""
        self._protocol = protocol
        self._awaited_echo = opening = _multistream.opening(protocol)
        self._send_data(memoryview(opening))

    async def _wait_until_accepted(self) -> None:
        while self._awaited_echo:
            if self._received_fin:
                raise ProtocolError(f"{self.peer_id} did not answer the proposal of a protocol")
            await self._wait_for_peer()

    def _take_message(self, max_bytes: int) -> bytes | None:
        """The quick way to read a message, if it has arrived whole and in one piece."""
        arrived = self._buffer.peek()
        if (bounds := find_frame(arrived, max_bytes)) is None:
            return None
        self._buffer.skip(bounds.stop)
        self._send_credit()
        return bytes(arrived[bounds])

    def _on_data(self, data: memoryview) -> None:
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

    def _on_progress(self) -> None:
        self._send_credit()
        if not self._buffer.space:
            self._wake_reader()

    def _on_frame_end(self, header: Header) -> None:
        if header.type == FrameType.WINDOW_UPDATE and header.length:
            self._send_window += header.length
            self._window_opened.set()
        if header.flags & RST:
            self._break(BrokenStreamError(f"{self.peer_id} reset the stream"))
        elif header.flags & FIN:
            self._received_fin = True
            self._wake_reader()
            if self._sent_fin:
                self._release()

    def _abort(self, error: PeergradError) -> None:
        if not self._released:
            self._send(FrameType.WINDOW_UPDATE, flags=RST)
        self._break(error)

    def _break(self, error: PeergradError) -> None:
        self._release()
        self._fail(error)

    def _fail(self, error: PeergradError) -> None:
        if self._error is None or isinstance(error, ClosedError):
            self._error = error
            if isinstance(error, ClosedError):
                self._buffer.clear()
            self._wake_reader()
            self._window_opened.set()
            if self._on_broken is not None:
                self._on_broken()

    def _release(self) -> None:
        if not self._released:
            self._released = True
            if self._linger_timer is not None:
                self._linger_timer.cancel()
            self._buffer.release()
            self._connection.forget(self._id)

    def _send(
        self, kind: int, *, flags: int = 0, length: int = 0, payload: memoryview | None = None
    ) -> None:
        flags, self._first_flags = flags | self._first_flags, 0
        self._connection.send(Header(kind, flags, self._id, length), payload)

    def _can_send_now(self, size: int) -> bool:
        fits = 0 < size <= self._send_window and not self._write_lock.locked()
        return fits and not self._connection.must_take_turns(size)

    def _send_data(self, data: memoryview) -> None:
        self._require_writable()
        self._send(FrameType.DATA, length=len(data), payload=data)
        self._send_window -= len(data)

    def _send_credit(self) -> None:
        if self._released or self._received_fin:
            return
        if credit := self._buffer.take_credit(self._connection.round_trip):
            self._send(FrameType.WINDOW_UPDATE, length=credit)
            self._connection.measure_round_trip()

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
            # A copy, since a traceback on our own would keep the callers' buffers alive.
            raise copy.copy(self._error)


def _as_bytes(data: Bytes) -> memoryview:
    try:
        view = memoryview(data)
        return view.cast("B") if view.nbytes else memoryview(bytearray())
    except TypeError:
        raise UsageError(f"a stream carries contiguous bytes, not {type(data).__name__}") from None
