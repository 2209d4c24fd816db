"""Makes remote calls.

Each call has its own stream: a `Call`, the requests, and the end of the data; then, or meanwhile,
the replies. Resetting the stream is how the handler hears of cancellation.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from google.protobuf.message import Message

from peergrad.p2p._base._errors import RemoteError
from peergrad.p2p._base._framing import as_text, frame, parse_protobuf
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._rpc._method import FAILURE, MAX_MESSAGE_BYTES, REPLY, Method
from peergrad.p2p._wire_pb2 import Call, Failure
from peergrad.utils import (
    ClosedError,
    DeadlineError,
    PeergradError,
    ProtocolError,
    Runtime,
    UsageError,
    WaitNotice,
    deadline,
)

logger = logging.getLogger("peergrad.p2p")


class StreamOpener(Protocol):
    """Names what a stub needs of a node."""

    @property
    def runtime(self) -> Runtime: ...

    async def open_stream(self, peer_id: PeerId, protocol: str) -> Stream: ...


@dataclass(frozen=True)
class RemoteMethod:
    """Stands for one method of one peer's service."""

    node: StreamOpener
    peer_id: PeerId
    protocol: str
    method: Method
    timeout: float | None

    def as_function(self) -> Callable[..., Any]:
        is_unary = not (self.method.streams_requests or self.method.streams_replies)
        streaming = self._replies if self.method.streams_replies else self._reply
        call = self._exchange if is_unary else streaming

        def function(*args: Any, **kwargs: Any) -> Any:
            # The method's author named the parameter, so any keyword is taken for it.
            if len(args) + len(kwargs) != 1:
                raise TypeError(f"{self.method.name}() takes exactly one request")
            return call(*args, *kwargs.values())

        return function

    async def _exchange(self, request: Any) -> Message:
        """Sends one request and reads one reply, which needs no second task."""
        data = self._header() + frame(self.method.encode(request, self.method.request_type))
        async with deadline(self.timeout, self._describe_lateness):
            with await self.node.open_stream(self.peer_id, self.protocol) as stream, self._notice():
                await _write(stream, data)
                stream.close_write()
                reply = await self._read_reply(stream)
                if reply is None or not await stream.at_end():
                    raise self._not_one_reply()
                return reply

    async def _reply(self, request: Any) -> Message:
        async with aclosing(self._replies(request)) as replies:
            with self._notice():
                first = await anext(replies, None)
                if first is None or await anext(replies, None) is not None:
                    raise self._not_one_reply()
            return first

    async def _replies(self, request: Any) -> AsyncGenerator[Message, None]:
        if not self.method.streams_requests:
            request = self.method.encode(request, self.method.request_type)
        elif not isinstance(request, AsyncIterable):
            raise UsageError(f"{self.method.name} needs an async iterator of requests")
        started_at = self.node.runtime.clock()

        # The deadline is entered afresh for each wait, since it must not span a `yield`.
        def time_left() -> AbstractAsyncContextManager[None]:
            if self.timeout is None:
                return deadline(None, "")
            seconds = self.timeout - (self.node.runtime.clock() - started_at)
            if seconds <= 0:
                raise DeadlineError(self._describe_lateness())
            return deadline(seconds, self._describe_lateness)

        async with time_left():
            stream = await self.node.open_stream(self.peer_id, self.protocol)
        sending = asyncio.create_task(self._send(stream, request))
        try:
            with stream:
                while True:
                    async with time_left():
                        reply = await self._read_reply(stream)
                    if reply is None:
                        return
                    yield reply
        except ClosedError:
            if sending.done() and not sending.cancelled() and (error := sending.result()):
                raise error from None
            raise
        finally:
            sending.cancel()

    async def _send(
        self, stream: Stream, request: bytes | AsyncIterable[Message]
    ) -> BaseException | None:
        """Returns the caller's own error, if there was one. The reader reports any other."""
        header = self._header()
        if isinstance(request, bytes):
            await _write(stream, header + frame(request))
        elif await _write(stream, header):
            try:
                async for message in request:
                    data = self.method.encode(message, self.method.request_type)
                    if not await _write(stream, frame(data)):
                        break
            except asyncio.CancelledError:  # It may come from the iterator, and not from the call.
                stream.reset()
                raise
            except BaseException as error:
                stream.reset()
                return error
        stream.close_write()
        return None

    def _notice(self) -> AbstractContextManager[None]:
        if self.timeout is not None:
            return nullcontext()
        return WaitNotice(logger, f"still waiting for {self.peer_id} to finish {self.method.name}")

    def _header(self) -> bytes:
        return frame(Call(method=self.method.name, timeout=self.timeout).SerializeToString())

    async def _read_reply(self, stream: Stream) -> Message | None:
        if await stream.at_end():
            return None
        data = await stream.read_message(max_bytes=MAX_MESSAGE_BYTES + len(REPLY))
        kind, payload = data[:1], data[1:]
        if kind == REPLY:
            return parse_protobuf(self.method.reply_type, payload)
        if kind != FAILURE:
            raise ProtocolError(f"{self.peer_id} sent a malformed reply to {self.method.name}")
        failure = parse_protobuf(Failure, payload)
        name, text = as_text(failure.kind), as_text(failure.message)
        raise RemoteError(f"{self.method.name} failed on {self.peer_id}: {name}: {text}", kind=name)

    def _not_one_reply(self) -> ProtocolError:
        return ProtocolError(f"{self.peer_id} did not give {self.method.name} one reply")

    def _describe_lateness(self) -> str:
        return f"{self.peer_id} did not finish {self.method.name} within {self.timeout:g} s"


async def _write(stream: Stream, data: bytes) -> bool:
    try:
        await stream.write(data)
    except PeergradError:
        return False
    return True
