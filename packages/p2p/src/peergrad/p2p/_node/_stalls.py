"""Tells a waiting thread's user when the node's thread is blocked, and where.

A blocked loop runs no timer, so neither its deadlines nor its own notices would end the silence.
"""

import asyncio
import contextlib
import logging
import sys
import threading
import time
import traceback

logger = logging.getLogger("peergrad.p2p")

STALL_SECONDS = 30.0
SHOWN_FRAMES = 6


class StallDetector:
    """Gives the loop a callback, and warns at intervals for as long as that has not run."""

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
        self._loop = loop
        self._thread = thread
        self._warn_at: float | None = None

    def check(self) -> None:
        """Any thread may call it, and should do so often while it waits."""
        now, warn_at = time.monotonic(), self._warn_at
        if warn_at is None:
            self._warn_at = now + STALL_SECONDS
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(self._answer)
        elif now >= warn_at:
            self._warn_at = None
            self.check()
            if frame := sys._current_frames().get(self._thread.ident or 0):  # noqa: SLF001
                stack = "".join(traceback.format_stack(frame, SHOWN_FRAMES)).rstrip()
                logger.warning(
                    "still waiting for the node's thread, which is blocked in:\n%s", stack
                )

    def _answer(self) -> None:
        self._warn_at = None
