"""Checks that an object is used only by the thread that it belongs to."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from peergrad.utils._errors import UsageError


class ThreadOwner:
    """Records which thread an object belongs to, for `assert owner.is_current()`.

    An object on a node's loop is often built on the user's thread, so it belongs to the first
    thread that asks. An object that any one user thread may drive is lent for each call instead.
    """

    def __init__(self) -> None:
        self._thread: int | None = None
        self._loan = threading.RLock()

    def is_current(self) -> bool:
        if self._thread is None:
            self._thread = threading.get_ident()
        return self._thread == threading.get_ident()

    @contextmanager
    def take_over(self, what: str) -> Iterator[None]:
        """Makes this thread the owner, or raises if another is inside such a block on `what`."""
        if not self._loan.acquire(blocking=False):
            raise UsageError(f"another thread is in a call on this {what}; use one at a time")
        try:
            self._thread = threading.get_ident()
            yield
        finally:
            self._loan.release()
