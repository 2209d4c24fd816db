"""Strategies: what to average, when, and what to do with the mean."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from peergrad.averaging import RoundResult
from peergrad.optim._gradients import MeanGradient
from peergrad.optim._replica import Replica
from peergrad.utils import require_int


class Work(ABC):
    """A strategy at work on one peer. It holds this peer's progress toward the next round."""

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
    def contribution(self) -> tuple[list[torch.Tensor], Any]:
        """The tensors to average in place, and our metadata for the round."""

    @abstractmethod
    def meaning(self) -> bytes:
        """What those tensors stand for. Peers average together only if this is equal."""

    @abstractmethod
    def apply(self, result: RoundResult) -> None:
        """Takes the global step."""

    @abstractmethod
    def clear(self) -> None:
        """Forgets the progress."""


class Strategy(ABC):
    """Immutable settings, which all the peers of a run must share. Its `repr` is compared."""

    @abstractmethod
    def _start(self, replica: Replica, max_grad_norm: float | None) -> Work: ...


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

    def _start(self, replica: Replica, max_grad_norm: float | None) -> Work:
        return _GradientAveraging(replica, self.target_batch_size, max_grad_norm)


class _GradientAveraging(Work):
    def __init__(self, replica: Replica, target_samples: int, max_grad_norm: float | None) -> None:
        self._max_grad_norm = max_grad_norm
        self._replica = replica
        self._target_samples = target_samples
        self._gradient = MeanGradient()

    @property
    def target_samples(self) -> int:
        return self._target_samples

    @property
    def samples(self) -> int:
        return self._gradient.samples

    def add_batch(self, samples: int, scale: float) -> None:
        self._gradient.add(self._replica.parameters, samples, scale)

    def contribution(self) -> tuple[list[torch.Tensor], Any]:
        self._gradient.cover(self._replica.parameters)  # All our batches may have overflowed.
        return self._gradient.tensors, self._gradient.used_mask()

    def meaning(self) -> bytes:
        return self._gradient.covers(self._replica.parameters)

    def apply(self, result: RoundResult) -> None:
        masks = [result.metadata[contributor] for contributor in result.weights]
        if self._max_grad_norm is not None:
            self._gradient.clip(self._max_grad_norm)
        with self._gradient.in_place_of_grads(self._replica.parameters, masks):
            self._replica.step()

    def clear(self) -> None:
        self._gradient.clear()
