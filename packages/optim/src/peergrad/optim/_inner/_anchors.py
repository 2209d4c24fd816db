"""Keeps the trained weights as of the last round, from which each peer's own drift."""

from collections.abc import Collection, Iterable, Mapping

import torch

from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._state import State


class Anchors:
    """Anchors are the agreed weights. They are whole, on the CPU, and float32 or wider."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._anchors: dict[int, torch.Tensor] = {}
        self._refined: set[int] = set()
        """These have come to hold more than their parameter's dtype can."""

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._anchors[index]

    @property
    def by_index(self) -> Mapping[int, torch.Tensor]:
        return dict(sorted(self._anchors.items()))

    def cover(self, indices: Iterable[int]) -> None:
        """Call it before these parameters can move. Frozen ones need no anchor."""
        for index in indices:
            if index not in self._anchors:
                self._anchors[index] = self._replica.read(index, rounded=True)
                self._replica.write(index, self._anchors[index])

    def keep_only(self, indices: Collection[int]) -> None:
        for index in sorted(self._anchors.keys() - indices):
            self._replica.write(index, self._anchors.pop(index))
            self._refined.discard(index)

    def start_of(self, index: int) -> torch.Tensor:
        """Returns an anchor as our weights hold it, since its rounding is no pseudo-gradient."""
        anchor = self._anchors[index]
        return anchor.to(self._replica.precision_of(index)).to(anchor.dtype)

    def subtract(self, index: int, update: torch.Tensor) -> None:
        anchor, dtype = self._anchors[index], self._replica.parameters[index].dtype
        # A new tensor, since a checkpoint may share the old one.
        self._anchors[index] = anchor - update
        if anchor.dtype != dtype:
            self._refined.add(index)

    def rewind(self) -> None:
        """Puts our own weights back."""
        for index in sorted(self._anchors):
            self._replica.write(index, self._anchors[index])

    def put_in(self, state: State) -> State:
        """Returns `state` with the anchors in the place of our own weights."""
        weights = {
            name: self._anchors[index].to(weight.dtype) if index in self._anchors else weight
            for index, (name, weight) in enumerate(state["weights"].items())
        }
        masters = {index: self._anchors[index] for index in sorted(self._refined)}
        return state | {"weights": weights, "masters": masters}

    def load(self, state: State) -> None:
        """Call it once the replica has loaded `state`."""
        self._anchors = {index: each.float() for index, each in state["masters"].items()}
        self._refined = set(self._anchors)
