"""A trigger says when a round is due."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Counts(NamedTuple):
    """One training peer has done this much toward the next round."""

    samples: int = 0
    batches: int = 0

    def plus_batch(self, samples: int) -> "Counts":
        return Counts(self.samples + samples, self.batches + 1)


class Timing(NamedTuple):
    """These are one peer's measurements, from which a strategy may choose its trigger."""

    rate: float
    """It takes this many samples a second, while it computes."""
    overhead: float | None
    """This many seconds passed from its last call for a round until it had the result."""
    overlaps: bool


class Estimates(NamedTuple):
    """A strategy may show these figures to users. `RunStatus` has the same, and describes them."""

    noise_scale: float | None = None
    efficiency: float | None = None
    progress: float | None = None


@dataclass(frozen=True, kw_only=True)
class Trigger(ABC):
    """A trigger says when the swarm has done enough for a round. It is an immutable value."""

    micro_batches: int = 1
    """A data loader splits this peer's part of a round into at least this many batches."""
    estimates: Estimates = Estimates()  # noqa: RUF009

    @abstractmethod
    def is_reached(self, counts: Sequence[Counts]) -> bool:
        """Returns whether a round is due once the training peers have done this much."""

    @abstractmethod
    def in_samples(self, counts: Sequence[Counts]) -> int:
        """Estimates the samples of the whole round. It returns 0 if that cannot be told yet."""

    def samples_for(self, part: float) -> float | None:
        """Returns the samples in this part of a round, or None if any batch size will do."""
        return None


@dataclass(frozen=True)
class SampleTrigger(Trigger):
    """A round is due when the peers have taken this many samples together."""

    samples: int

    def is_reached(self, counts: Sequence[Counts]) -> bool:
        return sum(each.samples for each in counts) >= self.samples

    def in_samples(self, counts: Sequence[Counts]) -> int:
        return self.samples

    def samples_for(self, part: float) -> float:
        return self.samples * part


@dataclass(frozen=True)
class BatchTrigger(Trigger):
    """A round is due when the peers have taken this many batches each, on average."""

    batches: int

    def is_reached(self, counts: Sequence[Counts]) -> bool:
        return sum(each.batches for each in counts) >= self.batches * len(counts)

    def in_samples(self, counts: Sequence[Counts]) -> int:
        batches = sum(each.batches for each in counts if each.samples)
        samples = sum(each.samples for each in counts)
        return self.batches * len(counts) * samples // batches if batches else 0
