"""Frames into a real session, with streams opened by both sides."""

import contextlib

from peergrad.p2p import Stream
from peergrad.p2p._base._multistream import opening
from peergrad.p2p._bulk._chunks import HEADER
from peergrad.p2p._muxer._frames import ACK, FIN, RST, SYN, FrameType, Header
from peergrad.p2p._muxer._writer import SMALL_FRAME_BYTES
from peergrad.utils import PeergradError, TaskOwner
from tools.fuzz._target import Streamed
from tools.fuzz._wire import Wire, connect, data_frame, sealed

OUR_STREAM_ID = 2


async def echo(stream: Stream) -> None:
    """Waits for several bytes at once, so that some are decrypted in place."""
    with stream:
        while not await stream.at_end():
            if (data := await stream.read_exactly(8)).startswith(b"close"):
                return
            await stream.write(data)


async def converse(pieces: list[bytes]) -> None:
    """Has no result: what a handler gets done before a reset rightly depends on timing."""
    wire, tasks = Wire(), TaskOwner()

    def serve(_: object, stream: Stream) -> None:
        tasks.spawn(echo(stream))

    async def open_ours() -> None:
        with contextlib.suppress(PeergradError):
            if stream := await session.open_stream("/echo"):
                await echo(stream)

    session = connect(wire, serve, outbound=False)
    await wire.play(open_ours(), sealed(pieces))
    assert not session._streams, "a stream outlives its session"


ACCEPTANCE = data_frame(opening("/echo") + b"8 bytes.", ACK, OUR_STREAM_ID)
CHUNK = b"close it".ljust(SMALL_FRAME_BYTES + 1)
SEEDS = [
    data_frame(b"twice eight long", SYN) + data_frame(b"", FIN),
    data_frame(b"close it", SYN) + data_frame(b"more") + data_frame(b"", SYN | RST, 3),
    ACCEPTANCE + Header(FrameType.WINDOW_UPDATE, FIN, OUR_STREAM_ID, 1000).encode(),
    Header(FrameType.PING, SYN, 0, 7).encode() + Header(FrameType.PING, ACK, 0, 1).encode(),
    Header(FrameType.ANNOUNCEMENT, SYN, 1, len(CHUNK)).encode()
    + data_frame(b"the rest", FIN)
    + Header(FrameType.CHUNK, 0, 0, HEADER.size + len(CHUNK)).encode()
    + HEADER.pack(0, len(CHUNK))
    + CHUNK,
    Header(FrameType.HEAD_START, 0, 0, 1000).encode()
    + data_frame(b"8 bytes.", SYN)
    + Header(FrameType.HEAD_START, 0, 1, 0).encode(),
    ACCEPTANCE + Header(FrameType.GO_AWAY, 0, 0, 0).encode() + data_frame(b"", RST, OUR_STREAM_ID),
]

PARSERS = [Streamed(parse=converse, errors=(), seeds=SEEDS)]
