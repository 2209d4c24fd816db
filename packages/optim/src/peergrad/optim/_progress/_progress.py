"""What the others' latest reports mean for this peer. No I/O, and safe to read from any thread."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from peergrad.optim._progress._fork_choice import ForkChoice
from peergrad.optim._progress._report import MIN_PATIENCE_SECONDS, Report
from peergrad.optim._state._history import History
from peergrad.optim._strategy._trigger import Counts
from peergrad.optim._wire_pb2 import Status
from peergrad.p2p import PeerId


class Call(NamedTuple):
    """Our call for the step after `head`."""

    head: History
    at: float
    grace: float
    """The seconds that any peer may need to prepare its tensors."""
    replay: float
    """And those for the download of a round."""
    sketch_id: str


@dataclass(frozen=True, kw_only=True)
class Progress:
    kind: bytes
    reports: Mapping[PeerId, Report] = field(default_factory=dict)
    ignored: Collection[PeerId] = ()
    """They have failed to send their state, so their histories do not compete."""

    @cached_property
    def allies(self) -> dict[PeerId, Report]:
        """The peers of our kind."""
        return {peer: each for peer, each in self.reports.items() if each.status.kind == self.kind}

    @cached_property
    def strangers(self) -> dict[bytes, list[PeerId]]:
        """The peers that train something else under our `run_id`, by kind."""
        kinds = defaultdict(list)
        for peer, report in self.reports.items():
            if report.is_settled and peer not in self.allies:
                kinds[report.status.kind].append(peer)
        return dict(kinds)

    @cached_property
    def forks(self) -> ForkChoice:
        heeded = ((peer, each) for peer, each in self.allies.items() if peer not in self.ignored)
        return ForkChoice({peer: report for peer, report in heeded if report.is_settled})

    @cached_property
    def samples_per_second(self) -> float:
        return sum(each.status.pace.samples_per_second for each in self.allies.values())

    def part_of(self, rate: float) -> float:
        """How much of a step falls to a peer of this rate. Until rates are known, all are equal."""
        if rate and self.samples_per_second:
            return rate / (rate + self.samples_per_second)
        statuses = (each.status for each in self.allies.values())
        idle = sum(each.pace.is_helper or each.phase == Status.WATCHING for each in statuses)
        return 1 / (1 + len(self.allies) - idle)

    def callers(self, head: History) -> dict[PeerId, Report]:
        """The peers that have samples ready for the step after `head`."""
        ready = ((peer, each) for peer, each in self.allies.items() if each.status.ready_samples)
        return {peer: report for peer, report in ready if report.history == head}

    def sketchers(self, head: History) -> list[PeerId]:
        """The peers that are between the two exchanges of the step after `head`."""
        sketching = ((peer, each) for peer, each in self.allies.items() if each.status.sketch_id)
        return [peer for peer, report in sketching if report.is_ready_after(head)]

    def forecast(self, head: History, toward: int, now: float) -> list[Counts]:
        """What each other trainer would bring to a step if it were called now."""
        return [
            each.counts_at(now)
            for each in self.allies.values()
            if each.status.pace.toward == toward and not each.status.pace.is_helper
            if each.is_settled and each.is_near(head)
        ]

    def awaited(self, peers: Iterable[PeerId], call: Call, now: float) -> dict[PeerId, float]:
        """Which of `peers` a step should wait for, and for how much longer."""
        waits = {}
        for peer in peers:
            if (report := self.reports.get(peer)) is None:
                waits[peer] = call.at + MIN_PATIENCE_SECONDS - now
            elif peer not in self.allies:
                continue
            elif not report.can_make_step_after(call.head):
                # It would never catch up with steps that come faster than it can ask for them.
                if report.is_replaying and report.history.step < call.head.step:
                    waits[peer] = report.since + MIN_PATIENCE_SECONDS - now
            elif not report.is_ready_after(call.head):
                grace = call.grace + (call.replay if report.is_replaying else 0)
                waits[peer] = max(call.at, report.since) + report.patience + grace - now
            elif call.sketch_id not in ("", report.status.sketch_id):
                # Its news may be on the way, or it may have given our sketch up.
                waits[peer] = call.at + MIN_PATIENCE_SECONDS - now
            else:
                # It may be in a long round without us. To go on without it would fork the run.
                waits[peer] = MIN_PATIENCE_SECONDS + call.grace
        return {peer: seconds for peer, seconds in waits.items() if seconds > 0}
