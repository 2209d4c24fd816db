"""Loads a run that keeps moving: a snapshot, and the rounds that commit while it downloads."""

import asyncio
import contextlib
import logging
from collections.abc import Collection
from typing import NoReturn

from peergrad.averaging import NoStateError
from peergrad.optim._progress._membership import RunMembership
from peergrad.optim._recovery._demand import RoundDemand
from peergrad.optim._recovery._downloads import Downloads
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._recovery._requests import MAX_ROUNDS_PER_REQUEST
from peergrad.optim._recovery._round_log import PendingUpdate, RoundLog
from peergrad.optim._recovery._spool import Spool
from peergrad.optim._state._history import History
from peergrad.p2p import PeerId
from peergrad.utils import NetworkError, Runtime, race

logger = logging.getLogger("peergrad.optim")


class Backlog:
    """It makes one attempt to load the state, and collects the rounds that follow it."""

    def __init__(
        self,
        membership: RunMembership,
        downloads: Downloads,
        demand: RoundDemand,
        spool: Spool,
        runtime: Runtime,
        limits: RecoveryLimits,
    ) -> None:
        self._membership = membership
        self._downloads = downloads
        self._demand = demand
        self._clock = runtime.clock
        self._limits = limits
        self._base: History | None = None
        self._began_at, self._began_behind = 0.0, 0
        self._log = RoundLog(spool, runtime.offload, limits.memory_allowance_bytes)
        self.has_broken_off = False
        """The run got so far ahead of us that the donors no longer had the next round."""

    async def load(self, donors: Collection[PeerId]) -> list[PendingUpdate]:
        """Raises `NoStateError` if the attempt fails, and `too_slow()` if any other would too."""
        self._demand.announce(None)
        snapshot = await race(
            self._collect(), self._downloads.snapshot(donors, on_choice=self._begin_at)
        )
        # A snapshot that we have shared with an earlier joiner may be many steps old.
        count = len(self._log.rounds) + self._lag
        with contextlib.suppress(NoStateError):
            while len(self._log.rounds) < count and not self._is_full and await self._fetch():
                pass
        return [snapshot, *self._log.rounds]

    def too_slow(self) -> NetworkError:
        round_bytes, fault = self._downloads.round_bytes, self._log.disk_fault
        steps = max(len(self._log.rounds) + self._lag - self._began_behind, 1)
        seconds_per_step = max(self._clock() - self._began_at, 1e-3) / steps
        megabits = round_bytes * 8 / 1e6 / seconds_per_step
        return NetworkError(
            f"this peer cannot catch up: the run commits {round_bytes:,} bytes every "
            f"{seconds_per_step:.2g} s, so joining it needs a download rate well over "
            f"{megabits:.3g} Mbit/s" + (f", and room for them: {fault}" if fault else "")
        )

    def _begin_at(self, base: History) -> None:
        self._log.keep_last(0)
        self._base = base
        self._began_at, self._began_behind = self._clock(), max(self._lag, 0)
        self._demand.announce(base)
        self._membership.changes.notify()

    async def _collect(self) -> NoReturn:
        lag = setbacks = judged_count = 0
        judged_at = self._clock()
        while True:
            await self._membership.changes.wait_until(lambda: self._lag > 0)
            await self._fetch()
            # A few quick rounds say too little about the link.
            is_overdue = self._clock() - judged_at >= self._limits.setback_seconds
            if is_overdue or abs(len(self._log.rounds) - judged_count) >= MAX_ROUNDS_PER_REQUEST:
                lag, earlier_lag = self._lag, lag
                judged_count, judged_at = len(self._log.rounds), self._clock()
                setbacks = setbacks + 1 if lag > earlier_lag > self._rounds_per_request else 0
                if is_overdue and lag > self._rounds_per_request:
                    logger.warning(
                        "the run's state waits for the rounds that commit meanwhile: "
                        "%d have arrived, and %d more are due",
                        judged_count,
                        lag,
                    )
            if setbacks == self._limits.max_setbacks or self._is_full:
                raise self.too_slow()

    async def _fetch(self) -> bool:
        """Adds the next few rounds, and returns False if the run has no more."""
        attempts = 0
        while self._lag > 0:
            tip = self._tip
            assert tip is not None
            try:
                await self._fetch_after(tip, self._donors(tip, asks_all=attempts > 0))
            except NoStateError:
                if (attempts := attempts + 1) == self._limits.backlog_attempts:
                    self.has_broken_off = self._lag > self._limits.min_logged_rounds
                    raise
                await asyncio.sleep(self._limits.backlog_retry_seconds)
            else:
                await self._log.spill()
                return True
        return False

    async def _fetch_after(self, tip: History, donors: Collection[PeerId]) -> None:
        rounds = await self._downloads.rounds(donors, after=tip)
        if tip == self._tip:  # If not, the donors have moved on to another snapshot.
            for each in rounds:
                self._log.add(each)
            self._demand.announce(self._tip)

    def _donors(self, tip: History, *, asks_all: bool) -> list[PeerId]:
        """The snapshot's donor may be the only one with the first rounds, and may be behind."""
        view = self._membership.view
        assert view.forks.best is not None
        if not asks_all:
            return view.forks.holders_of(view.forks.best)
        reports = view.compatible.items()
        return [
            p for p, each in reports if each.phase.is_settled and each.history.rounds > tip.rounds
        ]

    @property
    def _rounds_per_request(self) -> int:
        """A lag of no more than these may come from the round trip alone."""
        fitting = self._limits.memory_allowance_bytes // max(self._downloads.round_bytes, 1)
        return min(max(fitting, 1), MAX_ROUNDS_PER_REQUEST)

    @property
    def _is_full(self) -> bool:
        limits = self._limits
        return self._log.takes_more_memory_than(
            limits.max_backlog_bytes, rounds=limits.max_backlog_rounds
        )

    @property
    def _tip(self) -> History | None:
        return self._log.rounds[-1].history if self._log.rounds else self._base

    @property
    def _lag(self) -> int:
        best, tip = self._membership.view.forks.best, self._tip
        return 0 if best is None or tip is None else best.rounds - tip.rounds
