"""Keeps the trained weights as of the last round, from which each peer's own drift."""

from collections.abc import Collection, Iterable

import torch

from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._state import State
from peergrad.optim._state._tree import as_real
from peergrad.utils import UsageError


class Anchors:
    """Anchors are the agreed weights. They are whole, on the CPU, and float32 or wider."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._anchors: dict[int, torch.Tensor] = {}
        self._refined: set[int] = set()
        """These have come to hold more than their parameter's dtype can."""

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._anchors[index]

    def __contains__(self, index: int) -> bool:
        return index in self._anchors

    @property
    def indices(self) -> list[int]:
        return sorted(self._anchors)

    def as_weight(self, index: int) -> torch.Tensor:
        """Returns an anchor in the dtype of its parameter."""
        anchor, parameter = self._anchors[index], self._replica.parameters[index]
        return (
            torch.view_as_complex(anchor) if parameter.is_complex() else anchor.to(parameter.dtype)
        )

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
        anchor, dtype = self._anchors[index], as_real(self._replica.parameters[index]).dtype
        # A new tensor, since a checkpoint may share the old one.
        self._anchors[index] = anchor - update
        if anchor.dtype != dtype:
            self._refined.add(index)

    def accept_edit(self, index: int) -> bool:
        """Takes over each value in which the parameter differs, and tells if there was any."""
        edited, anchor = self._replica.read(index, rounded=True), self._anchors[index]
        if (is_same := edited == as_real(self.as_weight(index))).all():
            return False
        if not edited[~is_same].isfinite().all():
            name = list(self._replica.weights)[index]
            raise UsageError(f"on_step has put NaNs or infinities in {name}, so its edit is undone")
        self._anchors[index] = torch.where(is_same, anchor, edited)
        return True

    def rewind(self) -> None:
        """Puts our own weights back."""
        for index in sorted(self._anchors):
            self._replica.write(index, self._anchors[index])

    def put_in(self, state: State) -> State:
        """Returns `state` with the anchors in the place of our own weights."""
        weights = {
            name: self.as_weight(index) if index in self._anchors else weight
            for index, (name, weight) in enumerate(state["weights"].items())
        }
        masters = {index: self._anchors[index] for index in sorted(self._refined)}
        return state | {"weights": weights, "masters": masters}

    def load(self, state: State) -> None:
        """Call it once the replica has loaded `state`."""
        self._anchors = {index: each.float() for index, each in state["masters"].items()}
        self._refined = set(self._anchors)
