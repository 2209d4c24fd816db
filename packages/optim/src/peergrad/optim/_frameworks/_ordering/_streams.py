"""Gives a stream a peer's own order.

A shuffle buffer alone would leave all peers in the same part of the stream, with the same samples.
So an epoch is several passes over it, and each takes its own random share. A peer then sees a given
sample early only by chance, and still sees each exactly once.
"""

import inspect
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from peergrad.optim._frameworks._ordering._replay import (
    ReadOnceError,
    fingerprint,
    is_from_datasets,
    snapshot,
)
from peergrad.optim._frameworks._ordering._seeds import Randomness, derive, draw_seeds
from peergrad.utils import UsageError

# Two peers have one in this many of their first samples in common, and read this many times more.
_PASSES = 8
# With this many shards in an order of its own, a peer seldom reads the one that another does.
_ENOUGH_SHARDS = 32
_PROBED_SAMPLES = 4
_BLOCKS_PER_CHECK = 8


class OwnStream(IterableDataset[Any]):
    """It yields what `original` does in this worker and rank. Its attributes are the original's,
    since a `worker_init_fn` may read and set them to split the stream.
    """

    original: Any
    _own: tuple[int, torch.Tensor, int | None, int]

    def __init__(
        self, original: Any, *, seed: int, epoch: torch.Tensor, rank: int | None, buffer: int
    ) -> None:
        vars(self).update(original=original, _own=(seed, epoch, rank, buffer))

    def __getattr__(self, name: str) -> Any:
        """A saved place would be wrong, so a loader that wants one has to count our samples."""
        if name in ("original", "state_dict", "load_state_dict") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)

    def __len__(self) -> int:
        return len(self.original)  # The frameworks take its TypeError for having no length.

    def __iter__(self) -> Iterator[Any]:
        seed, epoch, rank, buffer = self._own
        worker, seeds = get_worker_info(), draw_seeds(seed)
        # Workers may begin in different epochs after a resume, so nothing that they share uses it.
        own = derive(seed, int(epoch), rank, worker and worker.id)
        stream, passes = self.original, _PASSES
        if is_from_datasets(stream) and stream.n_shards > 1 and not _uses_positions(stream):
            # The workers and ranks deal out the shards, so they all need the same order of those.
            stream = _with_shuffled_shards(stream, seed)
            if stream.n_shards >= _ENOUGH_SHARDS and not _begin_alike(stream, self.original, seeds):
                passes = 1
        try:
            start = snapshot(stream)
        except ReadOnceError:
            yield from _Reading(stream, seeds).whole()
            return
        # The probe stays open, since closing it could close a source that it shares.
        probe = _Reading(snapshot(start), seeds) if passes > 1 else None
        expected = probe and probe.peek()
        first = _Reading(stream, seeds)
        if probe and first.peek() != expected:
            # A buffer would hide from the optimizer that peers have the same samples, if they do.
            yield from first.whole()
        else:
            samples = _in_passes(first, start, seeds, passes, own)
            yield from _buffered(samples, buffer, random.Random(own))


class _Reading:
    """A reading is one pass. The same `seeds` give the stream the same random numbers."""

    def __init__(self, stream: Iterable[Any], seeds: list[int]) -> None:
        self._randomness = Randomness(seeds)
        with self._randomness.in_use():
            self._samples = iter(stream)
        self.summary = 0
        """It hashes the count of the samples so far, and some of their contents."""

    def peek(self) -> list[int]:
        head = self._take(_PROBED_SAMPLES)
        self._samples = itertools.chain(head, self._samples)
        return list(map(fingerprint, head))

    def whole(self) -> Iterator[Any]:
        while block := self._take(1):
            yield from block

    def share(self, number: int, passes: int, seed: int) -> Iterator[Any]:
        """Of each block of `passes` samples, it takes one that no other `number` does."""
        shifts = random.Random(derive(seed, "shares"))
        for index in itertools.count():
            if not (block := self._take(passes)):
                return
            is_checked = passes > 1 and index % _BLOCKS_PER_CHECK == 0
            self.summary = derive(self.summary, len(block), is_checked and fingerprint(block[0]))
            place = (number + shifts.randrange(passes)) % passes
            yield from block[place : place + 1]

    def _take(self, count: int) -> list[Any]:
        with self._randomness.in_use():
            block = []
            for _ in range(count):
                try:
                    block.append(next(self._samples))
                except StopIteration:
                    self._samples = iter(())  # A stream that is its own iterator may begin again.
                    break
            return block


def _in_passes(
    first: _Reading, start: Any, seeds: list[int], passes: int, seed: int
) -> Iterator[Any]:
    yield from first.share(0, passes, seed)
    for number in range(1, passes):
        reading = _Reading(snapshot(start), seeds)
        yield from reading.share(number, passes, seed)
        if reading.summary != first.summary:
            raise UsageError(
                f"the {type(start).__name__} began alike each time that it was read, but then "
                "gave other samples, so this peer cannot take each once in an order of its own; "
                "seed the stream, or give each peer its own and pass keep_order=True"
            )


def _buffered(samples: Iterator[Any], size: int, shuffler: random.Random) -> Iterator[Any]:
    buffer = list(itertools.islice(samples, size))
    for sample in samples:
        place = shuffler.randrange(size)
        yield buffer[place]
        buffer[place] = sample
    shuffler.shuffle(buffer)
    yield from buffer


def _with_shuffled_shards(stream: Any, seed: int) -> Any:
    """Unlike `set_epoch`, this leaves alone which samples a `take` or a `skip` holds out."""
    # By default, newer releases merge shards, which would leave some workers and ranks without.
    known = inspect.signature(stream.shuffle).parameters
    options = {"max_buffer_input_shards": 1} if "max_buffer_input_shards" in known else {}
    shuffled = stream.shuffle(seed=seed, buffer_size=1, **options)
    shuffled.set_epoch(stream.epoch)
    return shuffled


def _uses_positions(stream: Any) -> bool:
    """A filter by index may hold samples out, and would pick others from shuffled shards."""
    parts = [getattr(stream, name, None) for name in ("_ex_iterable", "ex_iterable")]
    parts += getattr(stream, "ex_iterables", ())
    inner = (_uses_positions(part) for part in parts if part is not None)
    return getattr(stream, "with_indices", False) or any(inner)


def _begin_alike(one: Any, other: Any, seeds: list[int]) -> bool:
    """After a `take` or a `skip`, `datasets` keeps the order of the shards and does not say so."""
    return _Reading(snapshot(one), seeds).peek() == _Reading(snapshot(other), seeds).peek()
