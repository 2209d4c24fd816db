"""Feeds batches to a trainer that pulls them itself, as a pipeline does."""

import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from peergrad.optim._data._reader import LeaseReader
from peergrad.optim._ledger._deal import LeaseReport
from peergrad.optim._ledger._intervals import NOTHING, Intervals
from peergrad.optim._ledger._lease import LocalLease
from peergrad.optim._ledger._ledger import Ledger
from peergrad.utils import UsageError


@dataclass(frozen=True, eq=False)
class FedBatch:
    """It has positions if a `SwarmDataLoader` has dealt it."""

    data: Any
    positions: Intervals = NOTHING


class BatchFeed:
    """Reads any iterable, or the lease of a `SwarmDataLoader`. It belongs to the training thread.

    A batch that has been read stays drawn from the lease until it is given to `release`.
    """

    def __init__(self, holder: str, total_steps: int | None) -> None:
        self._holder, self._total_steps = holder, total_steps
        self._readers = weakref.WeakKeyDictionary[object, LeaseReader]()
        self._source: Iterable[Any] = ()
        self._reader: LeaseReader | None = None
        self._loading = deque[Intervals]()
        self._pass: Iterator[FedBatch] | None = None
        self._ledger = Ledger()
        self.lease = LocalLease()

    @property
    def total_steps(self) -> int | None:
        return self._total_steps or self._ledger.total_steps

    @property
    def is_dealt(self) -> bool:
        """The batches come from a lease, which a round may renew."""
        return self._reader is not None

    def add_loader(self, loader: object, reader: LeaseReader) -> None:
        self._readers[loader] = reader

    def use(self, source: Iterable[Any]) -> None:
        """Reads on from where it was, if it has been given the same object before."""
        if source is self._source:
            return
        if not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
            raise UsageError(f"batches must be a loader or another iterable, not {source!r:.80}")
        self.end_pass()
        self._source = source
        self._reader = next((r for each, r in self._readers.items() if each is source), None)
        if self._reader is not None:
            self.lease.use(replace(self._reader.cutter.terms, holder=self._holder))

    def begin_pass(self) -> None:
        """Begins the source again, if it has run out."""
        if self._reader is not None:
            self.lease.require_same_schedule()
        if self._pass is None and self._reader is None:
            self._pass = map(FedBatch, self._source)
        elif self._pass is None and self._reader is not None and self.lease.can_draw:
            reading = self._reader.read(self._loading)
            self._pass = (FedBatch(data, drawn.positions) for data, drawn in reading)

    def read(self) -> FedBatch | None:
        """Returns None once the pass is over."""
        batch = None
        try:
            batch = next(self._pass or iter(()), None)
        finally:
            if batch is None:
                self.end_pass()
        return batch

    def end_pass(self) -> None:
        self._pass = None
        if self._reader is not None:
            self._reader.stop(self._loading)

    def is_ours(self, batch: FedBatch) -> bool:
        """A round may have counted its samples, or dealt them to another peer."""
        return batch.positions <= self.lease.positions

    def release(self, batch: FedBatch) -> None:
        self.lease.put_back(batch.positions)

    def report(
        self,
        *,
        used: Collection[FedBatch],
        dropped: Collection[FedBatch],
        share: int,
        target: int,
        peers: Collection[str],
    ) -> LeaseReport | None:
        """Returns what to propose to a round. Our account changes only if that commits."""
        if self._reader is None:
            return None
        lease = self.lease
        for batch in used:
            lease.add_batch(batch.positions)
            lease.note_checked([True])
        for batch in dropped:
            lease.drop(batch.positions)
        lease.offer_work()
        report = lease.report(share, target, peers, is_idle=True, overlaps=False)
        lease.withdraw_offer()
        for batch in *used, *dropped:
            lease.draw(batch.positions)
        return report

    def follow(self, ledger: Ledger, *, is_next: bool) -> None:
        """Takes the ledger of a round, which `is_next` after ours, or that of a loaded state."""
        self._ledger = ledger
        self.lease.follow(ledger.deal, is_next=is_next)


@runtime_checkable
class FeedOwner(Protocol):
    """A `SwarmDataLoader` takes one in the place of an `Optimizer`."""

    batch_feed: BatchFeed
