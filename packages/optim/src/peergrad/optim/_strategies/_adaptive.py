"""Lets the swarm choose its target batch size, with the learning rate to match.

Norms and times differ between peers in their last bits, so each peer only reports its own, and the
`Context` is given nothing but the reports of a committed round. The norm of a round's mean is known
only after it, so the noise of each round is observed in the next.
"""

import math
import operator
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Self

import torch

from peergrad.averaging import copy_to_host
from peergrad.optim._strategies._checks import normalize
from peergrad.optim.strategy import (
    Algorithm,
    BatchGradients,
    Communication,
    Estimates,
    ModelUpdate,
    ModelView,
    RoundInputs,
    RoundOutcome,
    RoundPlan,
    SampleTrigger,
    StepSpec,
    Timing,
)
from peergrad.utils import UsageError, require_flag, require_int
from peergrad.utils.goodput import Context, Norms, Rule

STATE_KEY = "goodput"
# After so many steps that show nothing of the noise, one asks each peer for two micro-batches.
MAX_BLIND_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class Adaptive:
    """This `target_batch_size` follows the gradients' noise and the swarm's speed.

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
        _new_context(self, "adascale")


def require_target(target: int | Adaptive) -> int | Adaptive:
    if isinstance(target, Adaptive):
        return target
    return require_int("target_batch_size", target, minimum=1)


def aiming_at(
    target: int | Adaptive,
    start: Callable[[SampleTrigger], Algorithm],
    model: ModelView,
    *,
    is_lossy: bool,
) -> Algorithm:
    """Starts an algorithm that averages gradients, with a fixed or an adaptive batch size.

    With `is_lossy`, the gradients that it gives the optimizer are not the true means.
    """
    if isinstance(target, int):
        return start(SampleTrigger(target))
    averaging = start(SampleTrigger(target.reference))
    return BatchSizeController(target, averaging, model, is_lossy=is_lossy)


@dataclass(frozen=True)
class _NoiseReport:
    """This is what one peer tells the others in a round."""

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
    """This part of the shared state waits for the norm of the last round's mean."""

    norms: tuple[Norms, ...] = ()
    samples: int = 0
    blind_steps: int = 0


class _MicroBatch(NamedTuple):
    """This is one of our batches toward the next round. Its norm is read only then."""

    samples: int
    scale: float
    norm: torch.Tensor


class BatchSizeController(Algorithm):
    """This algorithm wraps one that averages gradients, and chooses its batch size and its rate."""

    def __init__(
        self, settings: Adaptive, averaging: Algorithm, model: ModelView, *, is_lossy: bool
    ) -> None:
        self._settings = settings
        self._averaging = averaging
        self._model = model
        self._is_lossy = is_lossy
        self._context, self._last = self._parse(None)
        self._batches: list[_MicroBatch] = []
        self._ours = _NoiseReport()
        super().__init__(self._next_trigger())

    def on_batch(self, batch: BatchGradients) -> None:
        if batch.is_first:
            self._batches = []
        norm = self._model.norm(batch.gradients)
        self._batches.append(_MicroBatch(batch.samples, batch.scale, norm))

    def on_mean(self, gradients: Mapping[int, torch.Tensor]) -> None:
        batches, self._batches, norms = self._batches, [], None
        read = map(float, copy_to_host([each.norm for each in batches]))
        sound = [
            (each.samples, each.samples * (norm * norm) / each.scale**2)
            for each, norm in zip(batches, read, strict=True)
            if math.isfinite(norm)
        ]
        samples, pieces = sum(size for size, _ in sound), len(sound)
        total = math.fsum(part for _, part in sound)
        if batches and self._model.is_comparable(total) and pieces:
            of_mean = self._square_norm(gradients) if pieces > 1 else total / samples
            norms = Norms(
                batch_size=samples,
                pieces=pieces,
                weighted_square_norms=total,
                mean_square_norm=of_mean,
            )
        self._ours = replace(self._ours, norms=norms)

    def report(self, timing: Timing | None) -> Any:
        return replace(self._ours, timing=timing).to_tree()

    def plan(self, step: StepSpec) -> RoundPlan:
        return self._averaging.plan(step)

    def prepare(self, inputs: RoundInputs) -> None:
        self._averaging.prepare(inputs)

    def communicate(self, inputs: RoundInputs) -> Communication:
        return self._averaging.communicate(inputs)

    def apply(self, outcome: RoundOutcome) -> ModelUpdate:
        tensors = self._averaging.apply(outcome).tensors
        context, reports = self._context, list(map(_NoiseReport.from_tree, outcome.reports))
        self._observe_noise(reports, outcome.samples)
        timings = [each.timing for each in reports if each.timing is not None]
        if overheads := [each.overhead for each in timings if each.overhead is not None]:
            # `sum` rounds in another way from Python 3.12 on.
            rate = reduce(operator.add, (each.rate for each in timings))
            context.observe_time(rate=rate, overhead=statistics.median(overheads))
        factor, progress = context.lr_factor(outcome.samples), context.progress
        context.advance(outcome.samples)
        context.update_target(overlap=any(each.overlaps for each in timings))
        self.trigger = self._next_trigger()

        is_known = not self._is_lossy and len(self._last.norms) == len(reports) > 1
        self._ours = replace(self._ours, last_mean_square_norm=None)
        whole_steps = math.floor(context.progress) - math.floor(progress)
        steps = whole_steps if self._settings.follow_progress else 1
        tensors = self._measuring(tensors) if is_known else tensors
        return ModelUpdate(tensors=tensors, lr_factor=factor, scheduler_steps=steps)

    def scheduler_steps(self, rounds: int) -> int:
        return math.floor(self._context.progress) if self._settings.follow_progress else rounds

    def state_dict(self) -> dict[str, Any]:
        ours = {"context": self._context.state_dict(), **asdict(self._last)}
        return {STATE_KEY: ours} | self._averaging.state_dict()

    def fits(self, state: dict[str, Any]) -> bool:
        try:
            self._parse(state.get(STATE_KEY))
        except UsageError:
            return False
        return self._averaging.fits(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averaging.load_state_dict(state)
        self._context, self._last = self._parse(state.get(STATE_KEY))
        self._ours, self.trigger = _NoiseReport(), self._next_trigger()

    def _measuring(
        self, gradients: Iterable[tuple[int, torch.Tensor]]
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Passes them on one at a time, and notes their norm for our next report."""
        norms = []
        for index, gradient in gradients:
            norms.append(self._model.norm({index: gradient}))
            yield index, gradient
        squares = (norm * norm for norm in map(float, copy_to_host(norms)))
        self._ours = replace(self._ours, last_mean_square_norm=math.fsum(squares))

    def _square_norm(self, gradients: Mapping[int, torch.Tensor]) -> float:
        norm = float(self._model.norm(gradients))
        return norm * norm

    def _next_trigger(self) -> SampleTrigger:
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

    def _observe_noise(self, reports: Sequence[_NoiseReport], samples: int) -> None:
        """Learns from the last round, whose mean these reports measure, and keeps this one's."""
        reported = [each.last_mean_square_norm for each in reports]
        known = [each for each in reported if each is not None]
        of_mean = statistics.median_low(known) if known else None
        has_learned = self._context.observe_peers(self._last.norms, mean_square_norm=of_mean)
        norms = tuple(each.norms for each in reports if each.norms is not None)
        is_blind = not has_learned and {each.pieces for each in norms} == {1}
        blind_steps = self._last.blind_steps + 1 if is_blind else 0
        self._last = _LastRound(norms=norms, samples=samples, blind_steps=blind_steps)

    def _parse(self, state: object) -> tuple[Context, _LastRound]:
        is_sgd = all(issubclass(each, torch.optim.SGD) for each in self._model.optimizer_types)
        context = _new_context(self._settings, "adascale" if is_sgd else "adamscale")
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


def _new_context(settings: Adaptive, default_rule: Rule) -> Context:
    return Context(
        reference_batch_size=settings.reference,
        largest_batch_size=settings.largest,
        rule=default_rule if settings.rule is None else settings.rule,
        warmup_steps=settings.warmup_steps,
    )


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
