"""Does one rank's part in training: it takes batches, gives contributions and applies updates.

It knows no network, and no strategy but through the contract. It belongs to the thread that is in
a call on the `Optimizer`. Other threads use `source`, and may read the properties and `last_round`,
whose values are immutable.
"""

import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch

from peergrad.averaging import RoundResult, is_out_of_memory, keeping_subnormals
from peergrad.optim._edits._drift import WeightSummary, summarize_weights
from peergrad.optim._edits._patches import (
    Patches,
    apply_patches,
    can_apply,
    make_patches,
    sketch_of,
)
from peergrad.optim._edits._vote import EditVote
from peergrad.optim._edits._watch import EditWatch
from peergrad.optim._exchange._carry_over import CarryOver
from peergrad.optim._exchange._kept_means import restore
from peergrad.optim._exchange._outgoing import Outgoing
from peergrad.optim._inner._accumulation import AccumulatingLoop
from peergrad.optim._inner._local_steps import LocalStepLoop
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._inner._model_view import ReplicaView
from peergrad.optim._inner._rollback import Rollback
from peergrad.optim._local._agreed_model import AgreedModel
from peergrad.optim._local._checkpoints import LocalCheckpoints
from peergrad.optim._local._contribution import Contribution
from peergrad.optim._local._duplicates import Fingerprinter
from peergrad.optim._local._hook import StepHook
from peergrad.optim._local._idle_batches import IdleBatches, IdleCause
from peergrad.optim._local._limits import LocalLimits
from peergrad.optim._local._nan_search import NanSearch
from peergrad.optim._local._round_metadata import RoundMetadata, majority
from peergrad.optim._local._run_config import RunConfig
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Round, Snapshot, Update
from peergrad.optim._replica._groups import Groups
from peergrad.optim._replica._module_buffers import BufferChanges
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._description import Description
from peergrad.optim._state._history import History
from peergrad.optim._state._shards import gather
from peergrad.optim._state._tree import at_least_float32, read_numbers
from peergrad.optim._strategy._algorithm import (
    Algorithm,
    RoundInputs,
    RoundOutcome,
    RoundPlan,
    StepSpec,
)
from peergrad.optim._strategy._trigger import Counts, Timing, Trigger
from peergrad.utils import MismatchError, ThreadOwner, UsageError, deferring_signals

logger = logging.getLogger("peergrad.optim")


@dataclass(frozen=True)
class Batch:
    """A batch is what lies behind the gradients that the parameters hold."""

    samples: int
    scale: float | torch.Tensor = 1.0
    has_overflowed: bool | torch.Tensor = False


class LocalState:
    """This is one rank's training state, with the strategy's algorithm at work on it."""

    def __init__(
        self,
        replica: Replica,
        config: RunConfig,
        ranks: Ranks,
        random: Random,
        limits: LocalLimits = LocalLimits(),  # noqa: B008
    ) -> None:
        self.replica = replica
        self.config = config
        self.owner = ThreadOwner()
        self._ranks = ranks
        self._limits = limits
        self._lock = lock = threading.RLock()
        algorithm = config.strategy.start(model := ReplicaView(replica, ranks))
        self._loop = loop = _start_loop(algorithm, replica, ranks, config, lock)
        loop.anchor_trainable()
        self.watch = watch = EditWatch(replica, loop, ranks)
        run = config.identity(model.codecs)
        self.source = StateSource(
            replica, loop, watch, run, lock=lock, random=random, limits=limits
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
        self._fingerprinter = Fingerprinter()
        self._carry_over = CarryOver()
        self._rollback = Rollback(loop)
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
    def trigger(self) -> Trigger:
        return self._algorithm.trigger

    @property
    def takes_local_steps(self) -> bool:
        """If so, our work outlasts a round of our own, which is applied as soon as it commits."""
        return self._loop.takes_local_steps

    @property
    def scheduler_steps(self) -> int:
        """The shared schedule has advanced by this many steps."""
        return self._algorithm.scheduler_steps(self.history.step)

    @property
    def _algorithm(self) -> Algorithm:
        return self._loop.algorithm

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
                del optimizer.param_groups[count:]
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
            algorithm = self.config.strategy.start(model := ReplicaView(self.replica, self._ranks))
            algorithm.load_state_dict(self._algorithm.state_dict())
            self._loop.algorithm = algorithm
            self.source.description = self.replica.describe(self.config.identity(model.codecs))
            self._loop.add_groups()

    # Batches come in.

    def add_batch(self, batch: Batch) -> int:
        """Returns the samples that it counted, over all ranks, as far as the host knows."""
        assert self.owner.is_current()
        self.watch.note_user_code()
        self.take_in_groups()
        self.replica.note_modes()
        with self._dropping_batches_if_out_of_memory():
            return self._add_gradients(self.replica.gradients(), batch)

    def _add_gradients(self, gradients: dict[int, torch.Tensor], batch: Batch) -> int:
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
        if overflows or not ranks_with_gradients:
            return 0
        self._fingerprinter.add(gradients.values(), scale, index=self.counts.batches)
        with deferring_signals():
            are_finite = self._loop.add_batch(gradients, samples, scale, measures)
        self._note_batches(are_finite)
        return samples if all(are_finite[-1:]) else 0

    def check_batches(self) -> None:
        """Waits for the device, and takes the batches that were not finite out of `counts`."""
        assert self.owner.is_current()
        with deferring_signals():
            self._note_batches(self._loop.check_batches())

    def drop_batches(self) -> None:
        assert self.owner.is_current()
        self._loop.clear()

    @contextmanager
    def _dropping_batches_if_out_of_memory(self) -> Iterator[None]:
        """The block changes only our own work, which it may leave half done."""
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # They hold its temporaries.
                self._loop.clear()
            raise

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
            self.watch.look(StepSpec.of(trainable[: len(self.replica.parameters)], 0).trainable)

    # Contributions go out.

    def contribute(self) -> Contribution:
        """Hands the batches so far over to a round. Later ones count toward the next."""
        assert self.owner.is_current()
        self.replica.groups.require_valid()
        self.replica.layout.require_same()
        self.watch.require_acceptable()
        samples, trainable = self.counts.samples, self.replica.trainable
        buffers = self.replica.buffers.take(overlaps=self.config.overlap)
        fingerprint = self._fingerprinter.take(samples=samples)
        plan = self._algorithm.plan(step := self._next_step(trainable))
        with self._dropping_batches_if_out_of_memory():
            tensors, used = self._loop.take(step, plan)
            metadata = RoundMetadata(used=used, fingerprint=fingerprint)
            return self._contribution(trainable, plan, tensors, samples, buffers, metadata)

    def abstain(self) -> Contribution:
        """Brings nothing to an overlapped round that the others called from a step before ours."""
        assert self.owner.is_current()
        trainable = self._trained_a_step_ago
        plan = self._algorithm.plan(self._next_step(trainable))
        tensors = self._loop.blank(plan)
        buffers, metadata = self.replica.buffers.unchanged(), RoundMetadata()
        return self._contribution(trainable, plan, tensors, 0, buffers, metadata)

    def add_metadata(
        self, contribution: Contribution, timing: Timing, *, is_early: bool, is_helper: bool
    ) -> None:
        """Completes a contribution. Call it after any pending step has been applied.

        If we are early, our weights are a step newer than those that the others vote on.
        """
        settings, summary, edit, patches = self.vote(contribution.trainable, not is_early)
        edit = edit._replace(counts=False) if is_helper else edit
        contribution.voter.vote, contribution.patches = edit, patches
        contribution.metadata = replace(
            contribution.metadata,
            settings=settings,
            weights_digest=summary and summary.digest,
            weights_sketch=summary.sketch if summary else b"",
            edit=edit,
            hook_edits=self._hook.edits_weights,
            report=self._algorithm.report(timing),
        )

    def vote(
        self, trainable: bytes, on_edits: bool
    ) -> tuple[bytes, WeightSummary | None, EditVote, Patches]:
        """Returns our settings, at some steps a summary of our weights, and our open edits."""
        assert self.owner.is_current()
        summary, watch = None, self.watch
        if self.history.step % self._limits.steps_per_comparison == 0:
            indices = self._next_step(trainable).trainable
            summary = summarize_weights(gather(self._loop.agreed_weight(i)) for i in indices)
        edited = watch.edits if on_edits else {}
        patches = make_patches(
            self.replica,
            self._loop,
            edited,
            may_copy=watch.may_copy(edited),
            stepped_on=bool(watch.seal.open_edits),
        )
        edit = watch.vote(sketch_of(patches)) if on_edits else EditVote(counts=False)
        return self.replica.hyperparameters.propose(), summary, edit, patches

    def _next_step(self, trainable: bytes) -> StepSpec:
        """With overlap, the next step may follow a round that we have yet to apply."""
        return StepSpec.of(trainable, (self._expected or self.history).step)

    def _contribution(
        self,
        trainable: bytes,
        plan: RoundPlan,
        tensors: Sequence[torch.Tensor],
        samples: int,
        buffers: BufferChanges,
        metadata: RoundMetadata,
    ) -> Contribution:
        carry_over = self._carry_over
        inputs = RoundInputs(
            plan=plan, tensors=tensors, samples=samples, local_state=carry_over.local_state
        )
        step, parameters = self._next_step(trainable), self.replica.parameters
        planned = [parameters[index] for index in plan.parameters]
        return Contribution(
            Outgoing(self._algorithm, step, inputs, carry_over, parameters),
            buffers,
            trainable=trainable,
            dense_bytes=sum(p.numel() * at_least_float32(p.dtype).itemsize for p in planned),
            metadata=metadata,
            can_take=self.replica.buffers.can_take,
        )

    # Updates come in.

    def can_take(self, update: Round) -> bool:
        """Tells whether it leads from our weights to the run's. If not, we need a snapshot."""
        if update.is_replayed and update.history != self._expected:
            if not self.watch.edits.keys() <= set(self.names_in(update.patches)):
                self.watch.reject()
            if not (self.source.has_means_of(update) and can_apply(self.replica, update.patches)):
                return False
        return self.watch.fault is None

    def names_in(self, patches: Patches) -> list[str]:
        return [name for index, name in enumerate(self.replica.weights) if index in patches]

    def expect(self, held: Round) -> None:
        """Notes a round that will be applied only once we have contributed to the next."""
        assert self.owner.is_current()
        with deferring_signals(), self._lock:
            self._take_in(held)
            self._expected = held.history

    def apply(self, update: Update) -> None:
        """Takes the state to `update.history`. An error may leave it torn: see `StateSource`."""
        assert self.owner.is_current()
        if isinstance(update, Snapshot):
            self.replica.require_loadable(update.state)
            change = partial(self._load, update)
        else:
            change = self._prepare_step(update)
        with deferring_signals(), self._lock:
            self._rollback.has_undone = False
            with self.source.changing(update.history, is_undone=lambda: self._rollback.has_undone):
                # It may use another thread, which would not be in step with a device's stream.
                if all(weight.is_cpu for weight in self.replica.weights.values()):
                    keeping_subnormals(change)
                else:
                    change()
            if isinstance(update, Round):
                self._finish_step(update)

    def checkpoint(self, save_frozen: bool | None = None) -> dict[str, Any]:
        """Returns the state of the latest step, and raises in the middle of one."""
        if not self.source.is_changing:
            self.take_in_groups()
        if self._stepped is not None:
            self.agreed_model.accept_edits()
            self._seal(self._stepped)
        return self.checkpoints.save(save_frozen)

    def read_checkpoint(self, checkpoint: object) -> Snapshot:
        """Raises unless `apply` can take it."""
        return self.checkpoints.read(checkpoint)

    def _load(self, snapshot: Snapshot) -> None:
        state, replica = snapshot.state, self.replica
        groups = replica.groups_like(Description.of(state, self.source.description.run))
        if replica.groups.have_grown or not replica.groups.are(groups):
            if len(groups) < len(replica.optimizer.param_groups):
                logger.warning("the loaded step lacks a parameter group of ours, which is dropped")
            self._regroup(groups)
            if not self._algorithm.fits(state["strategy"]):
                raise MismatchError("the strategy's state does not fit the model")
        if is_checkpoint := snapshot.trainable is None:
            state = self.checkpoints.take_in(state)
        self._loop.load(state, is_checkpoint=is_checkpoint)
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
        result, step = update.result, StepSpec.of(update.trainable, update.parent.step)
        plan, peers = self._algorithm.plan(step), sorted(result.weights)
        metadata = [RoundMetadata.of(result, peer) for peer in peers]
        weights = [result.weights[peer] for peer in peers]
        earlier, means = restore(plan, update.means, weights, self.replica.device_of)
        reports = [each.report for each in metadata]
        outcome = RoundOutcome(
            plan=plan, means=means, earlier=earlier, samples=update.samples, reports=reports
        )
        return partial(self._step, update, step, outcome, [each.used for each in metadata])

    def _step(self, update: Round, step: StepSpec, outcome: RoundOutcome, masks: list[Any]) -> None:
        expected, self._expected = self._expected, None
        if update.history != expected:
            self._take_in(update)
        self.replica.absorb_edits(self.watch.recently_edited())
        settings, flags = majority(update.result, "settings")[0], self.replica.trainable
        try:
            with self._rollback.guarding(outcome.plan.parameters):
                overruled = self._loop.apply(step, outcome, masks, settings)
        finally:
            if self._rollback.has_undone:  # It has been taken in, and waits for another try.
                self._expected = update.history
        self._trained_a_step_ago = flags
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

    def _finish_step(self, update: Round) -> None:
        """Runs `on_step`, and seals what it leaves."""
        stepped, flags = StepSpec.of(update.trainable, 0).trainable, self.replica.trainable
        self._newer_flags = {}
        try:
            if self._hook.is_given:
                self._stepped = stepped
                self._hook.run(update.history.step)
                self.take_in_groups()
                pairs = enumerate(zip(flags, self.replica.trainable, strict=False))
                self._newer_flags = {index: new for index, (old, new) in pairs if new != old}
        except BaseException:
            # Without this step's samples, it gives way to any peer whose `on_step` has finished.
            self.source.branch_off(samples=update.parent.samples)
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

    def _follow_missed_round(self, trainable: bytes) -> None:
        """The user's code, which may freeze parameters, has not run at the steps that we missed."""
        self.replica.train_only(enumerate(trainable))
        if self.config.overlap and not self.takes_local_steps:
            self.replica.train_only(self._newer_flags.items())
        self._carry_over = CarryOver()


def _start_loop(
    algorithm: Algorithm,
    replica: Replica,
    ranks: Ranks,
    config: RunConfig,
    lock: "threading.RLock",
) -> InnerLoop:
    """This is the only place where the core asks what kind of algorithm it has."""
    if (local_steps := algorithm.local_steps) is None:
        return AccumulatingLoop(algorithm, replica, ranks, config.max_grad_norm)
    return LocalStepLoop(
        algorithm,
        replica,
        ranks,
        config.max_grad_norm,
        local_steps=local_steps,
        overlaps=config.overlap,
        lock=lock,
    )
