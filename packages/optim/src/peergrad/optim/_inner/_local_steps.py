"""Each batch steps this peer's own weights, and a round moves the anchors that all peers share."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence

import torch

from peergrad.optim._inner._anchors import Anchors
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._inner._scheduler_sync import SchedulerSync
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._hyperparameters import Overruled
from peergrad.optim._state._shards import assign, gather, is_sharded, norm_over_shards
from peergrad.optim._state._state import State
from peergrad.optim._state._tree import as_real
from peergrad.optim._strategy._algorithm import (
    Algorithm,
    BatchGradients,
    LocalSteps,
    RoundOutcome,
    RoundPlan,
    StepSpec,
)
from peergrad.optim._strategy._trigger import (
    Counts,
)
from peergrad.utils import UsageError


class LocalStepLoop(InnerLoop):
    """In this loop the weights and the schedule run ahead of the agreed ones, which it keeps."""

    takes_local_steps = True

    def __init__(
        self,
        algorithm: Algorithm,
        replica: Replica,
        ranks: Ranks,
        max_grad_norm: float | None,
        *,
        local_steps: LocalSteps,
        lock: "threading.RLock",
    ) -> None:
        """Snapshots hold `lock`. Local steps change what those read the shared state from."""
        super().__init__(algorithm, replica, ranks, max_grad_norm)
        self._local_steps = local_steps
        self._lock = lock
        self._anchors = Anchors(replica)
        self._schedule = SchedulerSync(replica, local_steps.per_round)
        self._sent: dict[int, torch.Tensor] = {}
        """These were our own weights when we went to the round that is under way."""
        self._edited_from: dict[int, torch.Tensor] = {}
        """These anchors have been edited, and our own weights have yet to follow."""

    def add_batch(
        self, gradients: Mapping[int, torch.Tensor], samples: int, scale: float
    ) -> list[bool]:
        norm = norm_over_shards(gradients.values()) / scale
        is_finite = not any(self._ranks.add_up([not math.isfinite(norm)]))
        batch = BatchGradients(
            gradients=gradients,
            samples=samples,
            scale=scale,
            is_first=not self.counts.batches,
            is_finite=lambda: is_finite,
        )
        self.algorithm.on_batch(batch)
        if not is_finite:
            return [False]
        clipping = min((self._max_grad_norm or math.inf) / (norm + 1e-6), 1)
        with self._lock:
            self.anchor_trainable()
            self._replica.absorb_edits()
            self._replica.step(gradients, clipping / scale)
            self._schedule.advance()
        self.counts = self.counts.plus_batch(samples)
        if batch.is_first:
            self._moments(self._anchors.indices)  # A wrong name should not wait for the round.
        return [True]

    def take(self, step: StepSpec, plan: RoundPlan) -> tuple[list[torch.Tensor], None]:
        with self._lock:
            self._anchors.cover(step.trainable)
            self._replica.absorb_edits()
            self._schedule.top_up()
            self.counts = Counts()
            tensors = self._take_pseudo_gradients(plan.parameters)
        for index, moment in self._moments(plan.parameters):
            zeros = self._zeros(index)
            tensors.append(zeros if moment is None else zeros.copy_(gather(moment)))
        return tensors, None

    def blank(self, plan: RoundPlan) -> list[torch.Tensor]:
        kinds = 1 + len(self._local_steps.moments)
        return [self._zeros(index) for _ in range(kinds) for index in plan.parameters]

    def apply(
        self, step: StepSpec, outcome: RoundOutcome, masks: Sequence[object], settings: bytes | None
    ) -> Overruled:
        update = self.algorithm.apply(outcome)
        self._anchors.keep_only(step.trainable)
        self._anchors.cover(step.trainable)
        for index, tensor in update.tensors:
            self._anchors.subtract(index, tensor)
            self._replica.write(index, self._merged(index))
        moments = self._moments(outcome.plan.parameters)
        for (_, moment), mean in zip(moments, update.moments, strict=True):
            if moment is not None:
                assign(moment, mean)
        return self._schedule.agree_on(settings)

    def clear(self) -> None:
        with self._lock:
            self._anchors.rewind()
            self._schedule.rewind()
        self.counts, self._sent = Counts(), {}

    def anchored(self) -> Sequence[int]:
        return self._anchors.indices

    def agreed_weight(self, index: int) -> torch.Tensor:
        is_anchored = index in self._anchors
        return self._anchors.as_weight(index) if is_anchored else super().agreed_weight(index)

    def anchor_trainable(self) -> None:
        self._anchors.cover(StepSpec.of(self._replica.trainable, 0).trainable)

    def restore_spoilt(self, find: Callable[[Mapping[str, torch.Tensor]], list[str]]) -> list[str]:
        indices = {n: i for i, n in enumerate(self._replica.weights) if i in self._anchors}
        names = find({name: self._replica.weights[name] for name in indices})
        for index in map(indices.__getitem__, names):
            self._replica.write(index, self._anchors[index])
            self._sent.pop(index, None)
        return names

    def accept_edits(self, indices: Sequence[int] | None = None) -> None:
        for index in range(len(self._replica.parameters)) if indices is None else indices:
            if index not in self._anchors:
                self._replica.absorb_edits([index])
                continue
            start = self._anchors.start_of(index)
            if self._anchors.accept_edit(index):
                self._edited_from.setdefault(index, start)

    def follow_edits(self) -> None:
        while self._edited_from:
            index, old = self._edited_from.popitem()
            ours, new = self._replica.read(index), self._anchors.start_of(index)
            self._replica.write(index, torch.where(ours == old, new, ours + (new - old)))

    def add_groups(self) -> None:
        self._schedule.add_groups()

    def state(self) -> State:
        return self._schedule.put_in(self._anchors.put_in(super().state()))

    def shared_state(self) -> State:
        state = self.state()
        return state | {"optimizer": state["optimizer"] | {"state": {}}}

    def load(self, state: State, *, is_checkpoint: bool) -> None:
        self._replica.load(state, keep_moments=not is_checkpoint)
        self._anchors.load(state)
        self.algorithm.load_state_dict(state["strategy"])
        self._schedule.reset()

    def _take_pseudo_gradients(self, indices: Sequence[int]) -> list[torch.Tensor]:
        self._sent = {index: self._replica.read(index) for index in indices}
        tensors = [self._anchors.start_of(index) - self._sent[index] for index in indices]
        if any(self._ranks.add_up([not all(each.isfinite().all() for each in tensors)])):
            # The round leaves these values out and says so. We go on from the last sound weights.
            self._anchors.rewind()
            self._sent = {}
        for index, tensor in zip(indices, tensors, strict=True):
            # Under DDP's `no_sync`, each rank has moved in its own way.
            if not is_sharded(self._replica.parameters[index]):
                self._ranks.average(tensor)
        return tensors

    def _merged(self, index: int) -> torch.Tensor:
        """Returns our own weights from now on, given the new anchor."""
        if (sent := self._sent.pop(index, None)) is None:
            return self._anchors[index]
        ours, anchor = self._replica.read(index), self._anchors.start_of(index)
        if self._local_steps.mixing is None:
            return ours.sub_(sent).add_(anchor)
        return torch.lerp(anchor, ours, self._local_steps.mixing)

    def _moments(self, indices: Sequence[int]) -> list[tuple[int, torch.Tensor | None]]:
        """Returns the moments that take part in rounds, each with its parameter."""
        keys = self._local_steps.moments
        return [(index, _moment(self._replica, key, index)) for key in keys for index in indices]


def _moment(replica: Replica, key: str, index: int) -> torch.Tensor | None:
    """Returns None if the parameter has yet to be stepped, and raises for a key that it lacks."""
    optimizer, parameter = replica.optimizer, replica.parameters[index]
    if not (state := optimizer.state.get(parameter)):
        return None
    usable = {
        name: each
        for name, each in state.items()
        if isinstance(each, torch.Tensor) and each.shape == parameter.shape
    }
    if key not in usable:
        raise UsageError(
            f"{type(optimizer).__name__} keeps no statistic {key!r} with a value for each "
            f"weight; it has {', '.join(map(repr, usable)) or 'none'}"
        )
    return as_real(usable[key])
