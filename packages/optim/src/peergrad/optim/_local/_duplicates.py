"""Notices peers that compute the same batches, which the run would count as different samples.

Each peer sends a fingerprint of its first batch's gradients with each round. All take that batch at
the same weights, so equal fingerprints mean equal data, whatever the seeds are. Peers that shuffle
in their own ways may still draw one batch together by chance, so that alone is not always enough.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from peergrad.optim._local._round_metadata import RoundMetadata
from peergrad.optim._local._updates import Round
from peergrad.optim._state._shards import local_part
from peergrad.optim._state._sketch import SKETCH, are_close, project
from peergrad.p2p import PeerId
from peergrad.utils import UsageError

# Enough for fp32 sums in another order. Different batches are thousands of times further apart.
TOLERANCE = 1e-5
ROUNDS_IN_A_ROW = 3
# Peers of unequal speed drift apart in their data, so their first round must be enough to tell.
BATCHES_IN_FIRST_ROUND = 2


class Fingerprinter:
    """This projects the gradients of a round's first batches onto a few numbers."""

    def __init__(self) -> None:
        self._batches: list[list[torch.Tensor]] = []
        """Each batch has its sums here, by device."""
        self._is_first_round = True

    @torch.no_grad()
    def add(self, gradients: Iterable[torch.Tensor], scale: float, *, index: int) -> None:
        """`index` counts the batches of this round. It does not wait for the device."""
        if index >= (BATCHES_IN_FIRST_ROUND if self._is_first_round else 1):
            return
        by_device = defaultdict(list)
        for gradient in map(local_part, gradients):
            by_device[gradient.device].append(gradient)
        self._batches[index:] = [[project(each) / scale for each in by_device.values()]]

    def take(self, *, samples: int) -> Any:
        """Returns our fingerprint, or None if we bring no samples to the round."""
        batches, self._batches = self._batches, []
        if not (samples and batches and all(batches)):
            return None
        is_first, self._is_first_round = self._is_first_round, False
        sums = (torch.stack([part.cpu() for part in parts]).sum(0) for parts in batches)
        return [[SKETCH.pack(*each.tolist()) for each in sums], is_first]


class _Fingerprint(NamedTuple):
    """This is one peer's fingerprint, as it was read from a round."""

    batches: list[tuple[float, ...]]
    is_first_round: bool
    samples: float
    """The peer brought this many to the round."""

    def matches(self, other: "_Fingerprint") -> bool:
        return all(
            are_close(ours, theirs, TOLERANCE)
            for ours, theirs in zip(self.batches, other.batches, strict=False)
        )

    @property
    def is_conclusive(self) -> bool:
        """A single sample is too often the same by chance."""
        return self.is_first_round and self.samples > 1


class DuplicateBatches:
    """This compares the others' fingerprints with ours, round after round."""

    def __init__(self, us: PeerId) -> None:
        self._us = us
        self._rounds_in_a_row: dict[PeerId, int] = {}
        self._twin: PeerId | None = None

    def add_round(self, update: Round) -> None:
        theirs = {peer: _fingerprint_in(update, peer) for peer in update.result.weights}
        ours = theirs.pop(self._us, None)
        earlier, self._rounds_in_a_row = self._rounds_in_a_row, {}
        for peer, each in theirs.items():
            if ours is not None and each is not None and ours.matches(each):
                self._rounds_in_a_row[peer] = rounds = earlier.get(peer, 0) + 1
                if rounds >= ROUNDS_IN_A_ROW or (ours.is_conclusive and each.is_conclusive):
                    self._twin = peer

    def require_none(self) -> None:
        twin, self._twin = self._twin, None
        if twin is not None:
            raise UsageError(
                f"this peer computes the same batches as {twin}, so the run gains nothing from it; "
                "give each peer its own data or its own seed for shuffling: call torch.seed() once "
                "the model is built, and seed() on any generator that the loader has"
            )


def _fingerprint_in(update: Round, peer: PeerId) -> _Fingerprint | None:
    match RoundMetadata.of(update.result, peer).fingerprint:
        case [[*batches], bool(is_first_round)] if batches and all(
            isinstance(each, bytes) and len(each) == SKETCH.size for each in batches
        ):
            sums = list(map(SKETCH.unpack, batches))
            return _Fingerprint(sums, is_first_round, update.result.weights[peer])
    return None
