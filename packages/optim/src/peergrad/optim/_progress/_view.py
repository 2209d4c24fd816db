"""Holds the other peers' latest reports as of one moment, and what follows from them."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from peergrad.optim._progress._fork_choice import ForkChoice
from peergrad.optim._progress._phases import Phase
from peergrad.optim._progress._status import Report
from peergrad.optim._runner._rounds import Counts
from peergrad.optim._state._history import History
from peergrad.p2p import PeerId


@dataclass(frozen=True, kw_only=True, eq=False)
class RunView:
    """It never changes, so any thread may read it. Each index is built when it is first needed."""

    config_digest: bytes
    """This is ours."""
    reports: Mapping[PeerId, Report] = field(default_factory=dict)
    ignored: Collection[PeerId] = ()
    """These have failed to send their state, so their histories do not compete."""

    @cached_property
    def compatible(self) -> dict[PeerId, Report]:
        """These peers train our model with our strategy."""
        ours, reports = self.config_digest, self.reports.items()
        return {peer: each for peer, each in reports if each.status.config_digest == ours}

    @cached_property
    def incompatible(self) -> dict[bytes, list[PeerId]]:
        """These settled peers train something else under our `run_id`, by their config's digest."""
        groups = defaultdict(list)
        for peer, report in self.reports.items():
            if report.phase.is_settled and peer not in self.compatible:
                groups[report.status.config_digest].append(peer)
        return dict(groups)

    @cached_property
    def forks(self) -> ForkChoice:
        settled = ((peer, each) for peer, each in self.compatible.items() if each.phase.is_settled)
        return ForkChoice({peer: report for peer, report in settled if peer not in self.ignored})

    @cached_property
    def samples_per_second(self) -> float:
        return sum(each.pace.samples_per_second for each in self.compatible.values())

    def part_of(self, rate: float) -> float:
        """Says how much of a step falls to a peer of this rate. Unknown rates count as equal."""
        if rate and self.samples_per_second:
            return rate / (rate + self.samples_per_second)
        reports = self.compatible.values()
        idle = sum(each.pace.is_helper or each.phase is Phase.WATCHING for each in reports)
        return 1 / (1 + len(reports) - idle)

    def callers(self, head: History) -> list[Report]:
        """Returns the peers that have samples ready for the round after `head`, or need it."""
        calling = self._calling.get(head, ())
        return [each for each in calling if each.status.ready_samples or each.status.needs_round]

    def is_under_way(self, head: History) -> bool:
        """Tells whether the step after `head` has begun, so that nobody can join it any more."""
        return any(map(is_in_step, self._calling.get(head, ())))

    def forecast(self, head: History, toward: int, now: float) -> list[Counts]:
        """Estimates what each other trainer would bring to a step if it were called now."""
        return [
            each.counts_at(now)
            for each in self.compatible.values()
            if each.pace.toward == toward and not each.pace.is_helper
            if each.phase.is_settled and each.is_near(head)
            if each.pace.batches or not each.pace.is_idle
        ]

    @cached_property
    def _calling(self) -> dict[History, list[Report]]:
        calling = defaultdict(list)
        for report in self.compatible.values():
            if report.phase.has_called_step:
                calling[report.history].append(report)
        return dict(calling)


def is_in_step(report: Report) -> bool:
    """Tells whether the peer is in a collective, or between two of one step."""
    return report.phase is Phase.AVERAGING or bool(report.status.follows)
