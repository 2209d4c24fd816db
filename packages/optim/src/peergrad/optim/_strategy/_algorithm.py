"""A strategy says when a round is due, what is averaged in it, and what step follows from that.

A `Strategy` holds the settings, and starts an `Algorithm` for each model. That must give its base
class a trigger, such as `SampleTrigger` or `BatchTrigger`, and write `plan` and `apply`. The rest
is optional. A round goes through it in this order; docs/internals/strategies.md has an example.

    on_batch      sees each batch, until `trigger` is reached
    plan          names the parameters that take part, and the tensors that will travel
    on_mean       sees the mean of this peer's gradients
    prepare       may change this peer's gradients or pseudo-gradients in place
    report        gives a little plain data for the other peers
    communicate   yields the tensors of each collective, and is sent their means
    apply         turns the means into the update of the model

A strategy never touches the model, and keeps three rules. In return, all peers stay equal.

1. `plan` depends only on its argument and on the settings.
2. `apply` gives the same bits on every peer, from only its argument and the shared state. The
   shared state is what `state_dict` returns, and only `apply` and `load_state_dict` change it.
   They replace its tensors and containers, and never write to them.
   A peer may be asked to apply a round to which it brought nothing.
3. `communicate` changes neither its inputs nor the algorithm, since it may be abandoned at a
   `yield` and called again. What it wants to remember, it returns. That is the local state.

The rules also make locks needless. `plan`, `communicate`, `state_dict` and `fits` may be called at
any time and on any thread, so they must only read what `on_batch` does not change.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, ClassVar, Self, TypeAlias

import torch

from peergrad.optim._strategy._model import ModelView, TensorSpec
from peergrad.optim._strategy._trigger import Timing, Trigger
from peergrad.utils import UsageError

Communication: TypeAlias = Generator[Sequence[torch.Tensor], list[torch.Tensor], Any]


@dataclass(frozen=True, kw_only=True)
class LocalSteps:
    """An algorithm declares with this that each batch is a step of this peer's own weights.

    A round then starts from pseudo-gradients: the agreed weights less our own.
    """

    per_round: int
    """The scheduler advances by this many steps in each round."""
    moments: Sequence[str] = ()
    """These keys of the inner optimizer's state take part in rounds. The rest is a peer's own."""
    mixing: float | None = None
    """After a round, our weights are this part our own and the rest the agreed ones. With None,
    they are the agreed ones plus the steps that we took during the round."""


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchGradients:
    """These are the gradients of one batch's mean loss times `scale`. Nothing may write to them."""

    gradients: Mapping[int, torch.Tensor]
    samples: int
    scale: float
    is_first: bool
    """No earlier batch counts toward the next round."""
    is_finite: Callable[[], bool]
    """It says whether the batch counts. Asking waits until the gradients have been computed."""


@dataclass(frozen=True)
class StepSpec:
    """This says which global step a round is for. It is the same on every peer."""

    trainable: tuple[int, ...]
    after_step: int

    @classmethod
    def of(cls, flags: bytes, after_step: int) -> Self:
        """`flags` has a byte for each parameter, which is not 0 if that one is trained."""
        return cls(tuple(index for index, is_so in enumerate(flags) if is_so), after_step)


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundPlan:
    """A plan says which parameters a round is about, and what travels in its collectives."""

    parameters: Sequence[int]
    tensors: Sequence[TensorSpec]
    """They travel in the last collective, which is usually the only one."""
    earlier: Sequence[Sequence[TensorSpec]] = ()
    """These collectives come first. Their members may include peers that the last one lacks."""
    error_decay: float = 1.0
    """The errors that error feedback carries are multiplied by this in each round."""

    def __post_init__(self) -> None:
        if any(spec.error_feedback for specs in self.earlier for spec in specs):
            raise UsageError("only the last collective of a round can have error feedback")


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundInputs:
    """This is what one peer brings to a round."""

    plan: RoundPlan
    tensors: Sequence[torch.Tensor]
    """Each planned parameter has its mean gradient here, or its pseudo-gradient. Then comes each
    of `LocalSteps.moments` in turn, for those same parameters. They may be on any device. Each is
    made when it is first asked for, so yielding them untouched takes the memory of only one."""
    samples: int
    """They are our weight in the means, and may be 0."""
    local_state: Any
    """`communicate` returned it in the last round that counted us. It is None at the start, and
    after this peer has missed a round."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundOutcome:
    """This is what a round has agreed on. Nothing may write to its tensors."""

    plan: RoundPlan
    means: Sequence[torch.Tensor]
    """Each is decoded anew whenever it is asked for, so that only one need be held."""
    earlier: Sequence[Sequence[torch.Tensor]]
    """These are the means of the earlier collectives, as `communicate` left them."""
    samples: int
    reports: Sequence[Any]
    """Each contributor's `report` is here, in one order on all peers. Any may be malformed."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelUpdate:
    """This says how the model changes in a global step."""

    tensors: Iterable[tuple[int, torch.Tensor]]
    """The inner optimizer takes them as gradients. With local steps, they are subtracted from the
    agreed weights instead. They are read once, so a generator may make one at a time."""
    moments: Sequence[torch.Tensor] = ()
    """With local steps, they replace the moments in `RoundInputs.tensors`."""
    lr_factor: float = 1.0
    """Without local steps, it scales the learning rate of this one step."""
    scheduler_steps: int = 1
    """Without local steps, the scheduler advances by this many steps."""


class Algorithm(ABC):
    """An algorithm is a strategy at work on one model. The module's docstring gives its rules."""

    def __init__(self, trigger: Trigger, local_steps: LocalSteps | None = None) -> None:
        self.trigger = trigger
        """`apply` and `load_state_dict` may replace it."""
        self.local_steps = local_steps
        """With None, batches add up to a mean gradient, and only a round moves the weights."""

    def on_batch(self, batch: BatchGradients) -> None:  # noqa: B027
        """Sees each batch, and may measure it for `report`."""

    def on_mean(self, gradients: Mapping[int, torch.Tensor]) -> None:  # noqa: B027
        """Without local steps, it sees the mean of our batches just before a round takes it."""

    def report(self, timing: Timing | None) -> Any:
        """Returns a little plain data, which every peer gets in `RoundOutcome.reports`."""
        return None

    @abstractmethod
    def plan(self, step: StepSpec) -> RoundPlan:
        """Says what the round for this step is about."""

    def prepare(self, inputs: RoundInputs) -> None:  # noqa: B027
        """May change `inputs.tensors` in place. It is called once for each round that we go to."""

    def communicate(self, inputs: RoundInputs) -> Communication:
        """Yields the tensors of each planned collective, and returns the new local state.

        An earlier `yield` gives back the means, weighted by samples and on the CPU. They may be
        changed in place, alike on every peer. The last one gives back nothing, and its tensors may
        be overwritten.
        """
        yield inputs.tensors

    @abstractmethod
    def apply(self, outcome: RoundOutcome) -> ModelUpdate:
        """Advances the shared state, and returns what the model is to do."""

    def scheduler_steps(self, rounds: int) -> int:
        """Returns how far the scheduler has advanced in the run so far, which has had `rounds`."""
        return rounds * (1 if self.local_steps is None else self.local_steps.per_round)

    def state_dict(self) -> dict[str, Any]:
        """Returns the shared state, as plain data and tensors."""
        return {}

    def fits(self, state: dict[str, Any]) -> bool:
        """Returns whether `load_state_dict` can take it, going by no tensor's values."""
        return True

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Takes over a shared state. That may be another strategy's, so any key may be missing."""


class Strategy(ABC):
    """A strategy is a set of immutable settings, which all the peers of a run must share."""

    name: ClassVar[str]
    """Peers compare it, together with `version` and `config()`."""
    version: ClassVar[int] = 1
    """It rises when the algorithm changes, so that peers with the old one are told."""

    def config(self) -> Mapping[str, Any]:
        """Returns the settings that peers compare, which by default are the dataclass's fields."""
        if not is_dataclass(self):
            raise UsageError(f"{type(self).__name__} must be a dataclass, or override config()")
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @abstractmethod
    def start(self, model: ModelView) -> Algorithm:
        """Returns a new algorithm for this model."""
