"""A strategy that is written here, against the contract alone, gets all that the others do."""

import asyncio
import copy
from dataclasses import dataclass, replace

import pytest
import torch

from peergrad.averaging import ByName, BySize, Int8, Lossless
from peergrad.optim import Synchronous
from peergrad.optim.strategy import (
    Algorithm,
    BatchTrigger,
    LocalSteps,
    ModelUpdate,
    RoundPlan,
    SampleTrigger,
    Strategy,
    TensorSpec,
)
from peergrad.utils import MismatchError, UsageError


@dataclass(frozen=True)
class Signum(Strategy):
    """Peers vote with the signs of their own momenta, and step by a shared running magnitude."""

    name = "signum"

    samples: int = 256
    takes_local_steps: bool = False

    def start(self, model):
        if self.takes_local_steps:
            return MajorityVote(model, BatchTrigger(2), LocalSteps(per_round=2))
        return MajorityVote(model, SampleTrigger(self.samples))


class MajorityVote(Algorithm):
    def __init__(self, model, trigger, local_steps=None):
        super().__init__(trigger, local_steps)
        self.specs = model.specs(Int8(), "sign")
        self.magnitude = 0.0

    def plan(self, step):
        signs = [self.specs[index] for index in step.trainable]
        earlier = [[TensorSpec((1,), torch.float32)]]
        return RoundPlan(parameters=step.trainable, tensors=signs, earlier=earlier)

    def communicate(self, inputs):
        last = inputs.local_state or [0] * len(inputs.tensors)
        momenta = [0.5 * old + new for old, new in zip(last, inputs.tensors, strict=True)]
        yield [torch.cat([each.flatten() for each in inputs.tensors]).abs().mean()[None]]
        yield [each.sign() for each in momenta]
        return momenta

    def apply(self, outcome):
        [[magnitude]] = outcome.earlier
        self.magnitude = 0.5 * self.magnitude + 0.5 * magnitude.item()
        votes = (mean.sign() * self.magnitude for mean in outcome.means)
        return ModelUpdate(tensors=zip(outcome.plan.parameters, votes, strict=True))

    def state_dict(self):
        return {"magnitude": self.magnitude}

    def load_state_dict(self, state):
        self.magnitude = state.get("magnitude", 0.0)


def signum_with(algorithm):
    class Variant(Signum):
        def start(self, model):
            return algorithm(model, SampleTrigger(self.samples))

    return Variant(4)


async def train(peers, until):
    await asyncio.gather(*(peer.train(until, sizes=(64,)) for peer in peers))


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    ("strategy", "overlap"),
    [(Signum(), False), (Signum(), True), (Signum(takes_local_steps=True), False)],
    ids=["gradients", "overlapped", "local steps"],
)
async def test_it_trains_takes_a_joiner_and_replays(
    join, strategy, overlap, assert_one_shared_state
):
    options, inputs = {"strategy": strategy, "overlap": overlap}, torch.randn(2000, 8)
    peers = [await join(seed, **options) for seed in range(2)]
    loss_before = peers[0].loss(inputs)
    await train(peers, 4)
    peers.append(await join(2, **options))
    await train(peers[:2], 8)
    await train(peers, 12)
    assert_one_shared_state(peers)
    assert (peers[2].loads, peers[2].replays > 2) == (0, True)
    assert len(peers[0].rounds[-1].weights) == 3
    assert peers[0].loss(inputs) < loss_before


@pytest.mark.large
def test_it_does_what_a_plain_loop_does_and_resumes_from_a_checkpoint(learner, wrap):
    first, second, plain = (learner(seed, optimizer=torch.optim.SGD) for seed in (0, 1, 0))
    with wrap(first, strategy=Signum(4)) as opt:
        first.train(opt, 3)
        checkpoint = copy.deepcopy(opt.state_dict())
    resumed = wrap(second, strategy=Signum(4), run_id="again")
    resumed.load_state_dict(checkpoint)
    second.train(resumed, 6)

    parameters, magnitude = list(plain.model.parameters()), 0.0
    for step in range(6):
        if step in (0, 3):  # A checkpoint has the shared state, and not the local one.
            momenta = [0] * len(parameters)
        plain.backward(*(first if step < 3 else second).batches[step])
        momenta = [0.5 * old + each.grad for old, each in zip(momenta, parameters, strict=True)]
        size = torch.cat([each.grad.flatten() for each in parameters]).abs().mean().item()
        magnitude = 0.5 * magnitude + 0.5 * size
        for parameter, momentum in zip(parameters, momenta, strict=True):
            parameter.grad = momentum.sign() * magnitude
        plain.inner.step()
        plain.scheduler.step()
    second.assert_equals(plain)


class TakingTurns(Algorithm):
    """The weights and the biases take turns, so a round's plan depends on its step."""

    def __init__(self, model, trigger):
        super().__init__(trigger)
        self.specs = model.specs(Lossless(), "gradient")

    def plan(self, step):
        indices = step.trainable[step.after_step % 2 :: 2]
        return RoundPlan(parameters=indices, tensors=[self.specs[index] for index in indices])

    def apply(self, outcome):
        assert [each.shape for each in outcome.means] == [s.shape for s in outcome.plan.tensors]
        return ModelUpdate(tensors=zip(outcome.plan.parameters, outcome.means, strict=True))


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_round_is_sent_and_applied_by_the_plan_of_one_step(
    join, overlap, assert_one_shared_state
):
    options = {"strategy": signum_with(TakingTurns), "overlap": overlap}
    peers = [await join(0, **options)]
    await peers[0].train(3)
    peers.append(await join(1, **options))
    await asyncio.gather(*(peer.train(8) for peer in peers))
    assert_one_shared_state(peers)
    assert [each.means[0].dim() for each in peers[0].applied_rounds] == [2, 1] * 4


class Silent(MajorityVote):
    def communicate(self, inputs):
        yield [torch.zeros(1)]


class Misshapen(MajorityVote):
    def communicate(self, inputs):
        yield [torch.zeros(2)]


class Endless(MajorityVote):
    def communicate(self, inputs):
        yield from super().communicate(inputs)
        yield []


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    ("algorithm", "cause"),
    [
        (Silent, "does not yield the planned tensors for collective 2: it has returned"),
        (
            Misshapen,
            r"does not yield .* collective 1: tensor 0 is torch.float32 \[2\], not .* \[1\]",
        ),
        (Endless, "yields more collectives than it has planned"),
    ],
)
def test_communication_that_departs_from_the_plan_is_named(learner, wrap, algorithm, cause):
    alone = learner()
    opt = wrap(alone, strategy=signum_with(algorithm))
    with pytest.raises(UsageError, match=f"{algorithm.__name__}.communicate {cause}"):
        alone.train(opt, 1)
    alone.assert_equals(learner())


async def test_a_run_goes_by_its_strategys_name_version_and_config_and_not_its_repr(join):
    class Renamed(Signum):
        def __repr__(self):
            return "something else"

    class Newer(Signum):
        version = 2

    class Other(Renamed):
        name = "other"

    await (await join(strategy=Signum())).train(1, sizes=(256,))
    assert (await join(1, strategy=Renamed())).step == 1
    for strategy, cause in [
        (Newer(), "signum is at version 2, not 1"),
        (Other(), "the strategy is something else, not|the strategy is other with"),
        (Signum(8), r"the strategy is Signum\(samples=8"),
    ]:
        with pytest.raises(MismatchError, match=cause):
            await join(2, strategy=strategy)


async def test_choices_of_codecs_are_compared_by_what_they_give_each_tensor(join):
    strategy = Synchronous(target_batch_size=4, codec=BySize(100, large="int8"))
    await (await join(strategy=strategy)).train(1)
    alike = await join(1, strategy=replace(strategy, codec=ByName({"0.weight": "int8"})))
    assert alike.step == 1
    with pytest.raises(MismatchError, match="threshold=10,"):
        await join(2, strategy=replace(strategy, codec=BySize(10, large="int8")))


def test_a_strategy_that_peers_could_not_compare_is_refused(learner, wrap):
    class Nameless(Strategy):
        start = Signum.start

    for strategy, cause in (Nameless(), "needs a `name`"), (Signum(4, print), "must be plain data"):
        with pytest.raises(UsageError, match=cause):
            wrap(learner(), strategy=strategy)


class Projecting(TakingTurns):
    """Autocast would round both of its products to half precision."""

    def communicate(self, inputs):
        yield [each @ torch.eye(each.shape[-1]) for each in inputs.tensors]

    def apply(self, outcome):
        means = [each @ torch.eye(each.shape[-1]) for each in outcome.means]
        return super().apply(replace(outcome, means=means))


@pytest.mark.large
def test_autocast_around_the_step_does_not_reach_the_strategy(learner, wrap):
    plain, cast = learner(), learner()
    plain.train(wrap(plain, strategy=signum_with(TakingTurns), run_id="plain"), 1)
    opt = wrap(cast, strategy=signum_with(Projecting))
    cast.compute_batch(4, 0)
    with torch.autocast("cpu"):
        opt.step(batch_size=4)
        assert torch.is_autocast_enabled("cpu")
    cast.assert_equals(plain)


class Growing(Algorithm):
    """What it sends has another length in every other round."""

    def __init__(self, model, trigger):
        super().__init__(trigger)

    def plan(self, step):
        spec = TensorSpec((2 + step.after_step // 2,), torch.float32, Int8(), error_feedback=True)
        return RoundPlan(parameters=[3], tensors=[spec])

    def communicate(self, inputs):
        yield [torch.tensor([127, *[0.4] * (1 + inputs.step.after_step // 2)])]

    def apply(self, outcome):
        return ModelUpdate(tensors=[(3, outcome.means[0][1:2])])


def test_error_feedback_starts_afresh_when_the_planned_shapes_change(learner, wrap):
    alone, means = learner(), []
    alone.inner.register_step_pre_hook(lambda *_: means.append(alone.model[2].bias.grad.item()))
    alone.train(wrap(alone, strategy=signum_with(Growing)), 4)
    assert means == pytest.approx([0, 1, 0, 1])
