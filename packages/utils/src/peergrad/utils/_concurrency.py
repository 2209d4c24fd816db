"""Gives ways in which the tasks of one event loop wait for each other."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")


class ChangeNotifier:
    """Wakes every task that is waiting, so that each looks again at what it waits for.

    It keeps no state: a task that begins to wait after `notify` waits for the next one.
    """

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        """Returns after the next `notify`."""
        await self._event.wait()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Returns once `condition` holds, which is tested at once and after each `notify`."""
        while not condition():
            await self._event.wait()


class AcyclicTaskGroup(asyncio.TaskGroup):
    """It is a task group whose cancellation or failure leaves no frames in a reference cycle."""

    def create_task(
        self, coro: Generator[Any, None, T] | Coroutine[Any, Any, T], **options: Any
    ) -> asyncio.Task[T]:
        task = super().create_task(coro, **options)
        task.add_done_callback(forget_cancellation)
        return task

    async def __aexit__(self, *outcome: Any) -> None:
        try:
            await super().__aexit__(*outcome)
        except (asyncio.CancelledError, BaseExceptionGroup) as error:
            # asyncio's frame refers to the error. Those in a group keep their own tracebacks.
            error.__traceback__ = None
            raise
        finally:
            del outcome


def forget_cancellation(task: asyncio.Task[Any]) -> None:
    """Frees the locals of a cancelled task, whose traceback often refers back to the task."""
    if task.cancelled():
        with contextlib.suppress(asyncio.CancelledError):
            task.result()  # It gives its traceback up when it is asked for its result.


def drop_tracebacks(error: BaseException) -> None:
    """Frees the locals that a handled error holds, and those of the errors that led to it."""
    pending, seen = [error], set()
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            each.__traceback__ = None
            pending += [other for other in (each.__cause__, each.__context__) if other is not None]
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


async def wait_at_most(seconds: float | None, awaitable: Awaitable[object]) -> bool:
    """Awaits `awaitable`, cancels it after `seconds`, and tells whether it finished in time.

    A `TimeoutError` that `awaitable` raises by itself is passed on, like any other error.
    """
    if seconds is None:
        await awaitable
        return True
    try:
        async with asyncio.timeout(seconds) as scope:
            await awaitable
    except TimeoutError:
        if not scope.expired():
            raise
        return False
    return True


async def outlast_cancellation(awaitable: Awaitable[T]) -> T:
    """Awaits `awaitable`, which is never cancelled. A cancellation of ours waits for it to end.

    It suits work on a thread, which cannot be stopped and may use memory that the caller frees.
    """
    work = asyncio.ensure_future(awaitable)
    try:
        return await asyncio.shield(work)
    finally:
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        if not work.cancelled():
            work.exception()  # Nobody else may be left to ask, and it would be logged.
        del work, awaitable  # An error's traceback has this frame.


async def race(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Returns or raises as the first of `coroutines` does, once the others have been cancelled.

    If several end together, the one that is listed first counts.
    """
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await _end(tasks)


async def _end(tasks: list[asyncio.Task[T]]) -> None:
    for task in tasks:
        task.cancel()
    try:
        await asyncio.gather(*tasks, return_exceptions=True)
    finally:
        # Through their tracebacks, the tasks would keep their locals alive until the next GC. One
        # that was cancelled gives its traceback up when it is asked for its result.
        while tasks:
            with contextlib.suppress(asyncio.CancelledError):
                tasks.pop().exception()
