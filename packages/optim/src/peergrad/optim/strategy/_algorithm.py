"""Defines the two classes that the author of a strategy writes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, ClassVar

import torch

from peergrad.optim.strategy._model import ModelView
from peergrad.optim.strategy._round import (
    BatchGradients,
    Communication,
    ModelUpdate,
    RoundInputs,
    RoundOutcome,
    RoundPlan,
    StepSpec,
    Timing,
)
from peergrad.optim.strategy._trigger import BatchTrigger, LocalSteps, SampleTrigger
from peergrad.utils import UsageError


class StrategyError(UsageError):
    """A strategy has raised, or has broken the contract. The message names it and the method."""


class Algorithm(ABC):
    """An algorithm is a strategy at work on one model. It must write `plan` and `apply`.

    A round calls `plan`, `communicate` and `apply`, in that order. An algorithm never touches the
    model, and keeps three rules. In return, all peers stay equal.

    1. `plan` depends only on its argument and on the settings.
    2. `apply` depends only on its argument and on the shared state, which is what `state_dict`
       returns. Only `apply` and `load_state_dict` change that.
    3. `communicate` changes neither its inputs nor the algorithm, since a round may start over.
       What it wants to remember, it returns. That is the local state.

    The rules also make locks needless, although `plan`, `communicate`, `state_dict` and `fits` may
    be called on other threads.
    """

    def __init__(
        self, trigger: SampleTrigger | BatchTrigger, local_steps: LocalSteps | None = None
    ) -> None:
        self.trigger = trigger
        """`apply` and `load_state_dict` may replace it."""
        self.local_steps = local_steps
        """With None, batches add up to a mean gradient, and only a round moves the weights."""

    @abstractmethod
    def plan(self, step: StepSpec) -> RoundPlan:
        """Says what the round for this step is about."""

    def communicate(self, inputs: RoundInputs) -> Communication:
        """Yields the tensors of each planned collective, and returns the new local state.

        By default it yields the inputs. An earlier `yield` gives back the means, which it may
        change in place, alike on every peer. The last one gives back nothing.
        """
        yield inputs.tensors

    @abstractmethod
    def apply(self, outcome: RoundOutcome) -> ModelUpdate:
        """Advances the shared state, and returns what the model is to do.

        A peer may be asked to apply a round to which it brought nothing.
        """

    def state_dict(self) -> dict[str, Any]:
        """Returns the shared state, as plain data and tensors. Joiners and checkpoints get it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Takes over a shared state. A key that it lacked has the value of a new algorithm's."""

    def fits(self, state: dict[str, Any]) -> bool:
        """Returns whether `load_state_dict` can take it, going by no tensor's values.

        A checkpoint may be another strategy's, so any key may be missing here.
        """
        return True

    def prepare(self, inputs: RoundInputs) -> None:  # noqa: B027
        """May change `inputs.tensors` in place, once for each round, before `communicate`."""

    def on_batch(self, batch: BatchGradients) -> None:  # noqa: B027
        """Sees each batch, and may measure it for `report`."""

    def on_mean(self, gradients: Mapping[int, torch.Tensor]) -> None:  # noqa: B027
        """Without local steps, it may likewise measure the mean of our batches before a round."""

    def report(self, timing: Timing | None) -> Any:
        """Returns up to 4 KiB of plain data, which every peer gets in `RoundOutcome.reports`."""
        return None

    def scheduler_steps(self, rounds: int) -> int:
        """Returns how far the scheduler has advanced in the run so far, which has had `rounds`."""
        return rounds * (1 if self.local_steps is None else self.local_steps.per_round)


class Strategy(ABC):
    """A strategy is a set of immutable settings, which all the peers of a run must share."""

    name: ClassVar[str]
    """Peers compare it, together with `version` and `config()`."""
    version: ClassVar[int] = 1
    """Raise it when the algorithm changes, so that peers with the old one are told."""
    manages_memory: ClassVar[bool] = False
    """By default, an algorithm gets tensors of its own, whole and on `ModelView.device`. That costs
    a few copies of the model in each round. With True it gets no copies, and has more duties.

    Inputs and means are then made one at a time, where their parameters are, and earlier means are
    on the CPU. It must not write to the tensors of `RoundOutcome`, and what it yields last may be
    overwritten. It keeps tensors with `ModelView.place`, in dicts by their parameter's index. It
    replaces the tensors and containers of its shared state, and never writes to them, and
    `load_state_dict` must take a state from which any key is missing.

    With local steps, each of its updates is applied as soon as it is made. After an error among
    them, the peer must therefore load another's state.
    """

    def config(self) -> Mapping[str, Any]:
        """Returns the settings that peers compare, which by default are the dataclass's fields."""
        if not is_dataclass(self):
            raise UsageError("it must be a dataclass, or override config()")
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @abstractmethod
    def start(self, model: ModelView) -> Algorithm:
        """Returns a new algorithm for this model. A peer calls it again when it loads a state."""
