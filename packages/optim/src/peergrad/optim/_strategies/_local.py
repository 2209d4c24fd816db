"""The settings of the strategies that take local steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from peergrad.averaging import CodecChoice, as_codec
from peergrad.optim._arguments import normalize, require_flag
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._strategies._local_steps import LocalSteps, Recipe
from peergrad.optim._strategies._outer_optimizer import OuterRule
from peergrad.optim._strategy._algorithm import Strategy, Work
from peergrad.utils import UsageError, require_int, require_number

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

    def _start(self, replica: Replica, ranks: Ranks, max_grad_norm: float | None) -> Work:
        recipe = Recipe(
            steps_a_round=self.inner_steps,
            codec=as_codec(self.codec),
            error_feedback=self.error_feedback,
            dense_rule=PLAIN_MEAN,
            sparse_rule=PLAIN_MEAN,
            statistics=self.statistics,
        )
        return LocalSteps(recipe, replica, ranks, max_grad_norm)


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

    inner_steps: int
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

    def _start(self, replica: Replica, ranks: Ranks, max_grad_norm: float | None) -> Work:
        recipe = Recipe(
            steps_a_round=self.inner_steps // self.fragments,
            codec=as_codec(self.codec),
            error_feedback=self.error_feedback,
            dense_rule=self._rule(DENSE_RULE),
            sparse_rule=self._rule(SPARSE_RULE),
            sparse_error_decay=self.sparse_error_decay,
            fragments=self.fragments,
            mixing=self.mixing,
        )
        return LocalSteps(recipe, replica, ranks, max_grad_norm)

    def _rule(self, default: OuterRule) -> OuterRule:
        return OuterRule(
            lr=default.lr if self.outer_lr is None else self.outer_lr,
            momentum=default.momentum if self.outer_momentum is None else self.outer_momentum,
        )


def _under_one(name: str, value: float) -> float:
    if (value := require_number(name, value, allow_zero=True)) >= 1:
        raise UsageError(f"{name} must be under 1, not {value}")
    return value
