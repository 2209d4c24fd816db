"""Measures this peer's rate, and decides when the others should hear of its samples."""

import math

from peergrad.optim._progress._status import Pace
from peergrad.optim._progress._view import RunView
from peergrad.utils import Clock, PerformanceEMA

# Traffic follows the steps, however small the batches are.
MAX_REPORTS_PER_STEP = 4
# Among many peers, each counts for little and their errors cancel, so they share these reports.
SWARM_REPORTS_PER_STEP = 32
# The others forecast from our rate, so they hear early if it is off by more than this part.
RATE_TOLERANCE = 0.2


class ReportThrottle:
    """It belongs to the thread that takes the batches, though any thread may ask for a `pace`."""

    def __init__(self, clock: Clock, *, is_helper: bool = False) -> None:
        self._clock = clock
        self._is_helper = is_helper
        self._speed = PerformanceEMA(clock=clock)
        self._first_rate = self._reported_rate = 0.0
        self._batch_size = self._reported_samples = self._next_report_at = 0

    @property
    def batch_size(self) -> int:
        """This is the latest batch's, or 0 before the first."""
        return self._batch_size

    def count(self, samples: int) -> None:
        """Notes the end of a batch. With no samples, it leaves the time since the last one out."""
        if not samples:
            self._speed.reset_timer()
            return
        rate = self._speed.update(samples)
        if not self._batch_size:  # Its time is mostly warming up, so the next one starts afresh.
            self._first_rate, self._speed = rate, PerformanceEMA(clock=self._clock)
            self._next_report_at = 0
        self._batch_size = samples

    def is_report_due(self, samples: int) -> bool:
        if samples >= self._next_report_at:
            return True
        has_drifted = not math.isclose(self.rate, self._reported_rate, rel_tol=RATE_TOLERANCE)
        # At ever longer intervals, so that a rate that never settles costs little.
        return has_drifted and samples >= 2 * self._reported_samples

    def plan_next_report(self, samples: int, target_samples: int, others: RunView) -> None:
        """Call it with each report."""
        ours = target_samples * others.part_of(self.rate)
        self._reported_samples, self._reported_rate = samples, self.rate
        reports = SWARM_REPORTS_PER_STEP // (1 + len(others.compatible))
        reports = min(max(reports, 1), MAX_REPORTS_PER_STEP)
        self._next_report_at = samples + max(math.ceil(ours / reports), 1)

    def pace(
        self,
        *,
        toward: int,
        samples: int,
        target_samples: int,
        batches: int = 0,
        offered: int = 0,
        is_idle: bool = False,
    ) -> Pace:
        return Pace(
            toward=toward,
            samples=samples,
            batches=batches,
            offered_samples=offered,
            next_report_at=self._next_report_at,
            batch_size=self._batch_size,
            samples_per_second=self.rate,
            target_samples=target_samples,
            is_helper=self._is_helper,
            is_idle=is_idle,
        )

    @property
    def rate(self) -> float:
        return self._speed.samples_per_second or self._first_rate
