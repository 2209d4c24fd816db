"""Gives background tasks an owner, and has deadlines name what was late."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from typing import Any, TypeVar

from peergrad.utils._errors import ClosedError, DeadlineError, PeergradError

T = TypeVar("T")

logger = logging.getLogger("peergrad.utils")


class TaskOwner:
    """Holds tasks that outlive the call that started them, and ends them in `close()`.

    Unlike in a `TaskGroup`, one task's failure leaves the others running: a bad peer must not
    take a service down. A `PeergradError` is an expected way for a task to end. Any other
    exception is a bug, and is logged. `name` is what errors call the owner.
    """

    def __init__(self, name: str = "service") -> None:
        self._name = name
        self._context: Context | None = None
        self._tasks: dict[asyncio.Task[Any], None] = {}  # A dict keeps the order repeatable.
        self._closed = False

    @property
    def closed(self) -> bool:
        return self._closed

    def use_context(self, context: Context) -> None:
        """Has each later task start in a copy of `context`, and not of its caller's."""
        self._context = context

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts `coroutine` in the background."""
        task = self._start(coroutine)
        task.add_done_callback(_log_failure)
        return task

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Awaits `coroutine`, but raises `ClosedError` if `close` cuts it short."""
        caller = asyncio.current_task()
        assert caller is not None
        cancellations = caller.cancelling()
        try:
            return await self._start(coroutine)
        except asyncio.CancelledError:
            if self._closed and caller.cancelling() == cancellations:
                raise ClosedError(f"the {self._name} was closed during the call") from None
            raise

    async def close(self) -> None:
        """Cancels the tasks, and waits until they have ended."""
        self._closed = True
        tasks = [task for task in self._tasks if task is not asyncio.current_task()]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        if self._closed:
            coroutine.close()
            raise ClosedError(f"the {self._name} is closed")
        context = None if self._context is None else self._context.copy()
        task = asyncio.create_task(coroutine, context=context)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task


def _log_failure(task: asyncio.Task[Any]) -> None:
    error = None if task.cancelled() else task.exception()
    if isinstance(error, PeergradError):
        logger.debug("%r ended: %s", task.get_coro(), error)
    elif error is not None:
        logger.error("%r failed", task.get_coro(), exc_info=error)


def deadline(
    seconds: float | None, message: str | Callable[[], str]
) -> AbstractAsyncContextManager[None]:
    """Works like `asyncio.timeout`, but raises `DeadlineError(message)`.

    A callable `message` is called once the block has been left.
    """
    return _Deadline(seconds, message)


class _Deadline:
    """Implements `deadline` as a class, which costs less than a generator on each call."""

    def __init__(self, seconds: float | None, message: str | Callable[[], str]) -> None:
        self._seconds = seconds
        self._message = message

    async def __aenter__(self) -> None:
        self._scope = asyncio.timeout(self._seconds)
        await self._scope.__aenter__()

    async def __aexit__(self, *exception: Any) -> None:
        try:
            await self._scope.__aexit__(*exception)
        except TimeoutError:
            message = self._message
            raise DeadlineError(message if isinstance(message, str) else message()) from None
