"""What the others' latest reports mean for this peer. No I/O, and safe to read from any thread."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from peergrad.optim._history import History, rank
from peergrad.optim._wire_pb2 import Status
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError

# Traffic follows the steps, however small the batches are.
REPORTS_A_STEP = 4
# A step waits for a peer for a few of its batches, within these bounds.
PATIENCE_BATCHES = 3
MIN_PATIENCE_SECONDS = 5.0
MAX_PATIENCE_SECONDS = 600.0
# And this much more for a peer that is loading the state, or has yet to finish its first batch.
JOINING_PATIENCE_SECONDS = 30.0


@dataclass(frozen=True)
class Report:
    status: Status
    history: History
    received_at: float

    @classmethod
    def of(cls, status: Status, received_at: float) -> "Report":
        if not 0 <= status.samples_per_second < math.inf:
            raise ProtocolError(f"a peer reports a rate of {status.samples_per_second}")
        return cls(status, History.from_wire(status.history), received_at)

    @property
    def is_settled(self) -> bool:
        """Whether the peer stands by its history."""
        return self.status.phase in (Status.ACCUMULATING, Status.READY)

    def is_finishing_step_before(self, history: History) -> bool:
        return self.status.phase == Status.READY and self.history.step + 1 == history.step


@dataclass(frozen=True)
class Progress:
    reports: Mapping[PeerId, Report]

    def holders_of(self, history: History) -> list[PeerId]:
        settled = ((peer, each) for peer, each in self.reports.items() if each.is_settled)
        return [peer for peer, report in settled if report.history == history]

    def wins_over(self, history: History, ours: History) -> bool:
        """Whether `history` wins over ours."""
        theirs = rank(history, max(len(self.holders_of(history)), 1))
        return history != ours and theirs > rank(ours, len(self.holders_of(ours)) + 1)

    def best(self) -> History | None:
        """The winning history among the others'."""
        holders = Counter(each.history for each in self.reports.values() if each.is_settled)
        return max(holders, key=lambda history: rank(history, holders[history]), default=None)

    def better_than(self, ours: History) -> History | None:
        best = self.best()
        return best if best is not None and self.wins_over(best, ours) else None

    def step_is_called(self, ours: History) -> bool:
        reports = self.reports.values()
        return any(each.history == ours and each.status.phase == Status.READY for each in reports)

    def forecast(self, ours: History, now: float) -> int:
        """The samples that the others would bring if the step were called now."""
        samples = 0
        for report in self.reports.values():
            if report.history == ours and report.is_settled:
                samples += _forecast(report, now)
            elif report.is_finishing_step_before(ours):
                samples += report.status.batch_size
        return samples

    def report_stride(self, target_samples: int, our_rate: float) -> int:
        """How many samples we take between two reports."""
        rate = our_rate + sum(report.status.samples_per_second for report in self.reports.values())
        return math.ceil(target_samples * (our_rate / rate if rate else 0) / REPORTS_A_STEP)

    def left_behind(self, ours: History) -> list[PeerId]:
        """The peers that cannot be in our next step, and are not on their way to it."""
        return [
            peer
            for peer, report in self.reports.items()
            if report.is_settled
            and report.history != ours
            and not report.is_finishing_step_before(ours)
        ]

    def patience(self, ours: History) -> float:
        behind = self.left_behind(ours)
        waits = [_wait_for(each) for peer, each in self.reports.items() if peer not in behind]
        return min(max([MIN_PATIENCE_SECONDS, *waits]), MAX_PATIENCE_SECONDS)


def _forecast(report: Report, now: float) -> int:
    """What the peer would bring if the step were called now: it finishes its current batch."""
    status = report.status
    if not status.batch_size:
        return status.samples
    since = status.samples_per_second * (now - report.received_at)
    # Had it got any further, it would have reported. So a paused peer does not count for ever.
    unreported = max(status.next_report_at - status.samples - 1, 0)
    return (
        status.samples + (int(min(since, unreported)) // status.batch_size + 1) * status.batch_size
    )


def _wait_for(report: Report) -> float:
    status = report.status
    rate = status.samples_per_second
    batches = PATIENCE_BATCHES * status.batch_size / rate if rate else 0
    return batches if report.is_settled and rate else batches + JOINING_PATIENCE_SECONDS
