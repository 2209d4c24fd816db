"""Takes this peer through one plan after another, until one of them commits."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from peergrad.averaging import AsyncAverager
from peergrad.optim import Proposal
from peergrad.p2p import PeerId
from peergrad.remote._pipeline._limits import MAX_EVALUATIONS, RETRY_SECONDS
from peergrad.remote._pipeline._local._source import EvaluationSource, HeldBatch, TrainingSource
from peergrad.remote._pipeline._local._stage import LocalStage, StageUpdate
from peergrad.remote._pipeline._rounds._attempt import (
    Attempt,
    AttemptContext,
    BrokenPlanError,
    LostWorkError,
)
from peergrad.remote._pipeline._rounds._meter import RoundMeter
from peergrad.remote._pipeline._rounds._planning import Planning
from peergrad.remote._pipeline._rounds._reductions import Reductions
from peergrad.remote._pipeline._rules import _record as records
from peergrad.remote._pipeline._rules._plan import Plan
from peergrad.remote._pipeline._rules._status import (
    Goal,
    ReplicaActivity,
    encode_history,
    losses_at,
)
from peergrad.remote._pipeline._state._holder import PreparedRound, StageHolder
from peergrad.remote._pipeline._state._saver import StageSaver
from peergrad.remote._pipeline._wire_pb2 import MemberReport
from peergrad.utils import ProtocolError, deserialize, serialize

logger = logging.getLogger("peergrad.remote")

SPOILT_CHANNEL = "spoilt"
# Most plans break for a cause that is gone at once, such as a member that has died.
PLANS_WITHOUT_PAUSE = 3
PLANS_BETWEEN_WARNINGS = 16
_ATTEMPTS_REMEMBERED = 4


class PipelineRounds:
    """It keeps our work from a plan that breaks, in case the next revises that."""

    def __init__(
        self,
        context: AttemptContext,
        planning: Planning,
        averager: AsyncAverager,
        holder: StageHolder,
        saver: StageSaver | None,
        source: TrainingSource,
    ) -> None:
        self._context, self._roster, self._planning = context, context.roster, planning
        self._averager, self._holder, self._saver, self._source = averager, holder, saver, source
        self._batches = deque[tuple[bytes, dict[int, HeldBatch]]](maxlen=_ATTEMPTS_REMEMBERED)
        self._broken_plans = 0
        self.meter = RoundMeter(context.roster, context.neighbours)
        self.attempt: Attempt | None = None
        self.steps = 0
        """We have been a member of so many."""
        self.barren_rounds = 0
        """So many rounds in a row have had batches, and have counted none."""
        self._roster.membership.add_channel(SPOILT_CHANNEL, self._receive_spoilt)

    async def take_plan(
        self,
        proposal: Proposal,
        evaluation: EvaluationSource | None,
        should_stop: Callable[[], bool],
    ) -> None:
        """Call it once we are ready. It returns when a plan has committed or broken."""
        self.meter.begin_waiting()
        if (plan := await self._planning.next_plan(should_stop, self.meter.plan_seconds)) is None:
            return
        try:
            await self._take_part(plan, proposal, evaluation)
        except (BrokenPlanError, ProtocolError) as error:
            self._note_broken(plan, error)
        else:
            self._broken_plans = 0
            self.forget_work()
        self._roster.enter(
            ReplicaActivity.AWAY, unstarted=self.attempt.unstarted if self.attempt else ()
        )
        if self._broken_plans > PLANS_WITHOUT_PAUSE:
            await asyncio.sleep(RETRY_SECONDS)

    def forget_work(self) -> None:
        self.attempt = None
        self.meter.forget_round()
        self._batches.clear()
        self._roster.update(plan_id=b"")

    async def _take_part(
        self, plan: Plan, proposal: Proposal, evaluation: EvaluationSource | None
    ) -> None:
        roster, stage, meter = self._roster, self._holder.stage, self.meter
        assert stage is not None
        require_intact = partial(self._require_intact, plan)
        losses = losses_at(plan.history.step, roster.statuses) if plan.history else ()
        self._holder.prepare(None)
        meter.begin_plan()
        attempt = await self._enter(plan, stage, evaluation)
        await attempt.run_passes(require_intact)
        meter.end_phase("prepare")
        reductions = Reductions(self._context, self._averager, plan, stage, require_intact)
        update = await reductions.average(contributes=bool(attempt.counted))
        report = await self._report(attempt, stage, update, proposal)
        if plan.goal is not Goal.EVALUATE:
            self._holder.prepare(PreparedRound(plan, update, list(attempt.batches.values())))
        self._note_gradients(attempt, stage, update)
        del update
        meter.end_phase("exchange")
        reports = await reductions.commit(report)
        if not records.are_consistent(plan, reports):
            self._holder.prepare(None)
            raise LostWorkError("the stages have not counted the same micro-batches")
        if plan.goal is Goal.EVALUATE:
            losses = (*losses, records.mean_loss(reports))[:MAX_EVALUATIONS]
            roster.update(evaluated=plan.history, losses=losses, round_id=plan.id)
            return
        meter.end_phase("commit")
        record = records.next_record(stage.record, plan, reports, self._context.settings)
        await self._holder.apply(record)
        if record.factor is not None:
            self.steps += 1
            meter.end_step(attempt, reports, reductions.results, record.history.step)
        self._note_drops(attempt, has_stepped=record.factor is not None)
        if roster.us in records.dissenters(plan, reports) and self._holder.is_spare:
            logger.warning(
                "the weights of stage %d differ from those of its other replicas, so this peer "
                "loads theirs; unlike hardware may cause that, and so does any edit of the module",
                stage.index,
            )
            self._holder.give_up(next_stage=stage.index)
        elif self._saver and record.is_saved:
            await self._saver.begin()
        is_to_move = plan.move is not None and plan.move.peer == roster.us
        if plan.move and is_to_move and self._holder.is_spare and not record.history.is_final:
            logger.info("this peer moves to stage %d, so that the run goes faster", plan.move.stage)
            self._holder.give_up(next_stage=plan.move.stage)

    async def _enter(
        self, plan: Plan, stage: LocalStage, evaluation: EvaluationSource | None
    ) -> Attempt:
        neighbours = self._context.neighbours
        neighbours.keep_only(plan.attempt, plan.members)
        failed, neighbours.failed = neighbours.failed, set()
        if self.attempt is not None and self.attempt.plan.id == plan.revises:
            self.attempt.follow(plan, failed)
            return self.attempt
        source = evaluation if evaluation and plan.goal is Goal.EVALUATE else self._source
        self.attempt = attempt = Attempt(self._context, plan, stage, source, self.meter.round_trip)
        self._batches.append((plan.attempt, attempt.batches))

        def begin() -> None:
            stage.begin_attempt()
            if source is self._source or self._roster.us in plan.routes[0]:
                source.rewind()

        await self._context.compute(begin)
        return attempt

    def _require_intact(self, plan: Plan) -> None:
        statuses, cut_off = (
            self._roster.statuses,
            self._planning.lost | self._context.neighbours.failed,
        )
        if lost := plan.lost_member(statuses) or min(cut_off & plan.members.keys(), default=None):
            raise BrokenPlanError(f"{lost} of stage {plan.members[lost].stage} is lost")
        if gone := plan.withdrawn_member(statuses):
            raise BrokenPlanError(f"{gone} of stage {plan.members[gone].stage} has left the plan")

    async def _report(
        self, attempt: Attempt, stage: LocalStage, update: StageUpdate, proposal: Proposal
    ) -> MemberReport:
        plan, settings, counted = attempt.plan, self._context.settings, set(attempt.counted)
        used = [each for index, each in attempt.batches.items() if index in counted]
        dropped = [each for index, each in attempt.batches.items() if index not in counted]
        checkpoints = self._roster.ours.checkpoints
        report = MemberReport(
            counted=attempt.counted,
            samples=sum(each.micro_batch.rows for each in used),
            weight=attempt.weight,
            weighted_loss=attempt.weighted_loss,
            saved=[encode_history(history) for at, history in checkpoints if at == stage.index],
        )
        if self._saver:
            report.wants_save = self._saver.is_due

        def complete() -> None:
            lease = None
            if stage.index == 0 and plan.goal is Goal.STEP:
                lease = self._source.feed.report(
                    used=[each.fed for each in used],
                    dropped=[each.fed for each in dropped],
                    share=report.samples or settings.target // len(plan.replicas[0]),
                    target=settings.target,
                    peers=list(map(str, plan.replicas[0])),
                )
            report.proposal = serialize(replace(proposal, lease=lease).to_tree())
            if settings.max_grad_norm is not None:
                report.norm = stage.norm_of(update.gradients)
            if plan.checks_weights and len(plan.replicas[stage.index]) > 1:
                report.digest = stage.part.digest()

        await self._context.compute(complete)
        return report

    def _note_broken(self, plan: Plan, error: Exception) -> None:
        self._broken_plans += 1
        spoilt = error.spoilt if isinstance(error, LostWorkError) else None
        is_notable = spoilt is not None or self._broken_plans % PLANS_BETWEEN_WARNINGS == 0
        text = "a plan of %r has broken, and another follows: %s"
        logger.log(
            logging.WARNING if is_notable else logging.INFO,
            text,
            self._context.settings.run_id,
            error,
        )
        if spoilt is not None:
            origin, message = plan.routes[0][spoilt], serialize([plan.attempt, spoilt])
            if origin == self._roster.us:
                self._receive_spoilt(origin, message)
            else:
                self._roster.membership.send(origin, SPOILT_CHANNEL, message)
        if isinstance(error, LostWorkError | ProtocolError):
            self.attempt = None
            self._roster.update(plan_id=b"")

    def _receive_spoilt(self, _: PeerId, message: bytes) -> None:
        match deserialize(message):
            case [bytes(attempt), int(index)]:
                for each, batches in self._batches:
                    if each == attempt and index in batches:
                        batches[index].is_spoilt = True

    def _note_gradients(self, attempt: Attempt, stage: LocalStage, update: StageUpdate) -> None:
        """In one process, a part of the model that is cut off would at least show in its `grad`."""
        is_trained = any(each.requires_grad for each in stage.part.parameters)
        if not self.steps and attempt.counted and is_trained and not update.gradients:
            text = "stage %d has had no gradient, and so does not train; is its output detached?"
            logger.warning(text, stage.index)

    def _note_drops(self, attempt: Attempt, *, has_stepped: bool) -> None:
        if count := len(attempt.batches.keys() - set(attempt.counted)):
            text = "%d of this peer's %d micro-batches gave NaN or infinity, and count in no stage"
            logger.warning(text, count, len(attempt.batches))
        self.barren_rounds = 0 if has_stepped else self.barren_rounds + bool(attempt.batches)
