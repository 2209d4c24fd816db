"""Keeps the state whole when a global step runs out of a device's memory, or its strategy fails.

An optimizer cannot be stopped half way, and a copy of its state at every step would cost too much.
So we first try to allocate what the step should need, and keep a copy on the host only if that
fails. If the step then fits after all, the room that we did find is known to be enough.

If one of a peer's ranks needs a copy, all keep one, and none goes on before all have stepped. Or
their shards would be of two steps, and the state would be lost.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from peergrad.averaging import Device, is_out_of_memory
from peergrad.optim._inner._loop import InnerLoop
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim.strategy import StrategyError


class Rollback:
    """This undoes such a step, or one that has failed on another rank, if it can."""

    def __init__(self, loop: InnerLoop, ranks: Ranks) -> None:
        self._loop = loop
        self._ranks = ranks
        self._enough: dict[tuple[torch.device, int], list[int]] = {}
        """A step that we expected to need so many bytes has made do with these."""
        self.has_undone = False
        """It says whether the last block has failed, and left the state as it was."""

    @contextmanager
    def guarding(self, indices: Sequence[int]) -> Iterator[Callable[[], None]]:
        """The block steps these parameters. It is given the `confirm` of `InnerLoop.apply`."""
        self.has_undone = True
        found, is_short = {}, False
        for place, sizes in self._loop.memory_needs(indices).items():
            wanted = self._enough.get(key := (place, sum(sizes)), sizes)
            found[key] = Device.of(place).room_for(wanted)
            is_short |= found[key] != wanted
        is_short = any(self._ranks.add_up([is_short]))
        undo = self._loop.prepare_undo(indices, may_copy=is_short)
        self.has_undone = False
        try:
            yield lambda: self._ranks.barrier("the end of the step") if is_short else None
        except BaseException as error:
            is_expected = is_out_of_memory(error) or isinstance(error, StrategyError)
            if is_expected or self._ranks.has_failed:
                traceback.clear_frames(error.__traceback__)  # They hold the step's temporaries.
                self.has_undone = undo()
            raise
        self._enough |= found
