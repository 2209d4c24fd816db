"""Averaging gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from peergrad.averaging import CodecChoice, as_codec
from peergrad.optim._arguments import normalize, require_flag
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._hyperparameters import Overruled
from peergrad.optim._state._state import State
from peergrad.optim._strategies._adaptive import Adapter, Adaptive, Scaling, require_target
from peergrad.optim._strategies._coder import Coder, Feedbacks
from peergrad.optim._strategies._gradients import MeanGradient, clipping_factor
from peergrad.optim._strategy._algorithm import Agenda, Outcome, Strategy, Work
from peergrad.optim._strategy._payload import Cargo, Slot
from peergrad.optim._strategy._trigger import Counts, SampleTrigger, Timing


@dataclass(frozen=True, kw_only=True)
class Synchronous(Strategy):
    """Averages gradients: each global step is one step of the inner optimizer on a global batch.

    Fast peers give more of the batch, and every sample has the same weight.

    Args:
        target_batch_size: How many samples the peers take together for a step. They cannot stop
            in the middle of a batch, so the real number varies around this one. With `Adaptive`,
            the swarm chooses it.
        codec: How gradients travel: a codec, its name, or a choice among codecs.
        error_feedback: Adds what a lossy codec drops to this peer's next gradient.
    """

    target_batch_size: int | Adaptive
    codec: str | CodecChoice = "none"
    error_feedback: bool = True

    def __post_init__(self) -> None:
        normalize(
            self,
            target_batch_size=require_target(self.target_batch_size),
            codec=as_codec(self.codec),
            error_feedback=require_flag("error_feedback", self.error_feedback),
        )

    def _start(self, replica: Replica, ranks: Ranks, max_grad_norm: float | None) -> Work:
        return GradientAveraging(self, replica, ranks, max_grad_norm)


class GradientAveraging(Work):
    _always_lossy: ClassVar[bool] = False

    def __init__(
        self, strategy: Synchronous, replica: Replica, ranks: Ranks, max_grad_norm: float | None
    ) -> None:
        target = strategy.target_batch_size
        super().__init__(replica, SampleTrigger(target if isinstance(target, int) else 0))
        self._max_grad_norm = max_grad_norm
        self._gradient = MeanGradient(replica.parameters, ranks)
        self._coder = Coder(replica, as_codec(strategy.codec), "gradient")
        self._feedbacks = Feedbacks(is_on=strategy.error_feedback)
        self._adapter = None
        if isinstance(target, Adaptive):
            is_lossy = self._always_lossy or self._coder.is_lossy
            self._adapter = Adapter(target, replica, ranks, is_lossy=is_lossy)
            self.trigger = self._adapter.trigger

    def add_batch(
        self, gradients: Mapping[int, torch.Tensor], samples: int, scale: float
    ) -> bool | None:
        self._gradient.add(gradients, samples, scale)
        if self._adapter is None:
            self.counts = self.counts.plus_batch(samples)
            return None
        [is_finite] = self.check_batches()  # Measuring the noise waits for the device anyway.
        if is_finite:
            self._adapter.meter.add(gradients, samples, scale)
        return is_finite

    def check_batches(self) -> list[bool]:
        are_finite = self._gradient.check()
        self.counts = self._gradient.counts
        return are_finite

    def slots(self, agenda: Agenda) -> list[Slot]:
        return self._coder.slots(agenda.trainable)

    def take(self, agenda: Agenda) -> Cargo:
        samples, self.counts = self.counts.samples, Counts()
        if self._adapter is not None:
            self._adapter.take(self._gradient.means)
        gradients, used = self._gradient.take(agenda.trainable)
        note = np.packbits(np.array(used, dtype=bool)).tobytes()
        return self._pack(agenda, gradients, samples, note)

    def blank(self, agenda: Agenda) -> Cargo:
        zeros = [slot.zeros() for slot in self._coder.slots(agenda.trainable)]
        return self._pack(agenda, zeros, samples=0, note=None)

    def report(self, timing: Timing | None) -> Any:
        return None if self._adapter is None else self._adapter.report(timing)

    def apply(self, outcome: Outcome) -> Overruled:
        indices, means = outcome.agenda.trainable, self._unpack(outcome)
        used = _used_by_anyone([each.note for each in outcome.ballots], len(indices))
        gradients = {i: mean for i, mean, bit in zip(indices, means, used, strict=True) if bit}
        factor = 1.0
        if self._max_grad_norm is not None:
            factor = clipping_factor(gradients.values(), self._max_grad_norm)
        settings, scaling = self._replica.settings, Scaling()
        if self._adapter is not None:
            reports = [each.report for each in outcome.ballots]
            scaling = self._adapter.step(outcome.samples, reports, gradients)
            self.trigger = self._adapter.trigger
        with settings.agreed_on(outcome.settings) as overruled:
            with settings.lr_times(scaling.lr_factor):
                self._replica.step(gradients, factor)
            for _ in range(scaling.scheduler_steps):
                self._replica.step_scheduler()
        return overruled

    def clear(self) -> None:
        self._gradient.clear()
        self.counts = Counts()
        if self._adapter is not None:
            self._adapter.meter.clear()

    def state(self) -> State:
        return super().state() | {"strategy": self._adapter.state() if self._adapter else {}}

    def fits(self, state: State) -> bool:
        return self._adapter is None or self._adapter.fits(state["strategy"])

    def forget_errors(self) -> None:
        self._feedbacks.forget()

    def load(self, state: State, *, is_checkpoint: bool) -> None:
        super().load(state, is_checkpoint=is_checkpoint)
        if self._adapter is not None:
            self._adapter.load(state["strategy"])
            self.trigger = self._adapter.trigger

    def _pack(
        self, agenda: Agenda, gradients: list[torch.Tensor], samples: int, note: bytes | None
    ) -> Cargo:
        feedback = self._feedbacks.of(agenda.trainable)
        return Cargo(tensors=gradients, slots=self.slots(agenda), feedback=feedback, note=note)

    def _unpack(self, outcome: Outcome) -> Sequence[torch.Tensor]:
        """The mean gradient of each trainable parameter."""
        return outcome.means


def _used_by_anyone(masks: Sequence[object], count: int) -> list[bool]:
    """A malformed mask stands for all the parameters."""
    used = np.zeros(-(-count // 8), dtype=np.uint8)
    for mask in masks:
        if not isinstance(mask, bytes) or len(mask) != len(used):
            return [True] * count
        used |= np.frombuffer(mask, dtype=np.uint8)
    return [bool(bit) for bit in np.unpackbits(used, count=count)]
