"""Hands each inbound stream to the handler of its protocol."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from peergrad.p2p import _multistream
from peergrad.p2p._stream import Stream
from peergrad.utils import TaskOwner, UsageError, deadline

StreamHandler: TypeAlias = Callable[[Stream], Awaitable[None]]

NEGOTIATION_SECONDS = 30.0


class Router:
    def __init__(self) -> None:
        self._routes: dict[str, tuple[StreamHandler, TaskOwner]] = {}
        self._negotiations = TaskOwner()
        self._closed = False

    @property
    def protocols(self) -> tuple[str, ...]:
        return tuple(self._routes)

    def add(self, protocol: str, handler: StreamHandler) -> None:
        if _multistream.require_protocol(protocol) in self._routes:
            raise UsageError(f"this node already serves {protocol}; use another name or node")
        self._routes[protocol] = handler, TaskOwner()

    async def remove(self, protocol: str) -> None:
        if route := self._routes.pop(protocol, None):
            await route[1].close()

    def route(self, stream: Stream) -> None:
        if self._closed:
            stream.reset()
        else:
            self._negotiations.spawn(self._negotiate(stream))

    async def close(self) -> None:
        self._closed = True
        await self._negotiations.close()
        for protocol in self.protocols:
            await self.remove(protocol)

    async def _negotiate(self, stream: Stream) -> None:
        try:
            async with deadline(NEGOTIATION_SECONDS, "no protocol was proposed in time"):
                protocol = await _multistream.accept(stream, self._routes)
        except BaseException:
            stream.reset()
            raise
        if (route := self._routes.get(protocol)) is None:
            stream.reset()  # The handler was removed while we were answering.
            return
        handler, tasks = route
        # A task that is cancelled before it starts never enters the `with` below.
        tasks.spawn(_handle(handler, stream)).add_done_callback(lambda _: stream.reset())


async def _handle(handler: StreamHandler, stream: Stream) -> None:
    with stream:
        await handler(stream)
