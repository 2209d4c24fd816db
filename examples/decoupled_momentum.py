"""A strategy with state of its own: DeMo (Peng, Quesnelle and Kingma, 2024).

python examples/decoupled_momentum.py

Each peer keeps its own momentum, sends only the strongest frequencies of each chunk of it, and
takes those out of it. All step by the sign of the mean, so use it with plain SGD. Unlike the paper,
it rounds each amplitude to two bits, and counts a frequency that a peer has not sent as zero.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch

from peergrad.averaging import TopK
from peergrad.optim.strategy import (
    Algorithm,
    ModelUpdate,
    RoundPlan,
    SampleTrigger,
    Strategy,
    TensorSpec,
)
from peergrad.optim.testing import check_strategy


@dataclass(frozen=True, kw_only=True)
class DeMo(Strategy):
    name = "demo"

    target_batch_size: int
    decay: float = 0.999
    side: int = 64
    """A chunk has up to this many rows and columns, which must be a power of two."""
    k: int = 32
    """A peer sends this many frequencies of each chunk."""

    def start(self, model):
        return DecoupledMomentum(self, model)


class DecoupledMomentum(Algorithm):
    def __init__(self, settings, model):
        super().__init__(SampleTrigger(settings.target_batch_size))
        self.decay, self.parameters, self.specs = settings.decay, model.parameters, []
        for each in model.parameters:
            rows = each.shape[0] if len(each.shape) > 1 else 1
            columns = math.prod(each.shape) // rows
            height, width = math.gcd(rows, settings.side), math.gcd(columns, settings.side)
            codec = TopK(k=min(settings.k, height * width), block_size=height * width)
            chunks = rows // height, columns // width, height, width
            self.specs.append(TensorSpec(chunks, each.dtype, codec))

    def plan(self, step):
        return RoundPlan(parameters=step.trainable, tensors=[self.specs[i] for i in step.trainable])

    def communicate(self, inputs):
        """The transform is linear, so the momentum can stay in the form of its frequencies."""
        old, momenta, unsent = inputs.local_state or {}, [], {}
        for index, gradient in zip(inputs.plan.parameters, inputs.tensors, strict=True):
            spec = self.specs[index]
            down, across, height, width = spec.shape
            chunks = gradient.reshape(down, height, across, width).transpose(1, 2)
            frequencies = dct(height, chunks) @ chunks @ dct(width, chunks).T
            momenta.append(momentum := self.decay * old.get(index, 0) + frequencies)
            sent = spec.codec.decode(spec.codec.encode(momentum), spec.shape, spec.dtype)
            unsent[index] = momentum - sent
        yield momenta
        return unsent

    def apply(self, outcome):
        signs = []
        for index, mean in zip(outcome.plan.parameters, outcome.means, strict=True):
            *_, height, width = mean.shape
            chunks = dct(height, mean).T @ mean @ dct(width, mean)
            values = chunks.transpose(1, 2).reshape(self.parameters[index].shape)
            signs.append((index, values.sign()))
        return ModelUpdate(tensors=signs)


def dct(size, like):
    """Returns the orthonormal matrix of the discrete cosine transform, on the device of `like`."""
    steps = torch.arange(size, dtype=torch.float64)
    cosines = torch.cos(math.pi / size * steps[:, None] * (steps + 0.5))
    return (cosines / cosines.norm(dim=1, keepdim=True)).to(like)


if __name__ == "__main__":
    sgd = partial(torch.optim.SGD, lr=0.05)
    print(check_strategy(DeMo(target_batch_size=256, k=16), optimizer=sgd))
