"""Calls a strategy, names it in whatever goes wrong there, and checks what it returns.

Unless the strategy manages its memory, it gets copies on one device, so nothing that it does to
them can reach the peer's state. Its updates are then all checked before the first is applied.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch

from peergrad.averaging import is_out_of_memory, move
from peergrad.optim._replica._norms import are_finite
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._runner import _results as results
from peergrad.optim._runner._model_view import ReplicaView
from peergrad.optim._runner._rounds import Trigger
from peergrad.optim.strategy import (
    Algorithm,
    BatchGradients,
    Communication,
    LocalSteps,
    ModelUpdate,
    RoundInputs,
    RoundOutcome,
    RoundPlan,
    StepSpec,
    Strategy,
    StrategyError,
    Timing,
)
from peergrad.utils import PeergradError, UsageError, map_leaves


class StrategyRunner:
    """It has the methods of `Algorithm`, and stands for one that this strategy has started."""

    def __init__(self, strategy: Strategy, replica: Replica, ranks: Ranks) -> None:
        self._strategy, self._replica, self._ranks = strategy, replica, ranks
        self.manages_memory = strategy.manages_memory
        self.model = ReplicaView(replica, ranks)
        self._algorithm = self._start(self.model)
        self.local_steps = self._algorithm.local_steps

    @property
    def trigger(self) -> Trigger:
        return self._algorithm.trigger

    def restarted(self) -> "StrategyRunner":
        """Returns one with our shared state, for the parameters that the replica has now."""
        runner = type(self)(self._strategy, self._replica, self._ranks)
        runner.load_state_dict(self.state_dict())
        return runner

    @contextmanager
    def blaming(self, method: str, owner: object = None) -> Iterator[None]:
        """Our own code runs in there too, when the strategy asks for a tensor or a norm."""
        try:
            yield
        except Exception as error:
            is_ours = isinstance(error, PeergradError) and not isinstance(error, UsageError)
            is_short = isinstance(error, MemoryError) or is_out_of_memory(error)
            if is_ours or is_short or isinstance(error, StrategyError) or self._ranks.has_failed:
                raise
            where = f"{type(self._algorithm if owner is None else owner).__name__}.{method}"
            if owner is not self._strategy:
                where = f"in the strategy {type(self._strategy).__name__}, {where}"
            if isinstance(error, results.BadResultError):
                raise StrategyError(f"{where} {error}") from None
            raise StrategyError(f"{where} raised {type(error).__name__}: {error}") from error

    def refuse(self, method: str, what: str) -> NoReturn:
        with self.blaming(method):
            raise results.BadResultError(what)

    # These lead to a round.

    def on_batch(self, batch: BatchGradients) -> None:
        with self.blaming("on_batch"):
            self._algorithm.on_batch(batch)

    def on_mean(self, gradients: Mapping[int, torch.Tensor]) -> None:
        with self.blaming("on_mean"):
            self._algorithm.on_mean(gradients)

    def report(self, timing: Timing) -> Any:
        with self.blaming("report"):
            return results.require_report(self._algorithm.report(timing))

    def plan(self, step: StepSpec) -> RoundPlan:
        with self.blaming("plan"):
            plan = self._algorithm.plan(step)
            return results.require_plan(plan, step, len(self.model.parameters))

    def prepare(self, inputs: RoundInputs) -> None:
        with self.blaming("prepare"):
            self._algorithm.prepare(inputs)

    def communicate(self, inputs: RoundInputs) -> Communication:
        """Whoever advances it must do so inside `blaming`."""
        with self.blaming("communicate"):
            communication: object = self._algorithm.communicate(inputs)
            if not isinstance(communication, Generator):
                raise results.BadResultError("must yield its tensors, and not return them")
            return communication

    # These follow from one.

    def apply(self, outcome: RoundOutcome) -> ModelUpdate:
        """After an error here, or in the tensors that it returns, call what `save` gave."""
        plan, parameters = outcome.plan, self.model.parameters
        keys = self.local_steps.moments if self.local_steps else ()
        with_moments = [parameters[index] for _ in keys for index in plan.parameters]
        if not self.manages_memory:
            earlier = [list(map(self._copy, each)) for each in outcome.earlier]
            outcome = replace(outcome, means=list(map(self._copy, outcome.means)), earlier=earlier)
        with self.blaming("apply"):
            update = results.require_update(self._algorithm.apply(outcome), len(with_moments))
            tensors = self._blamed(results.checked_updates(update.tensors, plan, parameters))
            if not self.manages_memory:
                tensors = list(tensors)
                for index, tensor in tensors:
                    self._require_finite(tensor, f"the update for {parameters[index].name}")
                for moment, each in zip(update.moments, with_moments, strict=True):
                    results.require_like(moment, each, "a moment")
                    self._require_finite(moment, f"a moment for {each.name}")
                self.state_dict()  # Nobody could join or resume with a state that this refuses.
            _require_trigger(self._algorithm)
        return replace(update, tensors=tensors)

    def scheduler_steps(self, rounds: int) -> int:
        with self.blaming("scheduler_steps"):
            return results.require_type(self._algorithm.scheduler_steps(rounds), int)

    # These are about the shared state.

    def state_dict(self) -> dict[str, Any]:
        """Its containers are new, and its tensors are the algorithm's."""
        return self._state_of(self._algorithm)

    def save(self) -> Callable[[], None]:
        """Returns what puts the present state back."""
        state = self.state_dict()
        return partial(self.load_state_dict, state if self.manages_memory else self._copied(state))

    def fits(self, state: dict[str, Any]) -> bool:
        with self.blaming("fits"):
            return bool(self._algorithm.fits(state))

    def require_loadable(self, state: dict[str, Any]) -> None:
        """Has a new algorithm try it, since an error in the middle of a load tears the state."""
        if not self.manages_memory:
            self._loaded(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.manages_memory:
            with self.blaming("load_state_dict"):
                self._algorithm.load_state_dict(state)
        else:
            self._algorithm = self._loaded(state)

    def drop_state(self) -> None:
        """Makes room for one that is about to be loaded."""
        self.load_state_dict({})

    def _start(self, model: ReplicaView) -> Algorithm:
        with self.blaming("start", self._strategy):
            algorithm = results.require_type(self._strategy.start(model), Algorithm)  # type: ignore[type-abstract]
            _require_trigger(algorithm)
            if algorithm.local_steps is not None:
                results.require_type(algorithm.local_steps, LocalSteps, "gives as local_steps")
            return algorithm

    def _loaded(self, state: dict[str, Any]) -> Algorithm:
        algorithm = self._start(ReplicaView(self._replica, self._ranks, self.model.device))
        whole = self._state_of(algorithm) | self._copied(state)
        with self.blaming("load_state_dict", algorithm):
            algorithm.load_state_dict(whole)
            _require_trigger(algorithm)
        return algorithm

    def _state_of(self, algorithm: Algorithm) -> dict[str, Any]:
        with self.blaming("state_dict", algorithm):
            return dict(map_leaves(results.require_state(algorithm.state_dict()), lambda x: x))

    def _blamed(self, pairs: Iterator[tuple[int, torch.Tensor]]) -> Iterable[Any]:
        with self.blaming("apply"):
            yield from pairs

    def _copied(self, state: dict[str, Any]) -> dict[str, Any]:
        return dict(map_leaves(state, lambda x: self._copy(x) if torch.is_tensor(x) else x))

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return move(tensor, self.model.device, copy=True)

    def _require_finite(self, tensor: torch.Tensor, what: str) -> None:
        if not are_finite([tensor], tensor.device):
            raise results.BadResultError(f"returns NaNs or infinities in {what}")


def _require_trigger(algorithm: Algorithm) -> None:
    if not isinstance(getattr(algorithm, "trigger", None), Trigger):
        raise results.BadResultError(
            "leaves the algorithm with no SampleTrigger or BatchTrigger; its constructor must "
            "give one to super().__init__()"
        )
