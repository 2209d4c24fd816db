"""Enters a blocking context manager from async code."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import TypeVar

from peergrad.utils._waiting import WaitNotice

T = TypeVar("T")

logger = logging.getLogger("peergrad.utils")


@contextlib.asynccontextmanager
async def enter_off_loop(manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enters and exits `manager`, such as a `threading.Lock`, without stalling the event loop.

    An exception from the block is passed to the manager, which may suppress it. A task that is
    cancelled while it waits to enter stops at once, and the manager is released as soon as it has
    been entered.
    """
    entered: Future[T] = Future()
    block_ended: Future[BaseException | None] = Future()
    exited: Future[BaseException | None] = Future()
    for future in entered, exited:
        future.set_running_or_notify_cancel()  # From here on they cannot be cancelled.

    def hold() -> None:
        try:
            with manager as value:
                entered.set_result(value)
                if (error := block_ended.result()) is not None:
                    raise error
        except BaseException as error:
            if entered.done():
                exited.set_result(error)
            else:
                entered.set_exception(error)
        else:
            exited.set_result(None)

    # A thread of its own: a reentrant lock must be released by the thread that took it, and
    # waiters that filled a shared pool would keep the holder from releasing.
    threading.Thread(target=hold, name="peergrad-enter", daemon=True).start()
    try:
        with WaitNotice(logger, lambda: f"still waiting to enter {manager!r:.80}"):
            value = await asyncio.wrap_future(entered)
    except asyncio.CancelledError:
        block_ended.set_result(asyncio.CancelledError())
        raise
    try:
        yield value
    except BaseException as error:
        block_ended.set_result(error)
    else:
        block_ended.set_result(None)
    with WaitNotice(logger, lambda: f"still waiting to exit {manager!r:.80}"):
        unsuppressed = await asyncio.wrap_future(exited)
    if unsuppressed is not None:
        raise unsuppressed
