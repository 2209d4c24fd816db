"""Keeps the peers of a run told of each other's status, over one stream each way."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable

from peergrad.optim._progress import Progress, Report
from peergrad.optim._wire_pb2 import Empty, Status
from peergrad.p2p import AsyncNode, PeerId, Service, rpc
from peergrad.utils import TaskOwner

# New peers are noticed at once, since they watch us. This is for streams that broke.
REWATCH_SECONDS = 0.5


class Tracker(Service, protocol="/peergrad/progress/1"):
    def __init__(
        self,
        node: AsyncNode,
        run_id: str,
        tasks: TaskOwner,
        known_peers: Callable[[], Iterable[PeerId]],
    ) -> None:
        self._node = node
        self._run_id = run_id
        self._tasks = tasks
        self._known_peers = known_peers
        self._status = Status()
        self._published = asyncio.Event()
        self._changed = asyncio.Event()
        self._watched: set[PeerId] = set()
        self._reports: dict[PeerId, Report] = {}
        self._ignored_until: dict[PeerId, float] = {}
        self.progress = Progress({})
        """Replaced and never changed, so that the training thread can read it."""

    @property
    def has_heard_from_all(self) -> bool:
        return self._watched <= self._reports.keys()

    @property
    def is_ignoring_anyone(self) -> bool:
        return bool(self._ignored_until.keys() & self._reports.keys())

    def publish(self, status: Status) -> None:
        self._status = status
        self._published.set()
        self._published = asyncio.Event()

    def ignore(self, peer: PeerId, seconds: float) -> None:
        self._ignored_until[peer] = self._node.runtime.clock() + seconds
        self._update()

    def wake(self) -> None:
        self._changed.set()

    async def wait_for_news(self, seconds: float) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    def watch_known_peers(self) -> None:
        for peer in self._known_peers():
            self._watch(peer)

    async def keep_watching(self) -> None:
        while True:
            await asyncio.sleep(REWATCH_SECONDS)
            self.watch_known_peers()
            if self._ignored_until:
                self._update()

    @rpc
    async def watch(self, request: Empty) -> AsyncIterator[Status]:
        """Yields our status now and whenever it changes. A slow reader skips to the latest."""
        # Before we answer, so that we cannot settle on a history unaware of a peer that saw us.
        self._watch(self.caller)
        while True:
            published = self._published
            yield self._status
            await published.wait()

    def _watch(self, peer: PeerId) -> None:
        if peer not in self._watched:
            self._watched.add(peer)
            self._tasks.spawn(self._follow(peer))

    async def _follow(self, peer: PeerId) -> None:
        stub = Tracker.stub(self._node, peer, namespace=self._run_id, timeout=None)
        try:
            async for status in stub.watch(Empty()):
                self._reports[peer] = Report.of(status, self._node.runtime.clock())
                self._update()
        finally:
            self._watched.remove(peer)
            self._reports.pop(peer, None)
            self._update()

    def _update(self) -> None:
        now = self._node.runtime.clock()
        self._ignored_until = {peer: at for peer, at in self._ignored_until.items() if at > now}
        heeded = self._reports.items()
        self.progress = Progress({p: each for p, each in heeded if p not in self._ignored_until})
        self.wake()
