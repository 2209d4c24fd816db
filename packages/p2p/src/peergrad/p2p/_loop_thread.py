"""The background thread on which a blocking node and all its services run."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from peergrad.utils import ClosedError, UsageError

T = TypeVar("T")


def new_event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


class LoopThread:
    def __init__(self) -> None:
        self._loop = new_event_loop()
        self._lock = threading.RLock()  # A finaliser may submit work from anywhere.
        self._stopping = False
        self._stop = self._loop.create_future()
        # A daemon, so that a node that was never closed does not keep the program alive.
        self._thread = threading.Thread(target=self._main, name="peergrad", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        with self._lock:
            if self._stopping:
                coroutine.close()
                raise ClosedError("the node is closed")
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self.is_current:
            coroutine.close()
            raise UsageError(
                "a blocking call from the node's own thread would never return; "
                "await the same method of `.core` instead"
            )
        future = self.submit(coroutine)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            if self._stopping:
                raise ClosedError("the node was closed during the call") from None
            raise
        except BaseException:
            future.cancel()  # Ctrl-C.
            raise

    def stop(self, last: Coroutine[Any, Any, None]) -> None:
        """Runs `last`, cancels whatever is left, and ends the thread."""
        with self._lock:
            if self._stopping:
                last.close()
            else:
                self._stopping = True
                self._loop.call_soon_threadsafe(self._stop.set_result, last)
        if not self.is_current:
            self._thread.join()

    def _main(self) -> None:
        async def serve() -> None:
            await (await self._stop)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())
