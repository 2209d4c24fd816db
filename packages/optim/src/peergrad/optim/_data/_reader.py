"""Reads the samples of this peer's lease through a `DataLoader`."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import cycle
from typing import Any

from torch.utils.data import DataLoader, default_collate

from peergrad.optim._data._cutter import Draw, LeaseCutter
from peergrad.optim._data._shards import ShardReader, ShardRequest
from peergrad.optim._ledger._intervals import NOTHING, Intervals
from peergrad.optim._ledger._lease import LeaseTerms, LocalLease
from peergrad.optim._ledger._schedule import DataSchedule


class LeaseReader:
    """One pass reads at a time. Its `loading` has the positions that the workers are at."""

    def __init__(
        self,
        dataset: Any,
        schedule: DataSchedule,
        lease: LocalLease,
        options: Mapping[str, Any],
        *,
        batch_size: int,
        next_size: Callable[[], int],
        rank: int,
        ranks: int,
    ) -> None:
        self._requests, self._size, options = _Requests(), next_size, dict(options)
        if schedule.is_stream:
            collate = options.pop("collate_fn", None) or default_collate
            dataset = ShardReader(dataset, collate, rank=rank, ranks=ranks)
            options |= {"sampler": self._requests, "batch_size": None, "collate_fn": _unchanged}
        else:
            options |= {"batch_sampler": self._requests}
        self._loader = loader = DataLoader[Any](dataset, **options)
        terms = LeaseTerms(
            schedule=schedule,
            batch_size=batch_size,
            batches_ahead=loader.num_workers * (loader.prefetch_factor or 0),
            readers=max(loader.num_workers, 1),
        )
        self.cutter = LeaseCutter(lease, terms, rank=rank, ranks=ranks)
        self._shards = [NOTHING] * terms.readers
        """Each worker is reading the shard that has these positions."""

    def read(self, loading: deque[Intervals]) -> Iterator[tuple[Any, Draw]]:
        """Yields batches until the lease has run out, and the workers have delivered."""
        cutter, lease = self.cutter, self.cutter.lease
        draw = self._shard_requests if cutter.schedule.is_stream else self._index_requests
        self._requests.source = draw(loading)
        batches = iter(self._loader)
        while True:
            try:
                batch = next(batches)
            except StopIteration:
                return
            except Exception:
                if loading:  # Or every later pass would begin with the sample that has failed.
                    lease.drop(loading.popleft())
                raise
            if not (positions := loading.popleft()) <= lease.positions:
                lease.put_back(positions)  # They have been dealt to another peer meanwhile.
                continue
            if cutter.schedule.is_stream:
                found, batch = batch
                drawn = self._existing(positions, found)
            else:
                drawn = cutter.split(positions)
            if drawn.positions:
                yield batch, drawn

    def stop(self, loading: deque[Intervals]) -> None:
        """Ends a pass, and puts back what it has read ahead."""
        self._requests.source = iter(())
        while loading:
            self.cutter.lease.put_back(loading.popleft())

    def _index_requests(self, loading: deque[Intervals]) -> Iterator[list[int]]:
        cutter = self.cutter
        while cutter.lease.can_draw:
            drawn = cutter.split(cutter.next_positions(self._size()))
            cutter.lease.draw(drawn.positions)
            loading.append(drawn.positions)
            yield cutter.indices_of(drawn)

    def _shard_requests(self, loading: deque[Intervals]) -> Iterator[ShardRequest]:
        """The workers get requests in turn, so each stays with one shard for as long as it can."""
        lease, schedule = self.cutter.lease, self.cutter.schedule
        for worker in cycle(range(len(self._shards))):
            if not lease.can_draw:
                return
            untouched = lease.available
            for shard in self._shards:
                untouched -= shard
            usable = (lease.available & self._shards[worker]) or untouched or lease.available
            self._shards[worker] = shard = schedule.shard_around(usable.start)
            first_run = Intervals(usable.bounds[:2]) & shard
            lease.draw(positions := first_run.first(self._size() * self.cutter.ranks))
            loading.append(positions)
            start = positions.start - shard.start
            yield ShardRequest(schedule.index_at(shard.start), start, positions.size)

    def _existing(self, positions: Intervals, found: int) -> Draw:
        """Returns the batch that these positions make, of which only the first `found` exist."""
        drawn, lease = self.cutter.split(positions.first(found)), self.cutter.lease
        if found < positions.size:
            lease.note_end_of_shard(positions.start + found)
        if drawn.positions != positions:
            lease.put_back(positions - drawn.positions)
        return drawn


class _Requests:
    """This is the sampler of the inner `DataLoader`, which cannot be given another for each use."""

    source: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.source


def _unchanged(item: Any) -> Any:
    return item
