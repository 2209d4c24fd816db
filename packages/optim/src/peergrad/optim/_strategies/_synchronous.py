"""Averaging gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from peergrad.averaging import CodecChoice, as_codec
from peergrad.optim._arguments import check_flag, normalize
from peergrad.optim._cargo import Cargo, Slot
from peergrad.optim._goal import SampleGoal, Tally
from peergrad.optim._ranks import Ranks
from peergrad.optim._replica import Replica
from peergrad.optim._settings import Overruled
from peergrad.optim._strategies._coder import Coder, Feedbacks
from peergrad.optim._strategies._gradients import MeanGradient, clipping_factor
from peergrad.optim._work import Agenda, Outcome, Strategy, Work
from peergrad.utils import require_int


@dataclass(frozen=True, kw_only=True)
class Synchronous(Strategy):
    """Averages gradients: each global step is one step of the inner optimizer on a global batch.

    Fast peers give more of the batch, and every sample has the same weight.

    Args:
        target_batch_size: How many samples the peers take together for a step. They cannot stop
            in the middle of a batch, so the real number varies around this one.
        codec: How gradients travel: a codec, its name, or a choice among codecs.
        error_feedback: Adds what a lossy codec drops to this peer's next gradient.
    """

    target_batch_size: int
    codec: str | CodecChoice = "none"
    error_feedback: bool = True

    def __post_init__(self) -> None:
        normalize(
            self,
            target_batch_size=require_int("target_batch_size", self.target_batch_size, minimum=1),
            codec=as_codec(self.codec),
            error_feedback=check_flag("error_feedback", self.error_feedback),
        )

    def _start(self, replica: Replica, ranks: Ranks, max_grad_norm: float | None) -> Work:
        return GradientAveraging(self, replica, ranks, max_grad_norm)


class GradientAveraging(Work):
    def __init__(
        self, strategy: Synchronous, replica: Replica, ranks: Ranks, max_grad_norm: float | None
    ) -> None:
        super().__init__(replica, SampleGoal(strategy.target_batch_size))
        self._ranks = ranks
        self._max_grad_norm = max_grad_norm
        self._gradient = MeanGradient(replica.parameters)
        self._coder = Coder(replica, as_codec(strategy.codec), "gradient")
        self._feedbacks = Feedbacks(is_on=strategy.error_feedback)

    def add_batch(self, samples: int, scale: float) -> bool:
        self._gradient.add(samples / (self.tally.samples + samples), scale)
        self.tally = self.tally.plus_batch(samples)
        return True

    def slots(self, agenda: Agenda) -> list[Slot]:
        return self._coder.slots(agenda.trainable)

    def take(self, agenda: Agenda) -> Cargo:
        samples, self.tally = self.tally.samples, Tally()
        gradients, used = self._gradient.take(agenda.trainable, self._ranks)
        note = np.packbits(np.array(used, dtype=bool)).tobytes()
        return self._pack(agenda, gradients, samples, note)

    def blank(self, agenda: Agenda) -> Cargo:
        zeros = [slot.zeros() for slot in self._coder.slots(agenda.trainable)]
        return self._pack(agenda, zeros, samples=0, note=None)

    def apply(self, outcome: Outcome) -> Overruled:
        indices, means = outcome.agenda.trainable, self._unpack(outcome)
        used = _used_by_anyone(outcome.notes, len(indices))
        gradients = {i: mean for i, mean, bit in zip(indices, means, used, strict=True) if bit}
        factor = 1.0
        if self._max_grad_norm is not None:
            factor = clipping_factor(gradients.values(), self._max_grad_norm)
        with self._replica.settings.agreed_on(outcome.settings) as overruled:
            self._replica.step(gradients, factor)
            self._replica.step_scheduler()
        return overruled

    def clear(self) -> None:
        self._gradient.clear()
        self.tally = Tally()

    def forget_errors(self) -> None:
        self._feedbacks.forget()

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
        is_sound = isinstance(mask, bytes) and len(mask) == len(used)
        used |= np.frombuffer(mask, dtype=np.uint8) if isinstance(mask, bytes) and is_sound else 255
    return [bool(bit) for bit in np.unpackbits(used, count=count)]
