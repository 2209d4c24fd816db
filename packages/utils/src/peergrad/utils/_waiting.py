"""Keeps a wait from being silent, and from being deaf to Ctrl-C."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

SIGNAL_CHECK_SECONDS = 0.1
NOTICE_SECONDS = 30.0


class WaitNotice:
    """Logs `message` as a warning every so many `seconds`, while a task is inside its `with` block.

    Put it around a wait that has no deadline. Tasks that share one notice share its warnings.
    A function that returns None has nothing to say this time.
    """

    def __init__(
        self,
        logger: logging.Logger,
        message: str | Callable[[], str | None],
        *,
        seconds: float = NOTICE_SECONDS,
    ) -> None:
        self._logger = logger
        self._message = message
        self._seconds = seconds
        self._waiters = 0

    def __enter__(self) -> None:
        if not self._waiters:
            self._schedule()
        self._waiters += 1

    def __exit__(self, *_: object) -> None:
        self._waiters -= 1
        if not self._waiters:
            self._timer.cancel()
            del self._timer

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._warn)

    def _warn(self) -> None:
        self._schedule()
        if message := self._message if isinstance(self._message, str) else self._message():
            self._logger.warning("%s", message)


def wait_interruptibly(future: Future[Any]) -> None:
    """Returns once `future` is done, and raises `CancelledError` if it was cancelled.

    A wait with no timeout misses a signal that comes just before it, or that goes to another
    thread. This one wakes now and then, which lets Python run the handler.
    """
    while True:
        with contextlib.suppress(TimeoutError):
            future.exception(SIGNAL_CHECK_SECONDS)
            return
