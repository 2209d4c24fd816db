"""Reads given samples of a sharded stream, in the training process or in a loader's worker."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from peergrad.optim._data._cutter import split_between_ranks


class ShardRequest(NamedTuple):
    """It asks for `size` samples of a shard, from its `start`th on."""

    shard: int
    start: int
    size: int


def count_shards(dataset: object) -> int | None:
    """Returns None unless it can be split as a stream of Hugging Face's `datasets` can."""
    count = getattr(dataset, "num_shards", None)
    return count if isinstance(count, int) and callable(getattr(dataset, "shard", None)) else None


class ShardReader(Dataset[tuple[int, Any]]):
    """It keeps its place in one shard, so it reads that once if the requests come in order."""

    def __init__(
        self, stream: Any, collate: Callable[[list[Any]], Any], *, rank: int, ranks: int
    ) -> None:
        self._stream, self._collate = stream, collate
        self._rank, self._ranks = rank, ranks
        self._samples: Iterator[Any] = iter(())
        self._place: tuple[int, int] | None = None
        """These are the shard and the start of `_recent`, which `_samples` goes on from."""
        self._recent: list[Any] = []

    def __getitem__(self, request: ShardRequest) -> tuple[int, Any]:
        """Returns how many of the samples exist, and this rank's batch of them."""
        found = self._read(request)
        _, part, _ = split_between_ranks(len(found), self._rank, self._ranks)
        return len(found), self._collate(found[part]) if found else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_samples": iter(()), "_place": None, "_recent": []}

    def _read(self, request: ShardRequest) -> list[Any]:
        # After an error, the next request opens the shard again.
        place, self._place = self._place, None
        if place is None or place[0] != request.shard or place[1] > request.start:
            place, self._samples, self._recent = (request.shard, 0), self._open(request.shard), []
        passed = request.start - place[1]
        unread = max(passed - len(self._recent), 0)
        self._recent = self._recent[passed:]
        missing = max(request.size - len(self._recent), 0)
        self._recent += islice(self._samples, unread, unread + missing)
        self._place = request.shard, request.start
        return self._recent[: request.size]

    def _open(self, index: int) -> Iterator[Any]:
        shard = self._stream.shard(num_shards=self._stream.num_shards, index=index)
        if not hasattr(shard, "iter"):
            return (each for each in shard)
        # In a worker, `__iter__` of a `datasets` stream would yield only that worker's part.
        return map(_only_row, shard.iter(batch_size=1))


def _only_row(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: column[0] for name, column in batch.items()}
