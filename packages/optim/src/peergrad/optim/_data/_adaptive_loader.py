"""Defines a `DataLoader` whose batches follow this peer's part of the swarm's target."""

from collections import deque
from collections.abc import Callable, Iterator, Sized
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from peergrad.optim._api._optimizer import Optimizer, port_of
from peergrad.optim._data._options import require_optimizer, without_fixed_options
from peergrad.optim._data._order import SampleOrder
from peergrad.utils import UsageError, require_flag, require_int

T = TypeVar("T")

# Any other value of these would take the order or the sizes out of our hands.
_FIXED_OPTIONS = {
    "batch_size": None,
    "sampler": None,
    "batch_sampler": None,
    "shuffle": True,
    "in_order": True,
}


class AdaptiveDataLoader(DataLoader[T]):
    """This loader picks the size of each batch, and tells `optimizer`, so `step()` needs none.

    It is for data that is this peer's own. If all peers have the same, use `SwarmDataLoader`.

    Each peer and rank shuffles the whole dataset in its own way. A loop over the loader goes on to
    the end of the present pass, wherever the last one stopped. A peer's ranks must all give the
    same arguments, or their passes end at different steps.

    A `step()` counts all the batches that were drawn since the last one, except under `no_grad`. If
    you skip some or fetch ahead, pass `step(batch_size=)`. A batch that fails to load raises its
    error, and the next loop begins after it. The size follows the measured rate, so batches are
    smaller for a while after a pause. With local steps it is always `largest`.

    `len(loader)` is the number of batches in a whole pass at the present size. The options
    `batch_size`, `sampler`, `batch_sampler`, `shuffle` and `in_order` are refused.

    Args:
        dataset: One with a length and indices.
        optimizer: The peergrad `Optimizer` that the batches are for.
        largest: The largest batch that fits on a rank.
        smallest: The smallest that is worth computing. Only the last of a pass may be smaller.
        drop_last: Leaves the last batch of a pass out if it is short.
        options: For `DataLoader`, such as `num_workers`, `collate_fn` and `pin_memory`.
    """

    def __init__(
        self,
        dataset: Dataset[T],
        optimizer: Optimizer,
        *,
        largest: int,
        smallest: int = 1,
        drop_last: bool = False,
        **options: Any,
    ) -> None:
        require_optimizer(optimizer)
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise UsageError("the dataset must have a length and indices, so that it can shuffle")
        self._smallest = require_int("smallest", smallest, minimum=1)
        self._largest = require_int("largest", largest, minimum=self._smallest)
        if len(dataset) < (self._smallest if require_flag("drop_last", drop_last) else 1):
            raise UsageError(f"the dataset has {len(dataset)} samples, too few for a batch")
        options = without_fixed_options("an AdaptiveDataLoader", options, _FIXED_OPTIONS)
        self._port = port_of(optimizer)
        self._order = SampleOrder(len(dataset), self._port.quota.owner, optimizer.global_step)
        self._batches = _Batches(self._order, lambda: self.micro_batch_size, drop_last)
        super().__init__(dataset, batch_sampler=self._batches, **options)

    @property
    def micro_batch_size(self) -> int:
        """The next batch to be loaded has this size. Those loaded ahead by workers keep theirs."""
        return self._port.quota.batch_size(smallest=self._smallest, largest=self._largest)

    @property
    def epoch(self) -> int:
        """This peer has completed this many passes."""
        return self._order.epoch

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._batches.sizes = sizes = deque[int]()
        epoch = self.epoch
        for batch in self._load(sizes):
            self._order.advance(size := sizes.popleft())
            if torch.is_grad_enabled():  # A batch for evaluation is behind no gradient.
                self._port.add_batch(size)
            yield batch
            if self._batches.sizes is not sizes:
                raise UsageError("this loop is out of date: the loader was restored or restarted")
        if self.epoch == epoch:
            self._order.end_pass()

    def state_dict(self) -> dict[str, Any]:
        """Returns how far this peer has got, by the batches that it was given, as plain data."""
        return self._order.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Goes on with the rest of that pass: in the same order if the peer id and rank are the
        same, and otherwise in a new one, so that peers which load one state still differ.
        """
        self._order.load(state_dict)
        self._batches.sizes = deque()

    def _load(self, sizes: deque[int]) -> Iterator[Any]:
        batches = super().__iter__()
        try:
            yield from batches
        except Exception:
            if sizes:  # Or every later loop would begin with the sample that has failed.
                self._order.advance(sizes.popleft())
            raise


class _Batches(Sampler[list[int]]):
    """This sampler cuts the rest of a pass into batches, each of the size that is then wanted."""

    def __init__(self, order: SampleOrder, size: Callable[[], int], drop_last: bool) -> None:
        self._order = order
        self._wanted_size = size
        self._drop_last = drop_last
        self.sizes: deque[int] = deque()
        """The batches that are being loaded have these sizes."""

    def __iter__(self) -> Iterator[list[int]]:
        rest, sizes = self._order.rest(), self.sizes
        while len(rest) >= self._fewest(size := self._size()):
            batch, rest = rest[:size], rest[size:]
            sizes.append(len(batch))
            yield batch.tolist()

    def __len__(self) -> int:
        """Returns the number of batches in a whole pass at the present size."""
        full, tail = divmod(self._order.length, size := self._size())
        return full + (tail >= self._fewest(size))

    def _size(self) -> int:
        return min(self._wanted_size(), self._order.length)

    def _fewest(self, size: int) -> int:
        return size if self._drop_last else 1
