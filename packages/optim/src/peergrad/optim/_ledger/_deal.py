"""Deals out a dataset's positions as leases, and records which of them have counted.

Each position is free, leased to one peer, counted or skipped. A peer trains only on its lease, and
only a round moves a position from one of those states to another. So in any one history a position
counts at most once, and the deal is exhausted only when each has counted or been skipped.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from peergrad.optim._ledger._intervals import LIMIT, NOTHING, Intervals
from peergrad.optim._ledger._schedule import DataSchedule
from peergrad.utils import ProtocolError

MAX_REDEALS = 3
"""A position that is dropped once more than this is skipped."""
MAX_SKIPPED_PIECES = 256
"""The record of skipped positions keeps this many intervals, and forgets the earliest."""


@dataclass(frozen=True, kw_only=True)
class LeaseReport:
    """One member of a round says what has become of its lease, and how much it wants."""

    schedule: DataSchedule
    takes_any_seed: bool = False
    used: Intervals = NOTHING
    """These are behind what it brings to the round."""
    dropped: Intervals = NOTHING
    """It has tried these, and they gave no gradient that could count."""
    vacant: Intervals = NOTHING
    """These lie beyond the last sample of a shard."""
    kept: Intervals = NOTHING
    """It may have begun on these by the end of the round, so they cannot go to another peer."""
    wanted: int = 0
    """It would like a lease of this many positions."""
    weight: int = 1
    """When too few are left, they are split in proportion to this."""
    granule: int = 1
    """Its lease ends on a multiple of this within an epoch, so that its batches are full."""
    gone: tuple[str, ...] = ()
    """It has no link to these holders of leases."""

    def fits(self, schedule: DataSchedule) -> bool:
        ours = self.schedule.with_seed_of(schedule) if self.takes_any_seed else self.schedule
        return ours == schedule

    def to_tree(self) -> Any:
        parts = [each.to_tree() for each in (self.used, self.dropped, self.vacant, self.kept)]
        demand = [self.wanted, self.weight, self.granule]
        return [self.schedule.to_tree(), self.takes_any_seed, parts, demand, self.gone]

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        match tree:
            case [
                schedule,
                bool(takes_any_seed),
                [*parts],
                [int(wanted), int(weight), int(granule)],
                [*gone],
            ] if len(parts) == 4 and 0 <= wanted <= LIMIT and min(weight, granule) > 0:
                used, dropped, vacant, kept = map(Intervals.from_tree, parts)
                return cls(
                    schedule=DataSchedule.from_tree(schedule),
                    takes_any_seed=takes_any_seed,
                    used=used,
                    dropped=dropped,
                    vacant=vacant,
                    kept=kept,
                    wanted=wanted,
                    weight=weight,
                    granule=granule,
                    gone=tuple(map(str, gone)),
                )
        raise ProtocolError("the report of a lease is malformed")


@dataclass(frozen=True, kw_only=True)
class Deal:
    """It is immutable. Its size follows the number of peers, and not the size of the dataset."""

    schedule: DataSchedule
    free: Intervals
    leases: Mapping[str, Intervals] = field(default_factory=dict)
    """They go by the peers' ids, and none is empty."""
    drops: tuple[Intervals, ...] = (NOTHING,) * MAX_REDEALS
    """The first has the positions that have been dropped at least once, and so on."""
    skipped: Intervals = NOTHING
    skipped_count: int = 0

    @classmethod
    def of(cls, schedule: DataSchedule) -> Self:
        return cls(schedule=schedule, free=schedule.positions)

    @property
    def is_exhausted(self) -> bool:
        return not (self.free or self.leases)

    def lease_of(self, peer: str) -> Intervals:
        return self.leases.get(peer, NOTHING)

    def extended(self, schedule: DataSchedule) -> Self | None:
        """Returns it with that schedule, if that differs only in having more epochs."""
        added = schedule.positions - self.schedule.positions
        if not added or replace(schedule, epochs=self.schedule.epochs) != self.schedule:
            return None
        return replace(self, schedule=schedule, free=self.free | added)

    def after(self, reports: Mapping[str, LeaseReport], counted: Collection[str]) -> "Deal":
        """Returns the deal after a round of these members, whose mean has those in `counted`."""
        reports = {peer: r for peer, r in sorted(reports.items()) if r.fits(self.schedule)}
        deal = self
        for peer, report in reports.items():
            deal = _settled(deal, peer, report, is_counted=peer in counted)
        for peer in self.leases.keys() - reports.keys() if reports else ():
            if all(peer in each.gone for each in reports.values()):
                deal = _with_lease(deal, peer, NOTHING)
        if sum(_needs(deal, reports).values()) > deal.free.size:
            # Near the end, no peer may sit on positions while another has none.
            for peer, lease in deal.leases.items():
                kept = lease & reports[peer].kept if peer in reports else NOTHING
                deal = _with_lease(deal, peer, kept)
        return _topped_up(deal, reports, counted)

    def to_tree(self) -> Any:
        return {
            "schedule": self.schedule.to_tree(),
            "free": self.free.to_tree(),
            "leases": {peer: self.leases[peer].to_tree() for peer in sorted(self.leases)},
            "drops": [each.to_tree() for each in self.drops],
            "skipped": self.skipped.to_tree(),
            "skipped_count": self.skipped_count,
        }

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        match tree:
            case {
                "schedule": schedule,
                "free": free,
                "leases": dict(leases),
                "drops": [*drops],
                "skipped": skipped,
                "skipped_count": int(skipped_count),
            } if len(drops) == MAX_REDEALS and all(isinstance(each, str) for each in leases):
                return cls(
                    schedule=DataSchedule.from_tree(schedule),
                    free=Intervals.from_tree(free),
                    leases={p: Intervals.from_tree(each) for p, each in leases.items() if each},
                    drops=tuple(map(Intervals.from_tree, drops)),
                    skipped=Intervals.from_tree(skipped),
                    skipped_count=skipped_count,
                )
        raise ProtocolError("the deal of the data is malformed")


def _settled(deal: Deal, peer: str, report: LeaseReport, *, is_counted: bool) -> Deal:
    """Samples that a round has left out are dropped too, or it might do so for ever."""
    lease = deal.lease_of(peer)
    done = lease & (report.vacant | (report.used if is_counted else NOTHING))
    dropped = (lease & (report.dropped | report.used)) - done
    skipped = dropped & deal.drops[-1]
    once_more = [dropped, *(dropped & each for each in deal.drops[:-1])]
    pairs = zip(deal.drops, once_more, strict=True)
    return replace(
        deal,
        free=deal.free | (dropped - skipped),
        leases=_with(deal.leases, peer, lease - done - dropped),
        drops=tuple((old | new) - done - skipped for old, new in pairs),
        skipped=Intervals((deal.skipped | skipped).bounds[-2 * MAX_SKIPPED_PIECES :]),
        skipped_count=deal.skipped_count + skipped.size,
    )


def _needs(deal: Deal, reports: Mapping[str, LeaseReport]) -> dict[str, int]:
    needs = {peer: each.wanted - deal.lease_of(peer).size for peer, each in reports.items()}
    return {peer: need for peer, need in needs.items() if need > 0}


def _topped_up(deal: Deal, reports: Mapping[str, LeaseReport], counted: Collection[str]) -> Deal:
    needs, left = _needs(deal, reports), deal.free.size
    is_short, weights = sum(needs.values()) > left, sum(reports[each].weight for each in needs)
    # Dropped positions are dealt first, and so to another peer if there is one.
    dropping = {
        p for p, each in reports.items() if each.dropped or (each.used and p not in counted)
    }
    for peer in sorted(needs, key=lambda each: (each in dropping, -reports[each].weight)):
        share = -(-left * reports[peer].weight // weights) if is_short else left
        granted = _first_free(deal, min(needs[peer], share), reports[peer].granule)
        deal = _with_lease(deal, peer, deal.lease_of(peer) | granted)
    return deal


def _first_free(deal: Deal, count: int, granule: int) -> Intervals:
    if not (first := deal.free.first(count)):
        return first
    padding = -(first.end % deal.schedule.epoch_size) % granule
    end = min(first.end + padding, deal.schedule.rest_of_epoch(first.end - 1).end)
    return deal.free & Intervals.span(0, end)


def _with_lease(deal: Deal, peer: str, lease: Intervals) -> Deal:
    free = (deal.free | deal.lease_of(peer)) - lease
    return replace(deal, free=free, leases=_with(deal.leases, peer, lease))


def _with(leases: Mapping[str, Intervals], peer: str, lease: Intervals) -> dict[str, Intervals]:
    return {holder: each for holder, each in {**leases, peer: lease}.items() if each}
