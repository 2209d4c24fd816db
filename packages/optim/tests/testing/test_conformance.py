"""The kit passes sound strategies, and says what is wrong with each faulty one."""

import itertools
from dataclasses import dataclass, replace

import pytest
import torch

from peergrad.optim import DiLoCo, Synchronous
from peergrad.optim.strategy import (
    Algorithm,
    ModelUpdate,
    RoundPlan,
    SampleTrigger,
    Strategy,
    StrategyError,
)
from peergrad.optim.testing import check_strategy
from peergrad.utils import UsageError


@pytest.mark.large_after_first
def test_a_sound_strategy_passes_through_an_aborted_round_and_learns(strategy, caplog):
    generator = torch.get_rng_state()
    report = check_strategy(strategy)
    assert report.rounds >= 15
    assert report.aborted_rounds >= 1
    assert report.last_loss < report.first_loss
    assert torch.equal(torch.get_rng_state(), generator)
    assert not caplog.records


@pytest.mark.large
@pytest.mark.torch_from("2.9")
def test_it_takes_other_shapes_optimizers_and_sizes_of_a_round():
    def optimizer(weights):
        return [torch.optim.Muon(weights[:1]), torch.optim.AdamW(weights[1:])]

    for strategy in DiLoCo(inner_steps=20), Synchronous(target_batch_size=10**7):
        assert check_strategy(strategy, shapes=[(4, 4), (3,)], optimizer=optimizer, seed=5).rounds


class Sound(Algorithm):
    def __init__(self, model):
        super().__init__(SampleTrigger(8))
        self.specs = model.specs("none", "gradient")
        self.scale, self.count = torch.ones(()), 0

    def plan(self, step):
        return RoundPlan(parameters=step.trainable, tensors=[self.specs[i] for i in step.trainable])

    def apply(self, outcome):
        self.scale *= 0.9
        self.count += 1
        updates = map(self.changed, outcome.means)
        return ModelUpdate(tensors=zip(outcome.plan.parameters, updates, strict=True))

    def changed(self, mean):
        return mean * self.scale

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state.get("scale", self.scale)


class Noisy(Sound):
    def changed(self, mean):
        return mean + 1e-3 * torch.randn_like(mean)


class GlobalCounter(Sound):
    calls = itertools.count(1)

    def changed(self, mean):
        return mean / next(self.calls)


class Undeclared(Sound):
    def changed(self, mean):
        return mean / self.count


class UsesOwnBatches(Sound):
    last = 1.0

    def on_batch(self, batch):
        self.last = batch.gradients[0].norm()

    def changed(self, mean):
        return mean / self.last


class Forgetful(Sound):
    def load_state_dict(self, state):
        pass


class RandomStart(Sound):
    def __init__(self, model):
        super().__init__(model)
        self.scale = torch.rand(())


class PlansByState(Sound):
    def plan(self, step):
        return replace(super().plan(step), error_decay=0.5**self.count)


class ChangesStateEarly(Sound):
    def communicate(self, inputs):
        self.scale = self.scale + inputs.tensors[0].sum()
        yield inputs.tensors


class KeepsItsError(Sound):
    error = 0

    def communicate(self, inputs):
        self.error = 0.5 * self.error + inputs.tensors[0]
        yield [self.error, *inputs.tensors[1:]]


class ScalesItsInputs(Sound):
    def communicate(self, inputs):
        yield [each.mul_(2) for each in inputs.tensors]


class ClipsTheModelsGradients(Sound):
    def on_batch(self, batch):
        batch.gradients[0].clamp_(-0.1, 0.1)


class Stalls(Sound):
    def apply(self, outcome):
        self.trigger = SampleTrigger(10**9)
        return super().apply(outcome)


class Misshapen(Sound):
    def changed(self, mean):
        return mean.flatten()


class Reseeds(Sound):
    def changed(self, mean):
        torch.manual_seed(0)
        return mean * torch.rand_like(mean)


class CountsPositions(Sound):
    def apply(self, outcome):
        return ModelUpdate(tensors=enumerate(outcome.means))


class LacksEpsilon(Sound):
    def changed(self, mean):
        return mean / mean.abs()


class RunsAheadOfItsSchedule(Sound):
    def apply(self, outcome):
        return replace(super().apply(outcome), scheduler_steps=2)


def strategy_of(algorithm, *, lean=False):
    @dataclass(frozen=True)
    class Mine(Strategy):
        name, manages_memory = "mine", lean

        def start(self, model):
            return algorithm(model)

    return Mine()


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    ("algorithm", "fault"),
    [
        (Noisy, "Noisy.apply is not deterministic"),
        (GlobalCounter, "GlobalCounter.apply is not deterministic"),
        (Undeclared, "Undeclared.apply depends on state that .* not declare.*see self.count\n"),
        (UsesOwnBatches, "UsesOwnBatches.apply depends on state .*see self.last\n"),
        (Forgetful, "Forgetful.load_state_dict does not bring back 'scale'"),
        (RandomStart, "RandomStart.state_dict starts with other values each time"),
        (PlansByState, "PlansByState.plan differs from a new algorithm's"),
        (ChangesStateEarly, "ChangesStateEarly.communicate changes the shared state"),
        (KeepsItsError, "KeepsItsError.communicate yields other values when a round starts over"),
        (ScalesItsInputs, "ScalesItsInputs.communicate changes the tensors"),
        (ClipsTheModelsGradients, "ClipsTheModelsGradients.on_batch changes the gradients"),
        (Misshapen, r"Misshapen.apply returns an update for 0 that is .*1920\], not .*48, 40"),
        (Reseeds, "Reseeds.apply seeds torch's global generator"),
        (LacksEpsilon, "LacksEpsilon.apply returns NaNs"),
        (RunsAheadOfItsSchedule, "RunsAheadOfItsSchedule.scheduler_steps grows by 1 in a round"),
        pytest.param(
            CountsPositions, "CountsPositions.apply .* unplanned", marks=pytest.mark.large
        ),
        pytest.param(Stalls, "1,200 batches did not reach its trigger", marks=pytest.mark.large),
    ],
)
def test_a_fault_is_found_and_named(algorithm, fault):
    with pytest.raises(StrategyError, match=f"^in the strategy Mine, {fault}"):
        check_strategy(strategy_of(algorithm))


@pytest.mark.large
def test_only_a_strategy_that_manages_its_memory_may_not_write_to_its_state():
    assert check_strategy(strategy_of(Sound)).rounds
    with pytest.raises(StrategyError, match="writes to the means or the old state"):
        check_strategy(strategy_of(Sound, lean=True))


def test_bad_arguments_are_refused():
    with pytest.raises(UsageError, match="strategy must be"):
        check_strategy(Synchronous)
    with pytest.raises(UsageError, match="at least one parameter"):
        check_strategy(DiLoCo(), shapes=[])
    with pytest.raises(UsageError, match="must make one for each peer"):
        check_strategy(DiLoCo(), optimizer=torch.optim.SGD([torch.ones(1)]))
