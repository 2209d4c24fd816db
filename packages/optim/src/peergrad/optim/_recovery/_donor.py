"""What this peer gives to the others: its description, a snapshot, or the rounds after a step."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakValueDictionary

from peergrad.averaging import PackedState, SharedState
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Snapshot, Update
from peergrad.optim._recovery._round_log import RoundLog
from peergrad.optim._state._history import History

DESCRIPTION, SNAPSHOT, ROUNDS = "description", "snapshot", "rounds"
MAX_ROUNDS_A_REQUEST = 16
# Joiners that come at different steps need a snapshot each. Past both limits, they share or wait.
MAX_SNAPSHOTS = 3
MAX_SNAPSHOT_BYTES = 2**31
RECHECK_SECONDS = 1.0


class Donor:
    def __init__(
        self,
        source: StateSource,
        take_snapshot: Callable[[], Awaitable[Snapshot]],
        is_settled: Callable[[], bool],
    ) -> None:
        self._source = source
        self._take_snapshot = take_snapshot
        self._is_settled = is_settled
        self._round_log = RoundLog()
        # A snapshot lives for as long as an upload holds it.
        self._snapshots: WeakValueDictionary[History, SharedState] = WeakValueDictionary()
        self._snapshot_bytes = 0
        self._one_snapshot = asyncio.Lock()

    def record(self, update: Update) -> None:
        if isinstance(update, Snapshot):
            self.forget()
        else:
            self._round_log.add(update, has_joiner=bool(self._snapshots))

    def forget(self) -> None:
        self._round_log.clear()
        self._snapshots.clear()

    async def provide(self, request: Any) -> SharedState | None:
        if request == DESCRIPTION:
            return SharedState(state=self._source.description.to_tree())
        if request == SNAPSHOT:
            async with self._one_snapshot:
                return await self._snapshot()
        match request:
            case [str(what), parent] if what == ROUNDS:
                rounds = self._round_log.after(History.from_tree(parent))[:MAX_ROUNDS_A_REQUEST]
                trees = [each.to_tree() for each in rounds]
                return SharedState(state=trees, version=len(trees)) if trees else None
        return None

    async def _snapshot(self) -> SharedState | None:
        while self._is_settled() and not self._source.is_torn:
            if (shared := self._snapshots.get(self._source.history)) is not None:
                return shared
            count = len(self._snapshots)
            if count < MAX_SNAPSHOTS or (count + 1) * self._snapshot_bytes <= MAX_SNAPSHOT_BYTES:
                snapshot = await self._take_snapshot()
                if self._source.is_torn:
                    break
                # With no version, a joiner takes the step that most donors offer.
                shared = self._snapshots[snapshot.history] = SharedState(state=snapshot.to_tree())
                self._snapshot_bytes = sum(t.nbytes for t in PackedState.of(shared.state).tensors)
                return shared
            newest = max(self._snapshots, key=lambda history: history.step)
            if self._round_log.after(newest):
                return self._snapshots.get(newest)
            await asyncio.sleep(RECHECK_SECONDS)
        return None
