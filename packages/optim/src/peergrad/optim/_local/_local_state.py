"""Does one rank's part in training: it takes batches, gives contributions and applies updates.

It knows no network, and no strategy but through the contract. It belongs to the thread that is in
a call on the `Optimizer`. Other threads use `source`, and may read the properties and `last_round`,
whose values are immutable.
"""

import logging
import threading
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

import torch

from peergrad.averaging import RoundResult, keeping_subnormals
from peergrad.optim._inner._accumulation import AccumulatingLoop
from peergrad.optim._inner._local_steps import LocalStepLoop
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._inner._model_view import ReplicaView
from peergrad.optim._local._agreed_model import AgreedModel
from peergrad.optim._local._carry_over import CarryOver
from peergrad.optim._local._checkpoints import LocalCheckpoints
from peergrad.optim._local._duplicates import Fingerprinter
from peergrad.optim._local._idle_batches import IdleBatches, IdleCause
from peergrad.optim._local._kept_means import restore
from peergrad.optim._local._limits import LocalLimits
from peergrad.optim._local._round_metadata import RoundMetadata, majority
from peergrad.optim._local._run_config import RunConfig
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Contribution, Round, Snapshot, Update
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._history import History
from peergrad.optim._state._tree import (
    copy_to_cpu,
    digest_of_tree,
)
from peergrad.optim._strategy._algorithm import (
    Algorithm,
    RoundInputs,
    RoundOutcome,
    RoundPlan,
    StepSpec,
)
from peergrad.optim._strategy._trigger import (
    Counts,
    Timing,
    Trigger,
)
from peergrad.utils import ThreadOwner, deferring_signals

logger = logging.getLogger("peergrad.optim")


@dataclass(frozen=True)
class Batch:
    """A batch is what lies behind the gradients that the parameters hold."""

    samples: int
    scale: float = 1.0
    has_overflowed: bool = False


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
        model, lock = ReplicaView(replica, ranks), threading.Lock()
        self._algorithm = algorithm = config.strategy.start(model)
        self._loop = loop = _start_loop(algorithm, replica, ranks, config.max_grad_norm, lock)
        run = config.identity(model.codecs)
        self.source = StateSource(
            replica, algorithm, loop, run, lock=lock, random=random, limits=limits
        )
        self.agreed_model = AgreedModel(replica, loop, self.owner)
        self.idle_batches = IdleBatches(limits.max_idle_batches)
        self.last_round: RoundResult | None = None
        self._checkpoints = LocalCheckpoints(replica, algorithm, loop, self.source)
        self._fingerprinter = Fingerprinter()
        self._carry_over = CarryOver()
        self._expected: History | None = None
        self._trained_a_step_ago = replica.trainable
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

    # Batches come in.

    def add_batch(self, batch: Batch) -> int:
        """Returns the samples that it counted, over all ranks, as far as the host knows."""
        assert self.owner.is_current()
        gradients = self.replica.gradients()
        samples, ranks_with_gradients, overflows = self._ranks.add_up(
            [batch.samples, bool(gradients), batch.has_overflowed]
        )
        self.idle_batches.note(IdleCause.NO_GRADIENTS, not ranks_with_gradients)
        self.idle_batches.note(IdleCause.OVERFLOW, bool(overflows))
        if overflows or not ranks_with_gradients:
            return 0
        self._fingerprinter.add(gradients.values(), batch.scale, index=self.counts.batches)
        with deferring_signals():
            are_finite = self._loop.add_batch(gradients, samples, batch.scale)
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

    def _note_batches(self, are_finite: list[bool]) -> None:
        for is_finite in are_finite:
            self.idle_batches.note(IdleCause.NOT_FINITE, not is_finite)
        if count := are_finite.count(False):
            which = "a batch is" if count == 1 else f"{count} batches are"
            logger.warning("%s left out, since the gradients are not finite", which)

    # Contributions go out.

    def contribute(self) -> Contribution:
        """Hands the batches so far over to a round. Later ones count toward the next."""
        assert self.owner.is_current()
        self.replica.require_same_parameters()
        self.replica.outside_parameters.require_unchanged(self._ranks)
        samples, trainable = self.counts.samples, self.replica.trainable
        buffers, changed = self.replica.buffers.take(overlaps=self.config.overlap)
        fingerprint = self._fingerprinter.take(samples=samples)
        plan = self._algorithm.plan(step := self._next_step(trainable))
        tensors, used = self._loop.take(step, plan)
        metadata = RoundMetadata(used=used, fingerprint=fingerprint)
        return self._contribution(trainable, plan, tensors, samples, buffers, changed, metadata)

    def abstain(self) -> Contribution:
        """Brings nothing to an overlapped round that the others called from a step before ours."""
        assert self.owner.is_current()
        trainable = self._trained_a_step_ago
        plan = self._algorithm.plan(self._next_step(trainable))
        tensors = self._loop.blank(plan)
        buffers = copy_to_cpu(list(self.replica.buffers.agreed.values()))
        return self._contribution(trainable, plan, tensors, 0, buffers, [], RoundMetadata())

    def add_metadata(self, contribution: Contribution, timing: Timing) -> None:
        """Completes a contribution. Call it after any pending step has been applied."""
        settings, digest = self.vote(contribution.trainable)
        report = self._algorithm.report(timing)
        contribution.metadata = replace(
            contribution.metadata, settings=settings, weights_digest=digest, report=report
        )

    def vote(self, trainable: bytes) -> tuple[bytes, bytes | None]:
        """Returns our settings for the next round, and at some steps the digest of our weights."""
        assert self.owner.is_current()
        digest = None
        if self.history.step % self._limits.steps_per_comparison == 0:
            weights = self._loop.agreed_weights(self._next_step(trainable))
            digest = digest_of_tree(list(map(digest_of_tree, weights)))
        return self.replica.hyperparameters.propose(), digest

    def _next_step(self, trainable: bytes) -> StepSpec:
        """With overlap, the next step may follow a round that we have yet to apply."""
        return StepSpec.of(trainable, (self._expected or self.history).step)

    def _contribution(
        self,
        trainable: bytes,
        plan: RoundPlan,
        tensors: list[torch.Tensor],
        samples: int,
        buffers: list[torch.Tensor],
        changed: list[int],
        metadata: RoundMetadata,
    ) -> Contribution:
        carry_over = self._carry_over
        inputs = RoundInputs(
            plan=plan, tensors=tensors, samples=samples, local_state=carry_over.local_state
        )
        self._algorithm.prepare(inputs)
        feedback = carry_over.feedback_for(self._next_step(trainable), plan)
        options = {"buffers": buffers, "changed": changed, "error_feedback": feedback}
        return Contribution(
            self._algorithm, inputs, carry_over, options, trainable=trainable, metadata=metadata
        )

    # Updates come in.

    def expect(self, held: Round) -> None:
        """Notes a round that will be applied only once we have contributed to the next."""
        assert self.owner.is_current()
        with deferring_signals():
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
        with self.source.changing(update.history):
            # It may use another thread, which would not be in step with a device's stream.
            if all(weight.is_cpu for weight in self.replica.weights.values()):
                keeping_subnormals(change)
            else:
                change()

    def checkpoint(self) -> dict[str, Any]:
        """Returns the state of the latest step, and raises in the middle of one."""
        return self._checkpoints.save()

    def read_checkpoint(self, checkpoint: object) -> Snapshot:
        """Raises unless `apply` can take it."""
        return self._checkpoints.read(checkpoint)

    def _load(self, snapshot: Snapshot) -> None:
        self._loop.load(snapshot.state, is_checkpoint=snapshot.trainable is None)
        self._follow_missed_round(snapshot.trainable or self.replica.trainable)
        self.last_round, self._expected = None, None
        self._trained_a_step_ago = self.replica.trainable

    def _prepare_step(self, update: Round) -> partial[None]:
        """Decodes the round, which changes nothing and so needs no lock."""
        assert update.parent == self.history, "rounds are applied in their order"
        result, step = update.result, StepSpec.of(update.trainable, update.parent.step)
        plan, peers = self._algorithm.plan(step), sorted(result.weights)
        metadata = [RoundMetadata.of(result, peer) for peer in peers]
        earlier, means = restore(plan, update.means, [result.weights[peer] for peer in peers])
        reports = [each.report for each in metadata]
        outcome = RoundOutcome(
            plan=plan, means=means, earlier=earlier, samples=update.samples, reports=reports
        )
        return partial(self._step, update, step, outcome, [each.used for each in metadata])

    def _step(self, update: Round, step: StepSpec, outcome: RoundOutcome, masks: list[Any]) -> None:
        expected, self._expected = self._expected, None
        if update.history != expected:
            self._take_in(update)
        self._trained_a_step_ago = self.replica.trainable
        overruled = self._loop.apply(step, outcome, masks, majority(update.result, "settings")[0])
        self.replica.buffers.agree_on(update.buffers)
        self.idle_batches.note_global_step()
        self.last_round = update.result
        is_outvoted = bool(overruled) and not update.is_replayed
        if is_outvoted and not self._was_outvoted:
            logger.warning(
                "step %d is taken with the settings of most peers, and not with ours: %s",
                update.history.step,
                "; ".join(f"{name} is {to}, not {ours}" for name, (ours, to) in overruled.items()),
            )
        self._was_outvoted = is_outvoted

    def _take_in(self, update: Round) -> None:
        """Applies the part of a round that the batches after it need, even before its step."""
        if update.is_replayed:
            self._follow_missed_round(update.trainable)
        self.replica.buffers.merge(update.buffers, is_ours=not update.is_replayed)

    def _follow_missed_round(self, trainable: bytes) -> None:
        """The user's code, which may freeze parameters, has not run at the steps that we missed."""
        self.replica.train_only(trainable)
        self._carry_over = CarryOver()


def _start_loop(
    algorithm: Algorithm,
    replica: Replica,
    ranks: Ranks,
    max_grad_norm: float | None,
    lock: threading.Lock,
) -> InnerLoop:
    """This is the only place where the core asks what kind of algorithm it has."""
    if (local_steps := algorithm.local_steps) is None:
        return AccumulatingLoop(algorithm, replica, ranks, max_grad_norm)
    return LocalStepLoop(
        algorithm, replica, ranks, max_grad_norm, local_steps=local_steps, lock=lock
    )
