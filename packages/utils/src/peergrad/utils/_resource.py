"""Defines the life cycle that every async service shares."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextvars import Context, copy_context
from typing import Any, Self, TypeVar

from peergrad.utils._errors import ClosedError, InternalError, UsageError
from peergrad.utils._ownership import ProcessOwner
from peergrad.utils._tasks import TaskOwner
from peergrad.utils._waiting import WaitNotice

T = TypeVar("T")

logger = logging.getLogger("peergrad.utils")


class AsyncResource(ABC):
    """A resource is started once and closed once, by hand or by `async with`.

    Closing a resource first closes those that were built on it, newest first, so that they may
    be closed in any order. A subclass implements `_open` and `_close`, starts background work with
    `self._tasks.spawn`, and runs its users' calls through `_call`.

    Closing it ends its running calls with `ClosedError`. If a task from `self._tasks.spawn_vital`
    dies, the resource and those built on it close themselves, and their calls raise
    `InternalError`. In a forked child, calls raise `UsageError`, and `close` does nothing.
    """

    def __init__(self, *, parent: "AsyncResource | None" = None) -> None:
        self._parent = parent
        self._children: list[AsyncResource] = []
        self._tasks = TaskOwner(self._kind)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing: asyncio.Task[None] | None = None
        self._has_closed = asyncio.Event()
        self._process = ProcessOwner()

    @property
    def closed(self) -> bool:
        """Tells whether closing has begun."""
        return self._closing is not None

    def raise_if_unusable(self) -> None:
        """Raises after a failure, and in a forked child. Any thread may call it."""
        self._process.require(self._kind)
        if error := self._tasks.failure:
            raise error

    def fail(self, error: InternalError) -> None:
        """Closes the resource as the death of a vital task would, with `error` for its callers."""
        self._tasks.fail(error)

    async def start(self) -> Self:
        """Makes the resource ready for use. If that fails, it is left closed."""
        self._process.require(self._kind)
        if self._started or self.closed:
            raise UsageError(f"this {self._kind} can be started only once; make a new one")
        if self._parent is not None:
            self._parent._require_open()  # noqa: SLF001
            self._parent._children.append(self)  # noqa: SLF001
            self._depend_on(self._parent)
        self._loop = asyncio.get_running_loop()
        # Work belongs to whoever started the first resource, not to the caller that set it off.
        parent = self._parent
        context = parent._starters_context if parent else copy_context()  # noqa: SLF001
        self._starters_context: Context = context
        self._tasks.use_context(self._starters_context)
        self._tasks.spawn(self._close_after_failure())
        try:
            await self._call(self._open())
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self) -> None:
        """Releases everything. It may be called again, and finishes even if it is cancelled."""
        if self._process.is_current():
            await asyncio.shield(self._begin_closing())

    async def wait_closed(self) -> None:
        """Returns once the resource has been closed, or raises if a failure has closed it."""
        self._process.require(self._kind)
        await self._has_closed.wait()
        self.raise_if_unusable()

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

    def _depend_on(self, other: "AsyncResource") -> None:
        """Has this resource fail when `other` does, as it would with its parent."""
        self._tasks.depend_on(other._tasks)  # noqa: SLF001

    def _require_open(self) -> None:
        self.raise_if_unusable()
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
        except BaseException:
            coroutine.close()
            raise
        return await self._tasks.run(coroutine)

    @property
    def _started(self) -> bool:
        return self._loop is not None

    @property
    def _kind(self) -> str:
        return type(self).__name__.removeprefix("Async")

    async def _close_after_failure(self) -> None:
        """Other peers must see a failed service leave, or they would wait for it."""
        await self._tasks.wait_for_failure()
        self._begin_closing()

    def _begin_closing(self) -> asyncio.Task[None]:
        if self._closing is None:
            self._closing = asyncio.create_task(self._shut_down())
        return self._closing

    async def _shut_down(self) -> None:
        try:
            while self._children:
                await self._children[-1].close()
            await self._tasks.close()
            if self._started:
                message = f"closing the {self._kind} is waiting for its last work to end"
                with WaitNotice(logger, message):
                    await self._close()
        except Exception:
            # Raising would keep the parent from closing, and hide why the caller is closing.
            logger.exception("closing the %s failed", self._kind)
        finally:
            siblings = [] if self._parent is None else self._parent._children  # noqa: SLF001
            if self in siblings:
                siblings.remove(self)
            self._has_closed.set()
