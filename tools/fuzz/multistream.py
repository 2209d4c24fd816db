"""Both sides of multistream-select, and the router, whose fast path must agree with them."""

from peergrad.p2p import BrokenStreamError, Stream, UnsupportedProtocolError
from peergrad.p2p._base._framing import frame
from peergrad.p2p._base._multistream import accept, opening, propose
from peergrad.p2p._connections._router import Router
from peergrad.p2p._muxer._frames import SYN
from peergrad.utils import ProtocolError
from tools.fuzz._target import Streamed
from tools.fuzz._wire import LIMITS, Wire, as_stream, connect

# The last one's length takes two bytes, which the fast path cannot read.
PROTOCOLS = ["/a/1", "/b/1", "/long" * 30]
PROPOSALS = [*map(opening, PROTOCOLS), opening("/unknown") + frame(b"/b/1\n")]


async def listen(pieces: list[bytes]) -> tuple[str, bytes]:
    wire = Wire()
    return await wire.play(accept(wire.socket, PROTOCOLS), pieces), wire.sent


async def dial(pieces: list[bytes]) -> tuple[str, bytes]:
    wire = Wire()
    return await wire.play(propose(wire.socket, PROTOCOLS), pieces), wire.sent


async def route(pieces: list[bytes]) -> list[tuple[str, bytes]]:
    wire, router, served = Wire(), Router(LIMITS.connections), []
    for protocol in PROTOCOLS:

        async def serve(stream: Stream, protocol: str = protocol) -> None:
            data = b""
            while more := await stream.read():
                data += more
            served.append((protocol, data))

        router.add(protocol, serve)
    connect(wire, router.route, outbound=False)
    await wire.deliver(as_stream(pieces, SYN))
    await wire.hang_up()
    return served


PARSERS = [
    Streamed(parse=listen, errors=(ProtocolError, BrokenStreamError), seeds=PROPOSALS),
    Streamed(
        parse=dial,
        errors=(ProtocolError, BrokenStreamError, UnsupportedProtocolError),
        seeds=[opening("/a/1"), opening("na") + frame(b"/b/1\n")],
    ),
    Streamed(parse=route, errors=(), seeds=[proposal + b"data" for proposal in PROPOSALS]),
]
