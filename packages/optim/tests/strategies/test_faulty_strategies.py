"""A strategy that raises or returns the wrong thing is named, and the state stays whole."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch

from peergrad.averaging import Int8
from peergrad.optim.strategy import (
    Algorithm,
    BatchTrigger,
    LocalSteps,
    ModelUpdate,
    RoundPlan,
    SampleTrigger,
    Strategy,
    StrategyError,
    TensorSpec,
)


class HeavyBall(Algorithm):
    """It changes its state and its means in place, as authors will."""

    def __init__(self, model, local_steps):
        super().__init__(BatchTrigger(1), local_steps)
        self.specs = model.specs("none", "gradient")
        self.momenta = [torch.zeros(each.shape) for each in model.parameters]

    def plan(self, step):
        return RoundPlan(parameters=step.trainable, tensors=self.specs)

    def apply(self, outcome):
        for momentum, mean in zip(self.momenta, outcome.means, strict=True):
            momentum.mul_(0.5).add_(mean.mul_(0.5))
        return ModelUpdate(tensors=list(enumerate(self.momenta)))

    def state_dict(self):
        return {"momenta": self.momenta}

    def load_state_dict(self, state):
        self.momenta = state["momenta"]


@dataclass(frozen=True)
class Sample(Strategy):
    name = "sample"
    takes_local_steps: bool = False

    def start(self, model):
        return HeavyBall(model, LocalSteps(per_round=1) if self.takes_local_steps else None)


def spoil(monkeypatch, method, change):
    """Has the method do its work, and then gives its result to `change`."""
    sound = getattr(HeavyBall, method)
    monkeypatch.setattr(HeavyBall, method, lambda *arguments: change(sound(*arguments)))


def fail(_):
    raise KeyError("oops")


def fail_after_one(update):
    yield update.tensors[0]
    raise KeyError("oops")


def with_last(tensor):
    return lambda update: replace(update, tensors=[*update.tensors[:3], (3, tensor)])


def with_spec(**changes):
    return lambda plan: replace(plan, tensors=[replace(s, **changes) for s in plan.tensors])


def yielding(*collectives):
    return lambda _: (each for each in collectives)


FED_BACK = TensorSpec((1,), torch.float32, Int8(), error_feedback=True)
FAULTS = [
    ("on_batch", fail, "raised KeyError: 'oops'"),
    ("prepare", fail, "raised KeyError"),
    ("report", lambda _: torch.ones(1), "returns more than plain data"),
    ("report", lambda _: "x" * 5000, "returns 5,003 bytes, and the limit is 4,096"),
    ("plan", lambda _: None, "returns None, not of type RoundPlan"),
    ("plan", lambda plan: replace(plan, parameters=[9]), "plans parameter 9, which is not train"),
    ("plan", lambda plan: replace(plan, parameters=[0, 0]), "plans a parameter twice"),
    (
        "plan",
        lambda plan: replace(plan, tensors=iter([])),
        "plans <list_iter.*not of type Sequence",
    ),
    ("plan", lambda plan: replace(plan, earlier=[[FED_BACK]]), "plans error feedback, which only"),
    ("plan", with_spec(dtype=torch.int8), "plans torch.int8, but a mean needs a floating"),
    ("plan", with_spec(codec="int8"), "plans, as a codec, 'int8', not of type Codec"),
    ("plan", with_spec(shape=3), "plans a shape of 3"),
    ("communicate", list, "must yield its tensors"),
    ("communicate", lambda each: (fail(x) for x in each), "raised KeyError"),
    ("communicate", yielding(torch.ones(4)), "yields a Tensor, not a list"),
    ("communicate", yielding([1.0] * 4), r"does not .* tensor 0 is float, not .* \[16, 8\]"),
    ("communicate", yielding([torch.ones(1) / 0]), "yields NaNs or infinities, although its"),
    ("apply", fail, "raised KeyError: 'oops'"),
    ("apply", lambda update: replace(update, tensors=fail_after_one(update)), "raised KeyError"),
    ("apply", lambda update: update.tensors, "returns .*, not of type ModelUpdate"),
    ("apply", with_last(torch.ones(())), r"returns an update for 2.bias that is .* \[\], not .*1"),
    ("apply", with_last(torch.ones(1) / 0), "returns NaNs or infinities in the update for 2.bias"),
    ("apply", lambda u: replace(u, tensors=u.tensors[:3]), "returns no update for 2.bias"),
    ("apply", lambda u: replace(u, tensors=u.tensors * 2), "returns a second or unplanned update"),
    (
        "apply",
        lambda u: replace(u, tensors=dict(u.tensors)),
        "returns tensors that hold int values",
    ),
    ("apply", lambda update: replace(update, lr_factor=-1), "returns an lr_factor of -1"),
]


@pytest.mark.large_after_first
@pytest.mark.parametrize("takes_local_steps", [False, True])
def test_each_fault_is_named_and_the_peer_can_save_and_go_on(learner, wrap, takes_local_steps):
    alone = learner()
    opt = wrap(alone, strategy=Sample(takes_local_steps))
    for step, (method, change, cause) in enumerate(FAULTS, start=1):
        alone.train(opt, step)
        before = copy.deepcopy(opt.state_dict())
        with pytest.MonkeyPatch.context() as monkeypatch:
            spoil(monkeypatch, method, change)
            message = f"(?s)^in the strategy Sample, HeavyBall.{method} {cause}"
            with pytest.raises(StrategyError, match=message):
                alone.train(opt, step + 1)
        after = opt.state_dict()
        assert after["history"] == before["history"], cause
        shared = ([each["weights"], each["strategy"]] for each in (before, after))
        torch.testing.assert_close(*shared, rtol=0, atol=0, msg=cause)


@pytest.mark.parametrize("takes_local_steps", [False, True])
@pytest.mark.large
def test_a_step_that_is_tried_again_is_the_one_that_never_failed(
    learner, wrap, monkeypatch, takes_local_steps
):
    failing, sound = learner(), learner()
    opt = wrap(failing, strategy=Sample(takes_local_steps))
    twin = wrap(sound, strategy=Sample(takes_local_steps), run_id="twin")
    sound.train(twin, 2)
    failing.train(opt, 1)
    spoil(monkeypatch, "apply", fail)
    with pytest.raises(StrategyError) as raised:
        failing.train(opt, 2)
    assert isinstance(raised.value.__cause__, KeyError)
    monkeypatch.undo()
    opt.zero_grad()
    opt.step(batch_size=1)
    assert opt.state_dict()["state_digest"] == twin.state_dict()["state_digest"]


def test_a_state_that_it_fails_to_load_changes_nothing(learner, wrap, monkeypatch):
    first, second = learner(), learner(1)
    first.train(opt := wrap(first, strategy=Sample()), 2)
    later = wrap(second, strategy=Sample(), run_id="later")
    spoil(monkeypatch, "load_state_dict", fail)
    with pytest.raises(StrategyError, match=r"HeavyBall\.load_state_dict raised KeyError"):
        later.load_state_dict(opt.state_dict())
    assert later.state_dict()["history"]["step"] == 0
    second.assert_equals(learner(1))


@pytest.mark.large
def test_it_resumes_from_the_checkpoint_of_a_strategy_with_no_such_state(learner, wrap):
    first, second = learner(), learner(1)
    first.train(opt := wrap(first), 2)
    later = wrap(second, strategy=Sample(), run_id="later")
    later.load_state_dict(opt.state_dict())
    assert not any(each.any() for each in later.state_dict()["strategy"]["momenta"])
    second.train(later, 3)


@pytest.mark.parametrize(
    ("owner", "method", "replacement", "cause"),
    [
        (Sample, "start", lambda *_: None, "^Sample.start returns None, not of type Algorithm"),
        (Sample, "start", lambda *_: SampleTrigger(0), "^Sample.start raised .* at least 1"),
        (Sample, "config", fail, "^Sample.config failed: KeyError"),
        (HeavyBall, "__init__", lambda *_: None, "^Sample.start leaves the algorithm with no"),
        (HeavyBall, "state_dict", lambda _: {"seen": {1}}, r"a set in state\['seen'\]"),
    ],
)
def test_a_faulty_start_is_named(learner, wrap, monkeypatch, owner, method, replacement, cause):
    monkeypatch.setattr(owner, method, replacement)
    with pytest.raises(StrategyError, match=cause):
        wrap(learner(), strategy=Sample())
