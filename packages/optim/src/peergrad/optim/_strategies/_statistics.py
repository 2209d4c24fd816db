"""The parts of the inner optimizer's state that `LocalSGD` is asked to average."""

from collections.abc import Sequence

import torch

from peergrad.averaging import Codec, CodecChoice
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._shards import assign, gather
from peergrad.optim._strategies._coder import Coder
from peergrad.optim._strategy._payload import LOSSLESS, Slot
from peergrad.utils import UsageError


class Statistics:
    def __init__(self, replica: Replica, names: Sequence[str], choice: CodecChoice) -> None:
        self._replica = replica
        self._names = names
        # A codec that suits weights may round a second moment to zero, which Adam divides by.
        choice = LOSSLESS if isinstance(choice, Codec) else choice
        self._coders = [Coder(replica, choice, "optimizer", f".{name}") for name in names]

    def slots(self, indices: Sequence[int]) -> list[Slot]:
        return [slot for coder in self._coders for slot in coder.slots(indices)]

    def read(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """Whole copies. A parameter that has yet to be stepped has zeros."""
        copies = [slot.zeros() for slot in self.slots(indices)]
        for copy, ours in zip(copies, self.find(indices), strict=True):
            if ours is not None:
                copy.copy_(gather(ours))
        return copies

    def write(self, indices: Sequence[int], means: Sequence[torch.Tensor]) -> None:
        for ours, mean in zip(self.find(indices), means, strict=True):
            if ours is not None:
                assign(ours, mean)

    def find(self, indices: Sequence[int]) -> list[torch.Tensor | None]:
        """Raises `UsageError` for a name that the optimizer has shown not to keep."""
        return [self._find(name, index) for name in self._names for index in indices]

    def _find(self, name: str, index: int) -> torch.Tensor | None:
        optimizer, parameter = self._replica.optimizer, self._replica.parameters[index]
        if not (state := optimizer.state.get(parameter)):
            return None
        usable = {
            key: each
            for key, each in state.items()
            if isinstance(each, torch.Tensor) and each.shape == parameter.shape
        }
        if name not in usable:
            raise UsageError(
                f"{type(optimizer).__name__} keeps no statistic {name!r} with a value for each "
                f"weight; it has {', '.join(map(repr, usable)) or 'none'}"
            )
        return usable[name]
