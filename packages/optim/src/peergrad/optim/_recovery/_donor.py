"""Gives other peers our description, a snapshot, or the rounds after a step."""

import asyncio
from collections import deque
from itertools import accumulate, dropwhile
from typing import Any
from weakref import WeakValueDictionary

from peergrad.averaging import DeclinedError, SharedState
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Round, Snapshot, Update
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._recovery._requests import (
    MAX_ROUNDS_PER_REQUEST,
    MAX_TENSORS_PER_REQUEST,
    Wanted,
)
from peergrad.optim._recovery._snapshots import SnapshotTaker
from peergrad.optim._state._history import History
from peergrad.optim._state._tree import tensor_bytes
from peergrad.utils import Offload, ThreadOwner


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
        self, source: StateSource, taker: SnapshotTaker, offload: Offload, limits: RecoveryLimits
    ) -> None:
        self._source = source
        self._taker = taker
        self._offload = offload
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
            if update.patches and not update.is_replayed:
                self._source.edits_accepted_after = update.parent
            self._round_log.add(update, has_joiner=bool(self._snapshots) or self._taker.has_one)

    def forget(self) -> None:
        self._round_log.clear()
        self._snapshots.clear()
        self._taker.forget()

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
                totals = accumulate(len(each.tensors) for each in rounds[:MAX_ROUNDS_PER_REQUEST])
                count = max(sum(total <= MAX_TENSORS_PER_REQUEST for total in totals), 1)
                trees = [each.to_tree() for each in rounds[:count]]
                return SharedState(state=trees, version=len(trees)) if trees else None
        return None

    async def _snapshot(self) -> SharedState | None:
        limits = self._limits
        while self.is_settled and not self._source.is_torn:
            if (shared := self._snapshots.get(self._source.history)) is not None:
                return await self._unless_edited(shared)
            count = len(self._snapshots) + 1
            if count <= limits.max_snapshots or (
                count * self._snapshot_bytes <= limits.max_snapshot_bytes
            ):
                snapshot = await self._taker.take(is_of_use=self._leads_to_ours)
                # With no version, a joiner takes the step that most donors offer.
                shared = SharedState(state=snapshot.to_tree())
                if not snapshot.open_edits:
                    self._snapshots[snapshot.history] = shared
                self._snapshot_bytes = tensor_bytes(shared.state)
                return shared
            newest = max(self._snapshots, key=lambda history: history.step)
            if self._round_log.after(newest) and (shared := self._snapshots.get(newest)):
                return await self._unless_edited(shared)
            await asyncio.sleep(limits.snapshot_wait_seconds)
        return None

    def _leads_to_ours(self, history: History) -> bool:
        return history == self._source.history or bool(self._round_log.after(history))

    async def _unless_edited(self, shared: SharedState) -> SharedState:
        """A snapshot shares the frozen weights with the model, so it may have spoilt since."""
        snapshot = Snapshot.from_tree(shared.state)
        try:
            if snapshot.uncopied:
                await self._offload(snapshot.verify)
        except DeclinedError:
            self._snapshots.pop(snapshot.history, None)
            raise
        return shared
