"""A strategy of your own: signSGD with majority vote (Bernstein, Zhao et al., 2019).

python examples/sign_sgd.py

Each peer sends the sign of its gradient, and all step by the sign of the votes' sum. That is one
bit for each weight, in each direction. A peer's vote counts by its samples. Use it with plain SGD.
"""

from dataclasses import dataclass
from functools import partial

import torch

from peergrad.averaging import Codec
from peergrad.optim.strategy import Algorithm, ModelUpdate, RoundPlan, SampleTrigger, Strategy
from peergrad.optim.testing import check_strategy


class Signs(Codec):
    """Keeps one bit for each value. A round encodes its mean too, and that takes the vote."""

    block_size = 256

    def block_bytes(self, dtype):
        return self.block_size // 8

    def encode_blocks(self, blocks):
        # A coin settles a tie, or weights with no gradient would all drift one way.
        generator = torch.Generator()
        generator.seed()
        coins = torch.rand(blocks.shape, generator=generator).to(blocks.device) < 0.5
        bits = torch.where(blocks == 0, coins, blocks < 0).reshape(len(blocks), -1, 8)
        return (bits << torch.arange(8, device=blocks.device)).sum(2).to(torch.uint8)

    def decode_blocks(self, records, dtype):
        bits = records[:, :, None] >> torch.arange(8, device=records.device) & 1
        return (1 - 2 * bits.flatten(1)).to(dtype)


@dataclass(frozen=True, kw_only=True)
class SignSGD(Strategy):
    """These are the settings, which all the peers of a run must share."""

    name = "sign-sgd"

    target_batch_size: int
    momentum: float = 0.9
    """Each peer votes with the sign of its own momentum, which the paper calls Signum."""

    def start(self, model):
        return MajorityVote(self, model)


class MajorityVote(Algorithm):
    def __init__(self, settings, model):
        super().__init__(SampleTrigger(settings.target_batch_size))
        self.momentum = settings.momentum
        self.specs = model.specs(Signs(), "gradient")

    def plan(self, step):
        return RoundPlan(parameters=step.trainable, tensors=[self.specs[i] for i in step.trainable])

    def communicate(self, inputs):
        old = inputs.local_state or {}
        momenta = {
            index: self.momentum * old.get(index, 0) + (1 - self.momentum) * gradient
            for index, gradient in zip(inputs.plan.parameters, inputs.tensors, strict=True)
        }
        yield [each.sign() for each in momenta.values()]
        return momenta

    def apply(self, outcome):
        return ModelUpdate(tensors=zip(outcome.plan.parameters, outcome.means, strict=True))


if __name__ == "__main__":
    sgd = partial(torch.optim.SGD, lr=0.05)
    print(check_strategy(SignSGD(target_batch_size=256), optimizer=sgd))
