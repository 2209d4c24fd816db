"""Requests into the serving side of a call, and replies into the calling side."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from types import SimpleNamespace

from google.protobuf.wrappers_pb2 import StringValue

from peergrad.p2p import RemoteError, Service, UnsupportedProtocolError, rpc
from peergrad.p2p._base._framing import frame, split_varint
from peergrad.p2p._base._multistream import opening
from peergrad.p2p._connections._router import Router
from peergrad.p2p._muxer._frames import ACK, SYN
from peergrad.p2p._rpc._client import RemoteMethod
from peergrad.p2p._rpc._method import FAILURE, REPLY, Method
from peergrad.p2p._rpc._service import handler_for
from peergrad.p2p._wire_pb2 import Call, Failure
from peergrad.utils import ProtocolError, Runtime
from tools.fuzz._target import Streamed
from tools.fuzz._wire import LIMITS, THEM, Wire, as_stream, connect, sent_on_streams

PROTOCOL = "/echo/1"
OPENING = opening(PROTOCOL)
WORD = StringValue(value="word")


class Echo(Service, protocol=PROTOCOL):
    @rpc
    async def once(self, request: StringValue) -> StringValue:
        return request

    @rpc
    async def each(self, requests: AsyncIterator[StringValue]) -> AsyncIterator[StringValue]:
        async for request in requests:
            yield request


async def serve(pieces: list[bytes]) -> None:
    """Has no result: whether a call meets its own deadline rightly depends on timing."""
    wire, router = Wire(), Router(LIMITS.connections)
    router.add(PROTOCOL, handler_for(Echo(), LIMITS.rpc))
    connect(wire, router.route, outbound=False)
    await wire.deliver(as_stream([OPENING, *pieces], SYN))
    assert len(asyncio.all_tasks()) == 1, "the call outlives its request"
    await wire.hang_up()
    # The server turns any exception into a reply, so a bug would show only there.
    replies = sent_on_streams(wire).removeprefix(OPENING)
    while replies:
        size, replies = split_varint(replies)
        if replies.startswith(FAILURE):
            failure = Failure.FromString(replies[1:size])
            assert failure.kind in ("ProtocolError", "DeadlineError"), failure
        replies = replies[size:]


async def call(name: str, pieces: list[bytes]) -> list[str]:
    wire, method = Wire(), Method.of(name, getattr(Echo, name))
    session = connect(wire, lambda _, stream: stream.reset(), outbound=True)
    node = SimpleNamespace(
        open_stream=lambda _, protocol: session.open_stream(protocol), runtime=Runtime()
    )
    function = RemoteMethod(node, THEM.peer_id, PROTOCOL, method, None)

    async def requests() -> AsyncIterator[StringValue]:
        yield WORD

    async def replies() -> list[str]:
        if method.streams_replies:
            return [reply.value async for reply in function.as_function()(requests())]
        return [(await function.as_function()(WORD)).value]

    try:
        return await wire.play(replies(), as_stream(pieces, ACK))
    except RemoteError as error:
        return [error.kind]


REQUEST, ANSWER = frame(WORD.SerializeToString()), frame(REPLY + WORD.SerializeToString())
REFUSAL = frame(FAILURE + Failure(kind="KeyError", message="no").SerializeToString())
CALL_ERRORS = (ProtocolError, UnsupportedProtocolError)

PARSERS = [
    Streamed(
        parse=serve,
        errors=(),
        seeds=[
            frame(Call(method="once", timeout=5).SerializeToString()) + REQUEST,
            frame(Call(method="each").SerializeToString()) + REQUEST * 3,
        ],
    ),
    Streamed(
        parse=partial(call, "once"), errors=CALL_ERRORS, seeds=[OPENING + ANSWER, OPENING + REFUSAL]
    ),
    Streamed(
        parse=partial(call, "each"),
        errors=CALL_ERRORS,
        seeds=[OPENING + ANSWER * 3, OPENING + ANSWER + REFUSAL],
    ),
]
