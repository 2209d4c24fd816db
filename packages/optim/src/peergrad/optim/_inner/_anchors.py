"""Keeps the trained weights as of the last round, from which each peer's own drift."""

from collections.abc import Callable, Collection, Iterable

import torch

from peergrad.averaging import copy_across, move
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._shards import is_sharded, local_part
from peergrad.optim._state._state import State
from peergrad.optim._state._tree import as_real, copy_to_cpu
from peergrad.utils import UsageError


class Anchors:
    """Anchors are the agreed weights. They are float32 or wider, and placed as they are stepped."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._anchors: dict[int, torch.Tensor] = {}
        self._refined: set[int] = set()
        """These have come to hold more than their parameter's dtype can."""
        self.moves = 0
        """`subtract` has been called so often, whether or not it has finished."""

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
        anchor = self._replica.place(index, self._anchors[index])  # The model may have moved.
        return anchor.to(self._replica.precision_of(index)).to(anchor.dtype)

    def subtract(self, index: int, update: torch.Tensor) -> None:
        replica = self._replica
        self.moves += 1
        # A new tensor, since a checkpoint may share the old one.
        anchor = replica.place(index, self._anchors[index], copy=True)
        self._anchors[index] = anchor.sub_(replica.place(index, update))
        if anchor.dtype != as_real(replica.parameters[index]).dtype:
            self._refined.add(index)

    def accept_edit(self, index: int) -> bool:
        """Takes over each value in which the parameter differs, and tells if there was any."""
        replica = self._replica
        edited, anchor = replica.read(index, rounded=True), replica.place(index, self[index])
        is_same = edited == anchor.to(as_real(replica.parameters[index]).dtype)
        if local_part(is_same).all():
            return False
        if not local_part(is_same | edited.isfinite()).all():
            name = list(self._replica.weights)[index]
            raise UsageError(f"on_step has put NaNs or infinities in {name}, so its edit is undone")
        self._anchors[index] = torch.where(is_same, anchor, edited)
        return True

    def save(self, indices: Iterable[int]) -> Callable[[], None]:
        """Copies these anchors to the host, and returns what puts them back."""
        saved = copy_to_cpu({i: local_part(self._anchors[i]) for i in indices if i in self})
        refined = set(self._refined)

        def restore() -> None:
            copy_across((local_part(self._anchors[i]), each) for i, each in saved.items())
            self._refined &= refined

        return restore

    def rewind(self) -> None:
        """Puts our own weights back."""
        for index in sorted(self._anchors):
            self._replica.write(index, self._anchors[index])

    def put_in(self, state: State) -> State:
        """Returns `state` with the anchors in the place of our own weights."""
        weights = {
            name: self._for_state(index) if index in self._anchors else weight
            for index, (name, weight) in enumerate(state["weights"].items())
        }
        masters = {index: self._anchors[index] for index in sorted(self._refined)}
        return state | {"weights": weights, "masters": masters}

    def load(self, state: State) -> None:
        """Call it once the replica has loaded `state`."""
        place, self._anchors = self._replica.place, {}
        self._anchors = {i: place(i, t.float(), copy=True) for i, t in state["masters"].items()}
        self._refined = set(self._anchors)

    def _for_state(self, index: int) -> torch.Tensor:
        """A rounded copy goes to the host, or those of all anchors would take a device's memory."""
        weight = self.as_weight(index)
        is_copy = weight.dtype != self._anchors[index].dtype and not weight.is_complex()
        return move(weight, torch.device("cpu")) if is_copy and not is_sharded(weight) else weight
