"""The real stack over an in-memory transport, with the fuzzer as the peer."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from functools import partial
from random import Random
from typing import Any, TypeVar

from peergrad.p2p import Identity
from peergrad.p2p._admission._address_policy import AddressPolicy
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._muxer._frames import FIN, FrameDecoder, FrameType, Header
from peergrad.p2p._muxer._receive_buffer import WindowBudget
from peergrad.p2p._muxer._session import SessionContext, YamuxSession
from peergrad.p2p._muxer._yamux_stream import YamuxStream
from peergrad.p2p._node._limits import NodeLimits
from peergrad.p2p._security._noise import SUITES, Cipher
from peergrad.p2p._security._secure_channel import SecureChannel
from peergrad.p2p._transport._network import TcpNetwork
from peergrad.p2p._transport._socket import Socket
from peergrad.utils import Runtime

T = TypeVar("T")

US, THEM = Identity(random=Random(1)), Identity(random=Random(2))
STREAM_ID = 1
LIMITS = NodeLimits()


class Wire(asyncio.Transport):
    def __init__(self) -> None:
        super().__init__()
        self.sent = b""
        self._closed = False
        self.socket = Socket(on_connected=_ignore, on_gone=_ignore, limits=LIMITS.socket)
        self.socket.connection_made(self)

    async def play(self, reader: Coroutine[Any, Any, T], pieces: Iterable[bytes]) -> T:
        """Delivers `pieces` to `reader`, and hangs up, which must end it."""
        task = asyncio.create_task(reader)
        await self.deliver(pieces)
        await self.hang_up()
        assert task.done(), "the parser hangs"
        return task.result()

    async def deliver(self, pieces: Iterable[bytes]) -> None:
        await settle()
        for piece in pieces:
            while piece and not self._closed:
                space = self.socket.get_buffer(-1)
                size = min(len(space), len(piece))
                space[:size], piece = piece[:size], piece[size:]
                self.socket.buffer_updated(size)
            await settle()

    async def hang_up(self) -> None:
        self.socket.eof_received()
        await settle()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.sent += data

    def abort(self) -> None:
        if not self._closed:
            self._closed = True
            asyncio.get_running_loop().call_soon(self.socket.connection_lost, None)

    def is_closing(self) -> bool:
        return self._closed

    def get_write_buffer_size(self) -> int:
        return 0

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None: ...

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def write_eof(self) -> None: ...


async def settle() -> None:
    """Virtual time moves only once every task is waiting."""
    await asyncio.sleep(1e-6)


def secure_channel(wire: Wire) -> SecureChannel:
    return SecureChannel(wire.socket, _cipher(), _cipher())


def connect(
    wire: Wire, on_stream: Callable[[Connection, YamuxStream], None], *, outbound: bool
) -> YamuxSession:
    budget = WindowBudget(LIMITS.muxer.window_budget_bytes)
    context = SessionContext(
        clock=asyncio.get_running_loop().time, limits=LIMITS.muxer, budget=budget
    )
    session = YamuxSession(
        secure_channel(wire),
        THEM.peer_id,
        context,
        outbound=outbound,
        round_trip=0,
        bulk_limits=LIMITS.bulk,
    )
    connection = Connection(
        session=session,
        socket=wire.socket,
        peer_id=THEM.peer_id,
        address_policy=AddressPolicy(TcpNetwork(), Runtime()),
        outbound=outbound,
    )
    session.start(partial(on_stream, connection), on_closed=lambda: None)
    return session


def sealed(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Each piece as a Noise message, for `secure_channel`."""
    return (with_length(message) for message in map(_cipher().encrypt, pieces))


def with_length(message: bytes) -> bytes:
    return len(message).to_bytes(2) + message


def data_frame(payload: bytes, flags: int = 0, stream_id: int = STREAM_ID) -> bytes:
    return Header(FrameType.DATA, flags, stream_id, len(payload)).encode() + payload


def as_stream(pieces: Iterable[bytes], first_flags: int) -> Iterator[bytes]:
    """Each piece as a yamux frame of one stream, and then its end."""
    frames = [data_frame(piece, 0 if index else first_flags) for index, piece in enumerate(pieces)]
    return sealed([*frames, data_frame(b"", FIN)])


def sent_on_streams(wire: Wire) -> bytes:
    payloads, cipher, rest = _Payloads(), _cipher(), wire.sent
    decoder = FrameDecoder(payloads)
    while rest:
        end = 2 + int.from_bytes(rest[:2])
        decoder.feed(cipher.decrypt(rest[2:end]))
        rest = rest[end:]
    return bytes(payloads)


class _Payloads(bytearray):
    def frame_began(self, header: Header) -> None: ...

    def frame_data(self, header: Header, data: memoryview) -> None:
        self.extend(data)

    def frame_ended(self, header: Header) -> None: ...


def _cipher() -> Cipher:
    return Cipher(SUITES["/noise"], bytes(32))


def _ignore(_: object) -> None: ...
