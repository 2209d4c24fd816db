"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each gradient matrix M travels as two factors.

The first collective averages M Q, with the last round's Q, and its mean is made an orthonormal
basis P. The second averages the new Q, Mᵀ P, and the gradient is P Qᵀ. That is the projection on P
of the mean over the second's contributors, so it stays sound if some of the first's have gone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from peergrad.averaging import move
from peergrad.optim._strategies._adaptive import Adaptive, aiming_at, require_target
from peergrad.optim._strategies._checks import fits_parameters, normalize
from peergrad.optim._strategies._low_rank import exact_product, orthonormalized
from peergrad.optim.strategy import (
    Algorithm,
    Communication,
    ModelUpdate,
    ModelView,
    RoundInputs,
    RoundOutcome,
    RoundPlan,
    SampleTrigger,
    StepSpec,
    Strategy,
    TensorSpec,
)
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

    name = "power_sgd"
    manages_memory = True

    target_batch_size: int | Adaptive
    rank: int = 4

    def __post_init__(self) -> None:
        normalize(
            self,
            target_batch_size=require_target(self.target_batch_size),
            rank=require_int("rank", self.rank, minimum=1),
        )

    def start(self, model: ModelView) -> Algorithm:
        start = partial(LowRankAveraging, model=model, rank=self.rank)
        return aiming_at(self.target_batch_size, start, model, is_lossy=True)


class _Factored(NamedTuple):
    """This is one of our matrices, with the factors that stood for it."""

    matrix: torch.Tensor
    left: torch.Tensor
    right: torch.Tensor

    def error(self) -> torch.Tensor:
        return self.matrix.clone().addmm_(self.left, self.right.T, alpha=-1).nan_to_num_()


class _LastSent(NamedTuple):
    """This is the local state: our matrices in the last round that counted them."""

    matrices: dict[int, _Factored]
    samples: int


class LowRankAveraging(Algorithm):
    """This algorithm averages each matrix's P, and then each parameter's Q or whole gradient."""

    def __init__(self, trigger: SampleTrigger, model: ModelView, rank: int) -> None:
        super().__init__(trigger)
        self._model = model
        self._rank = rank
        self._rights: dict[int, torch.Tensor] = {}
        """This is the shared state: the last round's Q of each matrix, on the CPU."""

    def plan(self, step: StepSpec) -> RoundPlan:
        lefts, others = [], []
        for index in step.trainable:
            shape, dtype = self._model.parameters[index].shape, self._model.parameters[index].dtype
            if self._is_factored(shape):
                lefts.append(TensorSpec((shape[0], self._rank), dtype))
                others.append(TensorSpec((math.prod(shape[1:]), self._rank), dtype))
            else:
                others.append(TensorSpec(shape, dtype, like=index))
        earlier = [lefts] if lefts else []
        return RoundPlan(parameters=step.trainable, tensors=others, earlier=earlier)

    def prepare(self, inputs: RoundInputs) -> None:
        last: _LastSent | None = inputs.local_state
        if last is None or not inputs.samples:
            return
        for index, matrix in self._matrices(inputs).items():
            if index in last.matrices:
                # The mean weighs each peer by its samples, and so must weigh its error.
                matrix.add_(last.matrices[index].error(), alpha=last.samples / inputs.samples)

    def communicate(self, inputs: RoundInputs) -> Communication:
        sent = {}
        if matrices := self._matrices(inputs):
            lefts = yield [each @ self._warm_start(index, each) for index, each in matrices.items()]
            for (index, matrix), left in zip(matrices.items(), lefts, strict=True):
                basis = move(left.copy_(orthonormalized(left)), matrix.device)
                sent[index] = _Factored(matrix, basis, matrix.T @ basis)
        gradients = zip(inputs.plan.parameters, inputs.tensors, strict=True)
        yield [sent[index].right if index in sent else each for index, each in gradients]
        return _LastSent(sent, inputs.samples)

    def apply(self, outcome: RoundOutcome) -> ModelUpdate:
        model, means, indices = self._model, outcome.means, outcome.plan.parameters
        factored = [
            (at, i) for at, i in enumerate(indices) if self._is_factored(model.parameters[i].shape)
        ]
        self._rights = rights = {index: means[at].clone() for at, index in factored}
        lefts = dict(zip(rights, outcome.earlier[0] if rights else (), strict=True))

        def gradient(position: int, index: int) -> torch.Tensor:
            if index not in rights:
                return means[position]
            product = exact_product(lefts[index], rights[index], model.device_of(index))
            return product.view(model.parameters[index].shape)

        return ModelUpdate(tensors=((i, gradient(at, i)) for at, i in enumerate(indices)))

    def state_dict(self) -> dict[str, Any]:
        return {STATE_KEY: self._rights} if self._rights else {}

    def fits(self, state: dict[str, Any]) -> bool:
        def is_right_factor(factor: torch.Size, parameter: tuple[int, ...]) -> bool:
            return len(factor) == 2 and factor[0] == math.prod(parameter[1:])

        return fits_parameters(state.get(STATE_KEY, {}), self._model, is_right_factor)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        factors = state.get(STATE_KEY, {}).items()
        self._rights = {index: each for index, each in factors if each.shape[1] == self._rank}

    def _matrices(self, inputs: RoundInputs) -> dict[int, torch.Tensor]:
        """Returns a view of each gradient that travels as factors."""
        gradients = zip(inputs.plan.parameters, inputs.tensors, strict=True)
        return {
            index: each.flatten(1) for index, each in gradients if self._is_factored(each.shape)
        }

    def _is_factored(self, shape: Sequence[int]) -> bool:
        if len(shape) < 2 or 0 in shape:
            return False
        rows, columns = shape[0], math.prod(shape[1:])
        return MIN_COMPRESSION * self._rank * (rows + columns) <= rows * columns

    def _warm_start(self, index: int, matrix: torch.Tensor) -> torch.Tensor:
        """Returns Q, with columns of a safe size. Random ones replace those that are zero."""
        if (last := self._rights.get(index)) is None:
            last = torch.zeros(matrix.shape[1], self._rank, dtype=matrix.dtype, device="cpu")
        peaks = last.abs().amax(0)
        if peaks.all():
            return move(last / peaks, matrix.device)
        # Each kind of device has its own generator, and all peers need the same values.
        generator = torch.Generator().manual_seed(index)
        random = torch.randn(last.shape, dtype=last.dtype, device="cpu", generator=generator)
        return move(torch.where(peaks > 0, last / peaks, random), matrix.device)
