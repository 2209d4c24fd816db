"""How much the swarm does between two rounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias


class Tally(NamedTuple):
    """One training peer's work toward a round."""

    samples: int = 0
    batches: int = 0

    def plus_batch(self, samples: int) -> "Tally":
        return Tally(self.samples + samples, self.batches + 1)


class Timing(NamedTuple):
    """One peer's measurements, from which the swarm may choose its goal."""

    rate: float
    """Samples a second, while it computes."""
    overhead: float | None
    """The seconds from its last call for a round until it had the result."""
    overlaps: bool


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """What is behind a goal that the swarm has chosen. `RunStatus` describes the first three."""

    noise_scale: float | None
    efficiency: float
    progress: float
    pieces: int
    """The micro-batches that each peer must take for a step, if it is to show the noise."""


@dataclass(frozen=True, kw_only=True)
class Share:
    """One rank's part of the goal, for its data loader."""

    owner: bytes
    """Names the peer and the rank."""
    samples: float | None
    """None if the goal does not depend on the size of batches."""
    pieces: int


@dataclass(frozen=True)
class SampleGoal:
    """So many samples from all the peers together."""

    samples: int
    adaptation: Adaptation | None = None

    def is_reached(self, tallies: Sequence[Tally]) -> bool:
        return sum(each.samples for each in tallies) >= self.samples

    def in_samples(self, tallies: Sequence[Tally]) -> int:
        return self.samples


@dataclass(frozen=True)
class BatchGoal:
    """So many batches a peer, on average."""

    batches: int
    adaptation: ClassVar[None] = None

    def is_reached(self, tallies: Sequence[Tally]) -> bool:
        return sum(each.batches for each in tallies) >= self.batches * len(tallies)

    def in_samples(self, tallies: Sequence[Tally]) -> int:
        """An estimate, which is 0 until a batch's size is known."""
        batches = sum(each.batches for each in tallies if each.samples)
        samples = sum(each.samples for each in tallies)
        return self.batches * len(tallies) * samples // batches if batches else 0


Goal: TypeAlias = SampleGoal | BatchGoal
