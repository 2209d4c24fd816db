"""Cuts this peer's lease into batches, and splits those between its ranks."""

from functools import lru_cache
from typing import NamedTuple

from peergrad.optim._ledger._intervals import Intervals
from peergrad.optim._ledger._lease import LeaseTerms, LocalLease
from peergrad.optim._ledger._schedule import DataSchedule

# The permutation is computed this many places at a time, since a call costs more than a place.
_BLOCK = 2048


class Draw(NamedTuple):
    """The positions of a batch of all the ranks together, and this rank's part of them."""

    positions: Intervals
    part: slice
    samples: int
    """This rank counts so many."""


class LeaseCutter:
    """All the ranks make the same calls, and so draw the same positions."""

    def __init__(self, lease: LocalLease, terms: LeaseTerms, *, rank: int, ranks: int) -> None:
        """The batch size of `terms` is that of one rank."""
        self.lease, self.terms, self.rank, self.ranks = lease, terms, rank, ranks
        self._block = lru_cache(maxsize=8)(DataSchedule.indices)

    @property
    def schedule(self) -> DataSchedule:
        return self.lease.schedule if self.terms.takes_any_seed else self.terms.schedule

    def next_positions(self, size: int, *, spans_epochs: bool = False) -> Intervals:
        """Returns those of the next batch, which has at most `size` for each rank."""
        positions = self.lease.available.first(size * self.ranks)
        if spans_epochs or positions.end <= self.schedule.rest_of_epoch(positions.start).end:
            return positions
        return positions & self.schedule.rest_of_epoch(positions.start)

    def split(self, positions: Intervals) -> Draw:
        """It may leave the last few out, for a later batch."""
        count, part, samples = split_between_ranks(positions.size, self.rank, self.ranks)
        return Draw(positions.first(count), part, samples)

    def indices_of(self, draw: Draw) -> list[int]:
        indices: list[int] = []
        schedule = self.schedule
        for run in draw.positions:
            position = run.start
            while position < run.stop:
                epoch, place = divmod(position, schedule.length)
                start = place - place % _BLOCK
                block = self._block(schedule, epoch, start, min(start + _BLOCK, schedule.length))
                indices += (found := block[place - start : place - start + run.stop - position])
                position += len(found)
        return indices[draw.part]


def split_between_ranks(count: int, rank: int, ranks: int) -> tuple[int, slice, int]:
    """Returns how many of these samples make a batch, a rank's part, and how many that counts.

    DDP gives each rank's gradient the same weight, so the parts must be equal. If there are too few
    samples for that, every rank takes them all, and only the first counts them.
    """
    if count < ranks:
        return count, slice(count), 0 if rank else count
    count -= count % ranks
    return count, slice(rank, count, ranks), count // ranks
