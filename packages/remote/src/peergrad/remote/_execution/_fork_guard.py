"""Makes a fork wait until no server is computing.

torch locks its generator during a draw, without the GIL. A child that was forked at that moment
inherits the lock with nobody to release it, and a `DataLoader` worker hangs as it seeds itself.
"""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# New work waits only so long for a fork, since the work that delays the fork may be waiting for it.
_YIELD_SECONDS = 1.0


class ForkGuard:
    """Several threads may work at once, and each of them may fork."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before, after_in_parent=self._after, after_in_child=self._reset
            )

    @contextmanager
    def delaying_forks(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forking, _YIELD_SECONDS)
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
        self._changed.wait_for(lambda: self._working <= self._forking)

    def _after(self) -> None:
        self._forking.discard(threading.get_ident())
        self._changed.notify_all()
        self._changed.release()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._working: set[int] = set()
        self._forking: set[int] = set()


@functools.cache
def fork_guard() -> ForkGuard:
    """Call it once a node exists. Later hooks run first, so a fork then waits for our work before
    it takes the lock that the node needs for a dial, on which that work may be waiting.
    """
    return ForkGuard()
