"""`AsyncPipeline` joins a pipeline's parts, and takes them through the user's calls."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, NoReturn, TypeVar, Unpack

import torch
from torch import nn

from peergrad.averaging import AsyncAverager, AsyncStateTransfer
from peergrad.dht import AsyncDHT
from peergrad.optim import BatchFeed, Metric, Proposal, StageReport, require_values
from peergrad.remote._errors import StageError
from peergrad.remote._pipeline import _limits as limits
from peergrad.remote._pipeline._compute import Compute
from peergrad.remote._pipeline._local._checkpoints import StageFolder
from peergrad.remote._pipeline._local._source import EvaluationSource, TrainingSource
from peergrad.remote._pipeline._local._stage import LocalStage
from peergrad.remote._pipeline._roster import Roster
from peergrad.remote._pipeline._rounds._attempt import AttemptContext
from peergrad.remote._pipeline._rounds._neighbours import NeighbourStreams
from peergrad.remote._pipeline._rounds._planning import Planning
from peergrad.remote._pipeline._rounds._rounds import PipelineRounds
from peergrad.remote._pipeline._rules import _departure as departure
from peergrad.remote._pipeline._rules._status import Goal, ReplicaActivity, generation_of, losses_at
from peergrad.remote._pipeline._settings import PipelineOptions, PipelineSettings
from peergrad.remote._pipeline._state._donor import StageDonor
from peergrad.remote._pipeline._state._downloads import StageDownloads
from peergrad.remote._pipeline._state._follower import TargetFollower
from peergrad.remote._pipeline._state._gathering import WeightGatherer
from peergrad.remote._pipeline._state._holder import StageHolder
from peergrad.remote._pipeline._state._saver import StageSaver
from peergrad.utils import AsyncResource, Offload, UsageError, require_flag

logger = logging.getLogger("peergrad.remote")

T = TypeVar("T")


class AsyncPipeline(AsyncResource):
    """Runs a `Pipeline` on the node's loop, and all its computing through `compute`.

    Start it, and then await `arrive`. Any thread may read its properties.
    """

    def __init__(self, dht: AsyncDHT, compute: Offload, **options: Unpack[PipelineOptions]) -> None:
        self._settings = settings = PipelineSettings.of(options)
        super().__init__(parent=dht)
        node, offload, tasks = dht.node, dht.node.runtime.offload, self._tasks
        self._roster = roster = Roster(dht, settings)
        self._compute = Compute(compute, roster)
        self.batch_feed = BatchFeed(str(dht.peer_id), settings.total_steps)
        self._source = source = TrainingSource(self.batch_feed)
        self._holder = holder = StageHolder(settings, roster, source, self._compute, offload)
        self._saver = None
        if settings.checkpoint_dir is not None:
            folder = StageFolder(settings.checkpoint_dir, roster.stages)
            self._saver = StageSaver(folder, roster, holder, offload, tasks)
        provide = StageDonor(holder, offload).provide
        self._transfer = AsyncStateTransfer(dht, roster.presence.name, provide=provide)
        self._averager = AsyncAverager(roster.membership, roster.presence.name)
        self._neighbours = NeighbourStreams(
            node, settings.run_id, settings.codec, roster.changes, tasks
        )
        downloads = StageDownloads(self._transfer, roster)
        self._follower = TargetFollower(settings, roster, holder, downloads, self._saver)
        self._gatherer = WeightGatherer(settings, roster, holder, downloads, self._follower)
        context = AttemptContext(
            settings=settings, roster=roster, neighbours=self._neighbours, compute=self._compute
        )
        planning = Planning(roster, settings.target, node.runtime.random)
        self._rounds = PipelineRounds(
            context, planning, self._averager, holder, self._saver, source
        )
        self._one_call = asyncio.Lock()
        self._metric: Metric | None = None
        self._evaluations = (0, 0), 0
        """At this step of this generation, `evaluate` has been called so often."""
        self._announced_end: int | None = None

    @property
    def stage(self) -> int:
        return self._require_stage().index

    @property
    def module(self) -> nn.Module:
        return self._require_stage().part.module

    @property
    def global_step(self) -> int:
        return self._holder.latest.history.step if self._holder.latest else 0

    @property
    def finished(self) -> bool:
        if (record := self._holder.record) is None or not record.history.is_final:
            return False
        ours, theirs = self._settings.total_steps, record.ledger.total_steps
        return ours is None or theirs is None or ours <= theirs

    async def arrive(self) -> None:
        """Returns once this peer has built a stage, and has loaded it if the run has begun."""
        await self._run(self._follower.align())

    async def step(self, batches: Iterable[Any] | None) -> float | None:
        if batches is None and not self._settings.stage:
            raise UsageError("step() needs batches on any peer that may hold the first stage")
        await self._run(self._step(batches))
        return self._holder.latest.loss if self._holder.latest else None

    async def evaluate(self, batches: Iterable[Any] | None) -> float:
        if batches is None and not self._settings.stage:
            raise UsageError("evaluate() needs batches on any peer that may hold the first stage")
        return await self._run(self._evaluate(batches))

    async def finish(self) -> None:
        await self._run(self._work(Goal.FINISH, lambda: self.finished))

    async def gather_state_dict(self, *, sequential: bool = False) -> dict[str, Any]:
        sequential = require_flag("sequential", sequential)
        return await self._run(self._gatherer.gather(sequential=sequential))

    async def leave(self, timeout: float) -> None:
        """Saves our stage, and waits a while if only we can give it to peers that stay."""
        await self._run(self._leave(timeout))

    async def wait_for_last_call(self) -> None:
        async with self._one_call:
            pass

    def submit_metric(self, value: float | torch.Tensor) -> None:
        self._metric = Metric(self.global_step, require_values({"the metric": value})["the metric"])

    def publish(self, /, **values: float | torch.Tensor) -> None:
        self._roster.presence.publish(values, self.global_step)

    async def _open(self) -> None:
        await self._roster.add_attributes()
        if self._saver:
            await self._saver.open()
        self._neighbours.open()
        for service in self._transfer, self._averager:
            await service.start()
            self._depend_on(service)
        await self._roster.presence.open(self._tasks, self._describe_stage)
        self._tasks.spawn_vital(self._roster.keep_acknowledging())
        self._tasks.spawn_vital(self._keep_inquiring())

    async def _close(self) -> None:
        await self._averager.close()
        await self._transfer.close()
        await self._roster.presence.close()
        await self._neighbours.close()
        self._rounds.attempt = self._holder.prepared = None
        self._holder.log.append(None)

    async def _run(self, work: Coroutine[Any, Any, T]) -> T:
        with contextlib.closing(work):
            async with self._one_call:
                return await self._call(self._as_call(work))

    async def _as_call(self, work: Coroutine[Any, Any, T]) -> T:
        """However a call ends, the others must not go on waiting for our part of a plan."""
        failure = ""
        self._roster.update(failure="")
        try:
            result = await work
        except UsageError as error:
            failure = self._describe_failure(error)[: limits.MAX_TEXT_CHARACTERS]
            raise
        finally:
            self._rounds.forget_work()
            if not self._roster.ours.is_closing:
                self._roster.enter(ReplicaActivity.AWAY, failure=failure)
            self._show()
        await self._conclude()
        return result

    def _describe_failure(self, error: UsageError) -> str:
        """Returns nothing unless the fault is in this peer's own stage or batches."""
        if isinstance(error, StageError):
            return str(error) if error.__cause__ else ""
        if type(error) is not UsageError:
            return ""
        return f"stage {self._roster.ours.stage} failed: {error}"

    async def _step(self, batches: Iterable[Any] | None) -> None:
        await self._compute(partial(self._source.use, () if batches is None else batches))
        entry, taken = self.global_step, self._rounds.steps

        def has_stepped() -> bool:
            """A step that is taken again after the run has gone back is as good as the next."""
            ours = self._roster.ours.history
            has_caught_up = self.global_step > entry and ours == self._roster.target().history
            has_taken_part = self._rounds.steps > taken
            return self.finished or (ours is not None and (has_caught_up or has_taken_part))

        await self._work(Goal.STEP, has_stepped)
        if self._holder.latest and self._holder.latest.loss is not None:
            await self._compute(partial(self.publish, loss=self._holder.latest.loss))

    async def _evaluate(self, batches: Iterable[Any] | None) -> float:
        step, roster = self.global_step, self._roster
        place = step, generation_of(self._holder.latest.history) if self._holder.latest else 0
        index = self._evaluations[1] if self._evaluations[0] == place else 0
        if index >= limits.MAX_EVALUATIONS:
            raise UsageError(f"a step can be evaluated at most {limits.MAX_EVALUATIONS} times")

        def is_over() -> bool:
            has_result = len(losses_at(step, roster.statuses)) > index
            return (has_result or self.global_step != step) and self._holder.record is not None

        await self._work(Goal.EVALUATE, is_over, batches)
        self._evaluations = place, index + 1
        if len(losses := losses_at(step, roster.statuses)) > index:
            return losses[index]
        logger.warning(
            "step %d was not evaluated: no peer of the first stage has asked for it", step
        )
        return math.nan

    async def _work(
        self, goal: Goal, is_done: Callable[[], bool], evaluated: Iterable[Any] | None = None
    ) -> None:
        roster, rounds, follower = self._roster, self._rounds, self._follower
        evaluation = None
        while True:
            await follower.align(unless=is_done)
            if is_done():
                return
            rows = 0.0
            if roster.ours.stage == 0 and goal is Goal.STEP:
                self._require_fruitful()
                rows = await self._compute(self._source.prepare)
            elif roster.ours.stage == 0 and evaluated is not None and evaluation is None:
                evaluation = await self._compute(partial(EvaluationSource, evaluated))
            self._show()
            count = evaluation.count if evaluation else 0
            roster.enter(
                ReplicaActivity.READY, goal=goal, batch_rows=rows, evaluation_batches=count
            )
            proposal = Proposal(
                total_steps=self._settings.total_steps,
                ends_run=goal is Goal.FINISH or self.finished,
                metric=self._metric,
            )
            await rounds.take_plan(
                proposal, evaluation, lambda: is_done() or not follower.is_aligned()
            )

    def _require_fruitful(self) -> None:
        if self._rounds.barren_rounds >= limits.MAX_BARREN_ROUNDS:
            self._rounds.barren_rounds = 0
            raise UsageError(
                f"no micro-batch has given a finite gradient in {limits.MAX_BARREN_ROUNDS} rounds; "
                "the model may have diverged, or the loss may have counted no target"
            )

    async def _conclude(self) -> None:
        """The process may exit next, so the end is on disk and in the DHT before a call returns."""
        record = self._holder.record
        if record is not None and self.finished and self._announced_end != record.history.stage:
            if self._saver:
                await self._saver.begin()
                await self._saver.finish()
            await self._roster.presence.announce_end(record.history, record.ledger.total_steps)
            self._announced_end = record.history.stage

    async def _leave(self, timeout: float) -> None:
        roster, us = self._roster, self._roster.us
        await self._follower.settle_doubt()
        roster.enter(ReplicaActivity.CLOSING)
        if self._saver:
            await self._saver.begin()
            await self._saver.finish()
        until = roster.clock() + timeout

        def may_go() -> bool:
            if not departure.is_last_holder(us, roster.statuses):
                return True
            # A download is worth more than the timeout.
            is_wanted = departure.is_being_downloaded(
                us, roster.statuses, roster.target(), roster.stages
            )
            return roster.clock() >= until and not (timeout and is_wanted)

        def is_asked() -> bool:
            return departure.is_asked_to_evaluate(us, roster.statuses)

        what = f"this peer is closing, and no other holds stage {roster.ours.stage}"
        while True:
            await roster.wait_until(lambda: may_go() or is_asked(), lambda: what)
            if may_go():
                return
            await self._work(Goal.STEP, lambda: not is_asked())
            roster.enter(ReplicaActivity.CLOSING)

    async def _keep_inquiring(self) -> NoReturn:
        """While a stage lacks, it matters who is silent, and what others have saved for us."""
        while True:
            if not self._roster.target().is_live:
                await self._roster.presence.inquire()
                if self._saver:
                    with contextlib.suppress(UsageError):  # The next save says what is wrong.
                        await self._saver.survey()
            await asyncio.sleep(limits.INQUIRY_SECONDS)

    def _show(self) -> None:
        ours, meter = self._roster.ours, self._rounds.meter
        share, rate = (meter.share, meter.rate) if ours.stage == 0 else (0, 0.0)
        self._roster.presence.show(
            ours.history,
            batch_size=round(ours.batch_rows),
            share=share,
            rate=rate,
            target=self._settings.target,
        )

    def _describe_stage(self) -> StageReport:
        ours, attempt = self._roster.ours, self._rounds.attempt
        return StageReport(
            stages=self._roster.stages,
            stage=ours.stage,
            queued=attempt.queued if attempt else 0,
            seconds_per_batch=0.0 if ours.stage is None else ours.seconds.get(ours.stage, 0.0),
            utilization=self._rounds.meter.utilization,
            is_paused=ours.is_stuck or not self._one_call.locked(),
            vacant=self._roster.target().vacant,
        )

    def _require_stage(self) -> LocalStage:
        if (stage := self._holder.stage) is None:
            raise UsageError("this peer is between two stages, since a call was cut short")
        return stage
