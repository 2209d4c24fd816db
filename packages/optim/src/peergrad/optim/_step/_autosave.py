"""Decides when a peer saves to its `checkpoint_dir`, and keeps a failure from ending the run."""

import logging
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from peergrad.optim._checkpoint._directory import CheckpointDirectory
from peergrad.optim._local._local_state import LocalState
from peergrad.optim._state._history import History
from peergrad.utils import Clock, UsageError

logger = logging.getLogger("peergrad.optim")

# The interval grows with the peer's time in the run, so a fault of the disk shows at the start.
SHORTEST_SECONDS, LONGEST_SECONDS = 2.0, 300.0
# However slow the disk is, the next save waits for this many times as long as the last one took.
PAUSE_PER_SAVING_TIME = 5
# torch reports a failed allocation as a RuntimeError.
_FAULTS = OSError, UsageError, MemoryError, RuntimeError


class Autosave:
    """The training thread copies the state, and any thread may then write that copy."""

    def __init__(self, directory: CheckpointDirectory, local: LocalState, clock: Clock) -> None:
        self.directory = directory
        self._local, self._clock = local, clock
        self._began_at = self._due_at = clock()
        self._saved: History | None = None
        self._writing = threading.Lock()
        self._latest: History | None = None
        """This is that of the copy that was made last."""
        self._is_failing = False

    def note_resumed(self, history: History) -> None:
        self._saved = history
        logger.info("this peer resumes from step %d in %s", history.step, self.directory.path)

    def begin_if_due(self) -> Callable[[], None] | None:
        """Returns what writes the checkpoint. No other is due until that has returned."""
        if self._clock() < self._due_at or not self._has_news():
            return None
        return self._begin()

    def save_now(self) -> None:
        """It first waits for any save that is under way."""
        if self._has_news() and (write := self._begin()) is not None:
            write()

    def _has_news(self) -> bool:
        history = self._local.history
        return history != self._saved and bool(history.step or history.is_final)

    def _begin(self) -> Callable[[], None] | None:
        began_at = self._clock()
        try:
            captured = self._local.checkpoints.capture()
        except _FAULTS as error:
            self._note_outcome(self._local.history, began_at, error)
            return None
        self._due_at, self._latest = math.inf, self._local.history
        return partial(self._write, [captured], self._local.history, began_at)

    def _write(
        self, captured: list[Callable[[], dict[str, Any]]], history: History, began_at: float
    ) -> None:
        try:
            with self._writing:
                make_checkpoint = captured.pop()  # Whoever runs us must not keep the copy alive.
                if history is not self._latest:  # A later save has overtaken this one.
                    return
                self.directory.save(make_checkpoint())
        except _FAULTS as error:
            self._note_outcome(history, began_at, error)
        else:
            self._saved = history
            self._note_outcome(history, began_at, None)
            logger.info("step %d is saved in %s", history.step, self.directory.path)

    def _note_outcome(self, history: History, began_at: float, error: BaseException | None) -> None:
        now, path = self._clock(), self.directory.path
        if error is not None:
            self._is_failing = True
            what = "the final state" if history.is_final else f"step {history.step}"
            text = "saving to %s fails, so %s is not saved, but no earlier checkpoint is lost: %s"
            logger.warning(text, path, what, str(error) or type(error).__name__)
        elif self._is_failing:
            self._is_failing = False
            logger.warning("saving to %s works again", path)
        self._due_at = now + pause_after_save(in_run=now - self._began_at, took=now - began_at)


def pause_after_save(*, in_run: float, took: float) -> float:
    """Returns the seconds until the next, from the peer's time in the run and that of the save."""
    return max(min(max(in_run, SHORTEST_SECONDS), LONGEST_SECONDS), PAUSE_PER_SAVING_TIME * took)
