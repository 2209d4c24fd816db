"""Hands each inbound stream to the handler of its protocol."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from peergrad.p2p._base import _multistream
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._limits import ConnectionLimits
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._muxer._yamux_stream import YamuxStream
from peergrad.utils import (
    ClosedError,
    TaskOwner,
    ThreadOwner,
    UsageError,
    deadline,
    wait_for_cancelled,
)

StreamHandler: TypeAlias = Callable[[Stream], Awaitable[None]]
ConnectionHandler: TypeAlias = Callable[[YamuxStream, Connection], Awaitable[None]]
"""It also gets the connection that the stream came over."""


@dataclass(frozen=True)
class _Route:
    """Holds one protocol's handler, and the tasks in which that is running."""

    protocol: str
    handler: ConnectionHandler
    running: dict[asyncio.Task[Any], None] = field(default_factory=dict)


class Router:
    """Agrees on a protocol for each stream that a peer opens, and runs its handler in a task."""

    def __init__(self, limits: ConnectionLimits) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
        self._routes: dict[str, _Route] = {}
        self._by_opening: dict[bytes, _Route] = {}
        self._for_relay_only: list[str] = []
        self._tasks = TaskOwner("node's handlers")

    @property
    def protocols(self) -> tuple[str, ...]:
        return tuple(self._routes)

    def protocols_for(self, connection: Connection) -> Collection[str]:
        return self._for_relay_only if connection.is_relay_only else self._routes

    def add(
        self,
        protocol: str,
        handler: Callable[[YamuxStream], Awaitable[None]],
        *,
        for_relay_only: bool = False,
    ) -> None:
        """Serves `protocol`, and with `for_relay_only` also to a relay that we do not admit."""
        self.add_with_connection(
            protocol, lambda stream, _: handler(stream), for_relay_only=for_relay_only
        )

    def add_with_connection(
        self, protocol: str, handler: ConnectionHandler, *, for_relay_only: bool = False
    ) -> None:
        if _multistream.require_protocol(protocol) in self._routes:
            raise UsageError(f"this node already serves {protocol}; use another name or node")
        route = _Route(protocol, handler)
        self._routes[protocol] = self._by_opening[_multistream.opening(protocol)] = route
        if for_relay_only:
            self._for_relay_only.append(protocol)

    async def remove(self, protocol: str) -> None:
        assert self._owner.is_current()
        if route := self._routes.pop(protocol, None):
            del self._by_opening[_multistream.opening(protocol)]
            tasks = [task for task in route.running if task is not asyncio.current_task()]
            for task in tasks:
                task.cancel()
            await wait_for_cancelled(tasks, f"removing the handler of {protocol}")

    def route(self, connection: Connection, stream: YamuxStream) -> None:
        assert self._owner.is_current()
        if self._tasks.closed:
            stream.reset()
        else:
            self._tasks.spawn(self._serve(connection, stream))

    async def close(self) -> None:
        await self._tasks.close()
        self._routes.clear()
        self._by_opening.clear()

    async def _serve(self, connection: Connection, stream: YamuxStream) -> None:
        task = asyncio.current_task()
        assert task is not None
        with stream:
            route = await self._negotiate(connection, stream)
            stream.accept(route.protocol)
            route.running[task] = None
            try:
                await route.handler(stream, connection)
            finally:
                del route.running[task]

    async def _negotiate(self, connection: Connection, stream: YamuxStream) -> _Route:
        # Nearly always, the whole proposal has come with the stream.
        opening = _multistream.opening_in(stream.peek())
        if opening in self._by_opening and not connection.is_relay_only:
            await _multistream.answer(stream, await stream.read_exactly(len(opening)))
        else:
            seconds = self._limits.negotiation_seconds
            async with deadline(seconds, "no protocol was proposed in time"):
                protocol = await _multistream.accept(stream, self.protocols_for(connection))
            opening = _multistream.opening(protocol)
        if (route := self._by_opening.get(opening)) is None:
            raise ClosedError("the handler was removed while we were answering")
        return route
