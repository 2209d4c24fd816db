"""A strategy with state of its own: DeMo (Peng, Quesnelle and Kingma, 2024).

python examples/decoupled_momentum.py

Each peer keeps its own momentum, sends only the strongest frequencies of each square chunk of it,
and takes those out of it. All step by the sign of the mean. Use it with plain SGD. Unlike the
paper, it rounds each amplitude to two bits, and leaves the rest in the momentum.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch

from peergrad.averaging import TopK
from peergrad.optim.strategy import Algorithm, ModelUpdate, RoundPlan, SampleTrigger, Strategy
from peergrad.optim.testing import check_strategy


@dataclass(frozen=True, kw_only=True)
class DeMo(Strategy):
    name = "demo"

    target_batch_size: int
    decay: float = 0.999
    side: int = 64
    """A chunk has this many rows and columns, which must be a power of two."""
    k: int = 32
    """A peer sends this many frequencies of each chunk."""

    def start(self, model):
        return DecoupledMomentum(self, model)


class DecoupledMomentum(Algorithm):
    def __init__(self, settings, model):
        super().__init__(SampleTrigger(settings.target_batch_size))
        self.decay, self.side, self.parameters = settings.decay, settings.side, model.parameters
        self.codec = TopK(k=settings.k, block_size=self.side**2)
        self.specs = [
            replace(spec, shape=(*self.grid(spec.shape), self.side, self.side))
            for spec in model.specs(self.codec, "gradient")
        ]
        steps = torch.arange(self.side, dtype=torch.float64)
        cosines = torch.cos(math.pi / self.side * steps[:, None] * (steps + 0.5))
        self.dct = (cosines / cosines.norm(dim=1, keepdim=True)).float().to(model.device)

    def plan(self, step):
        return RoundPlan(parameters=step.trainable, tensors=[self.specs[i] for i in step.trainable])

    def communicate(self, inputs):
        """The transform is linear, so the momentum can stay in the form of its frequencies."""
        old, momenta = inputs.local_state or {}, {}
        for index, gradient in zip(inputs.plan.parameters, inputs.tensors, strict=True):
            momenta[index] = self.decay * old.get(index, 0) + self.to_frequencies(gradient)
        yield list(momenta.values())
        return {
            index: each - self.codec.decode(self.codec.encode(each), each.shape, each.dtype)
            for index, each in momenta.items()
        }

    def apply(self, outcome):
        means = zip(outcome.plan.parameters, outcome.means, strict=True)
        signs = [(i, self.to_values(mean, self.parameters[i].shape).sign()) for i, mean in means]
        return ModelUpdate(tensors=signs)

    def as_matrix(self, shape):
        return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))

    def grid(self, shape):
        return [math.ceil(size / self.side) for size in self.as_matrix(shape)]

    def to_frequencies(self, tensor):
        (rows, columns), side, dct = self.as_matrix(tensor.shape), self.side, self.dct.to(tensor)
        padding = 0, -columns % side, 0, -rows % side
        matrix = torch.nn.functional.pad(tensor.reshape(rows, columns), padding)
        return dct @ matrix.unfold(0, side, side).unfold(1, side, side) @ dct.T

    def to_values(self, frequencies, shape):
        (rows, columns), dct = self.as_matrix(shape), self.dct.to(frequencies)
        matrix = (dct.T @ frequencies @ dct).transpose(1, 2).flatten(2).flatten(0, 1)
        return matrix[:rows, :columns].reshape(shape)


if __name__ == "__main__":
    sgd = partial(torch.optim.SGD, lr=0.05)
    print(check_strategy(DeMo(target_batch_size=256, side=16, k=16), optimizer=sgd))
