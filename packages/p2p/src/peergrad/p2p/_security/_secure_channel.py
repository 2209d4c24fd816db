"""Encrypts a socket's bytes as Noise messages, each behind its length.

This is the hot path. Bulk data is encrypted from the sender's memory straight into the outgoing
buffer, and decrypted from the socket's buffer straight into the memory of a waiting reader.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from peergrad.p2p._base._framing import ByteChannel
from peergrad.p2p._security._noise import MAX_PLAINTEXT_BYTES, TAG_BYTES, Cipher
from peergrad.p2p._transport._socket import Socket
from peergrad.utils import ProtocolError

_HANDSHAKE_LENGTH_BYTES = 2
# A body goes in about so many messages. On a slow link, each is then a sign of progress.
_MESSAGES_PER_BODY = 4
_MAX_SEND_BUFFERS = 4
# From this size on, a turn of the loop costs less than copying the messages that follow.
_WORTH_A_TURN_BYTES = 2**15


class PlaintextSink(Protocol):
    """Takes what a channel decrypts, if possible straight into its reader's memory."""

    def receive(self, data: bytes) -> None: ...

    def offer_space(self) -> memoryview:
        """Returns the memory where the next bytes belong, as far as that is known."""

    def filled_space(self, size: int) -> None: ...

    def expects_space(self) -> bool:
        """Tells whether the reader of the next bytes has been woken, and has yet to ask."""


class _SendBuffers(threading.local):
    """Reuses the outgoing buffers of a loop's connections, since new pages are slow to touch.

    A transport keeps what the kernel has not taken, so a buffer is free once its socket has no
    backlog. The last one used goes first, as it is still in the cache.
    """

    def __init__(self) -> None:
        self._buffers: list[tuple[memoryview, weakref.ref[Socket]]] = []

    def take(self, size: int, socket: Socket) -> memoryview:
        for index, (buffer, user) in enumerate(self._buffers):
            if len(buffer) >= size and not ((last := user()) and last.backlog):
                del self._buffers[index]
                break
        else:
            buffer = memoryview(bytearray(size))
        self._buffers.insert(0, (buffer, weakref.ref(socket)))
        del self._buffers[_MAX_SEND_BUFFERS:]
        return buffer


_send_buffers = _SendBuffers()


async def read_handshake_message(socket: Socket) -> bytes:
    length = await socket.read_exactly(_HANDSHAKE_LENGTH_BYTES)
    return await socket.read_exactly(int.from_bytes(length))


def send_handshake_message(socket: Socket, message: bytes) -> None:
    socket.send(len(message).to_bytes(_HANDSHAKE_LENGTH_BYTES) + message)


class SecureChannel(ByteChannel):
    """Like its socket, it is pulled from at first, and pushes after `attach`."""

    def __init__(self, socket: Socket, sending: Cipher, receiving: Cipher) -> None:
        self.socket = socket
        self._sending = sending
        self._receiving = receiving
        self._length = sending.suite.length
        self._max_plaintext_bytes = sending.suite.max_plaintext_bytes
        self._unread = b""
        self._gathered = bytearray()

    async def read_exactly(self, size: int) -> bytes:
        while len(self._unread) < size:
            length = self._read_length(await self.socket.read_exactly(self._length.size), 0)
            self._unread += self._receiving.decrypt(await self.socket.read_exactly(length))
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), MAX_PLAINTEXT_BYTES):
            self.send(data[start : start + MAX_PLAINTEXT_BYTES])
        self.flush()

    def attach(self, sink: PlaintextSink, on_lost: Callable[[str], None]) -> None:
        self.socket.attach(lambda data: self._decrypt_all(data, sink), on_lost)

    def send(self, head: bytes, body: memoryview | None = None) -> None:
        """Sends a short `head` and then `body`, which needs no copy.

        Heads with no body are gathered until the loop's next turn, so that all the frames of a
        small call share one Noise message and one system call.
        """
        if len(self._gathered) + len(head) > MAX_PLAINTEXT_BYTES:
            self.flush()
        if body is None:
            if not self._gathered:
                asyncio.get_running_loop().call_soon(self.socket.call_or_abort, self.flush)
            self._gathered += head
            return
        self._gathered += head
        parts = [memoryview(self._gathered)]
        self._gathered = bytearray()
        step = max(-(-len(body) // _MESSAGES_PER_BODY), MAX_PLAINTEXT_BYTES)
        step = min(step, self._max_plaintext_bytes)
        parts += [body[start : start + step] for start in range(0, len(body), step)]
        length, overhead = self._length, self._length.size + TAG_BYTES
        size = len(parts[0]) + len(body) + len(parts) * overhead
        output, end = _send_buffers.take(size, self.socket), 0
        for part in parts:
            length.pack_into(output, end, len(part) + TAG_BYTES)
            start, end = end + length.size, end + len(part) + overhead
            self._sending.encrypt_into(part, output[start:end])
        self.socket.send(output[:end])

    def flush(self) -> None:
        if self._gathered:
            gathered, self._gathered = self._gathered, bytearray()
            sealed = self._sending.encrypt(gathered)
            self.socket.send(self._length.pack(len(sealed)) + sealed)

    def finish(self, reason: str) -> None:
        """Closes the socket, after all that was sent."""
        self.flush()
        self.socket.finish(reason)

    def _read_length(self, data: bytes | memoryview, offset: int) -> int:
        length: int = self._length.unpack_from(data, offset)[0]
        if length > self._max_plaintext_bytes + TAG_BYTES:
            raise ProtocolError("a message is too long, or was altered on the way")
        return length

    def _decrypt_all(self, data: memoryview, sink: PlaintextSink) -> int:
        if self._unread:
            unread, self._unread = self._unread, b""
            sink.receive(unread)
        used = filled = 0
        space = sink.offer_space()
        while (start := used + self._length.size) <= len(data):
            end = start + self._read_length(data, used)
            if end > len(data):
                break
            size = end - start - TAG_BYTES
            if 0 < size <= len(space) - filled:
                self._receiving.decrypt_into(data[start:end], space[filled : filled + size])
                filled += size
            else:
                if filled:
                    sink.filled_space(filled)
                    filled = 0
                is_worth_a_turn = size >= _WORTH_A_TURN_BYTES and sink.expects_space()
                if is_worth_a_turn and self.socket.hold_for_a_turn():
                    break
                sink.receive(self._receiving.decrypt(data[start:end]))
                space = sink.offer_space()
            used = end
        if filled:
            sink.filled_space(filled)
        return used
