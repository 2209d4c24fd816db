"""Batches add up to a mean gradient, and the inner optimizer steps once in each round."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from peergrad.averaging import ExactNorm
from peergrad.optim._inner._loop import CountedBatch, InnerLoop, Work
from peergrad.optim._inner._mean_gradient import MeanGradient
from peergrad.optim._replica._norms import clipping_factor
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._runner._rounds import Counts
from peergrad.optim._runner._runner import StrategyRunner
from peergrad.optim._state._hyperparameters import Overruled
from peergrad.optim._state._shards import gather
from peergrad.optim._state._state import State
from peergrad.optim.strategy import BatchGradients, RoundOutcome, RoundPlan, StepSpec


class AccumulatingLoop(InnerLoop):
    """In this loop the weights stay as the last round left them, so a batch takes no lock."""

    takes_local_steps = False

    def __init__(
        self, strategy: StrategyRunner, replica: Replica, ranks: Ranks, max_grad_norm: float | None
    ) -> None:
        super().__init__(strategy, replica, ranks, max_grad_norm)
        self._gradient = MeanGradient(replica.parameters, ranks)

    def add_batch(self, gradients: dict[int, torch.Tensor], batch: CountedBatch) -> list[bool]:
        self._gradient.add(gradients, batch.samples, batch.scale)
        self.counts = self.counts.plus_batch(batch.samples)
        self.lease.add_batch(batch.positions)
        self.strategy.on_batch(
            BatchGradients(
                gradients=gradients,
                samples=batch.samples,
                scale=batch.scale,
                is_first=self.counts.batches == 1,
            )
        )
        return []

    def check_batches(self) -> list[bool]:
        are_finite = self._gradient.check()
        self.counts = self._gradient.counts
        self.lease.note_checked(are_finite)
        return are_finite

    def take(self, step: StepSpec, plan: RoundPlan) -> Work:
        if self.counts.batches:
            self.strategy.on_mean(self._gradient.means)
        self.counts = Counts()
        do_ranks_differ = self._do_ranks_differ(self._gradient.means)
        gradients, used, weight = self._gradient.take(plan.parameters)
        mask = np.packbits(np.array(used, dtype=bool)).tobytes()
        return Work(gradients, mask, weight if do_ranks_differ else None)

    def apply(
        self,
        outcome: RoundOutcome,
        masks: Sequence[object],
        settings: bytes | None,
        confirm: Callable[[], None],
    ) -> Overruled:
        update, replica = self.strategy.apply(outcome), self._replica
        # As in one process, a parameter that got no gradient is not stepped, and does not decay.
        unused = _unused_by_all(masks, outcome.plan.parameters)
        gradients, norm, max_norm = {}, ExactNorm(), self._max_grad_norm
        for index, gradient in update.tensors:
            if index not in unused:
                if max_norm is not None:
                    norm.add(gather(gradient))
                # It is a copy, since the optimizer may write to it and the round must stay whole.
                gradients[index] = replica.place(index, gradient, copy=True)
        factor = 1.0 if max_norm is None else clipping_factor(norm.read(), max_norm)
        # So far no rank has changed a weight, and the optimizer may have collectives of its own.
        self._ranks.barrier("the inner optimizer's step")
        with replica.hyperparameters.agreed_on(settings) as overruled:
            with replica.hyperparameters.lr_times(update.lr_factor):
                replica.step(gradients, factor, takes_over=True)
            confirm()
            for _ in range(update.scheduler_steps):
                replica.schedulers.step()
        return overruled

    def _copies_in_step(self, index: int) -> int:
        """They are its gradient, a temporary of the optimizer's, and at first two moments."""
        return 2 if self._replica.optimizer.state.get(self._replica.parameters[index]) else 4

    def prepare_undo(self, indices: Sequence[int], *, may_copy: bool) -> Callable[[], bool]:
        replica, restore_strategy = self._replica, self.strategy.save()
        backup, steps_begun = replica.backup(indices) if may_copy else None, replica.steps_begun

        def undo() -> bool:
            restore_strategy()
            if backup is None:
                # Versions would not tell, since fused kernels and writes to `.data` count none.
                return replica.steps_begun == steps_begun
            backup.restore()
            return True

        return undo

    def clear(self) -> None:
        self._gradient.clear()
        self.lease.forget_work()
        self.counts = Counts()

    def load(self, state: State, *, is_checkpoint: bool) -> None:
        self._replica.load(state)
        self.strategy.load_state_dict(state["strategy"])


def _unused_by_all(masks: Sequence[object], indices: Sequence[int]) -> set[int]:
    """A malformed mask stands for all the parameters."""
    used = np.zeros(-(-len(indices) // 8), dtype=np.uint8)
    for mask in masks:
        if not isinstance(mask, bytes) or len(mask) != len(used):
            return set()
        used |= np.frombuffer(mask, dtype=np.uint8)
    return {index for index, bit in zip(indices, np.unpackbits(used), strict=False) if not bit}
