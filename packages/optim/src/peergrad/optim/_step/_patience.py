"""Says how long a peer may keep others waiting before it is taken to have paused."""

import math
from collections.abc import Collection

from peergrad.optim._progress._phases import Phase
from peergrad.optim._progress._status import Report
from peergrad.optim._progress._view import RunView
from peergrad.optim._state._history import History
from peergrad.optim._step._limits import StepLimits


def patience_for(report: Report, limits: StepLimits) -> float:
    """Returns the seconds that a step waits for this peer."""
    pace = report.pace
    rate = pace.samples_per_second
    seconds = limits.patience_batches * pace.batch_size / rate if rate else 0.0
    is_starting = not (rate or pace.is_helper or report.history.step)
    if is_starting or report.phase is Phase.REPLAYING:
        seconds += limits.joining_patience_seconds
    return min(max(seconds, limits.min_patience_seconds), limits.max_patience_seconds)


def working_until(
    view: RunView, lease_holders: Collection[str], head: History, limits: StepLimits
) -> float:
    """Returns until when we can count on a holder of a lease to call the round after `head`."""
    until = -math.inf
    for peer, report in view.compatible.items():
        if str(peer) in lease_holders and not report.has_run_out(head):
            until = max(until, next_report_by(report, limits))
    return until


def next_report_by(report: Report, limits: StepLimits) -> float:
    """Returns when a peer that takes batches has paused, unless it reports again."""
    pace, rate = report.pace, report.pace.samples_per_second
    to_next_report = max(pace.next_report_at - pace.samples, 0) / rate if rate else 0
    seconds = to_next_report * limits.patience_batches + patience_for(report, limits)
    return max(report.paced_at, report.since) + seconds
