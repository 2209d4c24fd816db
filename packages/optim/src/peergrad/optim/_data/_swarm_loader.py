"""Defines the loader with which every sample counts once an epoch, across the whole swarm."""

from collections import deque
from collections.abc import Iterator, Sized
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from peergrad.optim._api._optimizer import Optimizer, port_of
from peergrad.optim._api._port import OptimizerPort
from peergrad.optim._data._dealer import Dealer
from peergrad.optim._data._feed import FeedOwner
from peergrad.optim._data._options import require_optimizer, without_fixed_options
from peergrad.optim._data._reader import LeaseReader
from peergrad.optim._data._shards import count_shards
from peergrad.optim._ledger._intervals import Intervals
from peergrad.optim._ledger._lease import describe_positions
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
        optimizer: The peergrad `Optimizer` that the batches are for. It may be a `Pipeline`, whose
            `step` then takes the loader itself.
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
        optimizer: Optimizer | FeedOwner,
        *,
        batch_size: int,
        epochs: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        **options: Any,
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size = require_int("batch_size", batch_size, minimum=1)
        is_fed = isinstance(optimizer, FeedOwner)
        port = None if is_fed else port_of(require_optimizer(optimizer))
        user = optimizer.batch_feed if isinstance(optimizer, FeedOwner) else port_of(optimizer)
        if epochs is None and user.total_steps is None:
            epochs = 1
        seed = require_int("seed", seed, minimum=-(2**63), maximum=2**64 - 1)
        self._size = partial(_next_size, port, batch_size)
        self._reader = LeaseReader(
            dataset,
            _schedule_of(dataset, epochs, seed if require_flag("shuffle", shuffle) else None),
            user.lease,
            without_fixed_options("a SwarmDataLoader", options, _FIXED_OPTIONS),
            batch_size=batch_size,
            next_size=self._size,
            rank=port.ranks.index if port else 0,
            ranks=port.ranks.count if port else 1,
        )
        self._epoch: int | None = None
        self._dealer: Dealer | None = None
        if isinstance(optimizer, FeedOwner):
            optimizer.batch_feed.add_loader(self, self._reader)
        else:
            self._dealer = Dealer(optimizer, self._reader.cutter.terms)
            self._dealer.begin()

    @property
    def epoch(self) -> int:
        """The latest batch is of this epoch, from 0. Near a boundary, peers are in different ones.

        Outside a loop, it is the number of epochs that have wholly counted.
        """
        deal = self._reader.cutter.lease.deal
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
        deal = self._reader.cutter.lease.deal
        return [] if deal is None else describe_positions(deal.schedule, deal.skipped)

    def __len__(self) -> int:
        if (schedule := self._reader.cutter.schedule).is_stream:
            raise TypeError("a SwarmDataLoader of a stream has no length")
        return -(-schedule.length // (self._size() * self._reader.cutter.ranks))

    def __iter__(self) -> Iterator[Any]:
        if (dealer := self._dealer) is None:
            raise UsageError(
                "give a pipeline's SwarmDataLoader itself to step(), with a collate_fn that makes "
                "(inputs, targets); to look at the data or to evaluate, use a plain DataLoader"
            )
        port = dealer.port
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
                    yield from self._load(dealer, loading)
                else:
                    dealer.wait()
        finally:
            if port.loop is loading:
                self._epoch = None
                self._reader.stop(loading)

    def _load(self, dealer: Dealer, loading: deque[Intervals]) -> Iterator[Any]:
        for batch, drawn in self._reader.read(loading):
            dealer.port.add_batch(drawn.samples, drawn.positions)
            self._epoch = dealer.schedule.epoch_of(drawn.positions.start)
            yield batch
            if dealer.port.loop is not loading:
                raise UsageError("this loop is out of date: another has begun for its optimizer")
            if dealer.optimizer.finished:
                return


def _next_size(port: OptimizerPort | None, largest: int) -> int:
    if port is None or not port.quota.is_adaptive:
        return largest
    return port.quota.batch_size(smallest=1, largest=largest)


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
