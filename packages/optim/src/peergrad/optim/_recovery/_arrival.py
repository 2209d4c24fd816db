"""A newcomer's first question: is there a run to adopt, or does it begin with our weights?

It begins the run only if nobody who might hold it is listed, and nobody who came earlier is about
to begin it. Until then it waits, and says for what.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Collection
from typing import NoReturn

from peergrad.averaging import NoStateError
from peergrad.optim._local._updates import Update
from peergrad.optim._progress._listing import Listing
from peergrad.optim._progress._progress import Progress
from peergrad.optim._progress._tracker import SURVEY_SECONDS, Tracker
from peergrad.optim._recovery._catch_up import CatchUp
from peergrad.optim._recovery._downloads import Downloads
from peergrad.optim._state._description import Description
from peergrad.optim._state._history import History
from peergrad.optim._wire_pb2 import Status
from peergrad.p2p import AsyncNode, PeerId
from peergrad.utils import NetworkError, TaskOwner

logger = logging.getLogger("peergrad.optim")

FIRST_NOTICE_SECONDS = 5.0
NOTICE_SECONDS = 30.0
INQUIRY_SECONDS = 2.0
# When some peers speak another wire version, the silent rest have this long to answer in ours.
OTHER_VERSION_SECONDS = 10.0
# After an outage, peers take this long to renew their listings, and we as long to read them.
RELISTING_SECONDS = 65.0


class Arrival:
    def __init__(
        self,
        node: AsyncNode,
        run_id: str,
        description: Description,
        listing: Listing,
        tracker: Tracker,
        downloads: Downloads,
        catch_up: CatchUp,
    ) -> None:
        self._node, self._us = node, node.peer_id
        self._clock = node.runtime.clock
        self._run_id = run_id
        self._description = description
        self._listing = listing
        self._tracker = tracker
        self._downloads = downloads
        self._catch_up = catch_up
        self._has_seen_holder = False
        self._cut_off_at = -math.inf

    async def find_run(self, ours: History, phase: Status.Phase) -> list[Update]:
        """Returns the state of the run, or nothing if that is ours. Only `ARRIVING` begins one."""
        tasks = TaskOwner()
        try:
            tasks.spawn(self._keep_inquiring())
            return await self._find_run(ours, phase)
        finally:
            await tasks.close()

    async def compare_with(self, strangers: Collection[PeerId]) -> None:
        """Raises `MismatchError` with what differs, unless they do not answer."""
        try:
            theirs = await self._downloads.description(strangers)
        except NoStateError as error:
            logger.debug("cannot compare models: %s", error)
        else:
            self._description.require_like(theirs, f"the peers of {self._run_id!r}")

    async def _find_run(self, ours: History, phase: Status.Phase) -> list[Update]:
        tracker, arrived_at = self._tracker, self._clock()
        notice_at = arrived_at + FIRST_NOTICE_SECONDS
        tracker.watch_known_peers()
        while not tracker.has_heard_from_all and self._clock() < arrived_at + SURVEY_SECONDS:
            await tracker.wait_for_news()
        while True:
            tracker.announce(phase)
            progress = tracker.progress
            # A newcomer's weights never compete: they may be random, and the others' pretrained.
            if (best := progress.forks.best) == ours:
                return []
            if best is not None:
                if updates := await self._catch_up.load(progress.forks.holders_of(best)):
                    return updates
                continue
            if any(report.is_settled for report in progress.allies.values()):
                cause = self._catch_up.last_failure
                raise NetworkError(f"the peers of {self._run_id!r} fail to send its state: {cause}")
            if progress.strangers:
                await self.compare_with(max(progress.strangers.values(), key=len))
            else:
                self._require_our_version(waited=self._clock() - arrived_at)
            if (reason := self._reason_to_wait(progress, phase)) is None:
                return []
            if self._clock() >= notice_at:
                logger.warning("this peer waits to join the run %r: %s", self._run_id, reason)
                notice_at = self._clock() + NOTICE_SECONDS
            await tracker.wait_for_news()

    async def _keep_inquiring(self) -> NoReturn:
        while True:
            await self._listing.inquire()
            await asyncio.sleep(INQUIRY_SECONDS)

    def _require_our_version(self, *, waited: float) -> None:
        errors = self._listing.other_versions()
        is_everyone = len(errors) == len(self._listing.silent_peers())
        if errors and (is_everyone or waited >= OTHER_VERSION_SECONDS):
            raise errors[min(errors)]

    def _reason_to_wait(self, progress: Progress, phase: Status.Phase) -> str | None:
        """Returns None if the run is ours to begin."""
        statuses = {peer: report.status for peer, report in progress.reports.items()}
        # A listing also runs out if we are the one who is cut off.
        if self._has_seen_holder and self._node.initial_peers and not self._node.peers:
            self._cut_off_at = self._clock()
        if progress.strangers:
            return "its peers train another model or strategy, and have yet to say which"
        if silent := self._listing.silent_peers():
            self._has_seen_holder = True
            return (
                f"{len(silent)} of its peers may hold it and do not answer, such as {silent[0]}; "
                "if they have died, the DHT stops listing them within two minutes"
            )
        if self._clock() < self._cut_off_at + RELISTING_SECONDS:
            return "it has lost touch with the swarm, and so cannot tell whether the run exists"
        if any(each.phase in (Status.LOADING, Status.REPLAYING) for each in statuses.values()):
            return "its other peers are loading its state"
        if phase != Status.ARRIVING:
            return "nobody has begun it, and this peer does not begin a run"
        arriving = {peer: each for peer, each in statuses.items() if each.phase == Status.ARRIVING}
        first = _first_of(arriving | {self._us: self._tracker.status})
        return None if first == self._us else f"{first} came earlier, and is to begin it"


def _first_of(arriving: dict[PeerId, Status]) -> PeerId:
    """The earliest peer of the commonest kind, so that one wrong script does not shut all out."""
    counts = Counter(each.kind for each in arriving.values())
    return min(arriving, key=lambda p: (-counts[arriving[p].kind], arriving[p].ticket, p))
