"""Takes this peer to a stage, and that stage to the run's target.

Each action makes one download or load, and the next is chosen afresh from the statuses. A joiner
loads a snapshot and then replays the rounds that have committed meanwhile. The run waits for it
only while it fetches the last few.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeAlias

from peergrad.averaging import NoStateError
from peergrad.optim import History, RunFinishedError
from peergrad.p2p import PeerId
from peergrad.remote._errors import StageError
from peergrad.remote._pipeline._limits import (
    FINISHED_SECONDS,
    PATIENCE_SECONDS,
    RETRY_SECONDS,
    STUCK_SECONDS,
)
from peergrad.remote._pipeline._local._stage import StageUpdate
from peergrad.remote._pipeline._roster import Roster
from peergrad.remote._pipeline._rules._placement import neediest_stage
from peergrad.remote._pipeline._rules._record import RoundRecord
from peergrad.remote._pipeline._rules._status import ReplicaActivity, encode_history, generation_of
from peergrad.remote._pipeline._rules._target import Target
from peergrad.remote._pipeline._settings import PipelineSettings
from peergrad.remote._pipeline._state._donor import StageRequest
from peergrad.remote._pipeline._state._downloads import StageDownloads, split_record
from peergrad.remote._pipeline._state._holder import StageHolder
from peergrad.remote._pipeline._state._saver import StageSaver
from peergrad.utils import MismatchError, NetworkError, ProtocolError, WaitNotice, wait_at_most

logger = logging.getLogger("peergrad.remote")

MAX_FRUITLESS_DOWNLOADS = 3

Action: TypeAlias = Callable[[], Awaitable[None]]


class TargetFollower:
    """Its calls raise if waiting cannot help."""

    def __init__(
        self,
        settings: PipelineSettings,
        roster: Roster,
        holder: StageHolder,
        downloads: StageDownloads,
        saver: StageSaver | None,
    ) -> None:
        self._settings, self._roster, self._holder = settings, roster, holder
        self._downloads, self._saver = downloads, saver
        self._least_lag, self._fruitless = math.inf, 0
        self._lacks_end_since: float | None = None
        self._vacant: tuple[int, ...] = ()
        self._setback = ""

    def is_aligned(self) -> bool:
        """Tells whether we hold our stage at the target, or have built it for a run to begin."""
        return self._next() is None

    async def align(self, *, unless: Callable[[], bool] = lambda: False) -> None:
        roster, run_id = self._roster, self._settings.run_id
        notice = WaitNotice(logger, lambda: self._setback and f"{run_id!r}: {self._setback}")
        while not unless() and (action := self._next()) is not None:
            if isinstance(action, str):
                self._setback = ""
                # Our donors may still be applying a round that others have shown already.
                is_close = roster.ours.history is not None and roster.target().is_live
                roster.enter(ReplicaActivity.ARRIVING if is_close else ReplicaActivity.AWAY)
                await roster.wait_until(
                    lambda: unless() or not isinstance(self._next(), str), lambda: str(self._next())
                )
                continue
            with notice:
                await self._keep_trying(action)
        self._least_lag, self._fruitless, self._setback = math.inf, 0, ""

    async def settle_doubt(self) -> None:
        """Takes the round that we have prepared, if it turns out that others have committed it."""
        roster = self._roster

        def is_settled() -> bool:
            prepared = roster.ours.prepared_id
            in_it = (e.is_in_plan and e.plan_id == prepared for e in roster.statuses.values())
            return not (prepared and any(in_it)) or bool(self._witnesses())

        await wait_at_most(STUCK_SECONDS, roster.changes.wait_until(is_settled))
        if witnesses := self._witnesses():
            await self._try(partial(self._adopt, witnesses))

    def require_unfinished_or_held(self, is_held: bool, *, patience: float) -> None:
        """Raises if a finished run has lacked what we need for `patience` seconds."""
        now, history = self._roster.clock(), self._roster.target().history
        end = self._roster.presence.end
        final_step = history.step if history and history.is_final else end and end.step
        if is_held or final_step is None:
            self._lacks_end_since = None
        elif self._lacks_end_since is None:
            self._lacks_end_since = now
        elif now - self._lacks_end_since >= patience:
            self._lacks_end_since = None
            raise RunFinishedError(
                f"the run {self._settings.run_id!r} has finished at step {final_step}, and its "
                "live peers do not hold all of its final state; start the stages with a "
                "checkpoint_dir that has it, or use a new run_id"
            )

    async def _keep_trying(self, action: Action | str | None) -> None:
        while callable(action) and not await self._try(action):
            await asyncio.sleep(RETRY_SECONDS)
            action = self._next()

    async def _try(self, action: Action) -> bool:
        try:
            await action()
        except (NoStateError, ProtocolError) as error:
            self._setback = f"this peer cannot load its stage yet: {error}"
            logger.info("%s", self._setback)
            return False
        self._setback = ""
        return True

    def _next(self) -> Action | str | None:
        """Returns what to do, or what to wait for, or None if there is nothing."""
        roster, holder = self._roster, self._holder
        roster.require_compatible()
        if witnesses := self._witnesses():
            return partial(self._adopt, witnesses)
        self._note(target := roster.target())
        ours, history = roster.ours, target.history
        if reason := self._reason_to_hold_off(target):
            return reason
        if (stage := self._stage_for(target)) is None:
            return self._describe_wait(target)
        if ours.history not in (None, history) and target.fallback is not None:
            return self._describe_wait(target)
        if holder.stage is None or holder.stage.index != stage:
            return partial(self._build, stage)
        if history is None or ours.history == history:
            return None
        if (stage, history) in ours.checkpoints:
            return partial(self._resume, stage, history)
        holders = target.holders.get(stage, ())
        if donors := [each for each in holders if roster.statuses[each].history == history]:
            return partial(self._download, stage, history, donors)
        return self._describe_wait(target)

    def _witnesses(self) -> list[PeerId]:
        prepared, statuses = self._roster.ours.prepared_id, self._roster.statuses
        return [peer for peer, each in statuses.items() if prepared and each.round_id == prepared]

    def _note(self, target: Target) -> None:
        roster, run_id, history = self._roster, self._settings.run_id, target.history
        if history is None:
            return
        if not roster.ours.has_seen_run:
            roster.update(has_seen_run=True)
        # Peers that start together are not all there at once, which is no news.
        vacant = tuple(each for each in target.vacant if each not in target.holders)
        if vacant != self._vacant and vacant and roster.ours.seconds:
            logger.warning("%r is waiting: %s", run_id, roster.describe_vacancy(target))
        self._vacant = vacant
        if (lost := target.abandoned) and roster.ours.generation <= generation_of(lost):
            logger.warning(
                "%r goes back from step %d to step %d on all its stages, since that is the latest "
                "of which every stage can be had; the steps between are lost",
                *(run_id, lost.step, history.step),
            )
            roster.update(generation=generation_of(lost) + 1)

    def _reason_to_hold_off(self, target: Target) -> str | None:
        roster, history = self._roster, target.history
        if history is None or not history.step:
            self._require_working_stages()
        end = roster.presence.end
        if end is not None and (history is None or history.stage < end.stage):
            patience = FINISHED_SECONDS if history else PATIENCE_SECONDS
            self.require_unfinished_or_held(False, patience=patience)
            return f"it has finished at step {end.step}, and no live peer holds that"
        if history is not None:
            is_held = not (history.is_final and target.vacant)
            # A peer that has only just resumed its stage needs no other, until it asks for a round.
            is_ready = roster.ours.activity is ReplicaActivity.READY
            if is_held or is_ready or roster.ours.history != history:
                self.require_unfinished_or_held(is_held, patience=FINISHED_SECONDS)
            return None
        if any(each.has_seen_run for each in roster.statuses.values()):
            return "no stage has a replica any more, and a run never goes on with fresh weights"
        if silent := roster.presence.absences().silent:
            return (
                f"{len(silent)} of its peers may hold it and do not answer, such as {silent[0]}; "
                "if they have died, the DHT stops listing them within two minutes"
            )
        self._require_equal_ties()
        return None

    def _require_working_stages(self) -> None:
        """Before the first step, the fault is likely the script's, and nothing can be lost."""
        statuses = self._roster.statuses.values()
        for stage, failure in self._roster.failures.items():
            if not any(e.stage == stage and not (e.failure or e.is_closing) for e in statuses):
                del self._roster.failures[stage]
                raise StageError(f"on another peer, {failure}")

    def _require_equal_ties(self) -> None:
        first: dict[int, tuple[int | None, str]] = {}
        for each in self._roster.statuses.values():
            for tie, text in each.ties.items():
                stage, expected = first.setdefault(tie, (each.stage, text))
                if text != expected:
                    raise MismatchError(
                        f"the weight of tied[{tie}] would not stay equal: in stage {stage} it is "
                        f"{expected}, and in stage {each.stage} it is {text}"
                    )

    def _stage_for(self, target: Target) -> int | None:
        roster, ours = self._roster, self._roster.ours
        if roster.us in target.takers:
            return target.takers[roster.us]
        possible = [
            stage
            for stage in range(roster.stages)
            if target.history is None
            or stage in target.holders
            or (stage, target.history) in ours.checkpoints
        ]
        if ours.is_pinned or ours.history is not None or ours.stage in possible:
            return ours.stage
        return (
            neediest_stage(roster.us, roster.statuses, roster.stages, possible)
            if possible
            else None
        )

    def _describe_wait(self, target: Target) -> str:
        if target.vacant:
            return self._roster.describe_vacancy(target)
        return "the peers that are to hold this peer's stage are still loading it"

    async def _build(self, stage: int) -> None:
        logger.info("this peer takes stage %d of %r", stage, self._settings.run_id)
        self._roster.enter(ReplicaActivity.LOADING)
        await self._holder.build(stage)

    async def _resume(self, stage: int, history: History) -> None:
        assert self._saver is not None
        self._roster.enter(ReplicaActivity.LOADING)
        await self._saver.load(stage, history)

    async def _adopt(self, witnesses: Sequence[PeerId]) -> None:
        round_id = self._roster.ours.prepared_id
        self._roster.enter(ReplicaActivity.ARRIVING)
        tree = await self._downloads.fetch(witnesses, StageRequest.RECORD, 0, round_id)
        if (record := RoundRecord.from_tree(tree)).id != round_id:
            raise ProtocolError("a peer has sent the record of another round")
        await self._holder.apply(record)
        await self._save_if_told(record)

    async def _download(self, stage: int, head: History, donors: Sequence[PeerId]) -> None:
        ours = self._roster.ours.history
        if ours is not None and (lag := head.rounds - ours.rounds) > 0:
            is_last = not self._note_lag(lag) or lag == 1
            self._roster.enter(ReplicaActivity.ARRIVING if is_last else ReplicaActivity.LOADING)
            try:
                return await self._replay(stage, ours, donors)
            except NoStateError as error:
                logger.info(
                    "this peer loads a snapshot, and not the rounds since %d: %s", ours.step, error
                )
        self._roster.enter(ReplicaActivity.LOADING)
        return await self._load_snapshot(stage, donors)

    def _note_lag(self, lag: int) -> bool:
        """Tells whether we are closer than ever, and raises if we have long not been."""
        is_closer, self._least_lag = lag < self._least_lag, min(lag, self._least_lag)
        # A download that has failed says nothing of our link.
        self._fruitless = 0 if is_closer else self._fruitless + (not self._setback)
        if self._fruitless > MAX_FRUITLESS_DOWNLOADS:
            assert self._holder.stage is not None
            trained = [each for each in self._holder.stage.part.parameters if each.requires_grad]
            self._least_lag, self._fruitless = math.inf, 0
            raise NetworkError(
                f"this peer cannot catch up with stage {self._holder.stage.index}: its link must "
                f"carry {sum(4 * each.numel() for each in trained) / 1e6:,.1f} MB of gradients in "
                "less time than a step takes; raise target_batch_size, or split into more stages"
            )
        return is_closer

    async def _replay(self, stage: int, since: History, donors: Sequence[PeerId]) -> None:
        rounds = await self._downloads.fetch(
            donors, StageRequest.ROUNDS, stage, encode_history(since)
        )
        if not isinstance(rounds, list):
            raise ProtocolError("a donor's rounds are malformed")
        while rounds:
            update, record = split_record(rounds.pop(0), "update")
            assert self._holder.stage is not None
            if record.history.rounds != since.rounds + 1:
                raise ProtocolError("a donor's rounds do not follow each other")
            await self._holder.apply(record, StageUpdate.from_tree(update, self._holder.stage.part))
            await self._save_if_told(record)
            since = record.history

    async def _load_snapshot(self, stage: int, donors: Sequence[PeerId]) -> None:
        assert self._holder.stage is not None
        reuse = self._holder.stage.part.reusable()
        tree = await self._downloads.fetch(donors, StageRequest.SNAPSHOT, stage, reuse=reuse)
        state, record = split_record(tree, "state")
        if (ours := self._roster.ours.history) is not None:
            if self._roster.target().history == ours or self._witnesses():
                return  # The run has come back to us meanwhile.
            if ours.step and ours.rounds >= record.history.rounds:
                text = "this peer gives up its step %d, and follows the others from their step %d"
                logger.warning(text, ours.step, record.history.step)
        await self._holder.load(state, record, f"the run {self._settings.run_id!r}")

    async def _save_if_told(self, record: RoundRecord) -> None:
        if self._saver and record.is_saved:
            await self._saver.begin()
