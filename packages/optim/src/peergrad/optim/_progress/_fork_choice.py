"""Decides which history wins when peers differ. It does no I/O, and any thread may ask.

A finished history beats an unfinished one, unless that has been taken further from an end. After
that, the most samples win. Under local steps, work that no round has counted yet
matters too, or one peer that finished a round alone would overrule many that had nearly finished
theirs. So a peer whose side has done more work keeps its history, and tells the others which one it
has outworked. The holders of that one then give it up.

They act only on such a claim, and never on the figures alone. A claim names one history, and comes
only from a peer that has just taken a batch or is waiting for its round. So a peer that pauses with
much work in hand can undo at most the round that it saw. The claim stands for as long as that peer
keeps its own history, since the others may take long to load it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import NamedTuple

from peergrad.optim._progress._status import Pace, Report, Status
from peergrad.optim._state._history import History
from peergrad.p2p import PeerId


class Standing(NamedTuple):
    """This is our side in a comparison of histories."""

    status: Status
    local_pace: Pace | None
    """It is our pace as of our latest batch, if work that no round has counted matters."""

    @property
    def head(self) -> History:
        return self.status.history


def fork_choice_key(history: History, holders: Collection[Status]) -> tuple[float, ...]:
    """The greatest wins: the most progress, then the most holders, then the lowest hash.

    Among histories with no samples, one from a checkpoint wins, and then the earliest peer's.
    """
    precedence: tuple[float, float] = (max(len(holders), 1), 0)
    if not history.samples:
        first_ticket = min((each.ticket for each in holders), default=math.inf)
        precedence = any(each.is_restored for each in holders), -first_ticket
    return *history.progress, *precedence, -int.from_bytes(history.digest)


class ForkChoice:
    """It compares the histories that the other peers serve with each other, and with ours."""

    def __init__(self, served: Mapping[PeerId, Report]) -> None:
        """`served` has the other peers whose histories compete."""
        holders: dict[History, dict[PeerId, Report]] = defaultdict(dict)
        for peer, report in served.items():
            holders[report.history][peer] = report
        self._holders = dict(holders)

    @cached_property
    def best(self) -> History | None:
        """This history wins among the others'."""
        return max(self._holders, key=self._precedence, default=None)

    def holders_of(self, history: History) -> list[PeerId]:
        return list(self._holders.get(history, ()))

    def wins_over(self, history: History, ours: Standing, now: float) -> bool:
        """Tells whether we should give our history up for `history`."""
        return (
            history != ours.head
            and self._precedence(history) > self._precedence(ours.head, ours.status)
            and not self._has_done_more(ours, history, now)
        )

    def outworked_by(self, ours: Standing, now: float) -> History | None:
        """Returns the history with the most samples, if our side has done more work even so."""
        rival = max(self._holders, key=self._key, default=ours.head)
        if rival == ours.head or self._key(rival) < self._key(ours.head, ours.status):
            return None
        return rival if self._has_done_more(ours, rival, now) else None

    def _has_done_more(self, ours: Standing, rival: History, now: float) -> bool:
        """Rivals get credit for the batch that they are on, so that of level sides one yields."""
        head, pace = ours.head, ours.local_pace
        is_restored = any(each.status.is_restored for each in self._reports_of(rival))
        if pace is None or (not head.samples and (is_restored or not rival.samples)):
            return False
        if rival.stage != head.stage or head.is_final:
            return False
        our_work = self._work(head, lambda report: report.samples_at(now))
        our_work += _uncounted(head, pace, pace.samples)
        return all(
            our_work > self._work(each, lambda report: report.counts_at(now).samples)
            for each in {rival, *self._holders} - {head}
        )

    def _is_outworked(self, history: History) -> bool:
        """Tells whether there is a claim against it that the reported figures still bear out."""

        def work(each: History) -> int:
            return self._work(each, lambda report: report.pace.samples)

        return any(
            work(other) > work(history)
            for other, holders in self._holders.items()
            if any(each.status.outworked == history.digest for each in holders.values())
        )

    def _work(self, history: History, samples_of: Callable[[Report], int]) -> int:
        reports = self._reports_of(history)
        uncounted = (_uncounted(history, each.pace, samples_of(each)) for each in reports)
        return history.samples + sum(uncounted)

    def _precedence(self, history: History, *more_holders: Status) -> tuple[float, ...]:
        return history.stage, not self._is_outworked(history), *self._key(history, *more_holders)

    def _key(self, history: History, *more_holders: Status) -> tuple[float, ...]:
        holders = [each.status for each in self._reports_of(history)]
        return fork_choice_key(history, [*holders, *more_holders])

    def _reports_of(self, history: History) -> Collection[Report]:
        return self._holders.get(history, {}).values()


def _uncounted(history: History, pace: Pace, samples: int) -> int:
    """Returns a holder's work beyond `history`, if it has `samples` toward `pace.toward`."""
    rounds_ahead = pace.toward - history.rounds
    return {1: samples, 2: pace.offered_samples + samples}.get(rounds_ahead, 0)
