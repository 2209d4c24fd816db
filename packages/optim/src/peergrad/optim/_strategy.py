"""Strategies: what to average, when, and what to do with the mean."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from peergrad.optim._gradients import MeanGradient, clipping_factor
from peergrad.optim._ranks import Ranks
from peergrad.optim._replica import Replica
from peergrad.optim._tree import Layout, at_least_float32, layout_of
from peergrad.utils import require_int


class Work(ABC):
    """A strategy at work on one rank. It holds this peer's progress toward the next round.

    `trainable` has the indices of the parameters that a round is about.
    """

    @property
    @abstractmethod
    def target_samples(self) -> int:
        """How many samples the swarm takes between two rounds."""

    @property
    @abstractmethod
    def samples(self) -> int:
        """How many of them are ours so far. They are our weight in the round."""

    @abstractmethod
    def add_batch(self, samples: int, scale: float) -> None:
        """Takes in the gradients that the parameters hold now, of a loss times `scale`."""

    @abstractmethod
    def layouts(self, trainable: Sequence[int]) -> list[Layout]:
        """Of the tensors that a round averages. Any thread may ask."""

    @abstractmethod
    def take(self, trainable: Sequence[int]) -> tuple[list[torch.Tensor], Any]:
        """Hands the progress over: tensors on the CPU to average, and a note for the others."""

    @abstractmethod
    def apply(
        self, trainable: Sequence[int], means: Sequence[torch.Tensor], notes: Sequence[object]
    ) -> None:
        """Takes the global step, and changes neither `means` nor the progress since `take`.

        The contributors' notes may be malformed. All peers must then still do the same.
        """

    @abstractmethod
    def clear(self) -> None:
        """Forgets the progress."""

    def state(self) -> dict[str, Any]:
        """What the strategy adds to the shared state: plain data, and tensors on the CPU."""
        return {}

    def load(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Takes over what `state` gave on another peer."""


class Strategy(ABC):
    """Immutable settings, which all the peers of a run must share. Its `repr` is compared."""

    @abstractmethod
    def _start(self, replica: Replica, ranks: Ranks, max_grad_norm: float | None) -> Work: ...


@dataclass(frozen=True, kw_only=True)
class Synchronous(Strategy):
    """Averages gradients: each global step is one step of the inner optimizer on a global batch.

    Fast peers give more of the batch, and every sample has the same weight.

    Args:
        target_batch_size: How many samples the peers take together for a step. They cannot stop
            in the middle of a batch, so the real number varies around this one.
    """

    target_batch_size: int

    def __post_init__(self) -> None:
        size = require_int("target_batch_size", self.target_batch_size, minimum=1)
        object.__setattr__(self, "target_batch_size", size)

    def _start(self, replica: Replica, ranks: Ranks, max_grad_norm: float | None) -> Work:
        return _GradientAveraging(replica, ranks, self.target_batch_size, max_grad_norm)


class _GradientAveraging(Work):
    def __init__(
        self, replica: Replica, ranks: Ranks, target_samples: int, max_grad_norm: float | None
    ) -> None:
        self._replica = replica
        self._ranks = ranks
        self._target_samples = target_samples
        self._max_grad_norm = max_grad_norm
        self._gradient = MeanGradient(replica.parameters)

    @property
    def target_samples(self) -> int:
        return self._target_samples

    @property
    def samples(self) -> int:
        return self._gradient.samples

    def add_batch(self, samples: int, scale: float) -> None:
        self._gradient.add(samples, scale)

    def layouts(self, trainable: Sequence[int]) -> list[Layout]:
        parameters = (self._replica.parameters[index] for index in trainable)
        return [layout_of(each, at_least_float32(each.dtype)) for each in parameters]

    def take(self, trainable: Sequence[int]) -> tuple[list[torch.Tensor], Any]:
        means, used = self._gradient.take(trainable, self._ranks)
        return means, np.packbits(np.array(used, dtype=bool)).tobytes()

    def apply(
        self, trainable: Sequence[int], means: Sequence[torch.Tensor], notes: Sequence[object]
    ) -> None:
        used = _used_by_anyone(notes, len(means))
        gradients = {i: mean for i, mean, bit in zip(trainable, means, used, strict=True) if bit}
        factor = 1.0
        if self._max_grad_norm is not None:
            factor = clipping_factor(gradients.values(), self._max_grad_norm)
        self._replica.step(gradients, factor)

    def clear(self) -> None:
        self._gradient.clear()


def _used_by_anyone(masks: Sequence[object], count: int) -> list[bool]:
    """A malformed mask stands for all the parameters."""
    used = np.zeros(-(-count // 8), dtype=np.uint8)
    for mask in masks:
        is_sound = isinstance(mask, bytes) and len(mask) == len(used)
        used |= np.frombuffer(mask, dtype=np.uint8) if isinstance(mask, bytes) and is_sound else 255
    return [bool(bit) for bit in np.unpackbits(used, count=count)]
