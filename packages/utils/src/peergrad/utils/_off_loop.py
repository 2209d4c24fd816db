"""Entering a blocking context manager from async code."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from typing import TypeVar

T = TypeVar("T")


@asynccontextmanager
async def enter_off_loop(manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enters and exits `manager`, such as a `threading.Lock`, without stalling the event loop.

    An exception from the block is passed to the manager, which may suppress it. A task that is
    cancelled while it waits to enter stops at once, and the manager is released as soon as it has
    been entered.
    """
    # A thread of its own: a reentrant lock must be released by the thread that took it, and
    # waiters that filled a shared pool would keep the holder from releasing.
    thread = ThreadPoolExecutor(1, thread_name_prefix="peergrad-enter")
    stack = ExitStack()

    async def leave(error: BaseException | None) -> bool | None:
        details = (type(error), error, error.__traceback__) if error else (None, None, None)
        exiting = thread.submit(lambda: stack.__exit__(*details))
        return await asyncio.shield(asyncio.wrap_future(exiting))

    try:
        try:
            value = await asyncio.wrap_future(thread.submit(stack.enter_context, manager))
        except asyncio.CancelledError as cancelled:
            thread.submit(stack.__exit__, type(cancelled), cancelled, cancelled.__traceback__)
            raise
        try:
            yield value
        except BaseException as error:
            if not await leave(error):
                raise
        else:
            await leave(None)
    finally:
        thread.shutdown(wait=False)
