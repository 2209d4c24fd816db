"""Gives background tasks an owner, and has deadlines name what was late."""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from typing import Any, TypeVar, TypeVarTuple

from peergrad.utils._concurrency import forget_cancellation
from peergrad.utils._errors import ClosedError, DeadlineError, InternalError, PeergradError
from peergrad.utils._waiting import WaitNotice

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

logger = logging.getLogger("peergrad.utils")


class TaskOwner:
    """Holds tasks that outlive the call that started them, and ends them in `close()`.

    Unlike in a `TaskGroup`, the failure of an ordinary task leaves the others running: a bad peer
    must not take a service down. A `PeergradError` is an expected way for such a task to end. Any
    other exception is a bug, and is logged.

    If a *vital* task dies, the owner has *failed*: each call to `run`, now or later, raises an
    `InternalError` that names the cause. `name` is what errors call the owner.
    """

    def __init__(self, name: str = "service") -> None:
        self._name = name
        self._context: Context | None = None
        # Dicts keep the order repeatable.
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._calls: dict[asyncio.Task[Any], None] = {}
        self._dependants: dict[TaskOwner, None] = {}
        self._dependencies: list[TaskOwner] = []
        self._failure: PeergradError | None = None
        self._has_failed = asyncio.Event()
        self._closed = False

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def failure(self) -> PeergradError | None:
        """This is a new error to raise, if the owner has failed. Any thread may read it."""
        if self._failure is None:
            return None
        # A traceback on our own error, not a copy, would keep the callers' tensors alive.
        error = type(self._failure)(*self._failure.args)
        error.__cause__ = self._failure.__cause__
        return error

    def use_context(self, context: Context) -> None:
        """Has each later task start in a copy of `context`, and not of its caller's."""
        self._context = context

    def depend_on(self, other: "TaskOwner") -> None:
        """Has this owner fail when `other` does."""
        other._dependants[self] = None  # noqa: SLF001
        self._dependencies.append(other)
        if error := other.failure:
            self.fail(error)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts `coroutine` in the background."""
        task = self._start(coroutine, self._tasks)
        task.add_done_callback(_log_failure)
        return task

    def spawn_vital(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts work that the owner needs. It may return, or be ended by `cancel` or `close`."""
        task = self._start(coroutine, self._tasks)
        task.add_done_callback(self._check_vital)
        return task

    def call_vital(self, function: Callable[[*Ts], object], *args: *Ts) -> None:
        """Calls `function`, and fails if it raises. Give this to the loop, which would only log."""
        try:
            function(*args)
        except BaseException as error:
            self._fail_because(_name_of(function), error)

    def cancel(self, task: asyncio.Task[Any]) -> None:
        """Ends a vital task that is needed no longer."""
        if task.remove_done_callback(self._check_vital):
            task.add_done_callback(_log_failure)
        task.cancel()

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Awaits `coroutine`, but raises if `close` or a failure cuts it short."""
        if self._failure is not None:
            coroutine.close()
            raise self._why_ended()
        cancellations = _cancellations()
        try:
            return await self._start(coroutine, self._calls)
        except asyncio.CancelledError:
            if not (self._closed or self._failure) or _cancellations() > cancellations:
                raise
        raise self._why_ended()

    def fail(self, error: PeergradError) -> None:
        """Has the calls of this owner and its dependants raise `error`. The first one counts."""
        if self._closed or self._failure is not None:
            return
        self._failure = error
        for dependant in self._dependants:
            dependant.fail(error)
        self._has_failed.set()
        for call in self._calls:
            call.cancel()

    async def wait_for_failure(self) -> None:
        await self._has_failed.wait()

    async def close(self) -> None:
        """Cancels the tasks, and waits until they have ended."""
        self._closed = True
        while self._dependencies:
            self._dependencies.pop()._dependants.pop(self, None)  # noqa: SLF001
        tasks = [
            task for task in (*self._tasks, *self._calls) if task is not asyncio.current_task()
        ]
        for task in tasks:
            # A failure has cancelled the calls already, and they may be cleaning up.
            if self._failure is None or task not in self._calls:
                task.cancel()
        await wait_for_cancelled(tasks, f"closing the {self._name}")

    def _start(
        self, coroutine: Coroutine[Any, Any, T], table: dict[asyncio.Task[Any], None]
    ) -> asyncio.Task[T]:
        if self._closed:
            coroutine.close()
            raise self.failure or ClosedError(f"the {self._name} is closed")
        context = None if self._context is None else self._context.copy()
        task = asyncio.create_task(coroutine, context=context)
        table[task] = None
        task.add_done_callback(table.pop)
        task.add_done_callback(forget_cancellation)
        return task

    def _why_ended(self) -> PeergradError:
        return self.failure or ClosedError(f"the {self._name} was closed during the call")

    def _check_vital(self, task: asyncio.Task[Any]) -> None:
        if self._closed:
            _log_failure(task)
        elif task.cancelled():
            # Nothing is logged, since the end of `asyncio.run` cancels every task too.
            name = _name_of(task.get_coro())
            self.fail(InternalError(f"the {self._name} has stopped, since {name} was cancelled"))
        elif (error := task.exception()) is not None:
            self._fail_because(_name_of(task.get_coro()), error)

    def _fail_because(self, name: str, cause: BaseException) -> None:
        if isinstance(cause, ClosedError | InternalError):  # What it was built on has gone.
            self.fail(cause)
            return
        error = InternalError(f"the {self._name} has stopped, since {name} raised {cause!r}")
        error.__cause__ = cause
        logger.error("%s", error, exc_info=cause)
        self.fail(error)


async def wait_for_cancelled(tasks: Collection[asyncio.Task[Any]], activity: str) -> None:
    """Waits until `tasks` have ended, and warns that `activity` waits for those that go on."""

    def describe() -> str:
        names = dict.fromkeys(_name_of(task.get_coro()) for task in tasks if not task.done())
        return f"{activity} is waiting for cancelled work to end: {', '.join(names)}"

    if tasks:
        with WaitNotice(logger, describe):
            await asyncio.wait(tasks)


def _name_of(work: object) -> str:
    return getattr(work, "__qualname__", None) or repr(work)


def _cancellations() -> int:
    """A caller that kept its task in a local would be in a cycle with it once it is cancelled."""
    task = asyncio.current_task()
    assert task is not None
    return task.cancelling()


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
