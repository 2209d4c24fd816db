"""Keeps a smoothed measure of samples a second."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from peergrad.utils._arguments import require_number
from peergrad.utils._runtime import Clock


class PerformanceEMA:
    """Keeps a bias-corrected exponential moving average of throughput. One thread may update it.

    It smooths seconds a sample and reports the inverse, since averaging rates would let one
    nearly instant batch swamp the rest. `alpha` is the weight of the newest update.
    """

    def __init__(self, *, alpha: float = 0.1, clock: Clock = time.monotonic) -> None:
        self._alpha = require_number("alpha", alpha, maximum=1)
        self._clock = clock
        self._seconds_per_sample = 0.0
        self._total_weight = 0.0
        self._timer_started_at = clock()
        self._pauses = 0
        self._paused_at = 0.0

    @property
    def samples_per_second(self) -> float:
        """This is the current estimate, or 0 until some time has been measured."""
        return self._total_weight / self._seconds_per_sample if self._seconds_per_sample else 0.0

    def update(self, samples: float, *, interval: float | None = None) -> float:
        """Records `samples` done in `interval` seconds, and returns the new estimate.

        By default the interval is the unpaused time since the last update or timer reset.
        """
        samples = require_number("samples", samples)
        if interval is None:
            interval = self._now() - self._timer_started_at
        else:
            interval = require_number("interval", interval, allow_zero=True)
        self.reset_timer()
        self._seconds_per_sample += self._alpha * (interval / samples - self._seconds_per_sample)
        self._total_weight += self._alpha * (1 - self._total_weight)
        return self.samples_per_second

    def reset_timer(self) -> None:
        """Starts the next update's interval now."""
        self._timer_started_at = self._now()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Leaves the time inside the block out of the next interval. Pauses may nest."""
        self._paused_at = self._now()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._timer_started_at += self._clock() - self._paused_at

    def _now(self) -> float:
        return self._paused_at if self._pauses else self._clock()
