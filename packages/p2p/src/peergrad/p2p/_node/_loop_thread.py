"""Runs the background thread on which a blocking node and all its services live."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from peergrad.utils import ClosedError, UsageError, wait_interruptibly

T = TypeVar("T")


def new_event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


class LoopThread:
    """Owns an event loop and its worker threads. Any other thread may give it coroutines."""

    def __init__(self) -> None:
        self._loop = new_event_loop()
        self._workers = ThreadPoolExecutor(thread_name_prefix="peergrad-worker")
        self._loop.set_default_executor(self._workers)
        self._lock = threading.RLock()  # A finaliser may submit work from anywhere.
        self._stopping = False
        self._running: dict[Future[Any], asyncio.Task[Any]] = {}
        self._last_work: asyncio.Future[Coroutine[Any, Any, None]] = self._loop.create_future()
        # It is a daemon, so that a node that was never closed does not keep the program alive.
        self._thread = threading.Thread(target=self._main, name="peergrad", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        future: Future[T] = Future()
        self._submit(coroutine, future)
        return future

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if threading.current_thread() is self._thread:
            coroutine.close()
            raise UsageError(
                "a blocking call from the node's own thread would never return; "
                "await the same method of `.core` instead"
            )
        future: Future[T] = Future()
        try:  # This begins before it starts, so that no Ctrl-C can leave it running.
            self._submit(coroutine, future)
            wait_interruptibly(future)
            return future.result()
        finally:
            if future.cancel():  # A second Ctrl-C ends this wait too.
                with contextlib.suppress(ClosedError):
                    self.submit(self._wait_for_end(future)).result()

    def stop(self, last: Coroutine[Any, Any, None]) -> None:
        """Runs `last`, cancels whatever is left, and ends the thread."""
        with self._lock:
            if self._stopping:
                last.close()
            else:
                self._stopping = True
                self._loop.call_soon_threadsafe(self._last_work.set_result, last)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    async def _wait_for_end(self, future: Future[Any]) -> None:
        if task := self._running.get(future):
            await asyncio.wait([task])

    def _submit(self, coroutine: Coroutine[Any, Any, T], future: Future[T]) -> None:
        def start() -> None:
            task = self._running[future] = self._loop.create_task(coroutine)
            task.add_done_callback(finish)
            # A future keeps its callbacks, so one that held it would hold its result in a cycle.
            future.add_done_callback(self._cancel_task_of)

        def finish(task: asyncio.Task[T]) -> None:
            error = ClosedError("the node was closed") if task.cancelled() else task.exception()
            if task.cancelled() and not self._stopping:
                future.cancel()
            if future.set_running_or_notify_cancel():
                if error is None:
                    future.set_result(task.result())
                else:
                    future.set_exception(error)
            del self._running[future]

        with self._lock:
            if self._stopping:
                coroutine.close()
                raise ClosedError("the node is closed")
            self._loop.call_soon_threadsafe(start)

    def _cancel_task_of(self, future: Future[Any]) -> None:
        with self._lock:
            if future.cancelled() and not self._stopping and (task := self._running.get(future)):
                self._loop.call_soon_threadsafe(task.cancel)

    def _main(self) -> None:
        # The clean-up of `asyncio.Runner` would start a thread, which fails while Python exits.
        life = self._loop.create_task(self._live())
        while not life.done():
            # A task's `SystemExit` stops the loop, and reaches whoever waits for that task.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_until_complete(life)
        self._workers.shutdown()
        self._loop.close()

    async def _live(self) -> None:
        await (await self._last_work)
        if leftovers := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in leftovers:
                task.cancel()
            await asyncio.wait(leftovers)
        await self._loop.shutdown_asyncgens()
