"""Lays all the epochs of a dataset out in one row of *positions*, which is what peers lease.

An epoch is a keyed permutation, which is computed for the positions that are asked for and never
stored. Checkpoints hold positions, so the permutation must stay the same in every release.
"""

import hashlib
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import numpy as np

from peergrad.optim._ledger._intervals import LIMIT, Intervals
from peergrad.utils import ProtocolError

SHARD_POSITIONS = 2**32
"""Each shard of a stream has this many positions, of which its samples take the first."""
_FEISTEL_ROUNDS = 8


@dataclass(frozen=True, kw_only=True)
class DataSchedule:
    """It says which sample each position stands for. All the peers of a run must have the same."""

    length: int
    """It counts samples, or the shards of a stream."""
    is_stream: bool = False
    seed: int | None = 0
    """With None, the dataset keeps its order."""
    epochs: int | None = 1
    """With None, there are as many as the run takes."""

    @property
    def stride(self) -> int:
        """Each sample or shard has this many positions."""
        return SHARD_POSITIONS if self.is_stream else 1

    @property
    def epoch_size(self) -> int:
        return self.length * self.stride

    @property
    def positions(self) -> Intervals:
        return Intervals.span(0, (self.epochs or LIMIT // self.epoch_size) * self.epoch_size)

    def epoch_of(self, position: int) -> int:
        return position // self.epoch_size

    def rest_of_epoch(self, position: int) -> Intervals:
        return Intervals.span(position, (self.epoch_of(position) + 1) * self.epoch_size)

    def shard_around(self, position: int) -> Intervals:
        start = position - position % self.stride
        return Intervals.span(start, start + self.stride)

    def indices(self, epoch: int, start: int, stop: int) -> list[int]:
        """Returns the samples or shards that take these places in the epoch's order."""
        if self.seed is None:
            return list(range(start, stop))
        digest = hashlib.blake2b(f"{self.seed} {epoch}".encode(), digest_size=8 * _FEISTEL_ROUNDS)
        keys = np.frombuffer(digest.digest(), dtype="<u8")
        half_bits = max(((self.length - 1).bit_length() + 1) // 2, 2)
        values = _feistel(np.arange(start, stop, dtype=np.uint64), keys, half_bits)
        # Cycle walking narrows a permutation of a power of four down to the dataset's length.
        while len(outside := np.flatnonzero(values >= np.uint64(self.length))):
            values[outside] = _feistel(values[outside], keys, half_bits)
        return list(values.tolist())

    def index_at(self, position: int) -> int:
        epoch, place = divmod(position // self.stride, self.length)
        return self.indices(epoch, place, place + 1)[0]

    def with_seed_of(self, other: Self) -> Self:
        return replace(self, seed=other.seed)

    def difference(self, theirs: Self) -> str | None:
        """Says how ours differs from the run's, if it does."""
        if (self.length, self.is_stream) != (theirs.length, theirs.is_stream):
            return f"its dataset has {self._extent()}, and the run's has {theirs._extent()}"
        if (self.seed is None) != (theirs.seed is None):
            return f"it has shuffle={self.seed is not None}, unlike the run"
        if self.seed != theirs.seed:
            return f"its seed is {self.seed}, and the run's is {theirs.seed}"
        if self.epochs != theirs.epochs:
            return f"it has epochs={self.epochs}, and the run has epochs={theirs.epochs}"
        return None

    def to_tree(self) -> Any:
        return list(astuple(self))

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        match tree:
            case [int(length), bool(is_stream), int() | None as seed, int() | None as epochs]:
                schedule = cls(length=length, is_stream=is_stream, seed=seed, epochs=epochs)
                if schedule.is_within_limit:
                    return schedule
        raise ProtocolError("the description of a dataset is malformed")

    @property
    def is_within_limit(self) -> bool:
        epochs = 1 if self.epochs is None else self.epochs
        return self.length > 0 and 0 < epochs * self.epoch_size <= LIMIT

    def _extent(self) -> str:
        return f"{self.length:,} {'shards' if self.is_stream else 'samples'}"


def _feistel(values: Any, keys: Any, half_bits: int) -> Any:
    shift, mask = np.uint64(half_bits), np.uint64(2**half_bits - 1)
    left, right = values >> shift, values & mask
    for key in keys:
        mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        left, right = right, left ^ (mixed >> (np.uint64(64) - shift))
    return left << shift | right
