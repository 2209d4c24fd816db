"""Each batch steps this peer's own weights, and a round moves the anchors that all peers share."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from peergrad.averaging import Device
from peergrad.optim._inner._anchors import Anchors
from peergrad.optim._inner._loop import CountedBatch, InnerLoop, Work
from peergrad.optim._inner._scheduler_sync import SchedulerSync
from peergrad.optim._replica._combined import members_of, name_of
from peergrad.optim._replica._norms import are_finite, norm_of
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._runner._rounds import Counts, trained
from peergrad.optim._runner._runner import StrategyRunner
from peergrad.optim._state._hyperparameters import Overruled
from peergrad.optim._state._lazy import LazyTensors
from peergrad.optim._state._shards import assign, is_sharded, norm_over_shards
from peergrad.optim._state._state import State
from peergrad.optim._state._tree import as_real, copy_to_cpu
from peergrad.optim.strategy import BatchGradients, LocalSteps, RoundOutcome, RoundPlan, StepSpec
from peergrad.utils import UsageError, map_leaves

# The gaps in the heap of a smaller model are not worth a call.
TRIM_FROM_BYTES = 2**24


class LocalStepLoop(InnerLoop):
    """In this loop the weights and the schedule run ahead of the agreed ones, which it keeps."""

    takes_local_steps = True

    def __init__(
        self,
        strategy: StrategyRunner,
        replica: Replica,
        ranks: Ranks,
        max_grad_norm: float | None,
        *,
        local_steps: LocalSteps,
        overlaps: bool,
        lock: "threading.RLock",
    ) -> None:
        """Snapshots hold `lock`. Local steps change what those read the shared state from."""
        super().__init__(strategy, replica, ranks, max_grad_norm)
        self._local_steps = local_steps
        self._overlaps = overlaps
        self._lock = lock
        self._anchors = Anchors(replica)
        self._schedule = SchedulerSync(replica, local_steps.per_round)
        self._sent: dict[int, torch.Tensor | None] = {}
        """These were our own weights when we went to the round that is under way. A copy is made
        only if we go on stepping meanwhile."""
        self._outer_stepped: set[int] = set()
        self._edited_from: dict[int, torch.Tensor] = {}
        """These anchors have been edited, and our own weights have yet to follow."""

    def measure(self, gradients: Mapping[int, torch.Tensor]) -> list[torch.Tensor]:
        return [] if self._replica.is_sharded else [norm_of(gradients.values())]

    def add_batch(self, gradients: dict[int, torch.Tensor], batch: CountedBatch) -> list[bool]:
        samples, positions, scale, measures = batch
        norm = (measures[0] if measures else norm_over_shards(gradients.values())) / scale
        if (
            math.isinf(norm) and scale > 1
        ):  # Outside fp16, a loss scale grows until squares overflow.
            norm = norm_over_shards(each / scale for each in gradients.values())
        is_finite = not any(self._ranks.add_up([not math.isfinite(norm)]))
        is_first = not self.counts.batches
        self.strategy.on_batch(
            BatchGradients(gradients=gradients, samples=samples, scale=scale, is_first=is_first)
        )
        if not is_finite:
            self.lease.drop(positions)
            return [False]
        clipping = min((self._max_grad_norm or math.inf) / (norm + 1e-6), 1)
        with self._lock:
            self.anchor_trainable()
            self._copy_sent()
            self._replica.absorb_edits()
            self._replica.step(gradients, clipping / scale)
            self._schedule.advance()
        self._trim_during_round()
        self.counts = self.counts.plus_batch(samples)
        self.lease.add_batch(positions)
        self.lease.note_checked([True])
        if is_first:
            self._require_moments()
        return [True]

    def take(self, step: StepSpec, plan: RoundPlan) -> Work:
        indices, replica = plan.parameters, self._replica
        with self._lock:
            self._anchors.cover(step.trainable)
            replica.absorb_edits()
            self._schedule.top_up()
            self.counts = Counts()
            is_finite = are_finite(list(map(replica.master, indices)), replica.device_of(0))
            if has_diverged := any(self._ranks.add_up([not is_finite])):
                self._anchors.rewind()  # We go on from the last sound weights.
            self._sent = {} if has_diverged else dict.fromkeys(indices)
            self._trim_during_round()
            if self._overlaps:
                self._copy_sent()
        moments = self._moments(indices)

        def make(position: int) -> torch.Tensor:
            if position >= len(indices):
                index, moment = moments[position - len(indices)]
                values = self._filled(index, 0)
                if moment is not None:
                    assign(values, moment)
                return values
            if has_diverged:  # The round leaves these values out, and says so.
                return self._filled(indices[position], math.nan)
            return self._pseudo_gradient(indices[position])

        do_ranks_differ = self._do_ranks_differ({index: replica.master(index) for index in indices})
        tensors = LazyTensors(len(indices) + len(moments), make)
        return Work(tensors, None, 1.0 if do_ranks_differ else None)

    def apply(
        self,
        outcome: RoundOutcome,
        masks: Sequence[object],
        settings: bytes | None,
        confirm: Callable[[], None],
    ) -> Overruled:
        update = self.strategy.apply(outcome)
        self._anchors.keep_only(outcome.step.trainable)
        self._anchors.cover(outcome.step.trainable)
        for index, tensor in update.tensors:
            self._anchors.subtract(index, tensor)
            del tensor  # Or it would stay while the next is made.
            self._replica.write(index, self._merged(index))
        moments = self._moments(outcome.plan.parameters)
        for (_, moment), mean in zip(moments, update.moments, strict=True):
            if moment is not None:
                assign(moment, mean)
        confirm()
        self._outer_stepped.update(outcome.plan.parameters)
        return self._schedule.agree_on(settings)

    def _copies_in_step(self, index: int) -> int:
        """The outer optimizer's momentum is new in a parameter's first round."""
        return int(index not in self._outer_stepped)

    def prepare_undo(self, indices: Sequence[int], *, may_copy: bool) -> Callable[[], bool]:
        if not may_copy:
            return self._prepare_early_undo()
        restore_anchors = self._anchors.save(indices)
        shared = map_leaves(self.strategy.state_dict(), _set_aside)

        def undo() -> bool:
            self.strategy.drop_state()
            self.strategy.load_state_dict(map_leaves(shared, lambda get: get()))
            restore_anchors()
            self.clear()
            return True

        return undo

    def _prepare_early_undo(self) -> Callable[[], bool]:
        """It works only until the first anchor moves."""
        if self.strategy.manages_memory:  # Its old state would be one more copy of the model.
            return lambda: False
        restore_strategy, moves = self.strategy.save(), self._anchors.moves

        def undo() -> bool:
            restore_strategy()
            return self._anchors.moves == moves

        return undo

    def clear(self) -> None:
        with self._lock:
            self._anchors.rewind()
            self._schedule.rewind()
        self.counts, self._sent = Counts(), {}
        self.lease.forget_work()

    def anchored(self) -> Sequence[int]:
        return self._anchors.indices

    def agreed_weight(self, index: int) -> torch.Tensor:
        is_anchored = index in self._anchors
        return self._anchors.as_weight(index) if is_anchored else super().agreed_weight(index)

    def anchor_trainable(self) -> None:
        self._anchors.cover(trained(self._replica.trainable))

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

    def holding_agreed_settings(self) -> AbstractContextManager[None]:
        return self._schedule.holding_agreed()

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
        self.strategy.load_state_dict(state["strategy"])
        self._schedule.reset()

    def _pseudo_gradient(self, index: int) -> torch.Tensor:
        return (self._anchors.start_of(index) - self._replica.master(index)).contiguous()

    def _filled(self, index: int, value: float) -> torch.Tensor:
        return torch.full_like(self._anchors[index], value, memory_format=torch.contiguous_format)

    def _trim_during_round(self) -> None:
        """Our memory peaks then. At other times, touching the pages anew would only slow us."""
        if sum(self._replica.parameters[index].nbytes for index in self._sent) >= TRIM_FROM_BYTES:
            Device.of(self._replica.device_of(0)).trim()

    def _copy_sent(self) -> None:
        for index, sent in self._sent.items() if self._local_steps.mixing is None else ():
            if sent is None:
                self._sent[index] = self._replica.read(index)

    def _merged(self, index: int) -> torch.Tensor:
        """Returns our own weights from now on, given the new anchor."""
        was_sent, sent, mixing = (
            index in self._sent,
            self._sent.pop(index, None),
            self._local_steps.mixing,
        )
        if was_sent and mixing is not None:
            return torch.lerp(self._anchors.start_of(index), self._replica.read(index), mixing)
        if sent is None:
            return self._anchors[index]
        ours = self._replica.read(index).sub_(self._replica.place(index, sent))
        return ours.add_(self._anchors.start_of(index))

    def _moments(self, indices: Sequence[int]) -> list[tuple[int, torch.Tensor | None]]:
        """Returns the moments that take part in rounds, each with its parameter."""
        keys = self._local_steps.moments
        return [(i, _moments_of(self._replica, i).get(key)) for key in keys for i in indices]

    def _require_moments(self) -> None:
        """Of several optimizers, one is enough to keep each, so all must have stepped to tell."""
        replica, keys = self._replica, self._local_steps.moments
        if not keys or not all(any(each.state.values()) for each in members_of(replica.optimizer)):
            return
        kept = {name: None for i in self._anchors.indices for name in _moments_of(replica, i)}
        if missing := [key for key in keys if key not in kept]:
            raise UsageError(
                f"{name_of(replica.optimizer)} keeps no statistic {missing[0]!r} with a value for "
                f"each weight; it has {', '.join(map(repr, kept)) or 'none'}"
            )


def _set_aside(leaf: Any) -> Callable[[], Any]:
    """Copies it to the host, and returns what gives it back in a form that a strategy can load."""
    if is_sharded(leaf):
        return partial(leaf.to("cpu", copy=True).to, leaf.device)
    copy = copy_to_cpu(leaf)
    return lambda: copy


def _moments_of(replica: Replica, index: int) -> dict[str, torch.Tensor]:
    """Returns those that have a value for each weight, which are none before its first step."""
    parameter = replica.parameters[index]
    return {
        name: as_real(each)
        for name, each in replica.optimizer.state.get(parameter, {}).items()
        if isinstance(each, torch.Tensor) and each.shape == parameter.shape
    }
