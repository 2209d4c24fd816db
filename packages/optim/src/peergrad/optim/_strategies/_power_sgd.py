"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each gradient matrix M travels as two factors.

The sketch averages M Q, with the last round's Q, and makes the mean an orthonormal basis P. The
round then averages the new Q, Mᵀ P, and the gradient is P Qᵀ. That is the projection on P of the
mean over the round's contributors, so it stays sound if some of the sketch's have gone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from peergrad.optim._arguments import normalize
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._state import State, tensors_fit
from peergrad.optim._strategies._adaptive import Adaptive, require_target
from peergrad.optim._strategies._low_rank import exact_product, orthonormalized
from peergrad.optim._strategies._synchronous import GradientAveraging, Synchronous
from peergrad.optim._strategy._algorithm import Agenda, Outcome, Strategy, Work
from peergrad.optim._strategy._payload import Cargo, Sketch, Slot
from peergrad.utils import require_int

# A matrix whose factors would not be this many times smaller travels as it is.
MIN_COMPRESSION = 2
STATE_KEY = "right_factors"


@dataclass(frozen=True, kw_only=True)
class PowerSGD(Strategy):
    """`Synchronous` with low-rank gradients, warm starts and error feedback.

    Args:
        target_batch_size: How many samples the peers take together for a step, or `Adaptive`.
        rank: Of each matrix's gradient. A larger tensor counts as a matrix with its first
            dimension for rows. Vectors and small matrices travel as they are.
    """

    target_batch_size: int | Adaptive
    rank: int = 4

    def __post_init__(self) -> None:
        normalize(
            self,
            target_batch_size=require_target(self.target_batch_size),
            rank=require_int("rank", self.rank, minimum=1),
        )

    def _start(self, replica: Replica, ranks: Ranks, max_grad_norm: float | None) -> Work:
        return _LowRankAveraging(self, replica, ranks, max_grad_norm)


@dataclass(frozen=True)
class _Factored:
    matrix: torch.Tensor
    left: torch.Tensor
    right: torch.Tensor

    def error(self) -> torch.Tensor:
        return torch.addmm(self.matrix, self.left, self.right.T, alpha=-1).nan_to_num_()


@dataclass
class _LastSent:
    """Our matrices in the last round that counted them, by parameter."""

    matrices: dict[int, _Factored] = field(default_factory=dict)
    samples: int = 0


class _LowRankAveraging(GradientAveraging):
    """The slots are each matrix's P, and then each parameter's Q or whole gradient."""

    _always_lossy = True

    def __init__(
        self, strategy: PowerSGD, replica: Replica, ranks: Ranks, max_grad_norm: float | None
    ) -> None:
        plain = Synchronous(target_batch_size=strategy.target_batch_size)
        super().__init__(plain, replica, ranks, max_grad_norm)
        self._rank = strategy.rank
        self._rights: dict[int, torch.Tensor] = {}
        """The last round's Q. Its tensors are replaced, and never written to."""
        self._last_sent = _LastSent()

    def slots(self, agenda: Agenda) -> list[Slot]:
        lefts, others = [], []
        for slot in super().slots(agenda):
            if self._is_factored(slot.shape):
                lefts.append(Slot((slot.shape[0], self._rank), slot.dtype))
                others.append(Slot((math.prod(slot.shape[1:]), self._rank), slot.dtype))
            else:
                others.append(slot)
        return lefts + others

    def forget_errors(self) -> None:
        self._last_sent = _LastSent()

    def state(self) -> State:
        state, ours = super().state(), {STATE_KEY: self._rights} if self._rights else {}
        return state | {"strategy": state["strategy"] | ours}

    def fits(self, state: State) -> bool:
        def is_right_factor(factor: torch.Tensor, parameter: torch.Tensor) -> bool:
            return factor.dim() == 2 and len(factor) == math.prod(parameter.shape[1:])

        factors = state["strategy"].get(STATE_KEY, {})
        parameters = self._replica.parameters
        return super().fits(state) and tensors_fit(factors, parameters, is_right_factor)

    def load(self, state: State, *, is_checkpoint: bool) -> None:
        super().load(state, is_checkpoint=is_checkpoint)
        factors = state["strategy"].get(STATE_KEY, {}).items()
        self._rights = {index: each for index, each in factors if each.shape[1] == self._rank}

    def _pack(
        self, agenda: Agenda, gradients: list[torch.Tensor], samples: int, note: bytes | None
    ) -> Cargo:
        slots, last = self.slots(agenda)[-len(gradients) :], self._last_sent
        matrices, tensors = {}, {}
        for index, gradient, slot in zip(agenda.trainable, gradients, slots, strict=True):
            tensors[index] = gradient
            if self._is_factored(gradient.shape):
                matrices[index], tensors[index] = gradient.flatten(1), slot.zeros()
                if samples and index in last.matrices:
                    # The mean weighs each peer by its samples, and so must weigh its error.
                    matrices[index].add_(last.matrices[index].error(), alpha=last.samples / samples)
        sketch = None
        if matrices:
            sketch = _PowerIteration(matrices, tensors, samples, self._warm_start, last)
        return Cargo(tensors=list(tensors.values()), slots=slots, sketch=sketch, note=note)

    def _unpack(self, outcome: Outcome) -> Sequence[torch.Tensor]:
        indices, lefts = outcome.agenda.trainable, iter(outcome.means)
        gradients, rights = [], {}
        for index, mean in zip(indices, outcome.means[-len(indices) :], strict=True):
            if self._is_factored(shape := self._replica.parameters[index].shape):
                rights[index] = mean
                gradients.append(exact_product(next(lefts), mean).view(shape))
            else:
                gradients.append(mean)
        self._rights = rights
        return gradients

    def _is_factored(self, shape: Sequence[int]) -> bool:
        if len(shape) < 2 or 0 in shape:
            return False
        rows, columns = shape[0], math.prod(shape[1:])
        return MIN_COMPRESSION * self._rank * (rows + columns) <= rows * columns

    def _warm_start(self, index: int, like: torch.Tensor) -> torch.Tensor:
        """Q, with columns of a safe size. Random ones stand in for those that would stay zero."""
        last = self._rights.get(index, torch.zeros_like(like))
        peaks = last.abs().amax(0)
        if peaks.all():
            return last / peaks
        generator = torch.Generator().manual_seed(index)
        random = torch.randn(like.shape, dtype=like.dtype, device="cpu", generator=generator)
        return torch.where(peaks > 0, last / peaks, random)


class _PowerIteration(Sketch):
    def __init__(
        self,
        matrices: Mapping[int, torch.Tensor],
        outputs: Mapping[int, torch.Tensor],
        samples: int,
        warm_start: Callable[[int, torch.Tensor], torch.Tensor],
        last_sent: _LastSent,
    ) -> None:
        """Each matrix's Q is written to its tensor in `outputs`."""
        self._matrices = matrices
        self._outputs = outputs
        self._samples = samples
        self._warm_start = warm_start
        self._last_sent = last_sent
        self._sent: dict[int, _Factored] = {}

    @property
    def dense_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self._matrices.values())

    def draw(self) -> list[torch.Tensor]:
        # Only now, since with overlap the last round is applied after the gradients are taken.
        return [
            matrix @ self._warm_start(index, self._outputs[index])
            for index, matrix in self._matrices.items()
        ]

    def follow(self, means: list[torch.Tensor]) -> None:
        for (index, matrix), mean in zip(self._matrices.items(), means, strict=True):
            left = orthonormalized(mean)
            self._sent[index] = _Factored(matrix, left, matrix.T @ left)
            self._outputs[index].copy_(self._sent[index].right)

    def conclude(self, *, was_counted: bool) -> list[torch.Tensor]:
        if was_counted:
            self._last_sent.matrices, self._last_sent.samples = self._sent, self._samples
        return [each.left for each in self._sent.values()]
