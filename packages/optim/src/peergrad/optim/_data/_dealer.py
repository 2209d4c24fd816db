"""Cuts this peer's lease into batches, splits those between its ranks, and waits for more."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from peergrad.optim._api._optimizer import Optimizer, port_of, use_loader, wait_for_lease
from peergrad.optim._ledger._intervals import Intervals
from peergrad.optim._ledger._lease import LeaseTerms
from peergrad.optim._ledger._schedule import DataSchedule
from peergrad.utils import UsageError

# The permutation is computed this many places at a time, since a call costs more than a place.
_BLOCK = 2048
MAX_UNSTEPPED_BATCHES = 4096
_MUST_STEP = (
    "the loop over a SwarmDataLoader must call opt.step(), also for a batch that it passes over, "
    "or its samples never count; to look at the data or to evaluate, use a plain DataLoader"
)


class Draw(NamedTuple):
    """The positions of a batch of all the ranks together, and this rank's part of them."""

    positions: Intervals
    part: slice
    samples: int
    """This rank counts so many."""


class Dealer:
    """All the ranks make the same calls, and so draw the same positions."""

    def __init__(self, optimizer: Optimizer, terms: LeaseTerms) -> None:
        """The batch size of `terms` is that of one rank."""
        self.optimizer, self.port = optimizer, port_of(optimizer)
        self.lease = self.port.lease
        self.rank, self.ranks = self.port.ranks.index, self.port.ranks.count
        self.terms = terms
        self._block = lru_cache(maxsize=8)(DataSchedule.indices)
        self._unstepped = 0, 0
        """At this count of steps, we have taken back so many batches that no step had counted."""

    @property
    def schedule(self) -> DataSchedule:
        return self.lease.schedule if self.terms.takes_any_seed else self.terms.schedule

    def begin(self) -> None:
        batch_size = self.terms.batch_size * self.ranks
        use_loader(self.optimizer, replace(self.terms, batch_size=batch_size))
        self._require_same_schedule()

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

    def wait(self) -> None:
        """Returns once there is more to draw, or the run has finished."""
        if self.port.has_dealt_batches:
            self._settle_unstepped_batches()
        if not self.lease.can_draw:
            wait_for_lease(self.optimizer)
            self._require_same_schedule()

    def take_back_unstepped_batches(self) -> None:
        self.lease.put_back(self.port.take_batches()[1])
        self.optimizer.zero_grad()

    def _settle_unstepped_batches(self) -> None:
        """A loop that accumulates gradients is waiting for batches, which it may never get."""
        port, (steps, batches) = self.port, self._unstepped
        self._unstepped = port.steps, port.batches + (batches if steps == port.steps else 0)
        is_accumulating = port.batches < port.most_batches_in_step
        # We cannot know what a scaler has multiplied the gradients by.
        if port.has_gradients and is_accumulating and not port.has_scaler:
            self.optimizer.step()
            self.optimizer.zero_grad()
        elif port.has_gradients or (port.is_sharded and is_accumulating):
            self.take_back_unstepped_batches()  # They come again, until the loop is due to step.
            if self._unstepped[1] > MAX_UNSTEPPED_BATCHES:
                raise UsageError(_MUST_STEP)
        elif port.batches == 1 and port.steps:  # The loop has passed over the batch.
            self.lease.drop(port.take_batches()[1])
        else:
            self.take_back_unstepped_batches()
            raise UsageError(_MUST_STEP)

    def _require_same_schedule(self) -> None:
        self.lease.require_same_schedule(but_for_epochs=self.optimizer.finished)


def split_between_ranks(count: int, rank: int, ranks: int) -> tuple[int, slice, int]:
    """Returns how many of these samples make a batch, a rank's part, and how many that counts.

    DDP gives each rank's gradient the same weight, so the parts must be equal. If there are too few
    samples for that, every rank takes them all, and only the first counts them.
    """
    if count < ranks:
        return count, slice(count), 0 if rank else count
    count -= count % ranks
    return count, slice(rank, count, ranks), count // ranks
