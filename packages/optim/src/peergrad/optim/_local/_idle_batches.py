"""Counts the calls of `step()` that add nothing, so that a loop on `global_step` cannot spin."""

from collections import Counter
from enum import Enum

from peergrad.averaging import NoContributorsError
from peergrad.utils import UsageError


class IdleCause(Enum):
    """These are the reasons why a call of `step()` may add nothing."""

    NO_GRADIENTS = "found no gradients; call backward() before step(), and zero_grad() after it"
    OVERFLOW = "overflowed at every loss scale; the model has diverged, or its data holds NaN"
    NOT_FINITE = "had NaN or infinite gradients; the model has diverged, or its data holds NaN"


class IdleBatches:
    """This counts, for each cause, the latest calls in a row that have added nothing."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._in_a_row: Counter[IdleCause] = Counter()

    def note(self, cause: IdleCause, has_it: bool) -> None:
        self._in_a_row[cause] = self._in_a_row[cause] + 1 if has_it else 0

    def note_global_step(self) -> None:
        """The others' gradients are finite, so the run is well and we can follow it."""
        del self._in_a_row[IdleCause.OVERFLOW], self._in_a_row[IdleCause.NOT_FINITE]

    def require_progress(self) -> None:
        for cause, count in self._in_a_row.items():
            if count >= self._limit:
                self._in_a_row.clear()
                error = UsageError if cause is IdleCause.NO_GRADIENTS else NoContributorsError
                raise error(f"the last {count} calls of step() {cause.value}")
