"""How much may be requested, and when."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from peergrad.utils import Clock

# An answer that took longer than this says more about `provide` than about the path.
MAX_ROUND_TRIP_SECONDS = 1.0
# As large as a stream's window can grow, and as much again.
MAX_OWED_BYTES = 32 * 2**20


@dataclass(frozen=True, kw_only=True)
class Pace:
    min_owed_bytes: int
    """What a donor may owe before anything is known of its speed."""
    slack_seconds: float
    """What it may owe beyond two round trips' worth, to bridge the hiccups of either side."""


FOREGROUND = Pace(min_owed_bytes=2**18, slack_seconds=0.25)
BACKGROUND = Pace(min_owed_bytes=2**15, slack_seconds=0.03)


class Window:
    """A donor may owe as much as it has sent lately. That keeps its link full, and no fuller."""

    def __init__(self, pace: Pace, clock: Clock, *, round_trip: float) -> None:
        self._pace = pace
        self._clock = clock
        self._round_trip = min(round_trip, MAX_ROUND_TRIP_SECONDS)
        self._arrivals: deque[tuple[float, int]] = deque()
        self._recent_bytes = 0
        self._owed_bytes = 0

    @property
    def seconds(self) -> float:
        """About how long a healthy donor takes to send all that it owes."""
        return 2 * self._round_trip + self._pace.slack_seconds

    def has_room(self) -> bool:
        horizon = self._clock() - self.seconds
        while self._arrivals and self._arrivals[0][0] < horizon:
            self._recent_bytes -= self._arrivals.popleft()[1]
        limit = min(max(self._recent_bytes, self._pace.min_owed_bytes), MAX_OWED_BYTES)
        return self._owed_bytes <= limit

    def requested(self, size: int) -> None:
        self._owed_bytes += size

    def began_to_arrive(self, requested_at: float) -> None:
        self._round_trip = min(self._round_trip, self._clock() - requested_at)

    def arrived(self, size: int) -> None:
        self._owed_bytes -= size
        self._recent_bytes += size
        self._arrivals.append((self._clock(), size))


class RightOfWay:
    """Background downloads give way for as long as any other is moving data."""

    def __init__(self) -> None:
        self._holders = 0
        self._free = asyncio.Event()
        self._free.set()

    @property
    def is_taken(self) -> bool:
        return self._holders > 0

    @contextmanager
    def taken(self) -> Iterator[None]:
        self._holders += 1
        self._free.clear()
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._free.set()

    async def give_way(self) -> None:
        while self._holders:
            await self._free.wait()
