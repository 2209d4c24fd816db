"""The first stage reads the user's batches, and keeps each until a round has committed it."""

import logging
import statistics
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

from peergrad.optim import BatchFeed, FedBatch, Ledger, digest_of_state, tensors_in
from peergrad.remote._pipeline._limits import MAX_MICRO_BATCHES
from peergrad.remote._pipeline._local._stage import MicroBatch
from peergrad.utils import UsageError

logger = logging.getLogger("peergrad.remote")

_SIZES_KEPT = 64


@dataclass(eq=False)
class HeldBatch:
    """An attempt that fails gives it back, for the next one."""

    fed: FedBatch
    micro_batch: MicroBatch
    is_spoilt: bool = False
    """It has given NaN in a backward pass, so it is sent void from now on. The loop sets it."""


class TrainingSource:
    """Each attempt takes the held batches from the first on, and then reads more."""

    def __init__(self, feed: BatchFeed) -> None:
        self.feed = feed
        self._held: list[HeldBatch] = []
        self._taken = 0
        self._source: object = None
        self._is_new_source = self._has_warned = False
        self._beginning: bytes | None = None
        self._sizes = deque[int](maxlen=_SIZES_KEPT)

    def use(self, batches: Iterable[Any]) -> None:
        self.feed.use(batches)
        self._is_new_source |= batches is not self._source
        self._source = batches

    def prepare(self) -> float:
        """Returns the rows that a batch should have, or 0 if there is none to give."""
        if not self._held:
            self.feed.begin_pass()
            if not self._read():  # The last pass may have ended just where its step did.
                self.feed.begin_pass()
                self._read()
        if not (self._held or self.feed.is_dealt):
            raise UsageError(
                "batches has run out; give step() a loader that can begin again, or end the run "
                "with finish()"
            )
        return statistics.fmean(self._sizes) if self._held else 0.0

    def rewind(self) -> None:
        self._taken = 0

    def take(self) -> HeldBatch | None:
        """Returns None if the pass is over, which leaves this step short."""
        if self._taken == len(self._held) and not self._read():
            return None
        self._taken += 1
        return self._held[self._taken - 1]

    def follow(self, ledger: Ledger, spent: Collection[HeldBatch], *, is_next: bool) -> None:
        """Lets go of the batches that have counted or been dropped, or may have."""
        self.feed.follow(ledger, is_next=is_next)
        gone = {*spent, *(each for each in self._held if not self.feed.is_ours(each.fed))}
        for each in gone.intersection(self._held):
            self.feed.release(each.fed)
        self._held, self._taken = [each for each in self._held if each not in gone], 0

    def _read(self) -> bool:
        if (fed := self.feed.read()) is None:
            return False
        try:
            micro_batch = as_micro_batch(fed.data)
        except UsageError:
            self.feed.release(fed)
            raise
        self._held.append(HeldBatch(fed, micro_batch))
        self._sizes.append(micro_batch.rows)
        if self._is_new_source and not self._has_warned:
            self._check_beginning(micro_batch)
        return True

    def _check_beginning(self, first: MicroBatch) -> None:
        """`step(iter(loader))` would train on the same few batches for ever."""
        earlier, self._beginning = self._beginning, digest_of_state([first.inputs, first.targets])
        self._is_new_source, self._has_warned = False, earlier == self._beginning
        if self._has_warned:
            logger.warning(
                "step() has had new batches that begin as the last did; give it the same loader "
                "each time, so that it reads on"
            )


class EvaluationSource:
    """Each attempt reads the batches from their start, so that none has to be kept."""

    def __init__(self, batches: Iterable[Any]) -> None:
        if not isinstance(batches, Iterable):
            raise UsageError(f"batches must be a loader or another iterable, not {batches!r:.80}")
        try:
            self.count = len(batches) if isinstance(batches, Sized) else None
        except TypeError:  # A loader of a stream has the method, and no length.
            self.count = None
        if self.count is None or isinstance(batches, Iterator):
            batches = list(islice(batches, MAX_MICRO_BATCHES + 1))
            self.count = len(batches)
        if not 0 < self.count <= MAX_MICRO_BATCHES:
            amount = "more" if self.count else "none"
            raise UsageError(
                f"evaluate() takes 1 to {MAX_MICRO_BATCHES:,} batches, and got {amount}"
            )
        self._batches = batches
        self._rest: Iterator[Any] = iter(())

    def rewind(self) -> None:
        self._rest = iter(self._batches)

    def take(self) -> HeldBatch | None:
        for data in self._rest:
            return HeldBatch(FedBatch(data), as_micro_batch(data))
        return None


def as_micro_batch(data: object) -> MicroBatch:
    if not (isinstance(data, list | tuple) and len(data) == 2):
        size = f" of {len(data)}" if isinstance(data, list | tuple) else ""
        raise UsageError(
            f"a batch must be a pair (inputs, targets), not a {type(data).__name__}{size}; "
            "a collate_fn can make one"
        )
    # A tokenizer's output is a mapping, and no dict.
    inputs, targets = (dict(each) if isinstance(each, Mapping) else each for each in data)
    first = next(iter(tensors_in(inputs)), None)
    if first is None or not first.ndim or not len(first):
        raise UsageError("the first tensor of a batch's inputs must have a row for each sample")
    return MicroBatch(inputs, targets, len(first))
