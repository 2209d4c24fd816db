"""Defines the loader with which every sample counts once an epoch, across the whole swarm."""

from collections import deque
from collections.abc import Iterator, Sized
from itertools import cycle
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from peergrad.optim._api._optimizer import Optimizer, port_of
from peergrad.optim._data._dealer import Dealer, Draw
from peergrad.optim._data._options import require_optimizer, without_fixed_options
from peergrad.optim._data._shards import ShardReader, ShardRequest, count_shards
from peergrad.optim._ledger._intervals import NOTHING, Intervals
from peergrad.optim._ledger._lease import LeaseTerms, describe_positions
from peergrad.optim._ledger._schedule import DataSchedule
from peergrad.utils import UsageError, require_flag, require_int

# Any other value of these would take the order out of our hands, or leave samples out.
_FIXED_OPTIONS = {"sampler": None, "batch_sampler": None, "drop_last": False, "in_order": True}


class SwarmDataLoader:
    """This loader deals a dataset out among the peers, so that each sample counts once an epoch.

    One loop over it covers all the epochs, and ends when the run has finished. All peers must give
    it the same dataset, `epochs` and `seed`. Its place in the data is part of the run's state, so
    it needs no checkpoint of its own. With several ranks, all must make the same calls.

    A `step()` counts the batches that were yielded since the last one, and needs no `batch_size`.
    While the loader has nothing to deal, it takes part in the run's rounds, so the weights may
    change. It first calls `step()` and `zero_grad()` for any batches that have accumulated. A new
    loop begins with `zero_grad()`, and gets the batches again that the last one did not step.

    `len(loader)` is the number of batches in an epoch, for all the peers together.

    Args:
        dataset: One with a length and indices, or a stream of Hugging Face's `datasets`, which is
            dealt by the shard. Any stream with its `num_shards` and `shard` will do.
        optimizer: The peergrad `Optimizer` that the batches are for.
        batch_size: That of one rank. Under `Adaptive`, batches are smaller where that fits better.
        epochs: The run finishes when these have counted, unless it has ended sooner. By default
            there is one, or as many as it takes if the run has `total_steps`.
        seed: It decides the order of each epoch.
        shuffle: With False, the samples or shards are dealt in their own order.
        options: For `DataLoader`, such as `num_workers`, `collate_fn` and `pin_memory`.
    """

    def __init__(
        self,
        dataset: Any,
        optimizer: Optimizer,
        *,
        batch_size: int,
        epochs: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        **options: Any,
    ) -> None:
        self.dataset = dataset
        self.batch_size = require_int("batch_size", batch_size, minimum=1)
        port = port_of(require_optimizer(optimizer))
        if epochs is None and port.total_steps is None:
            epochs = 1
        seed = require_int("seed", seed, minimum=-(2**63), maximum=2**64 - 1)
        schedule = _schedule_of(dataset, epochs, seed if require_flag("shuffle", shuffle) else None)
        options = without_fixed_options("a SwarmDataLoader", options, _FIXED_OPTIONS)
        self._requests = _Requests()
        if schedule.is_stream:
            collate, ranks = options.pop("collate_fn", None) or default_collate, port.ranks
            dataset = ShardReader(dataset, collate, rank=ranks.index, ranks=ranks.count)
            options |= {"sampler": self._requests, "batch_size": None, "collate_fn": _unchanged}
        else:
            options |= {"batch_sampler": self._requests}
        self._loader = loader = DataLoader[Any](dataset, **options)
        terms = LeaseTerms(
            schedule=schedule,
            batch_size=self.batch_size,
            batches_ahead=loader.num_workers * (loader.prefetch_factor or 0),
            readers=max(loader.num_workers, 1),
        )
        self._dealer = Dealer(optimizer, terms)
        self._shards = [NOTHING] * terms.readers
        """Each worker is reading the shard that has these positions."""
        self._epoch: int | None = None
        self._dealer.begin()

    @property
    def epoch(self) -> int:
        """The latest batch is of this epoch, from 0. Near a boundary, peers are in different ones.

        Outside a loop, it is the number of epochs that have wholly counted.
        """
        deal = self._dealer.lease.deal
        if self._epoch is not None or deal is None:
            return self._epoch or 0
        left = [each.start for each in (deal.free, *deal.leases.values()) if each]
        return deal.schedule.epoch_of(min(left, default=deal.schedule.positions.end))

    @property
    def skipped(self) -> list[tuple[int, ...]]:
        """These samples gave no finite gradient in four tries, and so have not counted.

        Each is an epoch and an index, or for a stream an epoch, a shard and a place in that. Only
        the last 256 batches or so are kept.
        """
        deal = self._dealer.lease.deal
        return [] if deal is None else describe_positions(deal.schedule, deal.skipped)

    def __len__(self) -> int:
        if (schedule := self._dealer.schedule).is_stream:
            raise TypeError("a SwarmDataLoader of a stream has no length")
        return -(-schedule.length // (self._size() * self._dealer.ranks))

    def __iter__(self) -> Iterator[Any]:
        dealer, port = self._dealer, self._dealer.port
        port.loop = loading = deque[Intervals]()
        # An earlier loop may have been cut short, and left batches or their gradients behind.
        dealer.take_back_unstepped_batches()
        dealer.lease.put_back_all()
        dealer.begin()
        try:
            while not dealer.optimizer.finished:
                if not port.has_dealt_batches:  # An interrupted `step()` may have lost some.
                    dealer.lease.put_back_all()
                if dealer.lease.can_draw:
                    yield from self._load(loading)
                else:
                    dealer.wait()
        finally:
            if port.loop is loading:
                self._requests.source, self._epoch = iter(()), None
                while loading:
                    dealer.lease.put_back(loading.popleft())

    def _load(self, loading: deque[Intervals]) -> Iterator[Any]:
        """Yields batches until the lease has run out, and the workers have delivered."""
        dealer, lease = self._dealer, self._dealer.lease
        draw = self._shard_requests if dealer.schedule.is_stream else self._index_requests
        self._requests.source = draw(loading)
        batches = iter(self._loader)
        while not dealer.optimizer.finished:
            try:
                batch = next(batches)
            except StopIteration:
                return
            except Exception:
                if loading:  # Or every later loop would begin with the sample that has failed.
                    lease.drop(loading.popleft())
                raise
            if not (positions := loading.popleft()) <= lease.positions:
                lease.put_back(positions)  # They have been dealt to another peer meanwhile.
                continue
            if dealer.schedule.is_stream:
                found, batch = batch
                drawn = self._existing(positions, found)
            else:
                drawn = dealer.split(positions)
            if drawn.positions:
                dealer.port.add_batch(drawn.samples, drawn.positions)
                self._epoch = dealer.schedule.epoch_of(positions.start)
                yield batch
                if dealer.port.loop is not loading:
                    raise UsageError(
                        "this loop is out of date: another has begun for its optimizer"
                    )

    def _index_requests(self, loading: deque[Intervals]) -> Iterator[list[int]]:
        dealer = self._dealer
        while dealer.lease.can_draw:
            drawn = dealer.split(dealer.next_positions(self._size()))
            dealer.lease.draw(drawn.positions)
            loading.append(drawn.positions)
            yield dealer.indices_of(drawn)

    def _shard_requests(self, loading: deque[Intervals]) -> Iterator[ShardRequest]:
        """The workers get requests in turn, so each stays with one shard for as long as it can."""
        lease, schedule = self._dealer.lease, self._dealer.schedule
        for worker in cycle(range(len(self._shards))):
            if not lease.can_draw:
                return
            untouched = lease.available
            for shard in self._shards:
                untouched -= shard
            usable = (lease.available & self._shards[worker]) or untouched or lease.available
            self._shards[worker] = shard = schedule.shard_around(usable.start)
            first_run = Intervals(usable.bounds[:2]) & shard
            lease.draw(positions := first_run.first(self._size() * self._dealer.ranks))
            loading.append(positions)
            start = positions.start - shard.start
            yield ShardRequest(schedule.index_at(shard.start), start, positions.size)

    def _existing(self, positions: Intervals, found: int) -> Draw:
        """Returns the batch that these positions make, of which only the first `found` exist."""
        drawn, lease = self._dealer.split(positions.first(found)), self._dealer.lease
        if found < positions.size:
            lease.note_end_of_shard(positions.start + found)
        if drawn.positions != positions:
            lease.put_back(positions - drawn.positions)
        return drawn

    def _size(self) -> int:
        quota, size = self._dealer.port.quota, self.batch_size
        return quota.batch_size(smallest=1, largest=size) if quota.is_adaptive else size


class _Requests:
    """This is the sampler of the inner `DataLoader`, which cannot be given another for each use."""

    source: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.source


def _schedule_of(dataset: object, epochs: int | None, seed: int | None) -> DataSchedule:
    is_indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    if is_indexed and isinstance(dataset, Sized):
        length, is_stream = len(dataset), False
    elif (shards := count_shards(dataset)) is not None:
        length, is_stream = shards, True
    else:
        raise UsageError(
            "the dataset must have a length and indices, or be a stream with `num_shards` and "
            f"`shard` as those of `datasets` are; {type(dataset).__name__} cannot be dealt out"
        )
    if not length:
        raise UsageError("the dataset is empty")
    if epochs is not None:
        epochs = require_int("epochs", epochs, minimum=1)
    schedule = DataSchedule(length=length, is_stream=is_stream, seed=seed, epochs=epochs)
    if not schedule.is_within_limit:
        raise UsageError("a run can deal at most 2**62 samples or 2**30 shards; lower `epochs`")
    return schedule


def _unchanged(item: Any) -> Any:
    return item
