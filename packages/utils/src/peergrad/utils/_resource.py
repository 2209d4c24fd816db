"""Defines the life cycle that every async service shares."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextvars import Context, copy_context
from typing import Any, Self, TypeVar

from peergrad.utils._errors import ClosedError, UsageError
from peergrad.utils._tasks import TaskOwner

T = TypeVar("T")

logger = logging.getLogger("peergrad.utils")


class AsyncResource(ABC):
    """A resource is started once and closed once, by hand or by `async with`.

    Closing a resource first closes those that were built on it, newest first, so that they may
    be closed in any order. A subclass implements `_open` and `_close`, starts background work with
    `self._tasks.spawn`, and runs its users' calls through `_call`.

    Closing it ends its running calls with `ClosedError`.
    """

    def __init__(self, *, parent: "AsyncResource | None" = None) -> None:
        self._parent = parent
        self._children: list[AsyncResource] = []
        self._tasks = TaskOwner(self._kind)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing: asyncio.Task[None] | None = None

    @property
    def closed(self) -> bool:
        """Tells whether closing has begun."""
        return self._closing is not None

    async def start(self) -> Self:
        """Makes the resource ready for use. If that fails, it is left closed."""
        if self._started or self.closed:
            raise UsageError(f"this {self._kind} can be started only once; make a new one")
        if self._parent is not None:
            self._parent._require_open()  # noqa: SLF001
            self._parent._children.append(self)  # noqa: SLF001
        self._loop = asyncio.get_running_loop()
        # Work belongs to whoever started the first resource, not to the caller that set it off.
        parent = self._parent
        context = parent._starters_context if parent else copy_context()  # noqa: SLF001
        self._starters_context: Context = context
        self._tasks.use_context(self._starters_context)
        try:
            await self._call(self._open())
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self) -> None:
        """Releases everything. It may be called again, and finishes even if it is cancelled."""
        if self._closing is None:
            self._closing = asyncio.create_task(self._shut_down())
        await asyncio.shield(self._closing)

    async def __aenter__(self) -> Self:
        return self if self._started and not self.closed else await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def _close(self) -> None:
        """Undoes as much of `_open` as was done. The resource's tasks have ended by now.

        It must not close the parent, which may be waiting for it.
        """

    def _require_open(self) -> None:
        if not self._started:
            raise ClosedError(f"start the {self._kind} first, with `async with` or `await start()`")
        if asyncio.get_running_loop() is not self._loop:
            raise UsageError(f"this {self._kind} was started on another event loop; call it there")
        # Children may use their parent to say goodbye.
        if self.closed and not self._children:
            raise ClosedError(f"the {self._kind} is closed")

    async def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs `coroutine`, but raises `ClosedError` if the resource is closed before it ends."""
        try:
            self._require_open()
        except UsageError:
            coroutine.close()
            raise
        return await self._tasks.run(coroutine)

    @property
    def _started(self) -> bool:
        return self._loop is not None

    @property
    def _kind(self) -> str:
        return type(self).__name__.removeprefix("Async")

    async def _shut_down(self) -> None:
        try:
            while self._children:
                await self._children[-1].close()
            await self._tasks.close()
            if self._started:
                await self._close()
        except Exception:
            # Raising would keep the parent from closing, and hide why the caller is closing.
            logger.exception("closing the %s failed", self._kind)
        finally:
            siblings = [] if self._parent is None else self._parent._children  # noqa: SLF001
            if self in siblings:
                siblings.remove(self)
