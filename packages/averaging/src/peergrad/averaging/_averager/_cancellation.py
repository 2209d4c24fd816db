"""Some work must not be left half done, even if its task is cancelled."""

import asyncio
import contextlib
from collections.abc import Awaitable


async def finish_despite_cancellation(work: Awaitable[None]) -> None:
    """Puts a cancellation off until the task next waits, when the caller has its result."""
    future, task = asyncio.ensure_future(work), asyncio.current_task()
    assert task is not None
    cancellations = task.cancelling()

    def cancel_again() -> None:
        # A timeout that caused it has withdrawn it by now, unless the task is still inside it.
        if task.cancelling() > cancellations:
            task.uncancel()
            task.cancel()

    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future])
    if task.cancelling() > cancellations:
        asyncio.get_running_loop().call_soon(cancel_again)
    future.result()
