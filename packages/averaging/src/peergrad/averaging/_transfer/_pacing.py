"""These classes say how much to request and when, and how fast a donor answers. They do no I/O."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from peergrad.averaging._transfer._limits import TransferLimits
from peergrad.utils import ChangeNotifier, Clock


class RequestWindow:
    """A donor may owe as much as it has sent lately. That keeps its link full, and no fuller."""

    def __init__(
        self, limits: TransferLimits, clock: Clock, *, round_trip: float, background: bool
    ) -> None:
        self._clock = clock
        self._min_bytes = limits.background_min_owed_bytes if background else limits.min_owed_bytes
        self._max_bytes = limits.max_owed_bytes
        self._slack = limits.background_slack_seconds if background else limits.slack_seconds
        self._round_trip = min(round_trip, limits.max_round_trip_seconds)
        self._arrivals: deque[tuple[float, int]] = deque()
        self._recent_bytes = 0
        self._owed_bytes = 0

    @property
    def seconds(self) -> float:
        """A healthy donor takes about this long to send all that it owes."""
        return 2 * self._round_trip + self._slack

    def has_room(self) -> bool:
        horizon = self._clock() - self.seconds
        while self._arrivals and self._arrivals[0][0] < horizon:
            self._recent_bytes -= self._arrivals.popleft()[1]
        return self._owed_bytes <= min(max(self._recent_bytes, self._min_bytes), self._max_bytes)

    def requested(self, size: int) -> None:
        self._owed_bytes += size

    def began_to_arrive(self, requested_at: float) -> None:
        self._round_trip = min(self._round_trip, self._clock() - requested_at)

    def arrived(self, size: int) -> None:
        assert size <= self._owed_bytes
        self._owed_bytes -= size
        self._recent_bytes += size
        self._arrivals.append((self._clock(), size))


class DonorSpeed:
    """Measures how fast a donor sends, over the seconds in which it had something to send."""

    def __init__(self, limits: TransferLimits) -> None:
        self._limits = limits
        self._recent: deque[int] = deque(maxlen=limits.speed_seconds)
        self._bytes = self._seconds = 0

    @property
    def recent_bytes(self) -> int:
        return sum(self._recent)

    @property
    def is_too_slow(self) -> bool:
        """All its time counts, so that a slow spell on our own link costs no good donor."""
        least = self._limits.min_donor_bytes_per_second * self._seconds
        return self._is_known and self._bytes < least

    def note_second(self, size: int) -> None:
        self._recent.append(size)
        self._bytes += size
        self._seconds += 1

    def lags_behind(self, other: "DonorSpeed") -> bool:
        return self._is_known and self._limits.lag_factor * self.recent_bytes < other.recent_bytes

    @property
    def _is_known(self) -> bool:
        return self._seconds >= self._limits.speed_seconds


class DownloadPriority:
    """Holds background downloads back for as long as any other is moving data."""

    def __init__(self) -> None:
        self._foreground_fetchers = 0
        self._changes = ChangeNotifier()

    @property
    def is_foreground_active(self) -> bool:
        return self._foreground_fetchers > 0

    @contextmanager
    def foreground(self) -> Iterator[None]:
        self._foreground_fetchers += 1
        try:
            yield
        finally:
            self._foreground_fetchers -= 1
            self._changes.notify()

    async def wait_for_foreground_to_end(self) -> None:
        await self._changes.wait_until(lambda: not self.is_foreground_active)
