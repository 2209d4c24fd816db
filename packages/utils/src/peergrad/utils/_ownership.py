"""Checks that an object is used only by the process and the thread that it belongs to."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from peergrad.utils._errors import UsageError


class ProcessOwner:
    """Records which process made an object. A forked child has a copy of it, but no threads."""

    def __init__(self) -> None:
        self._process = os.getpid()

    def is_current(self) -> bool:
        return self._process == os.getpid()

    def require(self, what: str) -> None:
        """Raises in a forked child. `what` names the object."""
        if self._process != os.getpid():
            raise UsageError(
                f"this {what} cannot be used in a forked process, such as a DataLoader worker; "
                "use it in the process that made it, or make a new Node or DHT in this one"
            )


class ThreadOwner:
    """Records which thread an object belongs to, for `assert owner.is_current()`.

    An object on a node's loop is often built on the user's thread, so it belongs to the first
    thread that asks. An object that any one user thread may drive is lent for each call instead.
    """

    def __init__(self) -> None:
        self._thread: int | None = None
        self._loan = threading.RLock()
        self._process = ProcessOwner()

    def is_current(self) -> bool:
        if self._thread is None:
            self._thread = threading.get_ident()
        return self._thread == threading.get_ident()

    @contextmanager
    def take_over(self, what: str) -> Iterator[None]:
        """Makes this thread the owner, or raises if another is inside such a block on `what`.

        It raises in a forked child too.
        """
        self._process.require(what)
        if not self._loan.acquire(blocking=False):
            raise UsageError(f"another thread is in a call on this {what}; use one at a time")
        try:
            self._thread = threading.get_ident()
            yield
        finally:
            self._loan.release()
