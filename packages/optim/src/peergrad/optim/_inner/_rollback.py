"""Keeps the state whole when a global step runs out of a device's memory.

An optimizer cannot be stopped half way, and a copy of its state at every step would cost too much.
So we first try to allocate what the step should need, and keep a copy on the host only if that
fails. If the step then fits after all, the room that we did find is known to be enough.
"""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from peergrad.averaging import Device, is_out_of_memory
from peergrad.optim._inner._loop import InnerLoop


class Rollback:
    """This undoes a step that has run out of memory, where it can."""

    def __init__(self, loop: InnerLoop) -> None:
        self._loop = loop
        self._enough: dict[tuple[torch.device, int], list[int]] = {}
        """A step that we expected to need so many bytes has made do with these."""
        self.has_undone = False
        """It says whether the last block has failed, and left the state as it was."""

    @contextmanager
    def guarding(self, indices: Sequence[int]) -> Iterator[None]:
        """The block steps these parameters."""
        self.has_undone = True
        found, is_short = {}, False
        for place, sizes in self._loop.memory_needs(indices).items():
            wanted = self._enough.get(key := (place, sum(sizes)), sizes)
            found[key] = Device.of(place).room_for(wanted)
            is_short |= found[key] != wanted
        undo = self._loop.prepare_undo(indices, may_copy=is_short)
        self.has_undone = False
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # They hold the step's temporaries.
                self.has_undone = undo()
            raise
        self._enough |= found
