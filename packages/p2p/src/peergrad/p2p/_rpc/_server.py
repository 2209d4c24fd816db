"""Serves remote calls. A handler is cancelled when its caller resets the stream or is lost."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass

from google.protobuf.message import Message

from peergrad.p2p._base._framing import parse_protobuf
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._muxer._yamux_stream import YamuxStream
from peergrad.p2p._rpc._method import FAILURE, MAX_MESSAGE_BYTES, REPLY, Method
from peergrad.p2p._wire_pb2 import Call, Failure
from peergrad.utils import ProtocolError, deadline

logger = logging.getLogger("peergrad.p2p")

MAX_HEADER_BYTES = 1024
MAX_FAILURE_CHARACTERS = 2000

current_caller: ContextVar[PeerId] = ContextVar("current_caller")


@dataclass(frozen=True, kw_only=True)
class RpcLimits:
    """Bounds how long the serving side waits for a caller."""

    header_seconds: float = 30.0
    """A caller must name its method within this time."""
    deadline_slack_seconds: float = 1.0
    """Our deadline comes after the caller's own, so that it always sees a `DeadlineError`."""


async def answer_call(
    service: object, methods: Mapping[str, Method], limits: RpcLimits, stream: YamuxStream
) -> None:
    task = asyncio.current_task()
    assert task is not None
    stream.on_broken = task.cancel
    current_caller.set(stream.peer_id)
    try:
        if (header := stream.take_message(MAX_HEADER_BYTES)) is None:
            async with deadline(limits.header_seconds, "the caller named no method in time"):
                header = await stream.read_message(max_bytes=MAX_HEADER_BYTES)
        call = parse_protobuf(Call, header)
        if stream.is_broken:
            return  # The caller gave up before we began.
        if (method := methods.get(call.method)) is None:
            raise ProtocolError(f"this service has no method {call.method!r}")
        async with deadline(_time_allowed(call, limits), "the caller's deadline has passed"):
            await _run(service, method, stream)
    except Exception as error:
        logger.debug("a call from %s failed", stream.peer_id, exc_info=True)
        text = str(error)[:MAX_FAILURE_CHARACTERS].encode(errors="replace").decode()
        failure = Failure(kind=type(error).__name__, message=text)
        await stream.write_message(FAILURE + failure.SerializeToString())
    finally:
        stream.on_broken = None


async def _run(service: object, method: Method, stream: Stream) -> None:
    async def read_request() -> Message:
        data = await stream.read_message(max_bytes=MAX_MESSAGE_BYTES)
        return parse_protobuf(method.request_type, data)

    async def read_requests() -> AsyncIterator[Message]:
        while not await stream.at_end():
            yield await read_request()

    async def send(reply: object) -> None:
        await stream.write_message(REPLY + method.encode(reply, method.reply_type))

    request = read_requests() if method.streams_requests else await read_request()
    result = getattr(service, method.name)(request)
    if method.streams_replies:
        async with aclosing(result) as replies:
            async for reply in replies:
                await send(reply)
    else:
        await send(await result)


def _time_allowed(call: Call, limits: RpcLimits) -> float | None:
    if not call.HasField("timeout"):
        return None
    if not math.isfinite(call.timeout):
        raise ProtocolError(f"a call cannot have a timeout of {call.timeout}")
    return call.timeout + limits.deadline_slack_seconds
