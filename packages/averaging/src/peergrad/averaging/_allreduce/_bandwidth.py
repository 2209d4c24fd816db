"""This peer's bandwidth, measured from the rounds that it takes part in.

Only the opening of each upload counts. After it, a stream moves at the pace of the slowest member,
which says only that the others' links are at least as fast.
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
# What one member may have sent before our own exchange began: a new stream's window.
HEAD_START_BYTES = 2**18


def opening_rate(opening_bytes: int, timed_bytes: int, seconds: float) -> float:
    """Bytes a second, or 0 if too little of the opening arrived while we were timing it."""
    if timed_bytes < max(MIN_SAMPLE_BYTES, opening_bytes // 3):
        return 0
    return min(timed_bytes / max(seconds, MIN_SAMPLE_SECONDS), MAX_BYTES_A_SECOND)


def sustained_rate(moved_bytes: int, others: int, seconds: float) -> float:
    """Bytes a second that a whole round has shown the link to carry, at the least."""
    return max(moved_bytes - others * HEAD_START_BYTES, 0) / max(seconds, MIN_SAMPLE_SECONDS)


class Bandwidth:
    def __init__(self) -> None:
        self._up: float | None = None
        self._down: float | None = None

    @property
    def estimate(self) -> float | None:
        return min(filter(None, [self._up, self._down]), default=None)

    def update(self, *, up: Sequence[float], down: Sequence[float], floor: float = 0) -> None:
        """Takes the opening rate of each upload from us, and of each to us.

        Openings are short, so a busy processor can make them look slower than the `floor`, which
        the link is known to carry both ways.
        """
        self._up, self._down = _updated(self._up, up, floor), _updated(self._down, down, floor)


def _updated(estimate: float | None, rates: Sequence[float], floor: float) -> float | None:
    if rates and all(rates):
        return min(max(sum(rates), floor, SINK_FACTOR * (estimate or 0)), MAX_BYTES_A_SECOND)
    return estimate and min(max(RECOVERY_FACTOR * estimate, floor), MAX_BYTES_A_SECOND)
