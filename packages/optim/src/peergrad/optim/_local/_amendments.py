"""Changes the length of a run outside any round, which is how a finished run is taken further.

An amendment branches the history. It depends only on the state and on the new length, so peers
that resume from the same checkpoint with the same program still have one history.
"""

import threading
from dataclasses import replace

from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._ledger._ledger import Ledger
from peergrad.optim._ledger._schedule import DataSchedule
from peergrad.optim._local._source import StateSource
from peergrad.optim._state._tree import digest_of_tree
from peergrad.utils import MismatchError, deferring_signals


class Amendments:
    """It belongs to the training thread. All the ranks make the same calls."""

    def __init__(
        self, loop: InnerLoop, source: StateSource, lock: "threading.RLock", total_steps: int | None
    ) -> None:
        self._loop, self._source, self._lock = loop, source, lock
        self._total_steps = total_steps
        self._has_resumed = False

    def follow_total_steps(self, *, is_in_training: bool) -> None:
        """Gives the run of a checkpoint that has just been loaded our own `total_steps`.

        If our history `is_in_training` on a live peer, it is we who are mistaken.
        """
        self._has_resumed = True
        ledger, ours, steps = self._loop.ledger, self._total_steps, self._scheduler_steps
        if ours is None or ours == ledger.total_steps:
            return
        if self._source.history.is_final:
            is_amended = ours > max(steps, ledger.total_steps or 0)
        elif ledger.total_steps is None:
            is_amended = ours <= steps  # Otherwise the next round takes ours.
        else:
            is_amended = ours > steps and not is_in_training
        if is_amended:
            self._amend(replace(ledger, total_steps=ours))

    def follow_epochs(self, schedule: DataSchedule, *, is_in_training: bool) -> None:
        """Gives a run that has finished or been resumed the further epochs of our loader."""
        ledger, history = self._loop.ledger, self._source.history
        deal = ledger.deal and ledger.deal.extended(schedule)
        is_at_head = ledger.deal == self._loop.lease.deal  # No round waits to be applied.
        may_amend = history.is_final or (self._has_resumed and not is_in_training)
        if deal is not None and is_at_head and may_amend:
            self._amend(replace(ledger, deal=deal))
            self._loop.lease.follow(deal, is_next=False)

    def require_same_total_steps(self, *, may_be_past: bool = True) -> None:
        """A run that has none takes ours, unless it is past them already."""
        ours, theirs = self._total_steps, self._loop.ledger.total_steps
        if ours is None or self._source.history.is_final:
            return
        is_past = not may_be_past and self._scheduler_steps > ours
        if is_past if theirs is None else ours != theirs:
            raise MismatchError(
                f"this peer has total_steps={ours}, and the run has total_steps={theirs} and is "
                f"at step {self._scheduler_steps}; give all peers the same, and to change it, "
                "restart them all from their checkpoints"
            )

    @property
    def _scheduler_steps(self) -> int:
        return self._loop.strategy.scheduler_steps(self._source.history.step)

    def _amend(self, ledger: Ledger) -> None:
        ledger = replace(ledger, is_closing=False)
        history = self._source.history.branch(digest_of_tree(ledger.to_tree()))
        history = history.with_end(
            ledger.has_all_data or ledger.has_all_steps(self._scheduler_steps)
        )
        with deferring_signals(), self._lock:
            self._loop.ledger, self._source.history = ledger, history
