"""Puts a peer's own order into a loader, after the framework has split that between the ranks."""

from collections import Counter
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from peergrad.optim._frameworks._ordering._dealt import DealtBatches, FrameworkDeal
from peergrad.optim._frameworks._ordering._replay import shallow_copy
from peergrad.optim._frameworks._ordering._samplers import OwnBatches
from peergrad.optim._frameworks._ordering._seeds import derive
from peergrad.optim._frameworks._ordering._streams import OwnStream

_BUFFERED_SAMPLES, _BUFFERED_BATCHES = 256, 16


class PeerOrder:
    """The order follows from the peer's id, the script's seed and the epoch.

    Args:
        peer_id: The same on all of a peer's ranks.
        seed: The one that the script gave its framework, if any.
        rank: Only where each rank may be sampling by itself, with no sampler that they share.
        deal: With it, a loader that the swarm can deal out takes its batches from there instead.
    """

    def __init__(
        self,
        peer_id: bytes,
        seed: object,
        *,
        rank: int | None = None,
        deal: FrameworkDeal | None = None,
    ) -> None:
        self.seed, self._rank, self._deal = derive(peer_id, seed), rank, deal
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu")
        self._uses = Counter[torch.Generator]()

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch.fill_(epoch)
            self._uses.clear()  # Lightning may ask for its loaders again.

    def apply(self, loader: Any) -> Any:
        """Returns a copy, since the script may validate with the same loader."""
        if "base_dataloader" in getattr(loader, "__dict__", ()):  # It is accelerate's wrapper.
            return _replace(loader, base_dataloader=self.apply(loader.base_dataloader))
        if _must_keep_order(loader):
            return loader
        if not isinstance(loader, DataLoader):
            return self._stream(loader, _BUFFERED_BATCHES)
        is_batched = loader.batch_sampler is not None
        if isinstance(loader.dataset, IterableDataset):
            if loader.num_workers:  # Persistent ones keep their copy of the stream.
                self._epoch.share_memory_()  # type: ignore[no-untyped-call]
            buffer = _BUFFERED_SAMPLES if is_batched else _BUFFERED_BATCHES
            return _replace(loader, dataset=self._stream(loader.dataset, buffer), _iterator=None)
        name = "batch_sampler" if is_batched else "sampler"
        batches = OwnBatches(
            _unwrap(getattr(loader, name)),
            loader.dataset,
            seed=self.seed,
            epoch=self._epoch,
            rank=self._rank,
            uses=self._uses,
        )
        if is_batched and self._deal is not None:
            return _replace(
                loader,
                batch_sampler=self._deal.batches_for(loader, batches, self.seed),
                _iterator=None,
            )
        return _replace(loader, **{name: batches}, _iterator=None)

    def _stream(self, stream: Any, buffer: int) -> OwnStream:
        return OwnStream(
            _unwrap(stream), seed=self.seed, epoch=self._epoch, rank=self._rank, buffer=buffer
        )


def _must_keep_order(loader: Any) -> bool:
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, IterDataPipe):  # torch splits it between workers only if it sees it.
        return True
    # Reading ahead would spoil a saved place, unless that is only torchdata's count of batches.
    is_torchdatas = type(loader).__module__.startswith("torchdata.stateful_dataloader")
    return hasattr(dataset if is_torchdatas else loader, "state_dict")


def _unwrap(thing: Any) -> Any:
    return thing.original if isinstance(thing, DealtBatches | OwnBatches | OwnStream) else thing


def _replace(loader: Any, **attributes: Any) -> Any:
    """A subclass may take any arguments, so we cannot call its constructor."""
    twin = shallow_copy(loader)
    vars(twin).update(attributes)
    return twin
