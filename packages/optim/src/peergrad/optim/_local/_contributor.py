"""Turns this rank's batches and edits into what its peer brings to a round."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from peergrad.optim._edits._drift import WeightSummary, summarize_weights
from peergrad.optim._edits._patches import Patches, make_patches, sketch_of
from peergrad.optim._edits._vote import EditVote
from peergrad.optim._edits._watch import EditWatch
from peergrad.optim._exchange._carry_over import CarryOver
from peergrad.optim._exchange._outgoing import Outgoing
from peergrad.optim._exchange._pool import RankPool
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._ledger._ledger import Proposal
from peergrad.optim._local._contribution import Contribution
from peergrad.optim._local._duplicates import Fingerprinter
from peergrad.optim._local._round_metadata import RoundMetadata
from peergrad.optim._replica._module_buffers import BufferChanges
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._runner._rounds import step_spec, trained
from peergrad.optim._state._shards import gather_piece
from peergrad.optim._state._tree import at_least_float32
from peergrad.optim.strategy import RoundInputs, RoundPlan, StepSpec, Timing


class Ballot(NamedTuple):
    """A round compares these among its members."""

    settings: bytes
    summary: WeightSummary | None
    edit: EditVote
    patches: Patches


class Contributor:
    """This is the half of `LocalState` that gives. A round follows its `after_step`."""

    def __init__(
        self, replica: Replica, loop: InnerLoop, watch: EditWatch, ranks: Ranks, *, overlaps: bool
    ) -> None:
        self._replica = replica
        self._loop = loop
        self._watch = watch
        self._ranks = ranks
        self._overlaps = overlaps
        self._fingerprinter = Fingerprinter()
        self._carry_over = CarryOver()
        self._last_samples = 0
        self._left_out: set[int] = set()
        """With local steps, these parameters have had no round since those samples."""

    def note_batch(self, gradients: Mapping[int, torch.Tensor], scale: float) -> None:
        """Call it before the loop takes the batch."""
        if self._ranks.is_first:
            self._fingerprinter.add(gradients.values(), scale, index=self._loop.counts.batches)

    def note_missed_round(self) -> None:
        self._carry_over, self._left_out = CarryOver(), set()

    def contribute(self, after_step: int) -> Contribution:
        """The first rank calls it, while the others call `assist`."""
        samples, trainable = self._loop.counts.samples, self._replica.trainable
        plan = self._loop.strategy.plan(step := self._step_spec(trainable, after_step))
        repeated = self._repeated_samples(step, plan)
        buffers = self._take_buffers()
        fingerprint = self._fingerprinter.take(samples=samples)
        with self._loop.dropping_work_if_out_of_memory():
            pool, used = self._take_work(step, plan)
            outgoing = self._outgoing(step, plan, pool, samples or repeated)
            pool.finish()
        metadata = RoundMetadata(used=used, fingerprint=fingerprint)
        contribution = self._contribution(outgoing, trainable, step, buffers, metadata)
        contribution.repeated_samples = repeated
        return contribution

    def assist(self, after_step: int) -> None:
        plan = self._loop.strategy.plan(
            step := self._step_spec(self._replica.trainable, after_step)
        )
        self._take_buffers()
        with self._loop.dropping_work_if_out_of_memory():
            pool, _ = self._take_work(step, plan)
            pool.serve(self._carry_over.errors_for(step, plan).tensors)

    def abstain(self, trainable: bytes, after_step: int) -> Contribution:
        """It asks nothing of other ranks."""
        plan = self._loop.strategy.plan(step := self._step_spec(trainable, after_step))
        pool = RankPool(Ranks(), self._replica, plan, self._loop.blank(plan))
        outgoing = self._outgoing(step, plan, pool, 0)
        buffers = self._replica.buffers.unchanged()
        return self._contribution(outgoing, trainable, step, buffers, RoundMetadata())

    def vote(self, trainable: bytes, *, on_weights: bool, on_edits: bool) -> Ballot:
        """All ranks call it, and only the first one's ballot is of use."""
        replica, watch, is_first = self._replica, self._watch, self._ranks.is_first
        summary = None
        if on_weights:
            indices = trained(trainable)
            weights = (gather_piece([self._loop.agreed_weight(index)])[0] for index in indices)
            summary = summarize_weights(weights) if is_first else None
            deque(weights, maxlen=0)  # The others only take part in the gathers.
        edited = watch.edits if on_edits else {}
        patches = make_patches(
            replica,
            self._loop,
            edited,
            may_copy=watch.may_copy(edited),
            stepped_on=bool(watch.seal.open_edits),
        )
        sketch = sketch_of(patches) if is_first else b""
        edit = watch.vote(sketch) if on_edits else EditVote(counts=False)
        return Ballot(replica.hyperparameters.propose(), summary, edit, patches)

    def complete(
        self,
        contribution: Contribution,
        ballot: Ballot,
        timing: Timing,
        proposal: Proposal,
        *,
        is_helper: bool,
        hook_edits: bool,
    ) -> None:
        settings, summary, edit, patches = ballot
        edit = edit._replace(counts=False) if is_helper else edit
        contribution.voter.vote, contribution.patches = edit, patches
        contribution.metadata = replace(
            contribution.metadata,
            settings=settings,
            weights_digest=summary and summary.digest,
            weights_sketch=summary.sketch if summary else b"",
            edit=edit,
            hook_edits=hook_edits,
            report=self._loop.strategy.report(timing),
            proposal=proposal.to_tree(),
        )
        contribution.ledger, lease = self._loop.ledger, proposal.lease
        contribution.voter.counts_at_end = self._loop.takes_local_steps
        if lease is not None and not lease.used <= self._loop.lease.positions:
            contribution.voter.veto = "its samples have been dealt to another peer"

    def _repeated_samples(self, step: StepSpec, plan: RoundPlan) -> int:
        """With no new batch, we still need a weight for the work that other fragments hold."""
        if (samples := self._loop.counts.samples) and self._loop.takes_local_steps:
            self._last_samples, self._left_out = samples, set(step.trainable)
        has_work = not self._left_out.isdisjoint(plan.parameters)
        self._left_out.difference_update(plan.parameters)
        return self._last_samples if has_work and not samples else 0

    def _step_spec(self, trainable: bytes, after_step: int) -> StepSpec:
        """With local steps all members have applied the round before, and so agree on this."""
        loop, ledger, may_be_last = self._loop, self._loop.ledger, False
        if loop.takes_local_steps:
            steps = loop.strategy.scheduler_steps(after_step + 1)
            may_be_last = ledger.is_closing or ledger.has_all_steps(steps)
        return step_spec(trainable, after_step, may_be_last=may_be_last)

    def _take_buffers(self) -> BufferChanges:
        """Raises first if the model can join no round."""
        self._replica.groups.require_valid()
        self._replica.layout.require_same()
        self._watch.require_acceptable()
        return self._replica.buffers.take(overlaps=self._overlaps)

    def _take_work(self, step: StepSpec, plan: RoundPlan) -> tuple[RankPool, bytes | None]:
        self._loop.lease.offer_work()
        work = self._loop.take(step, plan)
        return RankPool(self._ranks, self._replica, plan, work.tensors, work.weight), work.used

    def _outgoing(self, step: StepSpec, plan: RoundPlan, pool: RankPool, samples: int) -> Outgoing:
        carry_over = self._carry_over
        inputs = RoundInputs(
            step=step,
            plan=plan,
            tensors=pool.tensors(),
            samples=samples,
            local_state=carry_over.local_state,
        )
        with self._replica.without_autocast():
            return Outgoing(self._loop.strategy, inputs, carry_over, pool)

    def _contribution(
        self,
        outgoing: Outgoing,
        trainable: bytes,
        step: StepSpec,
        buffers: BufferChanges,
        metadata: RoundMetadata,
    ) -> Contribution:
        planned = [self._replica.parameters[index] for index in outgoing.plan.parameters]
        return Contribution(
            outgoing,
            buffers,
            trainable=trainable,
            may_be_last=step.may_be_last,
            dense_bytes=sum(p.numel() * at_least_float32(p.dtype).itemsize for p in planned),
            metadata=metadata,
            can_take=self._replica.buffers.can_take,
        )
