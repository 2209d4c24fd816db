"""Defines the future through which another thread waits for a node's thread."""

import concurrent.futures
import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from peergrad.utils import ProcessOwner

T = TypeVar("T")

WAKE_SECONDS = 0.1


class NodeFuture(concurrent.futures.Future[T]):
    """Calls `while_waiting` as a thread waits for it, and raises in a forked child."""

    def __init__(self, while_waiting: Callable[[], None]) -> None:
        self._process = ProcessOwner()
        self._while_waiting = while_waiting
        super().__init__()

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        try:
            return super().result(0)
        finally:
            del self  # The traceback of the future's error would hold it in a cycle.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def cancel(self) -> bool:
        return self._process.is_current() and super().cancel()

    def __repr__(self) -> str:
        return super().__repr__() if self._process.is_current() else object.__repr__(self)

    # Every method takes this lock first, and so do `concurrent.futures.wait` and `as_completed`.

    @property
    def _condition(self) -> threading.Condition:
        self._process.require("future")
        return self._lock

    @_condition.setter
    def _condition(self, lock: threading.Condition) -> None:
        self._lock = lock

    def _wait(self, timeout: float | None) -> None:
        """It wakes now and then, which also lets Python run the handler of a signal."""
        give_up_at = time.monotonic() + (math.inf if timeout is None else timeout)
        while (seconds := give_up_at - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                super().exception(min(seconds, WAKE_SECONDS))
                return
            self._while_waiting()
