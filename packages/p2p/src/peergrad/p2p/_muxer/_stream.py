"""Defines what a stream offers its users, whichever multiplexer carries it."""

from abc import abstractmethod
from typing import Self, TypeAlias

from peergrad.p2p._base._framing import ByteChannel, frame
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._writer import MIN_FRAME_BYTES

Bytes: TypeAlias = bytes | bytearray | memoryview

# This is the usual size of a frame of bulk data.
PIECE_BYTES = MIN_FRAME_BYTES
DEFAULT_MAX_MESSAGE_BYTES = 4 * 2**20


class Stream(ByteChannel):
    """Carries raw bytes to and from a peer. `AsyncNode.open_stream` or a handler gets one.

    Bytes that arrived before the peer reset it, or was lost, can still be read; after them, reads
    raise `BrokenStreamError`. A read or write that is cancelled part of the way through resets
    the stream. As a context manager, it is closed at the end, or reset if there was an exception.
    """

    @property
    @abstractmethod
    def peer_id(self) -> PeerId:
        """This is the peer at the other end, as the handshake proved it."""

    @property
    @abstractmethod
    def protocol(self) -> str:
        """This is the id of the protocol that is spoken on this stream."""

    @property
    @abstractmethod
    def is_outbound(self) -> bool:
        """Tells whether this node opened the stream."""

    @property
    @abstractmethod
    def bytes_received(self) -> int:
        """This much has arrived so far, read or not. It shows progress during a long read."""

    @abstractmethod
    def limit_window(self, max_bytes: int) -> None:
        """Keeps the window from growing past this, which bounds what can wait here unread.

        It starts at 256 KiB, never shrinks, and by default grows to 16 MiB. A head start that the
        peer takes comes on top.
        """

    @abstractmethod
    def widen_window(self, size: int) -> None:
        """Lets the peer send so many bytes at once, as far as the limits on windows allow.

        A window that grows by itself takes several round trips to fill a long path, or one whose
        queues are full.
        """

    @abstractmethod
    def take_head_start(self) -> None:
        """Lets a stream that we have just opened send up to 2 MiB more before it must wait.

        On a long path, the peer grants that much whenever such a stream of ours has ended. It
        saves the round trip that the peer's first wider window would take.
        """

    @abstractmethod
    async def at_end(self) -> bool:
        """Waits for a byte or for the peer to finish, and tells whether it has finished."""

    @abstractmethod
    async def read(self, max_bytes: int = PIECE_BYTES) -> bytes:
        """Returns at least one byte, or `b""` once the peer has finished."""

    @abstractmethod
    async def read_exactly(self, size: int) -> bytes:
        """Returns `size` bytes. If the peer finishes first, that is a `ProtocolError`."""

    @abstractmethod
    async def read_into(self, buffer: bytearray | memoryview) -> None:
        """Fills `buffer`. If the peer finishes first, that is a `ProtocolError`."""

    @abstractmethod
    async def read_message(self, *, max_bytes: int = DEFAULT_MAX_MESSAGE_BYTES) -> bytes:
        """Reads what one `write_message` sent. A longer one is refused before it is read."""

    @abstractmethod
    async def write(self, data: Bytes) -> None:
        """Sends all of `data`, waiting while the peer or the link is behind.

        The memory is free for other use once this returns.
        """

    async def write_message(self, message: bytes) -> None:
        """Sends `message` behind its length, as a varint."""
        await self.write(frame(message))

    @abstractmethod
    def close_write(self) -> None:
        """Tells the peer that we have finished writing. Reading goes on."""

    @abstractmethod
    def close(self) -> None:
        """Finishes writing and stops reading. What was written is still delivered."""

    @abstractmethod
    def reset(self) -> None:
        """Abandons the stream, so that the peer's reads and writes fail."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.reset()
