"""The rounds that commit while a snapshot downloads. Replaying them brings it up to date."""

import asyncio
from typing import NoReturn

from peergrad.averaging import NoStateError
from peergrad.optim._local._updates import Round
from peergrad.optim._progress._tracker import RECHECK_SECONDS, Tracker
from peergrad.optim._recovery._donor import MAX_ROUNDS_A_REQUEST
from peergrad.optim._recovery._downloads import Downloads
from peergrad.optim._recovery._round_log import MIN_ROUNDS
from peergrad.optim._state._history import History
from peergrad.utils import Clock, NetworkError

# It is too long once it is past both.
MAX_ROUNDS = 16
MAX_BYTES = 2**30
ATTEMPTS = 3
# So many full requests in a row that leave us further behind show that the link is too slow.
MAX_SETBACKS = 3


class Backlog:
    def __init__(self, tracker: Tracker, downloads: Downloads, clock: Clock) -> None:
        self._tracker = tracker
        self._downloads = downloads
        self._clock = clock
        self._base: History | None = None
        self._began_at = 0.0
        self.rounds: list[Round] = []
        self.has_broken_off = False
        """Whether the run got so far ahead of us that the donors no longer had the next round."""

    def begin_at(self, base: History) -> None:
        self._base, self._began_at, self.rounds = base, self._clock(), []
        self._tracker.wake()

    async def collect(self) -> NoReturn:
        """Raises `NoStateError` if the rounds cannot be had, and `too_slow()` if they pile up."""
        lag = setbacks = 0
        while True:
            if not await self.fetch():
                await self._tracker.wait_for_news()
                continue
            lag, earlier_lag = self._lag, lag
            setbacks = setbacks + 1 if lag > earlier_lag > MAX_ROUNDS_A_REQUEST else 0
            nbytes = sum(each.nbytes for each in self.rounds)
            if setbacks == MAX_SETBACKS or (len(self.rounds) > MAX_ROUNDS and nbytes > MAX_BYTES):
                raise self.too_slow()

    async def fetch(self) -> bool:
        """Adds the next few rounds. It returns False if the run has no more."""
        attempts = 0
        while self._lag > 0:
            forks, tip = self._tracker.progress.forks, self._tip
            assert forks.best is not None
            assert tip is not None
            try:
                rounds = await self._downloads.rounds(forks.holders_of(forks.best), after=tip)
            except NoStateError:
                if (attempts := attempts + 1) == ATTEMPTS:
                    self.has_broken_off = self._lag > MIN_ROUNDS
                    raise
                await asyncio.sleep(RECHECK_SECONDS)
            else:
                if tip == self._tip:  # If not, the donors have moved on to another snapshot.
                    self.rounds += rounds
                    return True
        return False

    def too_slow(self) -> NetworkError:
        round_bytes, steps = self._downloads.round_bytes, max(len(self.rounds) + self._lag, 1)
        seconds_a_step = max(self._clock() - self._began_at, 1e-3) / steps
        megabits = round_bytes * 8 / 1e6 / seconds_a_step
        return NetworkError(
            f"this peer cannot catch up: the run commits {round_bytes:,} bytes every "
            f"{seconds_a_step:.2g} s, so joining it needs a download rate well over "
            f"{megabits:.3g} Mbit/s"
        )

    @property
    def _tip(self) -> History | None:
        return self.rounds[-1].history if self.rounds else self._base

    @property
    def _lag(self) -> int:
        best, tip = self._tracker.progress.forks.best, self._tip
        return 0 if best is None or tip is None else best.step - tip.step
