"""Two ways in which the tasks of a transfer wait for each other."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any


class Changes:
    """Wakes all who are waiting, so that each looks again at what it is waiting for."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def announce(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()


async def race(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Ends as the first of `coroutines` does, once the others have been cancelled.

    If several end together, the one that is listed first counts.
    """
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        await _end(tasks)


async def _end(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    try:
        await asyncio.gather(*tasks, return_exceptions=True)
    finally:
        # Through their tracebacks, the tasks would keep a state until the next GC. One that was
        # cancelled gives its traceback up when it is asked for its result.
        while tasks:
            with contextlib.suppress(asyncio.CancelledError):
                tasks.pop().exception()
