"""Has a framework's loader take its batches from the swarm's deal, as `SwarmDataLoader` does.

A framework reads batches ahead, and may never train on the last few. So a batch counts toward a
step only once the adapter has claimed it.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from peergrad.optim._api._optimizer import Optimizer, port_of
from peergrad.optim._data._dealer import Dealer
from peergrad.optim._frameworks._ordering._samplers import OwnBatches, layers_of
from peergrad.optim._ledger._intervals import NOTHING, Intervals
from peergrad.optim._ledger._lease import LeaseTerms
from peergrad.optim._ledger._schedule import DataSchedule
from peergrad.utils import MismatchError

logger = logging.getLogger("peergrad.optim")

# These go by name, since some belong to a framework that may not be installed.
_WRAPPERS = {"BatchSampler", "BatchSamplerShard"}
_EACH_ONCE = {"DistributedSampler", "RandomSampler", "SeedableRandomSampler", "SequentialSampler"}


class FrameworkDeal:
    """This pairs the batches that a framework has drawn with those that it trains on, in order."""

    def __init__(self, peer: Callable[[], Optimizer | None], *, ranks: int) -> None:
        """`peer` returns None while there is nobody to deal for."""
        self._peer, self._ranks = peer, ranks
        self._dealer: Dealer | None = None
        self._reader: object = None
        self._unclaimed: deque[Intervals] = deque()
        self._has_given_up = False
        self.batches_to_skip = 0
        """A framework that resumes passes over so many. The deal knows its own place."""

    def batches_for(self, loader: DataLoader[Any], own: OwnBatches, seed: int) -> BatchSampler:
        """Returns `own`, unless the loader is one that takes each sample once in any order."""
        if (batcher := _plain_batcher(loader, own.original, self._ranks)) is None:
            return own
        terms = LeaseTerms(
            schedule=DataSchedule(length=len(loader.dataset), seed=seed, epochs=None),  # type: ignore[arg-type]
            takes_any_seed=True,  # A framework's seed may differ between peers.
            batch_size=batcher.batch_size,
            batches_ahead=loader.num_workers * (loader.prefetch_factor or 0) + 1,
        )
        return DealtBatches(self, own, terms, are_full=batcher.drop_last or self._ranks > 1)

    def claim(self) -> Intervals:
        """Returns the positions of the batch that the framework is about to train on."""
        return self._unclaimed.popleft() if self._unclaimed else NOTHING

    def draw(self, reader: object, terms: LeaseTerms, *, is_full: bool) -> list[int] | None:
        """Returns this rank's indices for the next batch of a pass, or None if none are dealt."""
        if self.batches_to_skip:
            self.batches_to_skip -= 1
            return None
        if reader is not self._reader:  # What an earlier pass has read ahead is lost.
            self._reader = reader
            while self._unclaimed:
                if (positions := self._unclaimed.popleft()) and self._dealer is not None:
                    self._dealer.lease.put_back(positions)
        if (dealer := self._dealer_with_lease(terms)) is None:
            self._unclaimed.append(NOTHING)
            return None
        drawn = dealer.split(dealer.next_positions(terms.batch_size, spans_epochs=is_full))
        dealer.lease.draw(drawn.positions)
        self._unclaimed.append(drawn.positions)
        return dealer.indices_of(drawn)

    def _dealer_with_lease(self, terms: LeaseTerms) -> Dealer | None:
        while (peer := self._peer()) is not None and not (peer.finished or self._has_given_up):
            try:
                if self._dealer is None or self._dealer.terms != terms:
                    self._dealer = Dealer(peer, terms)
                    self._dealer.begin()
                if self._dealer.lease.can_draw:
                    return self._dealer
                self._dealer.wait()
            except MismatchError:
                lease = port_of(peer).lease
                if not (difference := lease.difference_from_run()):
                    raise
                text = "this peer goes through its data in an order of its own, since %s"
                logger.warning(text, difference)
                self._has_given_up = True
        return None


class DealtBatches(BatchSampler):
    """A pass has as many batches as `own` has. It takes them from that while none are dealt."""

    def __init__(
        self, deal: FrameworkDeal, own: OwnBatches, terms: LeaseTerms, *, are_full: bool
    ) -> None:
        self._deal, self._own, self._terms, self._are_full = deal, own, terms, are_full

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._own, name)

    def __len__(self) -> int:
        return len(self._own)

    def __iter__(self) -> Iterator[Any]:
        reader, own = object(), iter(self._own)
        for _ in range(len(self)):
            yield self._deal.draw(reader, self._terms, is_full=self._are_full) or next(own)


def _plain_batcher(loader: DataLoader[Any], sampler: object, ranks: int) -> BatchSampler | None:
    """Returns the layer that makes the batches, if the ranks split one plain pass between them."""
    *wrappers, source = layers_of(sampler)
    splits = source.num_replicas if isinstance(source, DistributedSampler) else 1
    for each in wrappers:
        splits *= 0 if getattr(each, "split_batches", False) else getattr(each, "num_processes", 1)
    is_plain = (
        bool(wrappers)
        and all(type(each).__name__ in _WRAPPERS for each in wrappers)
        and type(source).__name__ in _EACH_ONCE
        and not getattr(source, "replacement", False)
        and (isinstance(source, DistributedSampler) or 0 < len(source) == len(loader.dataset))  # type: ignore[arg-type]
    )
    # A loader that saves its place would skip to it, and others may deliver out of order.
    keeps_step = not hasattr(loader, "state_dict") and getattr(loader, "in_order", True)
    return wrappers[-1] if is_plain and keeps_step and splits == ranks else None
