"""Waits for another thread in a way that Ctrl-C always ends."""

import contextlib
from concurrent.futures import Future
from typing import Any

SIGNAL_CHECK_SECONDS = 0.1


def wait_interruptibly(future: Future[Any]) -> None:
    """Returns once `future` is done, and raises `CancelledError` if it was cancelled.

    A wait with no timeout misses a signal that comes just before it, or that goes to another
    thread. This one wakes now and then, which lets Python run the handler.
    """
    while True:
        with contextlib.suppress(TimeoutError):
            future.exception(SIGNAL_CHECK_SECONDS)
            return
