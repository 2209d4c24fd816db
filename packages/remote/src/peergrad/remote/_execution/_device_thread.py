"""Runs all the work for a device on one thread, in the order in which it was given."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

from peergrad.remote._execution._fork_guard import fork_guard

T = TypeVar("T")

_Work: TypeAlias = tuple[Callable[[], Any], Future[Any]]


class DeviceThread:
    """It is an `Offload`. Unlike a thread pool, it still takes work while the program is ending."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[_Work | None] = SimpleQueue()
        self._guard = fork_guard()
        self._thread = threading.Thread(target=self._serve, name="peergrad-executor", daemon=True)
        self._thread.start()

    def __call__(self, function: Callable[[], T]) -> Awaitable[T]:
        self._queue.put((function, future := Future[T]()))
        return asyncio.wrap_future(future)

    def stop(self) -> None:
        """The thread ends once it has done what it was given."""
        self._queue.put(None)

    def _serve(self) -> None:
        while self._run(self._queue.get()):
            pass

    def _run(self, work: _Work | None) -> bool:
        if work is None:
            return False
        function, future = work
        if future.set_running_or_notify_cancel():
            try:
                with self._guard.delaying_forks():
                    result = function()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)
        return True
