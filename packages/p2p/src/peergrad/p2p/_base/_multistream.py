"""Speaks multistream-select: a dialler proposes protocols, and a listener echoes or says "na"."""

import contextlib
from collections.abc import Container, Sequence

from peergrad.p2p._base._errors import BrokenStreamError, UnsupportedProtocolError
from peergrad.p2p._base._framing import ByteChannel, frame, read_frame
from peergrad.utils import ProtocolError, UsageError

PROTOCOL = "/multistream/1.0.0"
# Other implementations have this limit too. It includes the closing newline.
MAX_LINE_BYTES = 1024
MAX_PROPOSALS = 16


def _line(text: str) -> bytes:
    return frame(text.encode() + b"\n")


_HEADER = _line(PROTOCOL)
_REFUSAL = "na"


def require_protocol(protocol: object) -> str:
    if (
        isinstance(protocol, str)
        and protocol.startswith("/")
        and protocol.isprintable()
        and len(protocol.encode()) < MAX_LINE_BYTES
    ):
        return protocol
    raise UsageError(
        f"a protocol id looks like '/name/1' and is under 1 KiB long, unlike {protocol!r:.80}"
    )


def opening(protocol: str) -> bytes:
    """Returns what a dialler sends to propose `protocol`, and a listener echoes to accept it."""
    return _HEADER + _line(protocol)


async def propose(channel: ByteChannel, protocols: Sequence[str]) -> str:
    """Returns the first of `protocols` that the listener accepts."""
    for index, protocol in enumerate(protocols):
        await channel.write(_line(protocol) if index else opening(protocol))
        if index == 0:
            await _read_header(channel)
        answer = await _read_line(channel)
        if answer == protocol:
            return protocol
        if answer != _REFUSAL:
            raise ProtocolError(f"the peer answered a proposal of {protocol} with {answer!r:.80}")
    raise UnsupportedProtocolError(f"the peer speaks none of {', '.join(protocols)}")


def opening_in(data: memoryview) -> bytes:
    """Returns the part of `data` that an `opening` would take, if its length is one byte."""
    start = len(_HEADER) + 1
    return bytes(data[: start + data[start - 1]]) if len(data) >= start else b""


async def answer(channel: ByteChannel, data: bytes) -> None:
    # A dialler that has sent its last words and gone is still heard out.
    with contextlib.suppress(BrokenStreamError):
        await channel.write(data)


async def accept(channel: ByteChannel, supported: Container[str]) -> str:
    """Returns the first proposal that is in `supported`."""
    await answer(channel, _HEADER)
    await _read_header(channel)
    for _ in range(MAX_PROPOSALS):
        protocol = await _read_line(channel)
        accepted = protocol in supported
        await answer(channel, _line(protocol if accepted else _REFUSAL))
        if accepted:
            return protocol
    raise ProtocolError(f"the peer made {MAX_PROPOSALS} proposals, and we support none")


async def _read_header(channel: ByteChannel) -> None:
    # The first byte alone exposes most other kinds of server, which may send little else.
    for part in (_HEADER[:1], _HEADER[1:]):
        if await channel.read_exactly(len(part)) != part:
            raise ProtocolError("what answers there is not a libp2p peer")


async def _read_line(channel: ByteChannel) -> str:
    line = await read_frame(channel, MAX_LINE_BYTES)
    if not line.endswith(b"\n"):
        raise ProtocolError("a multistream message lacks its newline")
    return line[:-1].decode(errors="replace")
