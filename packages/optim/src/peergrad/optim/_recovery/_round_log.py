"""Holds consecutive rounds, in memory while they are small and otherwise on disk."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeAlias

from peergrad.optim._local._updates import Round, Update
from peergrad.optim._recovery._spool import Spool, SpooledTree
from peergrad.optim._state._history import History
from peergrad.utils import Offload, ProtocolError

logger = logging.getLogger("peergrad.optim")


@dataclass(frozen=True, eq=False)
class SpilledRound:
    """This stands for a round that is on disk. Its methods block, and may raise `OSError`."""

    parent: History
    history: History
    nbytes: int
    tensor_count: int
    tree: SpooledTree
    is_replayed: ClassVar[bool] = True

    def read(self) -> Round:
        try:
            update = Round.from_tree(self.tree.read())
            update.verify()
        except ProtocolError as error:
            raise OSError(f"a temporary file is damaged: {error}") from None
        return update

    def to_tree(self) -> Any:
        """Returns what `Round.to_tree` did, for a transfer to read by chunk."""
        return self.tree.open()


LoggedRound: TypeAlias = Round | SpilledRound
PendingUpdate: TypeAlias = Update | SpilledRound


class RoundLog:
    """Each of its rounds follows from the one before. It belongs to the node's loop."""

    def __init__(self, spool: Spool, offload: Offload, allowance_bytes: int) -> None:
        self._spool = spool
        self._offload = offload
        self._allowance_bytes = allowance_bytes
        self._spilling = asyncio.Lock()
        self._failed_at: History | None = None
        self.rounds: list[LoggedRound] = []
        self.disk_fault: str | None = None
        """It says why rounds have had to stay in memory, if they ever have."""

    def add(self, latest: LoggedRound) -> None:
        assert not self.rounds or self.rounds[-1].history == latest.parent
        self.rounds.append(latest)

    def after(self, history: History) -> list[LoggedRound]:
        """Returns the rounds that lead from `history` to the latest, if we have them all."""
        rounds = self.rounds
        start = history.rounds - rounds[0].parent.rounds if rounds else -1
        return (
            rounds[start:] if 0 <= start < len(rounds) and rounds[start].parent == history else []
        )

    def keep_last(self, count: int) -> None:
        del self.rounds[: max(len(self.rounds) - count, 0)]

    def takes_more_memory_than(self, nbytes: int, *, rounds: int = 0) -> bool:
        """It must be past both."""
        sizes = [each.nbytes for each in self.rounds if isinstance(each, Round)]
        return len(sizes) > rounds and sum(sizes) > nbytes

    async def spill(self) -> None:
        """Moves rounds to disk until the rest fit the allowance. A new round brings a new try."""
        async with self._spilling:
            while self.takes_more_memory_than(self._allowance_bytes):
                if (latest := self.rounds[-1].history) == self._failed_at:
                    return
                if fault := await self._spill(next(e for e in self.rounds if isinstance(e, Round))):
                    self._failed_at = latest
                    self.note_disk_fault(fault)

    def note_disk_fault(self, fault: str) -> None:
        if self.disk_fault is None:
            logger.warning("few past rounds can be kept for catching up: %s", fault)
        self.disk_fault = fault

    async def _spill(self, update: Round) -> str | None:
        """Returns why it has failed, if it has."""
        tree = await self._offload(partial(self._write, update))
        if isinstance(tree, str):
            return tree
        spilled = SpilledRound(
            update.parent, update.history, update.nbytes, update.tensor_count, tree
        )
        self.rounds = [spilled if each is update else each for each in self.rounds]
        return None

    def _write(self, update: Round) -> SpooledTree | str:
        """An error that crossed threads would hold the round in a cycle, through its traceback."""
        try:
            return self._spool.write(update.to_tree())
        except OSError as error:
            return str(error)
