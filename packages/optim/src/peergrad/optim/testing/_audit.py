"""Checks the rules of `Algorithm` at each call, by having new algorithms repeat it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._runner._runner import StrategyRunner
from peergrad.optim._state._portable import to_portable
from peergrad.optim._state._tree import copy_to_cpu, digest_of_tree
from peergrad.optim.strategy import (
    BatchGradients,
    Communication,
    ModelUpdate,
    RoundInputs,
    RoundOutcome,
    RoundPlan,
    StepSpec,
    Strategy,
    Timing,
)
from peergrad.utils import map_leaves

_OWN_GENERATOR = "draw from a torch.Generator of your own, seeded by step.after_step, say"


class AuditingRunner(StrategyRunner):
    """It raises `StrategyError` at the first call that breaks a rule."""

    def __init__(self, strategy: Strategy, replica: Replica, ranks: Ranks) -> None:
        self._seed = torch.initial_seed()
        super().__init__(strategy, replica, ranks)
        self._require_same_seed("__init__")
        if _digest(self._twin().state_dict()) != _digest(self.state_dict()):
            self.refuse("state_dict", "starts with other values each time; seed a torch.Generator")

    def on_batch(self, batch: BatchGradients) -> None:
        with self._only_reading("on_batch", gradients=dict(batch.gradients)):
            super().on_batch(batch)

    def on_mean(self, gradients: Mapping[int, torch.Tensor]) -> None:
        with self._only_reading("on_mean", gradients=dict(gradients)):
            super().on_mean(gradients)

    def report(self, timing: Timing) -> Any:
        with self._only_reading("report"):
            return super().report(timing)

    def plan(self, step: StepSpec) -> RoundPlan:
        with self._only_reading("plan"):
            plan = super().plan(step)
        if _text_of(plan) != _text_of(self._twin().plan(step)):
            self.refuse(
                "plan",
                "differs from a new algorithm's for the same step, so a joiner could not follow; "
                "let it depend only on its argument and on the settings",
            )
        return plan

    def prepare(self, inputs: RoundInputs) -> None:
        with self._only_reading("prepare"):
            super().prepare(inputs)

    def communicate(self, inputs: RoundInputs) -> Communication:
        given = {"tensors": list(inputs.tensors), "local_state": inputs.local_state}
        with self._only_reading("communicate", **given):
            first, second = self._rehearse(inputs), self._rehearse(inputs)
        if first != second:
            self.refuse(
                "communicate",
                "yields other values when a round starts over; keep nothing on the algorithm, "
                "and return what it must remember as its local state",
            )
        return super().communicate(inputs)

    def apply(self, outcome: RoundOutcome) -> ModelUpdate:
        outcome = replace(outcome, means=list(outcome.means))
        state = copy_to_cpu(self.state_dict())
        first, second, third = (self._twin(state) for _ in range(3))
        if lost := _differing(state, first.state_dict()) or _differing(first.state_dict(), state):
            self.refuse("load_state_dict", f"does not bring back {lost[0]!r} of state_dict")
        lent = [outcome.means, outcome.earlier, first.state_dict()] if self.manages_memory else []
        before = _digest(lent)
        expected = _effects(first, first.apply(outcome))
        self._require_same_seed("apply")
        if _digest(lent) != before:
            self.refuse("apply", "writes to the means or the old state, under manages_memory")
        if what := _difference(expected, _effects(second, second.apply(outcome))):
            self.refuse(
                "apply",
                f"is not deterministic: from one state and one outcome, its {what} came out in "
                f"two ways; {_OWN_GENERATOR}",
            )
        ours, new = vars(self._algorithm), vars(third._algorithm)  # noqa: SLF001
        undeclared = " and ".join(f"self.{name}" for name in _differing(ours, new))
        scheduled = self.scheduler_steps(outcome.step.after_step)
        update = super().apply(outcome)
        update = replace(update, tensors=list(update.tensors))
        if what := _difference(expected, _effects(self, update)):
            self.refuse(
                "apply",
                f"depends on state that state_dict does not declare, so a joiner gets another "
                f"{what}{f'; see {undeclared}' if undeclared else ''}",
            )
        advance = self.scheduler_steps(outcome.step.after_step + 1) - scheduled
        if self.local_steps is None and advance != update.scheduler_steps:
            self.refuse(
                "scheduler_steps",
                f"grows by {advance} in a round that advances the scheduler by "
                f"{update.scheduler_steps}; override it to match apply",
            )
        return update

    def _twin(self, state: dict[str, Any] | None = None) -> StrategyRunner:
        twin = StrategyRunner(self._strategy, self._replica, self._ranks)
        if state is not None:
            twin.load_state_dict(copy_to_cpu(state))
        return twin

    def _rehearse(self, inputs: RoundInputs) -> bytes:
        """Hashes what it yields as a peer alone. It may draw from torch's generator."""
        yielded: list[Any] = []
        with torch.random.fork_rng(devices=[]), self.blaming("communicate"):
            communication, means = super().communicate(inputs), None
            try:
                for _ in range(len(inputs.plan.earlier) + 1):
                    yielded.append(copy_to_cpu(_listed(communication.send(means))))  # type: ignore[arg-type]
                    means = copy_to_cpu(yielded[-1])
                communication.send([])
            except StopIteration:
                pass  # The real call says what is wrong with too few collectives, or too many.
            self._require_same_seed("communicate")
        return _digest(yielded)

    @contextmanager
    def _only_reading(self, method: str, **inputs: Any) -> Iterator[None]:
        state, before = _digest(self.state_dict()), {n: _digest(x) for n, x in inputs.items()}
        yield
        self._require_same_seed(method)
        if _digest(self.state_dict()) != state:
            self.refuse(method, "changes the shared state, which only apply may do")
        if name := _difference(before, {n: _digest(x) for n, x in inputs.items()}):
            self.refuse(method, f"changes the {name} that it is given in place; make new tensors")

    def _require_same_seed(self, method: str) -> None:
        if torch.initial_seed() != self._seed:
            self.refuse(
                method,
                "seeds torch's global generator, so all peers would draw the same batches; "
                + _OWN_GENERATOR,
            )


def _listed(tensors: Any) -> Any:
    return list(tensors) if hasattr(tensors, "__iter__") and not torch.is_tensor(tensors) else []


def _digest(tree: Any) -> bytes:
    """Named tuples count by their contents, and other objects not at all."""
    plain = map_leaves(tree, lambda leaf: _digest(list(leaf)) if isinstance(leaf, tuple) else leaf)
    return digest_of_tree(to_portable(plain))


def _text_of(plan: RoundPlan) -> str:
    collectives = [list(specs) for specs in [*plan.earlier, plan.tensors]]
    return repr([list(plan.parameters), collectives, plan.error_decay])


def _effects(runner: StrategyRunner, update: ModelUpdate) -> dict[str, bytes]:
    """The update comes first, since making its tensors may advance the state."""
    steps = [update.lr_factor, update.scheduler_steps]
    return {
        "update": _digest([list(update.tensors), list(update.moments), steps]),
        "shared state": _digest(runner.state_dict()),
        "trigger": repr(runner.trigger).encode(),
    }


def _difference(one: Mapping[str, bytes], other: Mapping[str, bytes]) -> str | None:
    return next((what for what in one if one[what] != other[what]), None)


def _differing(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    return [name for name, each in ours.items() if _digest(each) != _digest(theirs.get(name))]
