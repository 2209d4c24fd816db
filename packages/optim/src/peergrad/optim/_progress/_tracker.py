"""Keeps the peers of a run told of each other's status, over one stream each way."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from peergrad.optim._progress._fork_choice import Standing
from peergrad.optim._progress._progress import Progress
from peergrad.optim._progress._report import Report, history_from_wire, history_to_wire, with_pace
from peergrad.optim._state._history import History
from peergrad.optim._wire_pb2 import Empty, Pace, Status
from peergrad.p2p import AsyncNode, PeerId, Service, UnsupportedProtocolError, rpc
from peergrad.utils import TaskOwner

# New peers are noticed at once, since they watch us. This is for streams that broke.
REWATCH_SECONDS = 0.5
# Some of what a waiter looks at changes with no news: the time, and the averager's links.
RECHECK_SECONDS = 0.25
# How long a newcomer waits for the first report of each peer that it found.
SURVEY_SECONDS = 2.0


def name_of_run(run_id: str) -> str:
    """The name of its averagers, which is also how its peers find each other."""
    return f"run/{run_id}"


class Tracker(Service, protocol="/peergrad/progress/3"):
    def __init__(
        self,
        node: AsyncNode,
        run_id: str,
        status: Status,
        tasks: TaskOwner,
        known_peers: Callable[[], Iterable[PeerId]],
    ) -> None:
        self._node = node
        self._run_id = run_id
        self._tasks = tasks
        self._known_peers = known_peers
        self._is_serving = False
        self._published = asyncio.Event()
        self._changed = asyncio.Event()
        self._watched: set[PeerId] = set()
        self._reports: dict[PeerId, Report] = {}
        self._ignored_until: dict[PeerId, float] = {}
        self.incompatible: set[PeerId] = set()
        """The known peers that do not serve this protocol, since they are at another version."""
        self.status = status
        """Ours. Like `progress`, it is replaced and never changed, so any thread may read it."""
        self.progress = Progress(kind=status.kind)
        self.local_steps: Pace | None = None
        """See `Standing`. The training thread replaces it."""

    @property
    def has_heard_from_all(self) -> bool:
        return self._watched <= self._reports.keys()

    def wins_over(self, history: History, head: History) -> bool:
        """Whether we should leave `head` for `history`. Any thread may ask."""
        ours = Standing(head, self.status, self.local_steps)
        return self.progress.forks.wins_over(history, ours, self._node.runtime.clock())

    def better_than(self, head: History) -> History | None:
        best = self.progress.forks.best
        return best if best is not None and self.wins_over(best, head) else None

    def unclaimed_rival(self) -> History | None:
        """A history that our side has outworked, if we have yet to say so. Any thread may ask."""
        status = self.status
        ours = Standing(history_from_wire(status.history), status, self.local_steps)
        rival = self.progress.forks.outworked_by(ours, self._node.runtime.clock())
        return None if rival is None or rival.digest == status.outworked else rival

    def claim(self) -> None:
        """Do not call it during a round of ours, whose result may be the rival."""
        if self.local_steps is not None and (rival := self.unclaimed_rival()) is not None:
            status = Status()
            status.CopyFrom(self.status)
            status.outworked = rival.digest
            self._publish(status)

    def open(self) -> None:
        self._node.serve(self, namespace=self._run_id)
        self._is_serving = True
        self._tasks.spawn(self._keep_watching())

    async def close(self) -> None:
        if self._is_serving:
            await self._node.stop_serving(self, namespace=self._run_id)

    def announce(
        self,
        phase: Status.Phase,
        history: History | None = None,
        *,
        ready_samples: int = 0,
        is_stale: bool = False,
        sketch_id: str = "",
        is_restored: bool = False,
    ) -> None:
        """`is_restored` and a claim last for as long as the history does."""
        last = self.status
        message = last.history if history is None else history_to_wire(history)
        is_same = message == last.history
        self._publish(
            Status(
                phase=phase,
                kind=last.kind,
                history=message,
                pace=last.pace,
                ready_samples=ready_samples,
                is_stale=is_stale,
                sketch_id=sketch_id,
                ticket=last.ticket,
                is_restored=is_restored or (is_same and last.is_restored),
                outworked=last.outworked if is_same else b"",
            )
        )

    def set_ticket(self, ticket: int) -> None:
        """Call it before `open`."""
        self.status.ticket = ticket

    def report(self, pace: Pace) -> None:
        self._publish(with_pace(self.status, pace))

    def ignore(self, peer: PeerId, seconds: float) -> None:
        self._ignored_until[peer] = self._node.runtime.clock() + seconds
        self._update()

    def wake(self) -> None:
        self._changed.set()

    async def wait_for_news(self) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RECHECK_SECONDS):
                await self._changed.wait()

    async def run_while(self, condition: Callable[[], bool], task: asyncio.Task[Any]) -> bool:
        """Cancels `task` if `condition` fails first. Returns whether the task has an outcome."""
        task.add_done_callback(lambda _: self._changed.set())
        try:
            while not task.done() and condition():
                await self.wait_for_news()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        return not task.cancelled()

    def watch_known_peers(self) -> None:
        known = list(self._known_peers())
        self.incompatible.intersection_update(known)
        for peer in known:
            self._watch(peer)

    @rpc
    async def watch(self, request: Empty) -> AsyncIterator[Status]:
        """Yields our status now and whenever it changes. A slow reader skips to the latest."""
        # Before we answer, so that we cannot settle on a history unaware of a peer that saw us.
        self._watch(self.caller)
        while True:
            published = self._published
            yield self.status
            await published.wait()

    def _publish(self, status: Status) -> None:
        if status != self.status:
            self.status = status
            self._published.set()
            self._published = asyncio.Event()

    async def _keep_watching(self) -> None:
        while True:
            await asyncio.sleep(REWATCH_SECONDS)
            self.watch_known_peers()
            if self._ignored_until:
                self._update()

    def _watch(self, peer: PeerId) -> None:
        if peer not in self._watched:
            self._watched.add(peer)
            self._tasks.spawn(self._follow(peer))

    async def _follow(self, peer: PeerId) -> None:
        stub = Tracker.stub(self._node, peer, namespace=self._run_id, timeout=None)
        try:
            async for status in stub.watch(Empty()):
                now = self._node.runtime.clock()
                self._reports[peer] = Report.of(status, now, self._reports.get(peer))
                self.incompatible.discard(peer)
                self._update()
        except UnsupportedProtocolError:
            self.incompatible.add(peer)
        finally:
            self._watched.remove(peer)
            self._reports.pop(peer, None)
            self._update()

    def _update(self) -> None:
        now = self._node.runtime.clock()
        self._ignored_until = {peer: at for peer, at in self._ignored_until.items() if at > now}
        self.progress = Progress(
            kind=self.status.kind, reports=dict(self._reports), ignored=set(self._ignored_until)
        )
        self.wake()
