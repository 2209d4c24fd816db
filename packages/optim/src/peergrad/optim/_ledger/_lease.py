"""Follows each position of this peer's lease, from the loader to the round that counts it.

A position is available, *drawn* by the loader, part of our *work* toward the next round, and then
*offered* to that round. Whatever loses our work makes its positions available again. All the ranks
of a peer make the same calls, and so keep the same account.
"""

import logging
import math
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import chain

from peergrad.optim._ledger._deal import MAX_REDEALS, Deal, LeaseReport
from peergrad.optim._ledger._intervals import NOTHING, Intervals
from peergrad.optim._ledger._schedule import DataSchedule
from peergrad.utils import MismatchError

logger = logging.getLogger("peergrad.optim")

# A report must fit in a round's metadata. With this many intervals in it, we wait for that round.
MAX_REPORTED_PIECES = 300
MAX_LEASED_SHARDS = 128
_LOGGED_SAMPLES = 8


@dataclass(frozen=True, kw_only=True)
class LeaseTerms:
    """A loader says with these what it reads, and how. They cover all the ranks of its peer."""

    schedule: DataSchedule
    batch_size: int
    batches_ahead: int = 0
    """It has drawn this many batches before the first of them is trained on."""
    readers: int = 1
    """It reads this many shards of a stream at once."""
    takes_any_seed: bool = False
    """If so, the schedule's seed holds only if the run has none yet."""
    holder: str = ""
    """This is the peer's id, which only its first rank knows."""


class LocalLease:
    """It belongs to the training thread. With no `terms`, this peer has no swarm loader."""

    def __init__(self) -> None:
        self.terms: LeaseTerms | None = None
        self.deal: Deal | None = None
        """It is that of our latest committed round, which the model may have yet to take."""
        self.available = NOTHING
        self._drawn = self._work = self._dropped = self._vacant = self._offered = NOTHING
        self._unchecked: deque[Intervals] = deque()
        """The latest batches of our work have these positions, and may prove not to be finite."""
        self._kept: Intervals | None = None
        """While a round is under way, it may give the rest of our lease to others."""
        self._most_drawn = 0
        self._has_drawn = False
        self._shards_read = self._samples_in_shards = 0

    @property
    def schedule(self) -> DataSchedule:
        assert self.terms is not None
        if self.deal is not None and self.terms.takes_any_seed:
            return self.terms.schedule.with_seed_of(self.deal.schedule)
        return self.terms.schedule

    @property
    def positions(self) -> Intervals:
        deal, terms = self.deal, self.terms
        if deal is None or terms is None or deal.schedule != self.schedule:
            return NOTHING
        return deal.lease_of(terms.holder)

    @property
    def can_draw(self) -> bool:
        pieces = self._work.pieces + self._dropped.pieces + self._vacant.pieces
        return bool(self.available) and pieces < MAX_REPORTED_PIECES

    @property
    def covers_work(self) -> bool:
        return self._work <= self.positions

    def use(self, terms: LeaseTerms) -> None:
        self.terms = terms
        self._refresh()

    def difference_from_run(self, *, but_for_epochs: bool = False) -> str | None:
        if self.deal is None or self.terms is None:
            return None
        ours, theirs = self.schedule, self.deal.schedule
        return (replace(ours, epochs=theirs.epochs) if but_for_epochs else ours).difference(theirs)

    def require_same_schedule(self, *, but_for_epochs: bool = False) -> None:
        if difference := self.difference_from_run(but_for_epochs=but_for_epochs):
            raise MismatchError(
                f"this peer's loader differs from the run's: {difference}; give all peers the same "
                "dataset, seed and epochs, or begin another run with its own run_id and checkpoints"
            )

    def follow(self, deal: Deal | None, *, is_next: bool) -> None:
        """Takes the deal of a round, which `is_next` after ours, or that of a loaded state."""
        if deal is not None and self.deal is not None and is_next:
            _warn_of_skipped(deal, self.deal)
        self.deal = deal
        if is_next and self._kept is None:  # Any offer is for the round after this one.
            self._refresh()
        else:
            self.withdraw_offer()

    # The loader takes positions, and may give some back.

    def draw(self, positions: Intervals) -> None:
        self.available -= positions
        self._drawn |= positions
        self._most_drawn, self._has_drawn = max(self._most_drawn, self._drawn.size), True

    def put_back(self, positions: Intervals) -> None:
        self._drawn -= positions
        self._refresh()

    def put_back_all(self) -> None:
        self.put_back(self._drawn)

    def drop(self, positions: Intervals) -> None:
        self._drawn -= positions
        self._work -= positions
        self._dropped |= positions & self.positions

    def note_end_of_shard(self, first_vacant: int) -> None:
        shard = self.schedule.shard_around(first_vacant)
        if first_vacant not in self._vacant:
            self._shards_read += 1
            self._samples_in_shards += first_vacant - shard.start
        self._vacant |= Intervals.span(first_vacant, shard.end)
        self._refresh()

    # Batches become work, and work goes to a round.

    def add_batch(self, positions: Intervals) -> None:
        """`note_checked` must follow for it, at once or later."""
        self._drawn -= positions
        self._work |= positions
        self._unchecked.append(positions)

    def note_checked(self, are_finite: Iterable[bool]) -> None:
        for is_finite in are_finite:
            if (positions := self._unchecked.popleft()) and not is_finite:
                self.drop(positions)

    def forget_work(self) -> None:
        self._work = NOTHING
        self._unchecked.clear()
        self._refresh()

    def offer_work(self) -> None:
        self._offered, self._work = self._work, NOTHING

    def report(
        self, share: int, samples: int, peers: Collection[str], *, is_idle: bool, overlaps: bool
    ) -> LeaseReport:
        """Asks for these `samples`, of which we expect to take `share` in each round.

        `peers` are those that we have a link to.
        """
        assert self.terms is not None
        schedule, batch_size = self.schedule, self.terms.batch_size
        kept = self._drawn | self._work
        kept |= self.available.first(samples // 2 if overlaps else 0)
        # Another peer would have to read a shard that we have begun from its start.
        for each in kept | self._offered if schedule.is_stream else ():
            kept |= Intervals.span(each.start, schedule.shard_around(each.stop - 1).end)
        ahead = max(2 * self._most_drawn, (self.terms.batches_ahead + 1) * batch_size)
        is_in_use, self._has_drawn = self._has_drawn or is_idle, False
        holders = () if self.deal is None else self.deal.leases
        report = LeaseReport(
            schedule=schedule,
            takes_any_seed=self.terms.takes_any_seed,
            used=self._offered,
            dropped=self._dropped,
            vacant=self._vacant,
            kept=kept,
            wanted=self._in_positions(samples + ahead) if is_in_use else 0,
            weight=max(share, 1),
            granule=schedule.stride if schedule.is_stream else batch_size,
            gone=tuple(sorted(each for each in holders if each not in peers)),
        )
        self._offered, self._dropped, self._kept = self._offered | self._dropped, NOTHING, kept
        self._refresh()
        return report

    def withdraw_offer(self) -> None:
        """Call it when our round is over. What that has not taken is available again."""
        self._offered, self._kept = NOTHING, None
        self._refresh()

    def _refresh(self) -> None:
        self._dropped &= self.positions
        self._vacant &= self.positions
        taken = self._drawn | self._work | self._offered | self._dropped | self._vacant
        usable = self.positions if self._kept is None else self.positions & self._kept
        self.available = usable - taken

    def _in_positions(self, samples: int) -> int:
        assert self.terms is not None
        if not self.terms.schedule.is_stream:
            return samples
        per_shard = self._samples_in_shards / self._shards_read if self._shards_read else math.inf
        shards = self.terms.readers + max(math.ceil(samples / max(per_shard, 1)), 1)
        # A shard that we have begun still passes for a whole one.
        return (2 * min(shards, MAX_LEASED_SHARDS) - 1) * self.terms.schedule.stride // 2


def describe_positions(schedule: DataSchedule, positions: Intervals) -> list[tuple[int, ...]]:
    """Returns each one's epoch and index. In a stream, that is its shard and its place there."""
    return [
        (schedule.epoch_of(each), schedule.index_at(each), each % schedule.stride)[
            : 3 if schedule.is_stream else 2
        ]
        for each in chain.from_iterable(positions)
    ]


def _warn_of_skipped(deal: Deal, earlier: Deal) -> None:
    if (count := deal.skipped_count - earlier.skipped_count) > 0:
        some = describe_positions(
            deal.schedule, (deal.skipped - earlier.skipped).first(_LOGGED_SAMPLES)
        )
        logger.warning(
            "%d samples are skipped, since their batch gave no finite gradient in %d tries; "
            "as (epoch, %s), they include %s",
            count,
            MAX_REDEALS + 1,
            "shard, place" if deal.schedule.is_stream else "index",
            ", ".join(map(str, some)),
        )
