"""Gives other peers our description, a snapshot, or the rounds after a step."""

import asyncio
from collections import deque
from concurrent.futures import Future
from itertools import dropwhile
from typing import Any
from weakref import WeakValueDictionary

from peergrad.averaging import PackedState, SharedState
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Round, Snapshot, Update
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._recovery._requests import MAX_ROUNDS_PER_REQUEST, Wanted
from peergrad.optim._state._history import History
from peergrad.utils import Offload, ThreadOwner


class SnapshotQueue:
    """It takes each snapshot on a thread that may: a worker's, or else the training thread."""

    def __init__(self, source: StateSource, offload: Offload) -> None:
        self._source = source
        self._offload = offload
        self._waiting: deque[Future[Snapshot]] = deque()

    async def take(self) -> Snapshot:
        """The node's loop calls this."""
        if not self._source.is_sharded:
            return await self._offload(self._source.snapshot)
        self._waiting.append(future := Future[Snapshot]())
        return await asyncio.wrap_future(future)

    def serve(self) -> None:
        """The training thread calls this whenever its ranks could gather their shards."""
        if waiting := [self._waiting.popleft() for _ in range(len(self._waiting))]:
            snapshot = self._source.snapshot()
            for future in waiting:
                if future.set_running_or_notify_cancel():
                    future.set_result(snapshot)


class RoundLog:
    """It keeps the latest rounds, for the peers that missed them."""

    def __init__(self, limits: RecoveryLimits) -> None:
        self._limits = limits
        self._rounds: deque[Round] = deque()

    def add(self, latest: Round, *, has_joiner: bool) -> None:
        rounds, limits = self._rounds, self._limits
        assert not rounds or rounds[-1].history == latest.parent
        rounds.append(latest)
        most = limits.max_logged_rounds_for_joiner if has_joiner else limits.max_logged_rounds
        nbytes = sum(each.nbytes for each in rounds)
        while len(rounds) > most or (
            nbytes > limits.max_logged_bytes and len(rounds) > limits.min_logged_rounds
        ):
            nbytes -= rounds.popleft().nbytes

    def after(self, history: History) -> list[Round]:
        """Returns the rounds that lead from `history` to our latest step, if we have them all."""
        return list(dropwhile(lambda each: each.parent != history, self._rounds))

    def clear(self) -> None:
        self._rounds.clear()


class Donor:
    """It answers the requests of the run's state transfer."""

    def __init__(
        self, source: StateSource, snapshots: SnapshotQueue, limits: RecoveryLimits
    ) -> None:
        self._source = source
        self._queue = snapshots
        self._limits = limits
        self._round_log = RoundLog(limits)
        # A snapshot lives for as long as an upload holds it.
        self._snapshots: WeakValueDictionary[History, SharedState] = WeakValueDictionary()
        self._snapshot_bytes = 0
        self._one_snapshot = asyncio.Lock()
        self._owner = ThreadOwner()
        self.is_settled = False
        """It gives snapshots only while this peer stands by its history."""

    def record(self, update: Update) -> None:
        assert self._owner.is_current()
        if isinstance(update, Snapshot):
            self.forget()
        else:
            self._round_log.add(update, has_joiner=bool(self._snapshots))

    def forget(self) -> None:
        self._round_log.clear()
        self._snapshots.clear()

    async def provide(self, request: Any) -> SharedState | None:
        assert self._owner.is_current()
        match request:
            case Wanted.DESCRIPTION:
                return SharedState(state=self._source.description.to_tree())
            case Wanted.SNAPSHOT:
                async with self._one_snapshot:
                    return await self._snapshot()
            case [Wanted.ROUNDS, parent]:
                rounds = self._round_log.after(History.from_tree(parent))
                trees = [each.to_tree() for each in rounds[:MAX_ROUNDS_PER_REQUEST]]
                return SharedState(state=trees, version=len(trees)) if trees else None
        return None

    async def _snapshot(self) -> SharedState | None:
        limits = self._limits
        while self.is_settled and not self._source.is_torn:
            if (shared := self._snapshots.get(self._source.history)) is not None:
                return shared
            count = len(self._snapshots) + 1
            if count <= limits.max_snapshots or (
                count * self._snapshot_bytes <= limits.max_snapshot_bytes
            ):
                snapshot = await self._queue.take()
                if self._source.is_torn:
                    break
                # With no version, a joiner takes the step that most donors offer.
                shared = self._snapshots[snapshot.history] = SharedState(state=snapshot.to_tree())
                self._snapshot_bytes = sum(t.nbytes for t in PackedState.of(shared.state).tensors)
                return shared
            newest = max(self._snapshots, key=lambda history: history.step)
            if self._round_log.after(newest):
                return self._snapshots.get(newest)
            await asyncio.sleep(limits.snapshot_wait_seconds)
        return None
