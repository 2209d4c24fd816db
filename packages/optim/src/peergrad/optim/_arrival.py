"""A newcomer's first question: is there a run to adopt, or does it begin with our weights?"""

import logging
from collections import Counter
from collections.abc import Collection

from peergrad.averaging import AsyncAverager, NoStateError
from peergrad.optim._catch_up import CatchUp
from peergrad.optim._description import Description
from peergrad.optim._downloads import Downloads
from peergrad.optim._history import History
from peergrad.optim._progress import Progress
from peergrad.optim._tracker import SURVEY_SECONDS, Tracker
from peergrad.optim._updates import Update
from peergrad.optim._wire_pb2 import Status
from peergrad.p2p import AsyncNode, PeerId
from peergrad.utils import NetworkError

logger = logging.getLogger("peergrad.optim")

# How long it waits for peers that do not answer, before it begins the run without them.
ARRIVAL_SECONDS = 10.0


class Arrival:
    def __init__(
        self,
        node: AsyncNode,
        run_id: str,
        description: Description,
        averager: AsyncAverager,
        tracker: Tracker,
        downloads: Downloads,
        catch_up: CatchUp,
    ) -> None:
        self._us = node.peer_id
        self._clock = node.runtime.clock
        self._run_id = run_id
        self._description = description
        self._averager = averager
        self._tracker = tracker
        self._downloads = downloads
        self._catch_up = catch_up

    async def find_run(self, ours: History, phase: Status.Phase) -> list[Update]:
        """Returns the state of the run, or nothing if that is ours. Only `ARRIVING` begins one."""
        tracker, arrived_at = self._tracker, self._clock()
        tracker.watch_known_peers()
        while True:
            tracker.announce(phase)
            progress, waited = tracker.progress, self._clock() - arrived_at
            if not tracker.has_heard_from_all and waited < SURVEY_SECONDS:
                pass
            # A newcomer's weights never compete: they may be random, and the others' pretrained.
            elif progress.best == ours:
                return []
            elif progress.best is not None:
                if updates := await self._catch_up.load(progress.holders_of(progress.best)):
                    return updates
                continue
            elif any(report.is_settled for report in progress.allies.values()):
                reason = self._catch_up.last_failure
                raise NetworkError(
                    f"the peers of {self._run_id!r} fail to send its state: {reason}"
                )
            elif progress.strangers and (waited < ARRIVAL_SECONDS or phase != Status.ARRIVING):
                await self.compare_with(max(progress.strangers.values(), key=len))
            elif phase == Status.ARRIVING and (
                waited >= ARRIVAL_SECONDS
                or (tracker.has_heard_from_all and self._goes_first(progress))
            ):
                self._warn_of_silent_peers(progress)
                return []
            await tracker.wait_for_news()

    async def compare_with(self, strangers: Collection[PeerId]) -> None:
        """Raises `MismatchError` with what differs, unless they do not answer."""
        try:
            theirs = await self._downloads.description(strangers)
        except NoStateError as error:
            logger.debug("cannot compare models: %s", error)
        else:
            self._description.require_like(theirs, f"the peers of {self._run_id!r}")

    def _goes_first(self, progress: Progress) -> bool:
        """Of peers that arrive together: the lowest id of the commonest kind. The rest follow."""
        kinds = {self._us: progress.kind}
        for peer, report in progress.reports.items():
            if report.status.phase in (Status.LOADING, Status.REPLAYING):
                return False  # So there is a run.
            if report.status.phase == Status.ARRIVING:
                kinds[peer] = report.status.kind
        counts = Counter(kinds.values())
        return min(kinds, key=lambda peer: (-counts[kinds[peer]], peer)) == self._us

    def _warn_of_silent_peers(self, progress: Progress) -> None:
        if silent := set(self._averager.listed_peers) - progress.reports.keys():
            logger.warning(
                "%d peers of %r do not answer, so the run starts from our weights",
                len(silent),
                self._run_id,
            )
