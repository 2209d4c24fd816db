"""How much the swarm does between two rounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias


class Tally(NamedTuple):
    """One training peer's work toward a round."""

    samples: int = 0
    batches: int = 0

    def plus_batch(self, samples: int) -> "Tally":
        return Tally(self.samples + samples, self.batches + 1)


@dataclass(frozen=True)
class SampleGoal:
    """So many samples from all the peers together."""

    samples: int

    def is_reached(self, tallies: Sequence[Tally]) -> bool:
        return sum(each.samples for each in tallies) >= self.samples

    def in_samples(self, tallies: Sequence[Tally]) -> int:
        return self.samples


@dataclass(frozen=True)
class BatchGoal:
    """So many batches a peer, on average."""

    batches: int

    def is_reached(self, tallies: Sequence[Tally]) -> bool:
        return sum(each.batches for each in tallies) >= self.batches * len(tallies)

    def in_samples(self, tallies: Sequence[Tally]) -> int:
        """An estimate, which is 0 until a batch's size is known."""
        batches = sum(each.batches for each in tallies if each.samples)
        samples = sum(each.samples for each in tallies)
        return self.batches * len(tallies) * samples // batches if batches else 0


Goal: TypeAlias = SampleGoal | BatchGoal
