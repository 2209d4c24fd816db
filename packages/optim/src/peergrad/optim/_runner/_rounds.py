"""Works out from a strategy's trigger when a round is due, and which step it is for."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from peergrad.optim.strategy import BatchTrigger, Estimates, SampleTrigger, StepSpec

Trigger: TypeAlias = SampleTrigger | BatchTrigger


class Counts(NamedTuple):
    """One training peer has done this much toward the next round."""

    samples: int = 0
    batches: int = 0

    def plus_batch(self, samples: int) -> "Counts":
        return Counts(self.samples + samples, self.batches + 1)


def is_reached(trigger: Trigger, counts: Sequence[Counts]) -> bool:
    """Returns whether a round is due once the training peers have done this much."""
    if isinstance(trigger, SampleTrigger):
        return sum(each.samples for each in counts) >= trigger.samples
    return sum(each.batches for each in counts) >= trigger.batches * len(counts)


def in_samples(trigger: Trigger, counts: Sequence[Counts]) -> int:
    """Estimates the samples of the whole round. It returns 0 if that cannot be told yet."""
    if isinstance(trigger, SampleTrigger):
        return trigger.samples
    batches = sum(each.batches for each in counts if each.samples)
    samples = sum(each.samples for each in counts)
    return trigger.batches * len(counts) * samples // batches if batches else 0


def estimates_of(trigger: Trigger) -> Estimates:
    return trigger.estimates if isinstance(trigger, SampleTrigger) else Estimates()


def trained(flags: bytes) -> tuple[int, ...]:
    """`flags` has a byte for each parameter, which is not 0 if that one is trained."""
    return tuple(index for index, is_so in enumerate(flags) if is_so)


def step_spec(flags: bytes, after_step: int, *, may_be_last: bool = False) -> StepSpec:
    return StepSpec(trained(flags), after_step, may_be_last)
