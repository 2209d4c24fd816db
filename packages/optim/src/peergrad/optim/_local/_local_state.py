"""Does one rank's part in training: it takes batches, gives contributions and applies updates.

It knows no network, and no strategy but through the contract. It belongs to the thread that is in
a call on the `Optimizer`. Other threads use `source`, and may read the properties and `last_round`,
whose values are immutable.
"""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import torch

from peergrad.averaging import RoundResult, keeping_subnormals
from peergrad.optim._edits._patches import (
    Patches,
    apply_patches,
    can_apply,
)
from peergrad.optim._edits._watch import EditWatch
from peergrad.optim._exchange._kept_means import restore
from peergrad.optim._exchange._relay import receive_state, relayed, send_state
from peergrad.optim._inner._accumulation import AccumulatingLoop
from peergrad.optim._inner._local_steps import LocalStepLoop
from peergrad.optim._inner._loop import CountedBatch, InnerLoop
from peergrad.optim._inner._rollback import Rollback
from peergrad.optim._ledger._deal import LeaseReport
from peergrad.optim._ledger._intervals import NOTHING, Intervals
from peergrad.optim._ledger._lease import LeaseTerms, LocalLease
from peergrad.optim._ledger._ledger import Ledger, Proposal
from peergrad.optim._local._agreed_model import AgreedModel
from peergrad.optim._local._amendments import Amendments
from peergrad.optim._local._checkpoints import LocalCheckpoints
from peergrad.optim._local._contribution import Contribution
from peergrad.optim._local._contributor import Ballot, Contributor
from peergrad.optim._local._hook import StepHook
from peergrad.optim._local._idle_batches import IdleBatches, IdleCause
from peergrad.optim._local._limits import LocalLimits
from peergrad.optim._local._nan_search import NanSearch
from peergrad.optim._local._round_metadata import RoundMetadata, majority
from peergrad.optim._local._run_config import RunConfig
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Round, Snapshot, Update
from peergrad.optim._replica._combined import drop_last_groups
from peergrad.optim._replica._groups import Groups
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._runner._rounds import Counts, Trigger, trained
from peergrad.optim._runner._runner import StrategyRunner
from peergrad.optim._state._description import Description
from peergrad.optim._state._history import History
from peergrad.optim._state._state import outline
from peergrad.optim._state._tree import read_numbers
from peergrad.optim.strategy import RoundOutcome, Timing
from peergrad.utils import MismatchError, ThreadOwner, UsageError, deferring_signals

logger = logging.getLogger("peergrad.optim")


@dataclass(frozen=True)
class Batch:
    """A batch is what lies behind the gradients that the parameters hold."""

    samples: int
    scale: float | torch.Tensor = 1.0
    has_overflowed: bool | torch.Tensor = False
    positions: Intervals = NOTHING
    """The swarm's loader has dealt these for it, to all the ranks together."""


class LocalState:
    """This is one rank's training state, with the strategy's algorithm at work on it."""

    def __init__(
        self,
        replica: Replica,
        config: RunConfig,
        ranks: Ranks,
        random: Random,
        limits: LocalLimits = LocalLimits(),  # noqa: B008
        *,
        runner: type[StrategyRunner] = StrategyRunner,
    ) -> None:
        self.replica = replica
        self.config = config
        self.owner = ThreadOwner()
        self._ranks = ranks
        self._limits = limits
        self._lock = lock = threading.RLock()
        strategy = runner(config.strategy, replica, ranks)
        self._loop = loop = _start_loop(strategy, replica, ranks, config, lock)
        loop.anchor_trainable()
        loop.ledger = Ledger(total_steps=config.total_steps)
        self.watch = watch = EditWatch(replica, loop, ranks)
        run = config.identity(strategy.model.codecs)
        self.source = StateSource(
            replica, loop, watch, ranks, run, lock=lock, random=random, limits=limits
        )
        self.agreed_model = AgreedModel(replica, loop, watch, self.owner)
        self.idle_batches = IdleBatches(limits.max_idle_batches)
        self.last_round: RoundResult | None = None
        self._hook = StepHook(None, replica, self.agreed_model)
        self._stepped: tuple[int, ...] | None = None
        """While `on_step` runs, these are the parameters that its step has trained."""
        self._nan_search = NanSearch(watch, loop)
        self._is_portable = False
        self.checkpoints = LocalCheckpoints(replica, loop, watch, self.source, ranks)
        self._contributor = Contributor(replica, loop, watch, ranks, overlaps=config.overlap)
        self.amendments = Amendments(loop, self.source, lock, config.total_steps)
        self._rollback = Rollback(loop, ranks)
        self._expected: History | None = None
        self._trained_a_step_ago = replica.trainable
        self._newer_flags: dict[int, int] = {}
        """A load or `on_step` has set these. An overlapped round may have the flags from before."""
        self._was_outvoted = False

    @property
    def history(self) -> History:
        return self.source.history

    @property
    def counts(self) -> Counts:
        return self._loop.counts

    @property
    def ledger(self) -> Ledger:
        return self._loop.ledger

    @property
    def lease(self) -> LocalLease:
        return self._loop.lease

    @property
    def trigger(self) -> Trigger:
        return self._strategy.trigger

    @property
    def takes_local_steps(self) -> bool:
        """If so, our work outlasts a round of our own, which is applied as soon as it commits."""
        return self._loop.takes_local_steps

    @property
    def scheduler_steps(self) -> int:
        """The shared schedule has advanced by this many steps."""
        return self._strategy.scheduler_steps(self.history.step)

    @property
    def _strategy(self) -> StrategyRunner:
        return self._loop.strategy

    def set_hook(self, on_step: Callable[[], object] | None) -> None:
        self._hook = StepHook(on_step, self.replica, self.agreed_model)
        self.watch.compares_all = self._hook.is_given

    def add_group(self, group: dict[str, Any]) -> None:
        """Leaves the optimizer as it was if the group cannot join the run."""
        optimizer, count = self.replica.optimizer, len(self.replica.optimizer.param_groups)
        with deferring_signals(), self._lock:
            if (new := self.replica.groups.unless_present(group)) is not None:
                optimizer.add_param_group(new)
            try:
                self.take_in_groups()
            except UsageError:
                drop_last_groups(optimizer, keep=count)
                raise

    def take_in_groups(self) -> None:
        """Trains any parameter groups that the user has added. It asks nothing of other ranks."""
        if self.replica.groups.have_grown:
            self._regroup(self.replica.groups.require_valid())

    def require_portable(self) -> None:
        """Raises if the last step has left a state that could be neither sent nor saved."""
        if not self._is_portable:
            self.replica.require_portable()
            self._is_portable = bool(self.replica.optimizer.state) or bool(self.history.step)

    def _regroup(self, groups: Groups) -> None:
        with deferring_signals(), self._lock:
            self.replica.regroup(groups)
            self._loop.strategy = strategy = self._strategy.restarted()
            run = self.config.identity(strategy.model.codecs)
            self.source.description = self.replica.describe(run)
            self._loop.add_groups()

    # Batches come in.

    def add_batch(self, batch: Batch) -> int:
        """Returns the samples that it counted, over all ranks, as far as the host knows."""
        assert self.owner.is_current()
        try:
            return self._add_batch(batch)
        except BaseException:
            self.lease.put_back(batch.positions)
            raise

    def _add_batch(self, batch: Batch) -> int:
        self.watch.note_user_code()
        if batch.positions and not batch.positions <= self.lease.positions:
            self.lease.put_back(batch.positions)  # It was read ahead, and then dealt to another.
            return 0
        self.take_in_groups()
        self.replica.note_modes()
        gradients = self.replica.gradients()
        # They are read together, so that we wait for the device once, if at all.
        scale, has_overflowed, *measures = read_numbers(
            [batch.scale, batch.has_overflowed, *self._loop.measure(gradients)]
        )
        samples, ranks_with_gradients, overflows = self._ranks.add_up(
            [batch.samples, bool(gradients), bool(has_overflowed)]
        )
        self.idle_batches.note(IdleCause.NO_GRADIENTS, not ranks_with_gradients)
        self.idle_batches.note(IdleCause.OVERFLOW, bool(overflows))
        if overflows:
            self._nan_search.note_bad_batch()
        if is_idle := overflows or not ranks_with_gradients:
            self.lease.drop(batch.positions)
        counted = CountedBatch(samples, batch.positions, scale, measures)
        with self._loop.dropping_work_if_out_of_memory():
            counts = not is_idle and self._add_gradients(gradients, counted)
            self._ranks.barrier("the end of the batch")
        return samples if counts else 0

    def _add_gradients(self, gradients: dict[int, torch.Tensor], batch: CountedBatch) -> bool:
        if not batch.positions:  # Dealt batches may be equal, if they are of different epochs.
            self._contributor.note_batch(gradients, batch.scale)
        with deferring_signals():
            are_finite = self._loop.add_batch(gradients, batch)
        self._note_batches(are_finite)
        return all(are_finite[-1:])

    def check_batches(self) -> None:
        """Waits for the device, and takes the batches that were not finite out of `counts`."""
        assert self.owner.is_current()
        with deferring_signals():
            self._note_batches(self._loop.check_batches())

    def drop_batches(self) -> None:
        assert self.owner.is_current()
        self._loop.clear()

    def _note_batches(self, are_finite: list[bool]) -> None:
        for is_finite in are_finite:
            self.idle_batches.note(IdleCause.NOT_FINITE, not is_finite)
        if count := are_finite.count(False):
            which = "a batch is" if count == 1 else f"{count} batches are"
            logger.warning("%s left out, since the gradients are not finite", which)
            self._nan_search.note_bad_batch()

    def inspect(self, trainable: bytes) -> None:
        """Looks for edits. Call it before contributing, and before a round is applied."""
        assert self.owner.is_current()
        with deferring_signals():
            self.watch.look(trained(trainable[: len(self.replica.parameters)]))

    # Contributions go out.

    def contribute(self) -> Contribution:
        """Hands the batches so far over to a round. Later ones count toward the next."""
        assert self.owner.is_current()
        return self._contributor.contribute(self._latest_step)

    def assist(self) -> None:
        """The other ranks call this while the first contributes."""
        assert self.owner.is_current()
        self._contributor.assist(self._latest_step)

    def abstain(self) -> Contribution:
        """Brings nothing to an overlapped round that the others called from a step before ours."""
        assert self.owner.is_current()
        return self._contributor.abstain(self._trained_a_step_ago, self._latest_step)

    def add_metadata(
        self,
        contribution: Contribution,
        timing: Timing,
        proposal: Proposal,
        *,
        is_early: bool,
        is_helper: bool,
    ) -> None:
        """Completes a contribution. Call it after any pending step has been applied.

        If we are early, our weights are a step newer than those that the others vote on.
        """
        ballot = self.vote(contribution.trainable, not is_early)
        hook_edits = self._hook.edits_weights
        self._contributor.complete(
            contribution, ballot, timing, proposal, is_helper=is_helper, hook_edits=hook_edits
        )
        contribution.scheduler_steps = self._strategy.scheduler_steps(self.history.step + 1)

    def report_lease(self, /, **demand: Any) -> LeaseReport:
        """See `LocalLease.report`."""
        return self.lease.report(**demand)

    def withdraw_offer(self) -> None:
        self.lease.withdraw_offer()

    def vote(self, trainable: bytes, on_edits: bool) -> Ballot:
        """Returns our settings, at some steps a summary of our weights, and our open edits."""
        assert self.owner.is_current()
        on_weights = self.history.step % self._limits.steps_per_comparison == 0
        return self._contributor.vote(trainable, on_weights=on_weights, on_edits=on_edits)

    @property
    def _latest_step(self) -> int:
        """With overlap, the next step may follow a round that we have yet to apply."""
        return (self._expected or self.history).step

    # Updates come in.

    def can_take(self, update: Round) -> bool:
        """Tells whether it leads from our weights to the run's. If not, we need a snapshot."""
        if update.is_replayed and update.history != self._expected and not update.is_empty:
            if not self.watch.edits.keys() <= set(self.names_in(update.patches)):
                self.watch.reject()
            if not (self.source.has_means_of(update) and can_apply(self.replica, update.patches)):
                return False
        return self.watch.fault is None

    def holds(self, marks: dict[str, bytes]) -> bool:
        """Tells whether these weights have these short fingerprints, on all ranks."""
        return self.source.holds(marks)

    def names_in(self, patches: Patches) -> list[str]:
        return [name for index, name in enumerate(self.replica.weights) if index in patches]

    def expect(self, held: Round) -> None:
        """Notes a round that will be applied only once we have contributed to the next."""
        assert self.owner.is_current()
        with deferring_signals(), self._lock:
            self._take_in(held)
            self._expected = held.history

    def apply(self, update: Update) -> None:
        """Takes the state to `update.history`. An error may leave it torn: see `StateSource`.

        On the other ranks, a snapshot is a skeleton, and so are the means for a sharded model.
        """
        assert self.owner.is_current()
        if isinstance(update, Snapshot):
            self.replica.require_loadable(update.state)
            if self._ranks.is_first and self.source.has_groups_of(update.state):
                self._strategy.require_loadable(update.state["strategy"])
            change = partial(self._load, update)
        elif update.is_empty:
            change = partial(self._take_ledger, update)
        else:
            change = self._prepare_step(update)
        metric_step = self.ledger.metric_step
        with deferring_signals(), self._lock, self.replica.without_autocast():
            self._rollback.has_undone = False
            with self.source.changing(update.history, is_undone=lambda: self._rollback.has_undone):
                # It may use another thread, which would not be in step with a device's stream.
                if all(weight.is_cpu for weight in self.replica.weights.values()):
                    keeping_subnormals(change)
                else:
                    change()
            if isinstance(update, Round) and not update.is_empty:
                self._finish_step(update, has_new_metric=update.ledger.metric_step != metric_step)
            if isinstance(update, Round) and self.history.is_final:
                self.agreed_model.keep_final()

    def checkpoint(self, save_frozen: bool | None = None) -> dict[str, Any]:
        """Returns the state of the latest step, and raises in the middle of one."""
        if not self.source.is_changing:
            self.take_in_groups()
        if self._stepped is not None:
            self.agreed_model.accept_edits()
            self._seal(self._stepped)
        return self.checkpoints.save(save_frozen)

    def live_snapshot(self) -> Snapshot:
        """Unlike the source's, it holds the very tensors of this rank, and so only its shards."""
        state, trainable = outline(self._loop.shared_state()), self.replica.trainable
        return Snapshot(history=self.history, state=state, trainable=trainable)

    def read_checkpoint(self, checkpoint: object) -> Snapshot:
        """Raises unless `apply` can take it."""
        return self.checkpoints.read(checkpoint)

    def read_own_checkpoint(self, checkpoint: object) -> Snapshot:
        """Is `read_checkpoint` for one that the other ranks do not know of."""
        return self.read_checkpoint(checkpoint)

    def follow_read(self) -> None:
        self.checkpoints.follow_read()

    def follow_total_steps(self, *, is_in_training: bool) -> None:
        """Call it when a checkpoint has been loaded. It may give the state another history."""
        self.amendments.follow_total_steps(is_in_training=is_in_training)

    def use_loader(self, terms: LeaseTerms, *, is_in_training: bool) -> None:
        """It may take the run further, and so give it another history."""
        assert self.owner.is_current()
        self.lease.use(terms)
        self.amendments.follow_epochs(terms.schedule, is_in_training=is_in_training)

    def _take_ledger(self, update: Round) -> None:
        self._loop.ledger = update.ledger
        self.lease.follow(update.ledger.deal, is_next=True)

    def _load(self, snapshot: Snapshot) -> None:
        state, replica = snapshot.state, self.replica
        groups = replica.groups_like(Description.of(state, self.source.description.run))
        if replica.groups.have_grown or not replica.groups.are(groups):
            if len(groups) < len(replica.optimizer.param_groups):
                logger.warning("the loaded step lacks a parameter group of ours, which is dropped")
            self._regroup(groups)
            if not self._strategy.fits(state["strategy"]):
                raise MismatchError("the strategy's state does not fit the model")
        is_checkpoint = snapshot.trainable is None
        if self._ranks.is_first:
            send_state(state, self._ranks)
            state = self.checkpoints.take_in(state) if is_checkpoint else state
        else:
            self._strategy.drop_state()
            state = receive_state(state, replica, self._ranks, self._strategy)
        self._loop.load(state, is_checkpoint=is_checkpoint)
        self._loop.ledger = Ledger.from_tree(state["ledger"])
        self.lease.follow(self.ledger.deal, is_next=False)
        self.source.note_frozen(snapshot)
        replica.train_only(snapshot.toggled.items())
        self._newer_flags = dict(enumerate(snapshot.trainable or b""))
        self._follow_missed_round(snapshot.trainable or b"")
        self._loop.anchor_trainable()
        replica.note_modes()
        names = list(replica.weights)
        edits = {names[index]: before for index, before in snapshot.open_edits.items()}
        self.watch.reset(step=snapshot.history.step, open_edits=edits)
        self.last_round, self._expected = None, None
        self._trained_a_step_ago = replica.trainable

    def _prepare_step(self, update: Round) -> partial[None]:
        """It changes nothing, and so needs no lock."""
        assert update.parent == self.history, "rounds are applied in their order"
        self._hook.require_unless_needless(update.result)
        result, step = update.result, update.step_spec
        plan, peers = self._strategy.plan(step), sorted(result.weights)
        metadata = [RoundMetadata.of(result, peer) for peer in peers]
        weights = [result.weights[peer] for peer in peers]
        is_relayed = self._ranks.count > 1 and self.replica.is_sharded
        kept = relayed(update.means, self._ranks) if is_relayed else update.means
        earlier, means = restore(plan, kept, weights, self.replica.device_of)
        reports = [each.report for each in metadata]
        outcome = RoundOutcome(
            step=step,
            plan=plan,
            means=means,
            earlier=earlier,
            samples=update.samples,
            reports=reports,
        )
        return partial(self._step, update, outcome, [each.used for each in metadata])

    def _step(self, update: Round, outcome: RoundOutcome, masks: list[Any]) -> None:
        expected, self._expected = self._expected, None
        if update.history != expected:
            self._take_in(update)
        self.replica.absorb_edits(self.watch.recently_edited())
        settings, flags = majority(update.result, "settings")[0], self.replica.trainable
        try:
            with self._rollback.guarding(outcome.plan.parameters) as confirm:
                overruled = self._loop.apply(outcome, masks, settings, confirm)
        finally:
            if self._rollback.has_undone:  # It has been taken in, and waits for another try.
                self._expected = update.history
        self._trained_a_step_ago, self._loop.ledger = flags, update.ledger
        self.replica.buffers.agree_on(update.buffers)
        self.idle_batches.note_global_step()
        self._nan_search.note_global_step()
        self._is_portable = False
        self.last_round = update.result
        is_outvoted = bool(overruled) and not update.is_replayed
        if is_outvoted and not self._was_outvoted:
            logger.warning(
                "step %d is taken with the settings of most peers, and not with ours: %s",
                update.history.step,
                "; ".join(f"{name} is {to}, not {ours}" for name, (ours, to) in overruled.items()),
            )
        self._was_outvoted = is_outvoted

    def _finish_step(self, update: Round, *, has_new_metric: bool) -> None:
        """Acts on the metric and runs `on_step`, and seals what those leave."""
        stepped, flags = trained(update.trainable), self.replica.trainable
        self._newer_flags = {}
        try:
            if has_new_metric and (metric := update.ledger.metric) is not None:
                with self._loop.holding_agreed_settings():
                    self.replica.schedulers.step_on_metric(metric.value)
            self.replica.user_state.warn_if_changed()
            if self._hook.is_given:
                # Its own collectives would wait for a rank that has failed.
                self._ranks.barrier("on_step")
                self._stepped = stepped
                with self._loop.holding_agreed_settings():
                    self._hook.run(update.history.step)
                    self.take_in_groups()
                pairs = enumerate(zip(flags, self.replica.trainable, strict=False))
                self._newer_flags = {index: new for index, (old, new) in pairs if new != old}
            self.replica.user_state.note_end_of_step(update.history.step)
        except BaseException:
            # Without this step's samples, it gives way to any peer whose `on_step` has finished.
            self.source.branch_off(level_with=update.parent)
            raise
        finally:
            self._stepped = None
            self._seal(stepped)

    def _seal(self, stepped: tuple[int, ...]) -> None:
        self.replica.note_modes()
        self.watch.close_step(self.history.step, stepped=stepped)

    def _take_in(self, update: Round) -> None:
        """Applies the part of a round that the batches after it need, even before its step."""
        if update.is_replayed:
            self._follow_missed_round(update.trainable)
        if update.patches and update.is_replayed:
            were_stepped_on = apply_patches(self.replica, self._loop, update.patches)
            self.watch.accept_theirs(self.names_in(update.patches), reseal=were_stepped_on)
        elif update.patches:
            self.watch.accept_ours(self.names_in(update.patches))
        self.replica.buffers.merge(update.buffers, is_ours=not update.is_replayed)
        self.lease.follow(update.ledger.deal, is_next=True)
        if not self.lease.covers_work:  # With overlap, our batches may outlast a missed round.
            self._loop.clear()

    def _follow_missed_round(self, trainable: bytes) -> None:
        """The user's code, which may freeze parameters, has not run at the steps that we missed."""
        self.replica.train_only(enumerate(trainable))
        if self.config.overlap and not self.takes_local_steps:
            self.replica.train_only(self._newer_flags.items())
        self._contributor.note_missed_round()


def _start_loop(
    strategy: StrategyRunner,
    replica: Replica,
    ranks: Ranks,
    config: RunConfig,
    lock: "threading.RLock",
) -> InnerLoop:
    """This is the only place where the core asks what kind of algorithm it has."""
    if (local_steps := strategy.local_steps) is None:
        return AccumulatingLoop(strategy, replica, ranks, config.max_grad_norm)
    return LocalStepLoop(
        strategy,
        replica,
        ranks,
        config.max_grad_norm,
        local_steps=local_steps,
        overlaps=config.overlap,
        lock=lock,
    )
