"""Counts the calls of `step()` that add nothing, so that a loop on `global_step` cannot spin."""

from collections import Counter
from enum import Enum

from peergrad.averaging import NoContributorsError
from peergrad.utils import UsageError

# A loss scale that halves with each overflow has long settled by then.
MAX_IN_A_ROW = 100


class Fault(Enum):
    NO_GRADIENTS = "found no gradients; call backward() before step(), and zero_grad() after it"
    OVERFLOW = "overflowed at every loss scale; the model has diverged, or its data holds NaN"
    NOT_FINITE = "had NaN or infinite gradients; the model has diverged, or its data holds NaN"


class IdleBatches:
    def __init__(self) -> None:
        self._in_a_row: Counter[Fault] = Counter()

    def note(self, fault: Fault, has_it: bool) -> None:
        self._in_a_row[fault] = self._in_a_row[fault] + 1 if has_it else 0

    def note_global_step(self) -> None:
        """The others' gradients are finite, so the run is well and we can follow it."""
        del self._in_a_row[Fault.OVERFLOW], self._in_a_row[Fault.NOT_FINITE]

    def require_progress(self) -> None:
        for fault, count in self._in_a_row.items():
            if count >= MAX_IN_A_ROW:
                self._in_a_row.clear()
                error = UsageError if fault is Fault.NO_GRADIENTS else NoContributorsError
                raise error(f"the last {count} calls of step() {fault.value}")
