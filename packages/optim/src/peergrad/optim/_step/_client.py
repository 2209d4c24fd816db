"""This peer as the swarm sees it, on the node's loop. It never changes the model.

The training thread gives it one job at a time. A job returns the updates by which `head` has moved,
and the training thread applies them in order.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from peergrad.averaging import (
    AsyncAverager,
    AsyncStateTransfer,
    NoContributorsError,
    RoundFailedError,
    RoundResult,
)
from peergrad.dht import AsyncDHT
from peergrad.optim._arguments import require_run_id
from peergrad.optim._local._round_metadata import majority
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Contribution, Snapshot, Update
from peergrad.optim._progress._listing import Listing, Role
from peergrad.optim._progress._progress import Progress
from peergrad.optim._progress._report import history_to_wire, is_settled
from peergrad.optim._progress._tracker import Tracker, name_of_run
from peergrad.optim._recovery._arrival import Arrival
from peergrad.optim._recovery._catch_up import CatchUp
from peergrad.optim._recovery._donor import Donor
from peergrad.optim._recovery._downloads import Downloads
from peergrad.optim._state._history import History
from peergrad.optim._step._meeting import Meeting
from peergrad.optim._telemetry._publisher import Publisher
from peergrad.optim._wire_pb2 import Pace, Status
from peergrad.p2p import PeerId
from peergrad.utils import AsyncResource, MismatchError, require_name

logger = logging.getLogger("peergrad.optim")

# A round's members tell the averager that it is over a little before they tell the tracker.
ROUND_NEWS_SECONDS = 1.0
# The time for a peer to download a round, which must allow for a link slower than ours.
REPLAY_IN_EXCHANGES = 2


class RunClient(AsyncResource):
    def __init__(
        self,
        dht: AsyncDHT,
        source: StateSource,
        take_snapshot: Callable[[], Awaitable[Snapshot]],
        *,
        run_id: str,
        name: str | None,
        min_peers: int,
        is_helper: bool,
        begins_run: bool,
    ) -> None:
        self._is_helper = is_helper
        super().__init__(parent=dht)
        node, run = dht.node, name_of_run(require_run_id(run_id))
        self._us, self._runtime, self._clock = node.peer_id, node.runtime, node.runtime.clock
        self._min_peers = min_peers
        self._head = source.history
        self._arriving_as: Status.Phase | None = Status.ARRIVING if begins_run else Status.WATCHING
        self._realign_with: list[PeerId] = []
        self._known_strangers: set[bytes] = set()
        self._known_incompatible: set[PeerId] = set()
        self._exchange_seconds = 0.0
        self._one_job = asyncio.Lock()
        self._averager = averager = AsyncAverager(dht, run, min_peers=min_peers)
        status = Status(
            phase=self._arriving_as,
            kind=source.description.digest(),
            history=history_to_wire(self._head),
            pace=Pace(is_helper=is_helper),
        )
        self._tracker = tracker = Tracker(node, run_id, status, self._tasks, lambda: averager.peers)
        self._donor = Donor(source, take_snapshot, lambda: is_settled(tracker.status))
        self._transfer = AsyncStateTransfer(dht, run, provide=self._donor.provide)
        downloads = Downloads(self._transfer, tracker, source, node.runtime)
        self._catch_up = CatchUp(tracker, downloads, self._clock)
        role = Role.NEWCOMER if begins_run else Role.WATCHER
        self._listing = Listing(dht, run_id, averager, tracker, role)
        self._arrival = Arrival(
            node, run_id, source.description, self._listing, tracker, downloads, self._catch_up
        )
        name = None if name is None else require_name("name", name)
        self.publisher = Publisher(node, run_id, name, lambda: tracker.progress.allies)

    # On any thread.

    @property
    def progress(self) -> Progress:
        return self._tracker.progress

    @property
    def status(self) -> Status:
        return self._tracker.status

    def is_behind(self) -> bool:
        """Whether to `catch_up`. The answer holds only between jobs."""
        return bool(self._realign_with) or self._tracker.better_than(self._head) is not None

    def note_local_steps(self, pace: Pace) -> bool:
        """Counts them when histories are compared. Returns whether the others should hear now."""
        self._tracker.local_steps = pace
        return self._tracker.unclaimed_rival() is not None

    def report(self, pace: Pace) -> None:
        def report() -> None:
            self._tracker.report(pace)
            if not self._averager.in_round:
                self._tracker.claim()

        if self._loop is not None and not self.closed:
            self._loop.call_soon_threadsafe(report)

    # Jobs.

    async def catch_up(self) -> list[Update]:
        """Gets closer to the run's latest step. Call it again until it returns nothing."""
        return await self._run(self._get_closer)

    async def take_step(self, contribution: Contribution, *, is_stale: bool) -> list[Update]:
        """Returns the step's round, or what `catch_up` would if the run has gone on without us.

        It returns nothing if we have no samples, and those who called the step for theirs are gone.
        """
        return await self._run(partial(self._take_step, contribution, is_stale))

    async def wait_until_needed(self) -> list[Update]:
        async def wait() -> list[Update]:
            while not (self.is_behind() or self.progress.callers(self._head)):
                await self._tracker.wait_for_news()
            return []

        return await self._run(wait)

    async def restart_from(self, history: History, *, is_restored: bool) -> list[Update]:
        """For when the model has got to `history` by other means than our updates."""

        async def restart() -> list[Update]:
            # Frameworks reload the state that we have, which makes it no more than it was.
            is_new = history != self._head or self._arriving_as is not None
            self._tracker.announce(Status.ACCUMULATING, history, is_restored=is_restored and is_new)
            self._head, self._arriving_as, self._realign_with = history, None, []
            self._donor.forget()
            return []

        return await self._run(restart)

    @property
    def _kind(self) -> str:
        """Errors name what the user holds."""
        return "Helper" if self._is_helper else "Optimizer"

    async def _open(self) -> None:
        self._tracker.set_ticket(await self._listing.take_ticket())
        self._tasks.spawn(self._listing.keep_recorded())
        self._tracker.open()
        self.publisher.open()
        await self._transfer.start()
        await self._averager.start()

    async def _close(self) -> None:
        await self._averager.close()
        await self._transfer.close()
        await self._tracker.close()
        await self.publisher.close()

    async def _run(self, job: Callable[[], Awaitable[list[Update]]]) -> list[Update]:
        async def run() -> list[Update]:
            updates: list[Update] = []
            try:
                updates = await job()
                return updates
            finally:
                self._advance(updates)

        async with self._one_job:
            return await self._call(run())

    def _advance(self, updates: list[Update]) -> None:
        for update in updates:
            self._donor.record(update)
            self._head = update.history
        if self._arriving_as is not None:
            self._tracker.announce(self._arriving_as)
            return
        self._listing.set_role(Role.HOLDER)
        if any(update.is_replayed for update in updates):
            self._tracker.announce(Status.REPLAYING, self._head)
        else:
            self._tracker.announce(Status.ACCUMULATING, self._head)

    async def _get_closer(self) -> list[Update]:
        if self._arriving_as is not None:
            updates = await self._arrival.find_run(self._head, self._arriving_as)
            self._arriving_as = None
            return updates
        if donors := self._realign_with:
            self._realign_with = []
            updates = await self._catch_up.load(donors)
            if updates and updates[-1].history.samples >= self._head.samples:
                return updates
        while True:
            await self._sit_out_round()
            if not self.is_behind():
                return []
            if updates := await self._catch_up.overtake(self._head):
                return updates

    async def _sit_out_round(self) -> None:
        """A batch begun during a round would be for a step that is gone by the time it is done."""
        wait_until = 0.0
        while not self.is_behind():
            progress = self.progress
            is_busy = progress.callers(self._head).keys() & self._averager.busy_peers
            if is_busy or progress.sketchers(self._head):
                wait_until = self._clock() + ROUND_NEWS_SECONDS
            elif not wait_until or self._clock() >= wait_until:
                return
            await self._tracker.wait_for_news()

    async def _take_step(self, contribution: Contribution, is_stale: bool) -> list[Update]:
        head, samples = self._head, contribution.samples
        self._explain_company()
        while True:
            meeting = Meeting(
                self._averager,
                self._tracker,
                self._runtime,
                head,
                contribution,
                min_peers=self._min_peers,
                is_stale=is_stale,
                replay_seconds=REPLAY_IN_EXCHANGES * self._exchange_seconds,
            )
            try:
                result = await meeting.hold()
            except RoundFailedError as error:
                logger.warning("step %d has failed, and is tried again: %s", head.step + 1, error)
                continue
            except NoContributorsError:
                if samples:
                    raise
                await self._tracker.wait_for_news()  # The caller may be waiting for more peers.
                continue
            if result is not None:
                self._exchange_seconds = result.seconds["exchange"]
                self._compare_weights(contribution, result)
                conclude = partial(contribution.conclude, head, result, self._us)
                return [await self._runtime.offload(conclude)]
            if updates := await self._catch_up.overtake(head):
                return updates
            if not meeting.has_samples:
                return []

    def _compare_weights(self, ours: Contribution, result: RoundResult) -> None:
        digest, holders = majority(result, "weights_digest")
        if holders and ours.weights_digest not in (None, digest):
            logger.warning(
                "our weights at step %d differ from most peers', so we load theirs; other hardware "
                "may round differently, or something other than step() has changed them",
                self._head.step,
            )
            self._realign_with = holders

    def _explain_company(self) -> None:
        if (count := len(self.progress.allies) + 1) < self._min_peers:
            logger.warning(
                "step %d waits for more peers: the run has %d, and min_peers is %d",
                self._head.step + 1,
                count,
                self._min_peers,
            )
        for peer in sorted(self._tracker.incompatible - self._known_incompatible):
            logger.warning("%s is at another wire version, and so is left out of the run", peer)
        self._known_incompatible = set(self._tracker.incompatible)
        for kind, strangers in self.progress.strangers.items():
            if kind not in self._known_strangers:
                self._known_strangers.add(kind)
                self._tasks.spawn(self._warn_of(strangers))

    async def _warn_of(self, strangers: Collection[PeerId]) -> None:
        """They began the run too, unaware of us. Neither side is stopped for the other's sake."""
        try:
            await self._arrival.compare_with(strangers)
        except MismatchError as error:
            logger.warning("%d peers train without us, since %s", len(strangers), error)
