"""Saves our stage at the rounds that say so, and tells the others what our folder has."""

import asyncio
import logging
import math
from functools import partial
from typing import Any

from peergrad.optim import DamagedCheckpointError, History, ModelPart, pause_after_save
from peergrad.remote._pipeline._limits import MAX_LISTED_CHECKPOINTS
from peergrad.remote._pipeline._local._checkpoints import StageFolder
from peergrad.remote._pipeline._roster import Roster
from peergrad.remote._pipeline._rules._record import RoundRecord
from peergrad.remote._pipeline._state._holder import StageHolder
from peergrad.utils import Offload, TaskOwner, UsageError, WaitNotice

logger = logging.getLogger("peergrad.remote")

# torch reports a failed allocation as a RuntimeError.
_FAULTS = OSError, UsageError, MemoryError, RuntimeError


class StageSaver:
    """A save that fails is a warning, since the run and the earlier files are still sound."""

    def __init__(
        self,
        folder: StageFolder,
        roster: Roster,
        holder: StageHolder,
        offload: Offload,
        tasks: TaskOwner,
    ) -> None:
        self._folder, self._roster, self._holder = folder, roster, holder
        self._offload, self._tasks = offload, tasks
        self._began_at = self._due_at = roster.clock()
        self._writing: asyncio.Task[None] | None = None

    @property
    def is_due(self) -> bool:
        return self._roster.clock() >= self._due_at

    async def open(self) -> None:
        """Raises if the folder has checkpoints and all are damaged, lest the run begin again."""
        await self.survey()
        self._require_some_whole()

    async def survey(self) -> None:
        files = await self._offload(self._folder.survey)
        listed = tuple((each.stage, each.history) for each in files)[:MAX_LISTED_CHECKPOINTS]
        self._roster.update(checkpoints=listed)

    async def load(self, stage: int, history: History) -> None:
        """It loads nothing if the file has gone or is damaged, or is no longer the run's target."""
        if (saved := await self._offload(partial(self._folder.load, stage, history))) is None:
            await self.survey()
            self._require_some_whole()
        elif self._roster.target().history == history:
            await self._holder.load(*saved, f"the checkpoint in {self._folder.path}")
            logger.info("stage %d resumes from step %d", stage, history.step)

    async def begin(self) -> None:
        """Returns once the state has been copied, and writes that in the background."""
        await self.finish()
        ours, began_at = self._roster.ours, self._roster.clock()
        if ours.history is None or (ours.stage, ours.history) in ours.checkpoints:
            return
        try:
            copied = await self._holder.copy(ModelPart.copy_state)
        except _FAULTS as error:
            self._note_end(began_at, ours.history, error)
        else:
            if copied is not None:
                self._due_at = math.inf
                self._writing = self._tasks.spawn(self._write(*copied, began_at))

    async def finish(self) -> None:
        if self._writing is not None:
            with WaitNotice(logger, f"still writing a checkpoint to {self._folder.path}"):
                await asyncio.wait([self._writing])
            self._writing = None

    async def _write(self, state: Any, record: RoundRecord, stage: int, began_at: float) -> None:
        try:
            await self._offload(partial(self._folder.save, stage, state, record))
            await self.survey()
        except _FAULTS as error:
            self._note_end(began_at, record.history, error)
        else:
            self._note_end(began_at, record.history, None)

    def _note_end(self, began_at: float, history: History, error: BaseException | None) -> None:
        now, path = self._roster.clock(), self._folder.path
        if error is None:
            logger.info("step %d is saved in %s", history.step, path)
        else:
            text = "saving to %s fails, so step %d is not saved, but no earlier one is lost: %s"
            logger.warning(text, path, history.step, str(error) or type(error).__name__)
        self._due_at = now + pause_after_save(in_run=now - self._began_at, took=now - began_at)

    def _require_some_whole(self) -> None:
        if self._folder.faults and not self._roster.ours.checkpoints:
            text = f"{self._folder.path} has no whole checkpoint; empty it to go on without one:"
            raise DamagedCheckpointError("\n  ".join([text, *self._folder.faults.values()]))
