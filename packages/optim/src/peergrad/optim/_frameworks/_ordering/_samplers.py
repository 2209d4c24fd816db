"""Gives a dataset with indices a peer's own order."""

import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from peergrad.optim._frameworks._ordering._seeds import Randomness, derive, draw_seeds

# The most indices that are shuffled together. Their lists take about 700 MB.
_LONGEST_WINDOW = 2**24
# These go by name, since most belong to a framework that may not be installed.
_WRAPPERS = {"BatchSampler", "BatchSamplerShard", "DistributedSamplerWrapper"}
# It does not matter to these which samples share a batch.
_UNGROUPED = {
    "DistributedSampler",
    "RandomSampler",
    "SeedableRandomSampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
    "range",
}
# A seed is all that these need, and they place their batches with care.
_SELF_SHUFFLING = {"BatchRebalanceSampler", "LengthGroupedSampler"}


class OwnBatches(BatchSampler):
    """It yields what `original` does on this rank, so the ranks split the data as they did.

    `original` draws from generators with this peer's seed. It may ignore them, so what it yields
    is shuffled too: as whole batches, unless it is known not to care which samples share one.
    """

    def __init__(
        self,
        original: Iterable[Any],
        dataset: object,
        *,
        seed: int,
        epoch: torch.Tensor,
        rank: int | None,
        uses: Counter[torch.Generator],
    ) -> None:
        self.original = original
        self._seed, self._epoch = seed, epoch
        layers = list(layers_of(original))
        self._rank = None if any(isinstance(each, DistributedSampler) for each in layers) else rank
        self._source: Any = next(each for each in layers if type(each).__name__ not in _WRAPPERS)
        self._window = min(len(dataset), _LONGEST_WINDOW) if isinstance(dataset, Sized) else 2**20
        # Loaders that share a generator must not draw alike, and those with equal ones still must.
        generators = {torch.default_generator, *_generators_of(layers)}
        self._turns = {generator: uses[generator] for generator in generators}
        uses.update(generators)
        self._passes = Counter[int]()
        """They count by epoch, since Lightning repeats a short loader within one."""

    def __getattr__(self, name: str) -> Any:
        """The frameworks look through us for `set_epoch`. A saved place would be wrong, since we
        read ahead, so a loader that wants one has to count our batches.
        """
        if name in ("original", "state_dict", "load_state_dict") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        return len(self.original)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        epoch = int(self._epoch)
        seed = derive(self._seed, epoch, self._passes[epoch])
        kind = type(self._source).__name__
        is_ungrouped = kind in _UNGROUPED and self._source is not self.original
        is_seeded = kind in _SELF_SHUFFLING and getattr(self._source, "shuffle", True)
        # Ranks keep whole batches in step, since a sampler may have matched them in cost or task.
        shuffler = random.Random(derive(seed, self._rank if is_ungrouped else None))
        for batches in self._windows(seed):
            if is_ungrouped:
                yield from _shuffle_samples(batches, shuffler)
            else:
                yield from batches if is_seeded else _shuffle_batches(batches, shuffler)
        self._passes[epoch] += 1

    def _windows(self, seed: int) -> Iterator[list[Any]]:
        """Each is as long as the dataset, so there are several only if the sampler repeats that."""
        randomness = self._randomness(seed)
        with randomness.in_use():
            batches = iter(self.original)
        while True:
            window, samples = [], 0
            with randomness.in_use():
                for batch in batches:
                    # A sampler may fill the same list again.
                    window.append(batch.copy() if isinstance(batch, list) else batch)
                    if (samples := samples + _size(batch)) >= self._window:
                        break
            if not window:
                return
            yield window

    def _randomness(self, seed: int) -> Randomness:
        turns = dict(self._turns)
        own = derive(seed, turns.pop(torch.default_generator))
        return Randomness(
            [derive(own, each) for each in range(3)] if self._rank is None else draw_seeds(own),
            [(each, derive(seed, each.initial_seed(), turn)) for each, turn in turns.items()],
        )


def layers_of(sampler: Any) -> Iterator[Any]:
    """Yields the sampler, and those that it wraps, from the outside in."""
    yield sampler
    holder = getattr(sampler, "dataset", None) if isinstance(sampler, DistributedSampler) else None
    for owner, name in (sampler, "batch_sampler"), (sampler, "sampler"), (holder, "_sampler"):
        if (inner := getattr(owner, name, None)) is not None and inner is not sampler:
            yield from layers_of(inner)
            return


def _generators_of(layers: list[Any]) -> Iterator[torch.Generator]:
    for layer in layers:
        values = getattr(layer, "__dict__", {}).values()
        yield from (each for each in values if isinstance(each, torch.Generator))


def _size(batch: object) -> int:
    return max(len(batch), 1) if isinstance(batch, list) or getattr(batch, "ndim", 0) else 1  # type: ignore[arg-type]


def _shuffle_samples(batches: list[Any], shuffler: random.Random) -> Iterator[list[Any]]:
    shuffler.shuffle(samples := list(itertools.chain.from_iterable(batches)))
    rest = iter(samples)
    return (list(itertools.islice(rest, len(batch))) for batch in batches)


def _shuffle_batches(batches: list[Any], shuffler: random.Random) -> list[Any]:
    """A lone short batch stays last, which is the only place where accelerate can split one."""
    sizes = {_size(batch) for batch in batches[:-1]}
    last = [batches.pop()] if len(sizes) == 1 and _size(batches[-1]) < min(sizes) else []
    shuffler.shuffle(batches)
    return batches + last
