"""Makes a fork wait until no server is computing.

torch locks its generator during a draw, without the GIL. A child that was forked at that moment
inherits the lock with nobody to release it, and a `DataLoader` worker hangs as it seeds itself.
"""

import _thread
import functools
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("peergrad.remote")

# A batch may itself be waiting for the thread that forks, or for a batch that the fork holds back.
MAX_WAIT_SECONDS = 30.0
_INTERRUPT_DELAY = 0.5


class ForkGuard:
    """Several threads may work at once, and each may fork. None begins while a fork is waiting."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before, after_in_parent=self._after, after_in_child=self._reset
            )

    @contextmanager
    def delaying_forks(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forking)
            self._working.add(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._working.discard(threading.get_ident())
                self._changed.notify_all()

    def _before(self) -> None:
        self._changed.acquire()
        self._forking.add(threading.get_ident())
        try:
            if not self._changed.wait_for(lambda: self._working <= self._forking, MAX_WAIT_SECONDS):
                logger.warning(
                    "this process has forked during a served module's batch, after waiting %g s "
                    "for it. If a DataLoader hangs, give it multiprocessing_context='spawn'",
                    MAX_WAIT_SECONDS,
                )
        except (KeyboardInterrupt, SystemExit):
            self._was_interrupted = True

    def _after(self) -> None:
        was_interrupted, self._was_interrupted = self._was_interrupted, False
        self._forking.discard(threading.get_ident())
        self._changed.notify_all()
        self._changed.release()
        if was_interrupted:  # Python drops what a fork's hook raises, so it must come again later.
            threading.Timer(_INTERRUPT_DELAY, _thread.interrupt_main).start()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._working: set[int] = set()
        self._forking: set[int] = set()
        self._was_interrupted = False


@functools.cache
def fork_guard() -> ForkGuard:
    """Call it once a node exists. Later hooks run first, so a fork then waits for our work before
    it takes the lock that the node needs for a dial, on which that work may be waiting.
    """
    return ForkGuard()
