"""This peer's bandwidth is measured in the rounds that it takes part in.

Only the start of each upload counts. After it, a stream moves at the pace of the slowest member,
which says only that the others' links are at least as fast.

One fast link among slow ones never shows that way, since each slow peer divides its rate among all.
So now and then a round *probes* one member: the others begin by sending only to it. What that finds
stands until its next probe, since in other rounds it gets only as much as the slow ones send.
"""

from collections.abc import Sequence

# Above about 500 Mbit/s it is the processor that gets measured, and every peer counts the same.
MAX_BYTES_PER_SECOND = 2.0**26
MIN_SAMPLE_BYTES = 2**16
MIN_SAMPLE_SECONDS = 0.01
# An estimate rises at once and decays slowly, since a busy moment looks just like a slow link.
DECAY_FACTOR = 0.7
# A direction that a round did not use gets the benefit of the doubt, or a peer that once lost its
# share could never show that its link has recovered.
RECOVERY_FACTOR = 1.1
# One member may have sent a new stream's initial window before our own all-reduce began.
EARLY_BYTES = 2**18
# A probe makes a round a few hundredths longer.
ROUNDS_PER_PROBE = 500
MAX_PROBE_SECONDS = 5.0
# From here on, no probe could find a link twice as fast.
MAX_PROBED_BYTES_PER_SECOND = MAX_BYTES_PER_SECOND / 2
# Rounds that differ by this factor from what a probe found may mean that the link has changed.
DOUBT_FACTOR = 0.6
ROUNDS_PER_PROBE_IN_DOUBT = 5


def initial_rate(initial_bytes: int, timed_bytes: int, seconds: float) -> float:
    """Returns bytes a second, or 0 if too little of an upload's start came while we timed it."""
    if timed_bytes < max(MIN_SAMPLE_BYTES, initial_bytes // 3):
        return 0
    return min(timed_bytes / max(seconds, MIN_SAMPLE_SECONDS), MAX_BYTES_PER_SECOND)


def sustained_rate(moved_bytes: int, others: int, seconds: float) -> float:
    """Returns the bytes a second that a whole round has shown the link to carry, at the least."""
    return max(moved_bytes - others * EARLY_BYTES, 0) / max(seconds, MIN_SAMPLE_SECONDS)


class BandwidthEstimator:
    """Estimates the lower of our two directions, in bytes a second."""

    def __init__(self) -> None:
        self._up: float | None = None
        self._down: float | None = None
        self._probed_rate = 0.0
        self._rounds_since_probe = ROUNDS_PER_PROBE

    @property
    def estimate(self) -> float | None:
        has_outgrown_probe = DOUBT_FACTOR * (self._recent or 0) >= self._probed_rate
        return self._recent if has_outgrown_probe else self._probed_rate

    @property
    def wants_probe(self) -> bool:
        if not self._recent or self._recent >= MAX_PROBED_BYTES_PER_SECOND:
            return False
        lower, higher = sorted([self._recent, self._probed_rate])
        is_in_doubt = lower < DOUBT_FACTOR * higher
        due = ROUNDS_PER_PROBE_IN_DOUBT if is_in_doubt else ROUNDS_PER_PROBE
        return self._rounds_since_probe >= due

    def note_probe(self) -> None:
        """Call it after the `update` of a round that has probed us."""
        self._probed_rate, self._rounds_since_probe = self._recent or 0, 0

    def probe_seconds(self, initial_bytes: int) -> float:
        """Says for how long to make way for a probe, in which we send those bytes."""
        return min(initial_bytes / self.estimate, MAX_PROBE_SECONDS) if self.estimate else 0

    @property
    def _recent(self) -> float | None:
        return min(filter(None, [self._up, self._down]), default=None)

    def update(self, *, up: Sequence[float], down: Sequence[float], floor: float = 0) -> None:
        """Takes the initial rate of each upload from us, and of each to us.

        Those are timed briefly, so a busy processor can make them look slower than the `floor`,
        which the link is known to carry both ways.
        """
        self._rounds_since_probe += 1
        self._up, self._down = _updated(self._up, up, floor), _updated(self._down, down, floor)


def _updated(estimate: float | None, rates: Sequence[float], floor: float) -> float | None:
    if rates and all(rates):
        return min(max(sum(rates), floor, DECAY_FACTOR * (estimate or 0)), MAX_BYTES_PER_SECOND)
    return estimate and min(max(RECOVERY_FACTOR * estimate, floor), MAX_BYTES_PER_SECOND)
