"""This peer's bandwidth, measured from the rounds that it takes part in.

Only the opening of each upload counts. After it, a stream moves at the pace of the slowest member,
which says nothing about the others' links.
"""

from collections.abc import Sequence

# Above about 500 Mbit/s it is the processor that gets measured, and every peer counts the same.
MAX_BYTES_A_SECOND = 2.0**26
MIN_SAMPLE_BYTES = 2**16
MIN_SAMPLE_SECONDS = 0.01
# An estimate rises at once and sinks slowly, since a busy moment looks just like a slow link.
SINK_FACTOR = 0.7
# A direction that a round did not use gets the benefit of the doubt, or a peer that once lost its
# share could never show that its link has recovered.
RECOVERY_FACTOR = 1.1


def opening_rate(opening_bytes: int, timed_bytes: int, seconds: float) -> float:
    """Bytes a second, or 0 if too little of the opening arrived while we were timing it."""
    if timed_bytes < max(MIN_SAMPLE_BYTES, opening_bytes // 3):
        return 0
    return min(timed_bytes / max(seconds, MIN_SAMPLE_SECONDS), MAX_BYTES_A_SECOND)


class Bandwidth:
    def __init__(self) -> None:
        self._up: float | None = None
        self._down: float | None = None

    @property
    def estimate(self) -> float | None:
        return min(filter(None, [self._up, self._down]), default=None)

    def update(self, *, up: Sequence[float], down: Sequence[float]) -> None:
        """Takes the opening rate of each upload from us, and of each to us."""
        self._up, self._down = _updated(self._up, up), _updated(self._down, down)


def _updated(estimate: float | None, rates: Sequence[float]) -> float | None:
    if rates and all(rates):
        return min(max(sum(rates), SINK_FACTOR * (estimate or 0)), MAX_BYTES_A_SECOND)
    return estimate and min(RECOVERY_FACTOR * estimate, MAX_BYTES_A_SECOND)
