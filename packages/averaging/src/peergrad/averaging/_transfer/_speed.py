"""How fast a donor sends, over the seconds in which it had something to send."""

from collections import deque

RECENT_SECONDS = 10
LAG_FACTOR = 10
MIN_BYTES_PER_SECOND = 2**14


class Speed:
    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=RECENT_SECONDS)
        self._bytes = self._seconds = 0

    def note_second(self, size: int) -> None:
        self._recent.append(size)
        self._bytes += size
        self._seconds += 1

    @property
    def is_crawling(self) -> bool:
        """All its time counts, so that a bad patch on our own link costs no good donor."""
        is_known = self._seconds >= RECENT_SECONDS
        return is_known and self._bytes < MIN_BYTES_PER_SECOND * self._seconds

    def lags_behind(self, other: "Speed") -> bool:
        is_known = self._seconds >= RECENT_SECONDS
        return is_known and LAG_FACTOR * sum(self._recent) < sum(other._recent)
