"""This module measures the samples per second that rounds have counted, waiting included."""

from collections import deque

WINDOW_SECONDS = 20.0


class ThroughputMeter:
    """Measures from one round to another, so steps that take minutes give a steady figure."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()

    def add(self, samples: int, now: float) -> None:
        self._marks.append((now, samples))
        while len(self._marks) > 2 and self._marks[1][0] <= now - WINDOW_SECONDS:
            self._marks.popleft()

    def rate(self, now: float) -> float | None:
        if len(self._marks) < 2:
            return None
        (began, _), *counted = self._marks
        # The second span takes over when a round is overdue, so that a stall shows.
        seconds = max(counted[-1][0] - began, now - counted[0][0])
        return sum(samples for _, samples in counted) / seconds if seconds else None
