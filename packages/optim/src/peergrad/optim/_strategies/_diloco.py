"""In Local SGD and DiLoCo, each peer steps its own weights and rounds average pseudo-gradients.

Their mean drives an outer optimizer, which is SGD with Nesterov momentum. Local SGD is the case
with an outer rate of 1 and no momentum.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from peergrad.averaging import Codec, CodecChoice, Lossless, as_codec
from peergrad.optim._strategies._checks import fits_parameters, normalize
from peergrad.optim.strategy import (
    Algorithm,
    BatchTrigger,
    LocalSteps,
    ModelUpdate,
    ModelView,
    RoundOutcome,
    RoundPlan,
    StepSpec,
    Strategy,
    TensorSpec,
)
from peergrad.utils import UsageError, require_flag, require_int, require_number

STATE_KEY = "outer_momentum"


class OuterRule(NamedTuple):
    """These are the outer optimizer's settings for one parameter."""

    lr: float
    momentum: float


# docs/internals/benchmarks.md gives the runs behind these.
DENSE_RULE = OuterRule(lr=1.0, momentum=0.5)
SPARSE_RULE = OuterRule(lr=2.5, momentum=0.0)
PLAIN_MEAN = OuterRule(lr=1.0, momentum=0.0)


@dataclass(frozen=True, kw_only=True)
class LocalSGD(Strategy):
    """Each peer steps its own weights, and a round replaces them with their weighted mean.

    Args:
        inner_steps: A round comes when the peers have taken this many steps on average.
        statistics: Keys of the inner optimizer's state to average too, such as `"exp_avg"`.
        codec: How the changes to the weights travel: a codec, its name, or a choice among codecs.
            Only a choice applies to the statistics, whose role is `"optimizer"`.
        error_feedback: Adds what a lossy codec drops to this peer's next changes.
    """

    name = "local_sgd"
    manages_memory = True

    inner_steps: int
    statistics: Sequence[str] = ()
    codec: str | CodecChoice = "none"
    error_feedback: bool = True

    def __post_init__(self) -> None:
        names = self.statistics
        if not (isinstance(names, list | tuple | set) and all(isinstance(n, str) for n in names)):
            raise UsageError(f'statistics must be a list such as ["exp_avg"], not {names!r:.80}')
        normalize(
            self,
            inner_steps=require_int("inner_steps", self.inner_steps, minimum=1),
            statistics=tuple(sorted(set(names))),
            codec=as_codec(self.codec),
            error_feedback=require_flag("error_feedback", self.error_feedback),
        )

    def start(self, model: ModelView) -> Algorithm:
        choice = as_codec(self.codec)
        # A codec that suits weights may round a second moment to zero, which Adam divides by.
        for_moments = Lossless() if isinstance(choice, Codec) else choice
        specs = [model.specs(choice, "parameter", error_feedback=self.error_feedback)]
        specs += [
            model.specs(for_moments, "optimizer", suffix=f".{key}") for key in self.statistics
        ]
        local_steps = LocalSteps(per_round=self.inner_steps, moments=self.statistics)
        return OuterOptimizer(model, local_steps, specs, [PLAIN_MEAN] * len(model.parameters))


@dataclass(frozen=True, kw_only=True)
class DiLoCo(Strategy):
    """Each peer steps its own weights, and their mean change drives a Nesterov outer step.

    With `codec="topk"` this is SparseLoCo. With `fragments`, and `overlap=True` on the
    `Optimizer`, it is Streaming DiLoCo.

    Args:
        inner_steps: Each weight is averaged when the peers have taken this many steps on average.
        outer_lr: By default 1, and 2.5 for tensors with a sparse codec.
        outer_momentum: By default 0.5, and 0 for tensors with a sparse codec.
        codec: How the changes to the weights travel: a codec, its name, or a choice among codecs.
        error_feedback: Adds what a lossy codec drops to this peer's next changes.
        sparse_error_decay: With a sparse codec, what that error is multiplied by in each round.
        fragments: Parts of the model that take turns, in a round every `inner_steps / fragments`.
        mixing: After a round, our weights are this part our own and the rest the agreed ones. By
            default they are the agreed ones, plus the steps that we took during the round.
    """

    name = "diloco"
    manages_memory = True

    inner_steps: int = 100
    outer_lr: float | None = None
    outer_momentum: float | None = None
    codec: str | CodecChoice = "none"
    error_feedback: bool = True
    sparse_error_decay: float = 0.95
    fragments: int = 1
    mixing: float | None = None

    def __post_init__(self) -> None:
        lr, momentum, mixing = self.outer_lr, self.outer_momentum, self.mixing
        normalize(
            self,
            inner_steps=require_int("inner_steps", self.inner_steps, minimum=1),
            outer_lr=None if lr is None else require_number("outer_lr", lr),
            outer_momentum=None if momentum is None else _under_one("outer_momentum", momentum),
            codec=as_codec(self.codec),
            error_feedback=require_flag("error_feedback", self.error_feedback),
            sparse_error_decay=require_number(
                "sparse_error_decay", self.sparse_error_decay, maximum=1
            ),
            fragments=require_int("fragments", self.fragments, minimum=1),
            mixing=None if mixing is None else _under_one("mixing", mixing),
        )
        if self.inner_steps % self.fragments:
            raise UsageError(
                f"inner_steps, {self.inner_steps}, must be a multiple of fragments, "
                f"{self.fragments}"
            )

    def start(self, model: ModelView) -> Algorithm:
        if 0 < (count := sum(each.is_trainable for each in model.parameters)) < self.fragments:
            raise UsageError(
                f"fragments is {self.fragments}, but the model trains only {count} tensors"
            )
        specs = model.specs(as_codec(self.codec), "parameter", error_feedback=self.error_feedback)
        are_sparse = [spec.codec.is_sparse for spec in specs]
        return OuterOptimizer(
            model,
            LocalSteps(per_round=self.inner_steps // self.fragments, mixing=self.mixing),
            [specs],
            [self._rule(SPARSE_RULE if is_sparse else DENSE_RULE) for is_sparse in are_sparse],
            fragments=self.fragments,
            error_decay=self.sparse_error_decay if any(are_sparse) else 1.0,
        )

    def _rule(self, default: OuterRule) -> OuterRule:
        return OuterRule(
            lr=default.lr if self.outer_lr is None else self.outer_lr,
            momentum=default.momentum if self.outer_momentum is None else self.outer_momentum,
        )


class OuterOptimizer(Algorithm):
    """This algorithm steps one fragment of the model in each round, by its mean pseudo-gradient.

    Args:
        model: What is trained.
        local_steps: How the peers step between rounds.
        specs: For the pseudo-gradients and then for each moment, a spec for every parameter.
        rules: One for every parameter.
        fragments: The number of parts of the model that take turns.
        error_decay: As in `RoundPlan`.
    """

    def __init__(
        self,
        model: ModelView,
        local_steps: LocalSteps,
        specs: Sequence[Sequence[TensorSpec]],
        rules: Sequence[OuterRule],
        *,
        fragments: int = 1,
        error_decay: float = 1.0,
    ) -> None:
        super().__init__(BatchTrigger(local_steps.per_round), local_steps)
        self._model = model
        self._specs = specs
        self._rules = rules
        self._fragments = fragments
        self._error_decay = error_decay
        self._momenta: dict[int, torch.Tensor] = {}
        """This is the shared state. A checkpoint may hold its tensors, so they are replaced."""

    def plan(self, step: StepSpec) -> RoundPlan:
        fragment = list(step.trainable) if step.may_be_last else self._fragment(step)
        specs = [each[index] for each in self._specs for index in fragment]
        return RoundPlan(parameters=fragment, tensors=specs, error_decay=self._error_decay)

    def apply(self, outcome: RoundOutcome) -> ModelUpdate:
        fragment, means = outcome.plan.parameters, outcome.means
        updates = ((index, self._update(index, means[at])) for at, index in enumerate(fragment))
        return ModelUpdate(tensors=updates, moments=means[len(fragment) :])

    def state_dict(self) -> dict[str, Any]:
        return {STATE_KEY: dict(sorted(self._momenta.items()))} if self._momenta else {}

    def fits(self, state: dict[str, Any]) -> bool:
        return fits_parameters(state.get(STATE_KEY, {}), self._model, operator.eq)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._momenta = {}  # The old ones go first, to make room.
        self._momenta = {i: self._model.place(i, m) for i, m in state.get(STATE_KEY, {}).items()}

    def _update(self, index: int, gradient: torch.Tensor) -> torch.Tensor:
        """Products and sums are separate operations, since only some hardware fuses them."""
        lr, momentum = self._rules[index]
        gradient = self._model.place(index, gradient)
        if not momentum:
            return gradient * lr
        is_first = index not in self._momenta
        new = self._model.place(index, self._momenta.get(index, gradient), copy=True)
        self._momenta[index] = new if is_first else new.mul_(momentum).add_(gradient)
        return self._model.place(index, new, copy=True).mul_(momentum).add_(gradient).mul_(lr)

    def _fragment(self, step: StepSpec) -> list[int]:
        """The largest tensor left goes to the smallest fragment, so that rounds cost alike."""
        sizes = {index: math.prod(self._model.parameters[index].shape) for index in step.trainable}
        fragments: list[list[int]] = [[] for _ in range(self._fragments)]
        totals = [0] * len(fragments)
        for index in sorted(sizes, key=lambda index: -sizes[index]):
            smallest = totals.index(min(totals))
            fragments[smallest].append(index)
            totals[smallest] += max(sizes[index], 1)
        return sorted(fragments[step.after_step % max(min(self._fragments, len(sizes)), 1)])


def _under_one(name: str, value: float) -> float:
    if (value := require_number(name, value, allow_zero=True)) >= 1:
        raise UsageError(f"{name} must be under 1, not {value}")
    return value
