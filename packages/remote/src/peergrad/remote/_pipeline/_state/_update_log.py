"""Keeps the results of recent rounds on disk, for as long as a peer of our stage lacks them."""

import logging
from collections.abc import Collection
from typing import Any, NamedTuple

from peergrad.optim import History, Spool, SpooledTree
from peergrad.remote._pipeline._rules._status import ReplicaStatus

logger = logging.getLogger("peergrad.remote")

MAX_DISK_BYTES = 2**36
MAX_ROUNDS_FOR_JOINER = 1024
MAX_ROUNDS_FOR_ABSENTEE = 16
# A reply is applied once all of it has come, so this bounds a joiner's memory beyond one round.
MAX_REPLY_BYTES = 2**28
# A joiner learns only between two replies whether it is gaining on the run.
MAX_REPLY_ROUNDS = 16


class LoggedRound(NamedTuple):
    """This round has followed `parent`."""

    parent: History
    tree: SpooledTree
    nbytes: int


class UpdateLog:
    """Its rounds follow each other, up to our own history."""

    def __init__(self) -> None:
        self._spool = Spool(MAX_DISK_BYTES)
        self._rounds: list[LoggedRound] = []
        self._snapshot_at: int | None = None
        """Of the snapshots that peers may still be loading, the oldest is of this round."""
        self._has_warned = False

    def note_snapshot(self, history: History) -> None:
        self._snapshot_at = history.rounds if self._snapshot_at is None else self._snapshot_at

    def trim(self, head: History, absent: Collection[ReplicaStatus]) -> bool:
        """Drops what these peers do not lack, and tells whether they will need the next round."""
        known, needs = {head, *(each.parent for each in self._rounds)}, []
        if not any(each.is_loading and each.history not in known for each in absent):
            self._snapshot_at = None
        if (
            self._snapshot_at is not None
            and head.rounds - self._snapshot_at < MAX_ROUNDS_FOR_JOINER
        ):
            needs.append(self._snapshot_at)
        for each in absent:
            limit = MAX_ROUNDS_FOR_JOINER if each.is_loading else MAX_ROUNDS_FOR_ABSENTEE
            if each.history in known and each.history and head.rounds - each.history.rounds < limit:
                needs.append(each.history.rounds)
        first = min(needs, default=head.rounds)
        self._rounds = [each for each in self._rounds if each.parent.rounds >= first]
        return bool(needs)

    def write(self, tree: Any) -> SpooledTree | None:
        """It blocks. A full disk only keeps others from catching up, so it does not raise."""
        try:
            return self._spool.write(tree)
        except OSError as error:
            if not self._has_warned:
                logger.warning("peers may be unable to join this stage: %s", error)
            self._has_warned = True
            return None

    def append(self, logged: LoggedRound | None) -> None:
        """With None, a round has gone by that we lack, which makes the earlier ones useless."""
        self._rounds = [] if logged is None else [*self._rounds, logged]

    def after(self, history: History) -> list[SpooledTree]:
        parents = [each.parent for each in self._rounds]
        found, nbytes = list[SpooledTree](), 0
        for each in self._rounds[parents.index(history) :] if history in parents else ():
            if (nbytes := nbytes + each.nbytes) > MAX_REPLY_BYTES and found:
                break
            found.append(each.tree)
        return found[:MAX_REPLY_ROUNDS]
