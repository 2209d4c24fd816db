"""Runs the background thread on which a blocking node and all its services live."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, TypeVar

from peergrad.p2p._node._event_loop import descriptors_of, new_event_loop
from peergrad.p2p._node._future import WAKE_SECONDS, NodeFuture
from peergrad.p2p._node._stalls import StallDetector
from peergrad.p2p._transport._descriptors import private_descriptors
from peergrad.utils import (
    AsyncResource,
    ClosedError,
    InternalError,
    PeergradError,
    ProcessOwner,
    UsageError,
    wait_for_cancelled,
)

T = TypeVar("T")

logger = logging.getLogger("peergrad.p2p")


class LoopThread:
    """Owns an event loop and its worker threads. Any other thread may give it coroutines.

    However the loop ends, `root` is closed if that is still possible, and no future stays pending.
    """

    def __init__(self, root: AsyncResource) -> None:
        self._root = root
        self._process = ProcessOwner()
        self._loop = new_event_loop()
        self._workers = ThreadPoolExecutor(thread_name_prefix="peergrad-worker")
        self._loop.set_default_executor(self._workers)
        self._lock = threading.RLock()  # A finaliser may submit work from anywhere.
        self._stopping = False
        self._crash: InternalError | None = None
        self._unstarted: dict[Future[Any], Coroutine[Any, Any, Any]] = {}
        self._running: dict[Future[Any], asyncio.Task[Any]] = {}
        self._stop_request = self._loop.create_future()
        self._descriptors: list[int] = []
        self._is_ready = threading.Event()
        # It is a daemon, so that a node that was never closed does not keep the program alive.
        self._thread = threading.Thread(target=self._main, name="peergrad", daemon=True)
        self._stalls = StallDetector(self._loop, self._thread)
        self._thread.start()
        self._is_ready.wait()

    @property
    def is_in_this_process(self) -> bool:
        return self._process.is_current()

    def create_future(self) -> Future[Any]:
        self._process.require("Node")
        return NodeFuture(self._stalls.check)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        future: Future[T] = NodeFuture(self._stalls.check)
        self._submit(coroutine, future)
        return future

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if threading.current_thread() is self._thread and self.is_in_this_process:
            coroutine.close()
            raise UsageError(
                "a blocking call from the node's own thread would never return; "
                "await the same method of `.core` instead"
            )
        future: Future[T] = NodeFuture(self._stalls.check)
        try:  # This begins before it starts, so that no Ctrl-C can leave it running.
            self._submit(coroutine, future)
            return future.result()
        finally:
            if future.cancel() and self.is_in_this_process:  # A second Ctrl-C ends this wait too.
                with contextlib.suppress(ClosedError, InternalError):
                    self.submit(self._wait_for_end(future)).result()
            del future  # The traceback of its error would hold it in a cycle.

    def stop(self) -> None:
        """Closes the root, cancels whatever is left, and ends the thread."""
        with self._lock:
            if not self._stopping:
                self._stopping = True
                self._loop.call_soon_threadsafe(self._stop_request.set_result, None)
        while threading.current_thread() is not self._thread and self._thread.is_alive():
            self._thread.join(WAKE_SECONDS)
            self._stalls.check()

    async def _wait_for_end(self, future: Future[Any]) -> None:
        if task := self._running.get(future):
            await wait_for_cancelled([task], "the interrupted call")

    def _submit(self, coroutine: Coroutine[Any, Any, T], future: Future[T]) -> None:
        def start() -> None:
            task = self._running[future] = self._loop.create_task(self._unstarted.pop(future))
            task.add_done_callback(finish)
            # A future keeps its callbacks, so one that held it would hold its result in a cycle.
            future.add_done_callback(self._cancel_task_of)

        def finish(task: asyncio.Task[T]) -> None:
            error = self._why_ended("was") if task.cancelled() else task.exception()
            if task.cancelled() and not self._stopping:
                future.cancel()
            if future.set_running_or_notify_cancel():
                if error is None:
                    future.set_result(task.result())
                else:
                    future.set_exception(error)
            del self._running[future]

        try:
            self._process.require("Node")  # It comes first, since a child's lock may be held.
            with self._lock:
                if self._stopping:
                    raise self._why_ended("is")
                self._unstarted[future] = coroutine
                self._loop.call_soon_threadsafe(start)
        except PeergradError:
            coroutine.close()
            raise

    def _cancel_task_of(self, future: Future[Any]) -> None:
        with self._lock:
            if future.cancelled() and not self._stopping and (task := self._running.get(future)):
                self._loop.call_soon_threadsafe(task.cancel)

    def _why_ended(self, verb: str) -> PeergradError:
        if self._crash is None:
            return ClosedError(f"the node {verb} closed")
        error = InternalError(*self._crash.args)
        error.__cause__ = self._crash.__cause__
        return error

    def _main(self) -> None:
        # The clean-up of `asyncio.Runner` would start a thread, which fails while Python exits.
        try:
            if not self._run_to_end(self._live()):
                self._run_to_end(self._shut_down())  # A loop that was only stopped can run again.
        finally:
            self._is_ready.set()
            self._wait_for_worker_threads()
            self._fail_what_is_left()
            with private_descriptors.delaying_forks():
                private_descriptors.remove(self._descriptors)
                self._loop.close()

    def _run_to_end(self, work: Coroutine[Any, Any, None]) -> bool:
        """Returns False if the loop, or `work` itself, has failed."""
        try:
            task = self._loop.create_task(work)
            while not task.done():
                # A task's `SystemExit` stops the loop, and reaches whoever waits for that task.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_until_complete(task)
            task.result()
        except BaseException as cause:
            self._note_crash(cause)
            return False
        return True

    def _note_crash(self, cause: BaseException) -> None:
        crash = InternalError(f"the node has stopped, since its event loop ended with {cause!r}")
        crash.__cause__ = cause
        with self._lock:
            self._crash, self._stopping = self._crash or crash, True
        logger.error("%s", crash, exc_info=cause)
        self._root.fail(crash)

    async def _live(self) -> None:
        await asyncio.sleep(0)  # The loop has polled once after this.
        self._descriptors = descriptors_of(self._loop)
        private_descriptors.add(self._descriptors)
        self._is_ready.set()
        try:
            await self._stop_request
        except asyncio.CancelledError as cause:
            # The calls may have been cancelled too, and must find the cause noted.
            if self._crash is None:
                self._note_crash(cause)
            else:
                return  # The shutdown after a crash has cancelled it.
        await self._shut_down()

    async def _shut_down(self) -> None:
        await self._root.close()
        leftovers = asyncio.all_tasks() - {asyncio.current_task()}
        for task in leftovers:
            task.cancel()
        await wait_for_cancelled(leftovers, "closing the node")
        await self._loop.shutdown_asyncgens()

    def _wait_for_worker_threads(self) -> None:
        """Its name is what the user reads in the warning, if a worker takes long."""
        self._workers.shutdown()

    def _fail_what_is_left(self) -> None:
        for coroutine in self._unstarted.values():
            coroutine.close()
        for future in (*self._unstarted, *self._running):
            with contextlib.suppress(InvalidStateError):  # It has been cancelled.
                future.set_exception(self._why_ended("was"))
