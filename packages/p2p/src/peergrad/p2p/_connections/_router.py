"""Hands each inbound stream to the handler of its protocol."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from peergrad.p2p._base import _multistream
from peergrad.p2p._muxer._stream import Stream
from peergrad.utils import ClosedError, TaskOwner, UsageError, deadline

StreamHandler: TypeAlias = Callable[[Stream], Awaitable[None]]

NEGOTIATION_SECONDS = 30.0


@dataclass(frozen=True)
class _Route:
    protocol: str
    handler: StreamHandler
    running: dict[asyncio.Task[Any], None] = field(default_factory=dict)


class Router:
    def __init__(self) -> None:
        self._routes: dict[str, _Route] = {}
        self._by_opening: dict[bytes, _Route] = {}
        self._for_relay_only: list[str] = []
        self._tasks = TaskOwner()

    @property
    def protocols(self) -> tuple[str, ...]:
        return tuple(self._routes)

    def protocols_for(self, stream: Stream) -> Collection[str]:
        return self._for_relay_only if stream._connection.is_relay_only else self._routes

    def add(self, protocol: str, handler: StreamHandler, *, for_relay_only: bool = False) -> None:
        if _multistream.require_protocol(protocol) in self._routes:
            raise UsageError(f"this node already serves {protocol}; use another name or node")
        route = _Route(protocol, handler)
        self._routes[protocol] = self._by_opening[_multistream.opening(protocol)] = route
        if for_relay_only:
            self._for_relay_only.append(protocol)

    async def remove(self, protocol: str) -> None:
        if route := self._routes.pop(protocol, None):
            del self._by_opening[_multistream.opening(protocol)]
            if tasks := [task for task in route.running if task is not asyncio.current_task()]:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    def route(self, stream: Stream) -> None:
        if self._tasks.closed:
            stream.reset()
        else:
            self._tasks.spawn(self._serve(stream))

    async def close(self) -> None:
        await self._tasks.close()
        self._routes.clear()
        self._by_opening.clear()

    async def _serve(self, stream: Stream) -> None:
        task = asyncio.current_task()
        assert task is not None
        with stream:
            route = await self._negotiate(stream)
            stream._protocol = route.protocol
            route.running[task] = None
            try:
                await route.handler(stream)
            finally:
                del route.running[task]

    async def _negotiate(self, stream: Stream) -> _Route:
        # Nearly always, the whole proposal has come with the stream.
        opening = _multistream.opening_in(stream._buffer.peek())
        if opening in self._by_opening and not stream._connection.is_relay_only:
            await _multistream.answer(stream, await stream.read_exactly(len(opening)))
        else:
            async with deadline(NEGOTIATION_SECONDS, "no protocol was proposed in time"):
                protocol = await _multistream.accept(stream, self.protocols_for(stream))
            opening = _multistream.opening(protocol)
        if (route := self._by_opening.get(opening)) is None:
            raise ClosedError("the handler was removed while we were answering")
        return route
