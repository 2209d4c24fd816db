"""Measures this peer's rate, and decides when the others should hear of its samples."""

import math

from peergrad.optim._wire_pb2 import Pace
from peergrad.utils import Clock, PerformanceEMA

# Traffic follows the steps, however small the batches are.
REPORTS_A_STEP = 4


class Pacer:
    def __init__(self, clock: Clock, *, is_helper: bool = False) -> None:
        self._speed = PerformanceEMA(clock=clock)
        self._is_helper = is_helper
        self._batch_size = self._next_report_at = 0

    def count(self, samples: int) -> None:
        """Notes the end of a batch. With no samples, it leaves the time since the last one out."""
        if not samples:
            self._speed.reset_timer()
            return
        self._speed.update(samples)
        if not self._batch_size:
            self._next_report_at = 0
        self._batch_size = samples

    def is_report_due(self, samples: int) -> bool:
        return samples >= self._next_report_at

    def plan_next_report(self, samples: int, target_samples: int, others_rate: float) -> None:
        rate = self._speed.samples_per_second
        share = rate / (rate + others_rate) if rate else 0
        self._next_report_at = samples + max(math.ceil(target_samples * share / REPORTS_A_STEP), 1)

    def pace(self, *, toward: int, samples: int, target_samples: int) -> Pace:
        return Pace(
            toward=toward,
            samples=samples,
            next_report_at=self._next_report_at,
            batch_size=self._batch_size,
            samples_per_second=self._speed.samples_per_second,
            target_samples=target_samples,
            is_helper=self._is_helper,
        )
