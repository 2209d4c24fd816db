"""Which history wins when peers hold different ones. No I/O, and safe to read from any thread.

The history with the most samples wins. Under local steps, work that no round has counted yet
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

from peergrad.optim._progress._report import Report
from peergrad.optim._state._history import History
from peergrad.optim._wire_pb2 import Pace, Status
from peergrad.p2p import PeerId


class Standing(NamedTuple):
    """Our side in a comparison of histories."""

    head: History
    status: Status
    local_steps: Pace | None
    """Our pace as of our latest batch, if the strategy takes local steps."""


def rank(history: History, holders: Collection[Status]) -> tuple[float, ...]:
    """The greatest wins: the most samples, then the most holders, then the lowest hash.

    Among histories with no samples, one from a checkpoint wins, and then the earliest peer's.
    """
    precedence: tuple[float, float] = (max(len(holders), 1), 0)
    if not history.samples:
        first_ticket = min((each.ticket for each in holders), default=math.inf)
        precedence = any(each.is_restored for each in holders), -first_ticket
    return history.samples, *precedence, -int.from_bytes(history.digest)


class ForkChoice:
    def __init__(self, served: Mapping[PeerId, Report]) -> None:
        """`served` has the other peers whose histories compete."""
        holders: dict[History, dict[PeerId, Report]] = defaultdict(dict)
        for peer, report in served.items():
            holders[report.history][peer] = report
        self._holders = dict(holders)

    @cached_property
    def best(self) -> History | None:
        """The winning history among the others'."""
        return max(self._holders, key=self._precedence, default=None)

    def holders_of(self, history: History) -> list[PeerId]:
        return list(self._holders.get(history, ()))

    def wins_over(self, history: History, ours: Standing, now: float) -> bool:
        """Whether we should give our history up for `history`."""
        return (
            history != ours.head
            and self._precedence(history) > self._precedence(ours.head, ours.status)
            and not self._has_done_more(ours, history, now)
        )

    def outworked_by(self, ours: Standing, now: float) -> History | None:
        """The history that has the most samples, if our side has done more work all the same."""
        rival = max(self._holders, key=self._rank, default=ours.head)
        if rival == ours.head or self._rank(rival) < self._rank(ours.head, ours.status):
            return None
        return rival if self._has_done_more(ours, rival, now) else None

    def _has_done_more(self, ours: Standing, rival: History, now: float) -> bool:
        """Rivals get credit for the batch that they are on, so that of level sides one yields."""
        head, pace = ours.head, ours.local_steps
        is_restored = any(each.status.is_restored for each in self._reports_of(rival))
        if pace is None or (not head.samples and (is_restored or not rival.samples)):
            return False
        our_work = self._work(head, lambda report: report.samples_at(now))
        our_work += _uncounted(head, pace, pace.samples)
        return all(
            our_work > self._work(each, lambda report: report.counts_at(now).samples)
            for each in {rival, *self._holders} - {head}
        )

    def _is_outworked(self, history: History) -> bool:
        """Whether there is a claim against it that the reported figures still bear out."""

        def work(each: History) -> int:
            return self._work(each, lambda report: report.status.pace.samples)

        return any(
            work(other) > work(history)
            for other, holders in self._holders.items()
            if any(each.status.outworked == history.digest for each in holders.values())
        )

    def _work(self, history: History, samples_of: Callable[[Report], int]) -> int:
        reports = self._reports_of(history)
        uncounted = (_uncounted(history, each.status.pace, samples_of(each)) for each in reports)
        return history.samples + sum(uncounted)

    def _precedence(self, history: History, *more_holders: Status) -> tuple[float, ...]:
        return not self._is_outworked(history), *self._rank(history, *more_holders)

    def _rank(self, history: History, *more_holders: Status) -> tuple[float, ...]:
        return rank(history, [*(each.status for each in self._reports_of(history)), *more_holders])

    def _reports_of(self, history: History) -> Collection[Report]:
        return self._holders.get(history, {}).values()


def _uncounted(history: History, pace: Pace, samples: int) -> int:
    """A holder's work beyond `history`, if it has `samples` toward `pace.toward`."""
    rounds_ahead = pace.toward - history.step
    return {1: samples, 2: pace.offered_samples + samples}.get(rounds_ahead, 0)
