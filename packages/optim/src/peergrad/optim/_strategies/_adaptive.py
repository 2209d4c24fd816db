"""A target batch size that the swarm chooses, with the learning rate to match.

Norms and times differ between peers in their last bits, so each peer only reports its own, and the
`Context` is given nothing but the reports of a committed round. The norm of a round's mean is known
only after it, so the noise of each round is observed in the next.
"""

import math
import operator
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from typing import Any, Self

import torch

from peergrad.optim._arguments import normalize, require_flag
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._replica._replica import Replica
from peergrad.optim._strategies._noise import NoiseMeter
from peergrad.optim._strategy._trigger import Estimates, SampleTrigger, Timing
from peergrad.utils import UsageError, require_int
from peergrad.utils.goodput import Context, Norms, Rule

STATE_KEY = "goodput"
# After so many steps that show nothing of the noise, one asks each peer for two micro-batches.
MAX_BLIND_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class Adaptive:
    """A `target_batch_size` that follows the gradients' noise and the swarm's speed.

    Args:
        reference: The batch size that the learning rate and the schedule were tuned for. The
            target starts there, and never goes lower.
        largest: The highest target.
        rule: How the learning rate follows the batch: `"adascale"`, `"adamscale"`, `"linear"`,
            `"sqrt"` or `"legw"`. By default the first for `SGD`, and the second for any other.
        warmup_steps: For `"legw"`, the length of its warm-up at the reference batch size.
        follow_progress: Advances the scheduler by the reference steps that each step is worth.
    """

    reference: int
    largest: int
    rule: Rule | None = None
    warmup_steps: int = 0
    follow_progress: bool = False

    def __post_init__(self) -> None:
        reference = require_int("reference", self.reference, minimum=1)
        normalize(
            self,
            reference=reference,
            largest=require_int("largest", self.largest, minimum=reference),
            warmup_steps=require_int("warmup_steps", self.warmup_steps, minimum=0),
            follow_progress=require_flag("follow_progress", self.follow_progress),
        )
        self._context("adascale")

    def _context(self, default_rule: Rule) -> Context:
        return Context(
            reference_batch_size=self.reference,
            largest_batch_size=self.largest,
            rule=default_rule if self.rule is None else self.rule,
            warmup_steps=self.warmup_steps,
        )


def require_target(target: int | Adaptive) -> int | Adaptive:
    if isinstance(target, Adaptive):
        return target
    return require_int("target_batch_size", target, minimum=1)


@dataclass(frozen=True)
class _Report:
    norms: Norms | None = None
    last_mean_square_norm: float | None = None
    timing: Timing | None = None

    def to_tree(self) -> Any:
        timing = self.timing and tuple(self.timing)
        return [self.norms and asdict(self.norms), self.last_mean_square_norm, timing]

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        """What is malformed is left out, on every peer alike."""
        match tree:
            case [norms, last, timing]:
                return cls(_parse_norms(norms), _parse_amount(last), _parse_timing(timing))
        return cls()


@dataclass(frozen=True, kw_only=True)
class _LastRound:
    norms: tuple[Norms, ...] = ()
    samples: int = 0
    blind_steps: int = 0


@dataclass(frozen=True)
class Scaling:
    """Of one global step."""

    lr_factor: float = 1.0
    scheduler_steps: int = 1


class Adapter:
    def __init__(
        self, settings: Adaptive, replica: Replica, ranks: Ranks, *, is_lossy: bool
    ) -> None:
        """With `is_lossy`, the norm of a round's mean is not that of the true mean."""
        self._settings = settings
        self._rule: Rule = (
            "adascale" if isinstance(replica.optimizer, torch.optim.SGD) else "adamscale"
        )
        self._is_lossy = is_lossy
        self._context, self._last = self._parse(None)
        self._ours = _Report()
        self.meter = NoiseMeter(replica, ranks)

    @property
    def trigger(self) -> SampleTrigger:
        context, target = self._context, self._context.target
        if self._last.blind_steps >= MAX_BLIND_STEPS:
            target = min(max(target, 2 * self._last.samples), self._settings.largest)
        estimates = Estimates(
            noise_scale=context.noise_scale if context.observations else None,
            efficiency=context.efficiency(context.target),
            progress=context.progress,
        )
        pieces = 2 if self._is_lossy or len(self._last.norms) < 2 else 1
        return SampleTrigger(target, micro_batches=pieces, estimates=estimates)

    def take(self, means: Mapping[int, torch.Tensor]) -> None:
        self._ours = replace(self._ours, norms=self.meter.take(means))

    def report(self, timing: Timing | None) -> Any:
        return replace(self._ours, timing=timing).to_tree()

    def step(
        self, samples: int, trees: Sequence[object], gradients: Mapping[int, torch.Tensor]
    ) -> Scaling:
        """Call it with a round's reports and mean gradients, just before the optimizer steps."""
        context, reports = self._context, list(map(_Report.from_tree, trees))
        has_learned = self._observe_last_round(reports)
        timings = [each.timing for each in reports if each.timing is not None]
        if overheads := [each.overhead for each in timings if each.overhead is not None]:
            # `sum` rounds in another way from Python 3.12 on.
            rate = reduce(operator.add, (each.rate for each in timings))
            context.observe_time(rate=rate, overhead=statistics.median(overheads))
        factor, progress = context.lr_factor(samples), context.progress
        context.advance(samples)
        context.update_target(overlap=any(each.overlaps for each in timings))

        norms = tuple(each.norms for each in reports if each.norms is not None)
        is_blind = not has_learned and {each.pieces for each in norms} == {1}
        blind_steps = self._last.blind_steps + 1 if is_blind else 0
        self._last = _LastRound(norms=norms, samples=samples, blind_steps=blind_steps)
        is_known = not self._is_lossy and len(norms) == len(reports) > 1
        mean_square_norm = self.meter.square_norm(gradients) if is_known else None
        self._ours = replace(self._ours, last_mean_square_norm=mean_square_norm)
        self.meter.forget_scales()
        whole_steps = math.floor(context.progress) - math.floor(progress)
        return Scaling(factor, whole_steps if self._settings.follow_progress else 1)

    def state(self) -> dict[str, Any]:
        return {STATE_KEY: {"context": self._context.state_dict(), **asdict(self._last)}}

    def fits(self, state: dict[str, Any]) -> bool:
        try:
            self._parse(state.get(STATE_KEY))
        except UsageError:
            return False
        return True

    def load(self, state: dict[str, Any]) -> None:
        self._context, self._last = self._parse(state.get(STATE_KEY))
        self._ours = _Report()
        self.meter.forget_scales()

    def _observe_last_round(self, reports: Sequence[_Report]) -> bool:
        reported = [each.last_mean_square_norm for each in reports]
        known = [each for each in reported if each is not None]
        mean_square_norm = statistics.median_low(known) if known else None
        return self._context.observe_peers(self._last.norms, mean_square_norm=mean_square_norm)

    def _parse(self, state: object) -> tuple[Context, _LastRound]:
        context = self._settings._context(self._rule)
        match state:
            case None:
                return context, _LastRound()
            case {
                "context": dict(saved),
                "norms": [*trees],
                "samples": int(samples),
                "blind_steps": int(blind_steps),
            }:
                context.load_state_dict(saved)
                norms = tuple(filter(None, map(_parse_norms, trees)))
                return context, _LastRound(norms=norms, samples=samples, blind_steps=blind_steps)
        raise UsageError("the state of the adaptive batch size is damaged")


def _parse_amount(tree: object) -> float | None:
    return tree if isinstance(tree, float) and 0 <= tree < math.inf else None


def _parse_norms(tree: object) -> Norms | None:
    match tree:
        case {
            "batch_size": int(size),
            "pieces": int(pieces),
            "weighted_square_norms": float(of_pieces),
            "mean_square_norm": float(of_mean),
        }:
            norms = Norms(
                batch_size=size,
                pieces=pieces,
                weighted_square_norms=of_pieces,
                mean_square_norm=of_mean,
            )
            return norms if norms.is_sound else None
    return None


def _parse_timing(tree: object) -> Timing | None:
    match tree:
        case [rate, overhead, bool(overlaps)] if (amount := _parse_amount(rate)) is not None:
            return Timing(amount, _parse_amount(overhead), overlaps)
    return None
