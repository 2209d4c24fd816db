"""Decides when a peer must load another's state, since its own has left the run's."""

import logging
from collections import deque
from collections.abc import Collection

from peergrad.averaging import NoContributorsError
from peergrad.optim._local._local_state import LocalState
from peergrad.optim._local._round_metadata import Voter
from peergrad.optim._local._updates import Round, Snapshot
from peergrad.optim._state._names import list_names
from peergrad.utils import UsageError

logger = logging.getLogger("peergrad.optim")

# Each conflict costs a download and a step's samples. So many, among so many rounds, are a habit.
MAX_CONFLICTS, ROUNDS = 4, 8


class Healing:
    """It belongs to the training thread. A helper has no loop to mend, and so is never stopped."""

    def __init__(self, local: LocalState, *, is_helper: bool) -> None:
        self._local, self._watch = local, local.watch
        self._is_helper = is_helper
        self._needs_snapshot = False
        self._conflicts: deque[bool] = deque(maxlen=ROUNDS)
        """It says of each of our latest rounds whether our weights were not the run's."""
        self._names: Collection[str] = ()
        self._known: set[str] = set()
        """Rounds have accepted edits of these weights before."""

    @property
    def is_needed(self) -> bool:
        return self._needs_snapshot or self._watch.fault is not None

    def can_take(self, update: Round) -> bool:
        """Tells whether the round leads from our weights to the run's. If not, we must heal."""
        if update.patches:
            self._names = self._local.names_in(update.patches)
            if update.is_replayed and not self._known.issuperset(self._names):
                text = "other peers have changed %s outside step(), and this one takes their values"
                logger.warning(text, list_names(self._names))
            self._known.update(self._names)
        self._needs_snapshot = not self._local.can_take(update)
        return not self._needs_snapshot

    def can_load(self, snapshot: Snapshot) -> bool:
        """Tells whether we still hold the weights that it leaves out. If not, we need another."""
        names = self._local.source.names_of_left_out(snapshot)
        marks = {name: snapshot.frozen[index] for index, name in names.items()}
        self._needs_snapshot = bool(marks) and not self._local.holds(marks)
        return not self._needs_snapshot

    def note_vote(self, voter: Voter) -> None:
        if voter.is_outvoted and voter.vote.tensors:
            self._watch.reject()
        else:
            self._conflicts.append(voter.is_outvoted)

    def begin(self, *, is_first_attempt: bool) -> None:
        watch, self._needs_snapshot = self._watch, False
        self._names = list(watch.spoilt or watch.edits) or self._names
        if watch.fault is not None and is_first_attempt:
            logger.warning("%s, so this peer gives up its samples for another's state", watch.fault)

    def end(self, *, has_loaded: bool) -> None:
        if has_loaded:
            logger.info("this peer has the run's state again, at step %d", self._local.history.step)
            self._conflicts.append(True)
        elif (fault := self._watch.fault) is not None:
            error = NoContributorsError if self._watch.spoilt else UsageError
            raise error(
                f"{fault}, and no other peer holds a sound state; the model has diverged or been "
                "edited, so put its weights back, or load a checkpoint"
            )

    def cancel(self) -> None:
        self._needs_snapshot = False

    def require_few_conflicts(self) -> None:
        if sum(self._conflicts) >= MAX_CONFLICTS and not self._is_helper:
            self._conflicts.clear()
            raise UsageError(
                f"{list_names(self._names) or 'a weight'} keeps changing outside step(), and not "
                "alike on all peers, so this peer's samples keep being left out; make the change "
                "in `on_step` instead, and not in the loop or in a layer's forward pass"
            )
