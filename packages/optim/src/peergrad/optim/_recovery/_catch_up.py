"""Getting to another peer's history: by the rounds that we missed, or else by a snapshot."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Collection

from peergrad.averaging import NoStateError
from peergrad.optim._local._updates import Update
from peergrad.optim._progress._tracker import RECHECK_SECONDS, Tracker
from peergrad.optim._recovery._backlog import Backlog
from peergrad.optim._recovery._downloads import Downloads
from peergrad.optim._state._history import History
from peergrad.optim._wire_pb2 import Status
from peergrad.p2p import PeerId
from peergrad.utils import Clock

logger = logging.getLogger("peergrad.optim")

# A history competes only while it is served. A donor that fails this often is ignored for a while.
ATTEMPTS_A_DONOR = 3
IGNORE_DONOR_SECONDS = 30.0
# The donors keep few rounds of a large model, so on a slow link the backlog breaks off early.
MAX_LOST_RACES = 3


class CatchUp:
    """Each call makes one attempt, and returns nothing if that fails."""

    def __init__(self, tracker: Tracker, downloads: Downloads, clock: Clock) -> None:
        self._tracker = tracker
        self._downloads = downloads
        self._clock = clock
        self._failures: Counter[PeerId] = Counter()
        self._lost_races = 0
        self.last_failure = ""

    async def overtake(self, head: History) -> list[Update]:
        """Updates that lead from `head` toward the history that wins over it."""
        tracker = self._tracker
        if (better := tracker.better_than(head)) and better.step > head.step:
            tracker.announce(Status.REPLAYING)
            with contextlib.suppress(NoStateError):  # We missed too many, or we have forked.
                donors = tracker.progress.forks.holders_of(better)
                return [*await self._downloads.rounds(donors, after=head)]
        if (better := tracker.better_than(head)) is None:
            return []
        updates = await self.load(tracker.progress.forks.holders_of(better))
        return updates if updates and tracker.wins_over(updates[-1].history, head) else []

    async def load(self, donors: Collection[PeerId]) -> list[Update]:
        """A snapshot from `donors`, and the rounds that have committed since it was taken."""
        self._tracker.announce(Status.LOADING)
        backlog = Backlog(self._tracker, self._downloads, self._clock)
        try:
            updates = await self._download(donors, backlog)
        except NoStateError as error:
            logger.info("cannot load the state: %s", error)
            self.last_failure = str(error)
            self._note_failure(donors, backlog)
            await asyncio.sleep(RECHECK_SECONDS)
            return []
        self._failures.clear()
        self._lost_races = 0
        return updates

    async def _download(self, donors: Collection[PeerId], backlog: Backlog) -> list[Update]:
        loading = asyncio.create_task(self._downloads.snapshot(donors, on_choice=backlog.begin_at))
        collecting = asyncio.create_task(backlog.collect())
        try:
            await asyncio.wait([loading, collecting], return_when=asyncio.FIRST_COMPLETED)
        finally:
            loading.cancel()
            collecting.cancel()
            outcomes = await asyncio.gather(loading, collecting, return_exceptions=True)
        if errors := [each for each in outcomes if isinstance(each, Exception)]:
            raise errors[0]
        with contextlib.suppress(NoStateError):
            await backlog.fetch()
        return [loading.result(), *backlog.rounds]

    def _note_failure(self, donors: Collection[PeerId], backlog: Backlog) -> None:
        if backlog.has_broken_off:
            self._lost_races += 1
            if self._lost_races == MAX_LOST_RACES:
                self._lost_races = 0
                raise backlog.too_slow()
            return
        for donor in donors:
            self._failures[donor] += 1
            if self._failures[donor] == ATTEMPTS_A_DONOR:
                del self._failures[donor]
                self._tracker.ignore(donor, IGNORE_DONOR_SECONDS)
