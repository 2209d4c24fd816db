"""Loads a run that keeps moving: a snapshot, and the rounds that commit while it downloads."""

import asyncio
import contextlib
from collections.abc import Collection
from typing import NoReturn

from peergrad.averaging import NoStateError
from peergrad.optim._local._updates import Round, Update
from peergrad.optim._progress._membership import RunMembership
from peergrad.optim._recovery._downloads import Downloads
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._recovery._requests import MAX_ROUNDS_PER_REQUEST
from peergrad.optim._state._history import History
from peergrad.p2p import PeerId
from peergrad.utils import Clock, NetworkError, race


class Backlog:
    """It makes one attempt to load the state, and collects the rounds that follow it."""

    def __init__(
        self, membership: RunMembership, downloads: Downloads, clock: Clock, limits: RecoveryLimits
    ) -> None:
        self._membership = membership
        self._downloads = downloads
        self._clock = clock
        self._limits = limits
        self._base: History | None = None
        self._began_at = 0.0
        self._rounds: list[Round] = []
        self.has_broken_off = False
        """The run got so far ahead of us that the donors no longer had the next round."""

    async def load(self, donors: Collection[PeerId]) -> list[Update]:
        """Raises `NoStateError` if the attempt fails, and `too_slow()` if any other would too."""
        snapshot = await race(
            self._collect(), self._downloads.snapshot(donors, on_choice=self._begin_at)
        )
        with contextlib.suppress(NoStateError):
            await self._fetch()
        return [snapshot, *self._rounds]

    def too_slow(self) -> NetworkError:
        round_bytes, steps = self._downloads.round_bytes, max(len(self._rounds) + self._lag, 1)
        seconds_per_step = max(self._clock() - self._began_at, 1e-3) / steps
        megabits = round_bytes * 8 / 1e6 / seconds_per_step
        return NetworkError(
            f"this peer cannot catch up: the run commits {round_bytes:,} bytes every "
            f"{seconds_per_step:.2g} s, so joining it needs a download rate well over "
            f"{megabits:.3g} Mbit/s"
        )

    def _begin_at(self, base: History) -> None:
        self._base, self._began_at, self._rounds = base, self._clock(), []
        self._membership.changes.notify()

    async def _collect(self) -> NoReturn:
        limits = self._limits
        lag = setbacks = 0
        while True:
            await self._membership.changes.wait_until(lambda: self._lag > 0)
            if not await self._fetch():
                continue
            lag, earlier_lag = self._lag, lag
            setbacks = setbacks + 1 if lag > earlier_lag > MAX_ROUNDS_PER_REQUEST else 0
            is_too_long = len(self._rounds) > limits.max_backlog_rounds and (
                sum(each.nbytes for each in self._rounds) > limits.max_backlog_bytes
            )
            if setbacks == limits.max_setbacks or is_too_long:
                raise self.too_slow()

    async def _fetch(self) -> bool:
        """Adds the next few rounds, and returns False if the run has no more."""
        attempts = 0
        while self._lag > 0:
            forks, tip = self._membership.view.forks, self._tip
            assert forks.best is not None
            assert tip is not None
            try:
                rounds = await self._downloads.rounds(forks.holders_of(forks.best), after=tip)
            except NoStateError:
                if (attempts := attempts + 1) == self._limits.backlog_attempts:
                    self.has_broken_off = self._lag > self._limits.min_logged_rounds
                    raise
                await asyncio.sleep(self._limits.backlog_retry_seconds)
            else:
                if tip == self._tip:  # If not, the donors have moved on to another snapshot.
                    self._rounds += rounds
                    return True
        return False

    @property
    def _tip(self) -> History | None:
        return self._rounds[-1].history if self._rounds else self._base

    @property
    def _lag(self) -> int:
        best, tip = self._membership.view.forks.best, self._tip
        return 0 if best is None or tip is None else best.step - tip.step
