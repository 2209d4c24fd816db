"""Gives other peers our description, a snapshot, frozen weights, or the rounds after a step."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any, NoReturn

from peergrad.averaging import DeclinedError, SharedState
from peergrad.optim._local._source import StateSource
from peergrad.optim._local._updates import Round, Snapshot
from peergrad.optim._recovery._demand import Need, RoundDemand
from peergrad.optim._recovery._frozen import FrozenWeights
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._recovery._requests import (
    MAX_ROUNDS_PER_REQUEST,
    MAX_TENSORS_PER_REQUEST,
    Wanted,
)
from peergrad.optim._recovery._round_log import LoggedRound, PendingUpdate, RoundLog
from peergrad.optim._recovery._snapshots import SnapshotTaker
from peergrad.optim._recovery._spool import Spool
from peergrad.optim._state._history import History
from peergrad.utils import ChangeNotifier, Runtime, TaskOwner, ThreadOwner


class Donor:
    """It answers the requests of the run's state transfer, and keeps the rounds that others lack.

    It belongs to the node's loop. The training thread uses only `is_awaited` and `serve`.
    """

    def __init__(
        self,
        source: StateSource,
        demand: RoundDemand,
        spool: Spool,
        runtime: Runtime,
        limits: RecoveryLimits,
    ) -> None:
        self._source = source
        self._demand = demand
        self._offload = runtime.offload
        self._limits = limits
        self._snapshots = SnapshotTaker(source, runtime, limits)
        self._frozen = FrozenWeights(source, spool, runtime, limits)
        self._log = RoundLog(spool, runtime.offload, limits.memory_allowance_bytes)
        self._snapshot_bytes = 0
        self._one_snapshot = asyncio.Lock()
        self._should_spill = asyncio.Event()
        self._owner = ThreadOwner()
        self.is_settled = False
        """It gives snapshots only while this peer stands by its history."""

    @property
    def is_awaited(self) -> bool:
        """It is True while a peer waits for what we can do only inside `step()`."""
        return self._snapshots.is_wanted or self._frozen.is_wanted

    def serve(self, *, needs_joiner: bool = False) -> None:
        """Does that work. See `SnapshotTaker.serve`."""
        self._snapshots.serve(needs_joiner=needs_joiner)
        self._frozen.serve()

    def open(self, changes: ChangeNotifier, tasks: TaskOwner) -> None:
        tasks.spawn_vital(self._keep_trimming(changes))
        tasks.spawn_vital(self._keep_spilling())

    def record(self, updates: Sequence[PendingUpdate]) -> None:
        assert self._owner.is_current()
        for update in updates:
            if isinstance(update, Snapshot):
                self.forget()
                continue
            if isinstance(update, Round) and update.patches and not update.is_replayed:
                self._source.edits_accepted_after = update.parent
            self._log.add(update)
        self._snapshot_bytes = self._source.estimate_snapshot_bytes()
        self.trim()

    def trim(self) -> None:
        """Drops the rounds that nobody lacks. Call it too when our model has taken a step."""
        log, limits = self._log, self._limits
        self._demand.look()
        if not log.rounds:
            return
        needs = [*self._own_needs(), *self._demand.needs(log, self._snapshot_bytes)]
        log.keep_last(min(max(each.rounds for each in needs), limits.max_logged_rounds_for_joiner))
        if not any(each.rounds and not each.is_fleeting for each in needs):
            return
        self._should_spill.set()
        while log.takes_more_memory_than(limits.max_logged_bytes, rounds=limits.min_logged_rounds):
            log.note_disk_fault(log.disk_fault or "they come faster than the disk takes them")
            log.keep_last(len(log.rounds) - 1)

    def forget(self) -> None:
        self._log.keep_last(0)
        self._snapshots.forget()

    def close(self) -> None:
        self.forget()
        self._frozen.forget()

    async def provide(self, request: Any) -> SharedState | None:
        assert self._owner.is_current()
        match request:
            case Wanted.DESCRIPTION:
                return SharedState(state=self._source.description.to_tree())
            case Wanted.SNAPSHOT:
                return await self._snapshot(least_rounds=-math.inf)
            case [Wanted.SNAPSHOT, int(rounds)]:
                return await self._snapshot(least_rounds=rounds)
            case [Wanted.FROZEN, bytes(mask), bytes(digest)]:
                return await self._frozen_weights(mask, digest)
            case [Wanted.ROUNDS, parent]:
                return await self._rounds_after(History.from_tree(parent))
        return None

    async def _snapshot(self, *, least_rounds: float) -> SharedState | None:
        def is_of_use(history: History) -> bool:
            leads_to_ours = history.rounds >= least_rounds and bool(self._log.after(history))
            return leads_to_ours or history == self._source.history

        async with self._one_snapshot:
            if not self.is_settled or self._source.is_torn:
                return None
            return await self._snapshots.take(is_of_use=is_of_use)

    async def _frozen_weights(self, mask: bytes, digest: bytes) -> SharedState:
        try:
            return await self._frozen.provide(mask, digest)
        except DeclinedError:
            # Joiners that start again in turns would keep alive a snapshot that none can complete.
            self._snapshots.retire()
            raise

    async def _rounds_after(self, parent: History) -> SharedState | None:
        await self._log.spill()  # Or each slow download could keep another round in memory.
        if not (rounds := self._first_few(self._log.after(parent))):
            return None
        trees = await self._offload(lambda: [each.to_tree() for each in rounds])
        return SharedState(state=trees, version=len(trees))

    def _first_few(self, rounds: list[LoggedRound]) -> list[LoggedRound]:
        """The downloader will have these in memory at once."""
        tensors = nbytes = 0
        for count, each in enumerate(rounds[:MAX_ROUNDS_PER_REQUEST]):
            tensors, nbytes = tensors + each.tensor_count, nbytes + each.nbytes
            if tensors > MAX_TENSORS_PER_REQUEST or nbytes > self._limits.memory_allowance_bytes:
                return rounds[: max(count, 1)]
        return rounds[:MAX_ROUNDS_PER_REQUEST]

    def _own_needs(self) -> list[Need]:
        """Rounds must lead from our snapshot to our head, and from any that we might take now."""
        # The training thread may go on meanwhile, so these three are read in this order.
        log, applied = self._log, self._source.history
        is_taking, offered = self._snapshots.is_taking, self._snapshots.history
        unapplied = len(log.after(applied))
        is_loading = not unapplied and applied != log.rounds[-1].history
        return [
            Need(len(log.rounds) if is_taking or is_loading else unapplied, is_fleeting=True),
            Need(0 if offered is None else len(log.after(offered))),
        ]

    async def _keep_trimming(self, changes: ChangeNotifier) -> NoReturn:
        while True:
            await changes.wait()
            if self._log.rounds:
                self.trim()

    async def _keep_spilling(self) -> NoReturn:
        while True:
            await self._should_spill.wait()
            self._should_spill.clear()
            await self._log.spill()
