"""Keeps the order in which one rank of one peer goes through a dataset, and its place in that."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peergrad.utils import MismatchError, UsageError, serialize

FORMAT = 1


class SampleOrder:
    """A pass is made of legs. Each shuffles what is left, and takes some of that."""

    def __init__(self, length: int, owner: bytes, step: int) -> None:
        """With `step`, a peer that restarts with no saved place still takes a new order."""
        self.length = length
        self._owner, self._step = owner.hex(), step
        self.epoch = 0
        self._legs: list[tuple[int, int]] = []
        """Each has a seed, and the number of samples that it has taken."""
        self._begin_leg()

    def rest(self) -> NDArray[np.intp]:
        rest = np.arange(self.length)
        for seed, taken in self._legs:
            # Unlike numpy's shuffles, a bit generator's stream is the same in every version.
            keys = np.random.PCG64(seed).random_raw(len(rest))
            rest = rest[np.argsort(keys, kind="stable")[taken:]]
        return rest

    def advance(self, samples: int) -> None:
        seed, taken = self._legs[-1]
        self._legs[-1] = seed, taken + samples
        if sum(taken for _, taken in self._legs) >= self.length:
            self.end_pass()

    def end_pass(self) -> None:
        self.epoch, self._legs = self.epoch + 1, []
        self._begin_leg()

    def state(self) -> dict[str, Any]:
        return {
            "peergrad_loader_format": FORMAT,
            "length": self.length,
            "owner": self._owner,
            "step": self._step,
            "epoch": self.epoch,
            "legs": list(map(list, self._legs)),
        }

    def load(self, state: object) -> None:
        match state:
            case {"peergrad_loader_format": int(version)} if version != FORMAT:
                raise UsageError(f"the loader's state has format {version}; upgrade peergrad-optim")
            case {"length": int(length)} if length != self.length:
                raise MismatchError(
                    f"the loader was saved with {length:,} samples, and now has {self.length:,}"
                )
            case {
                "peergrad_loader_format": int(),
                "length": int(),
                "owner": str(owner),
                "step": int(step),
                "epoch": int(epoch),
                "legs": [*legs],
            } if legs and all(map(_is_leg, legs)):
                self.epoch, self._step, self._legs = epoch, step, list(map(tuple, legs))
                if owner != self._owner:
                    self._begin_leg()
                self.advance(0)
            case _:
                raise UsageError("this is not the state_dict() of an AdaptiveDataLoader")

    def _begin_leg(self) -> None:
        name = serialize([self._owner, self._step, self.epoch, len(self._legs)])
        self._legs.append((int.from_bytes(hashlib.blake2b(name, digest_size=7).digest()), 0))


def _is_leg(leg: object) -> bool:
    match leg:
        case [int(seed), int(taken)]:
            return min(seed, taken) >= 0
    return False
