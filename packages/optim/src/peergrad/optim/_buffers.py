"""A model's buffers, which each forward pass may change, and which each round brings together."""

import logging
from collections.abc import Iterable, Mapping

import torch

from peergrad.optim._shards import assign, gather
from peergrad.optim._tree import Layout, copy_to_cpu, layout_of
from peergrad.utils import UsageError

logger = logging.getLogger("peergrad.optim")


class Buffers:
    def __init__(self, model: torch.nn.Module | None, buffers: Mapping[str, torch.Tensor]) -> None:
        self._model = model
        self.agreed: dict[str, torch.Tensor] = {
            name: copy_to_cpu(gather(buffer)) for name, buffer in buffers.items()
        }
        """As of the latest step, on the CPU. Its tensors are replaced, and never written to."""
        self.layouts: list[Layout] = [layout_of(buffer) for buffer in buffers.values()]

    def take(self) -> tuple[list[torch.Tensor], list[int]]:
        """Copies of ours, and the indices of those that differ from the agreed ones."""
        copies, changed = [], []
        # By value, since batch norm writes its statistics without touching their version counters.
        for index, (name, live) in enumerate(self._live().items()):
            copy = copy_to_cpu(gather(live))
            if not _same_bits(copy, self.agreed[name]):
                if copy.is_floating_point() and not copy.isfinite().all():
                    logger.warning("the buffer %s is not finite, so our changes are dropped", name)
                    copy.copy_(self.agreed[name])
                else:
                    changed.append(index)
            copies.append(copy)
        return copies, changed

    def agree_on(self, values: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Sets these buffers, and puts the others back to what was agreed before."""
        names = list(self.agreed)
        self.agreed = self.agreed | {names[index]: value for index, value in values}
        for name, live in self._live().items():
            assign(live, self.agreed[name])

    def _live(self) -> dict[str, torch.Tensor]:
        """They are looked up each time, since modules may replace their buffers."""
        if self._model is None or not self.agreed:
            return {}
        in_model = self._model.state_dict(keep_vars=True)
        for name, layout in zip(self.agreed, self.layouts, strict=True):
            if name not in in_model or layout_of(in_model[name]) != layout:
                raise UsageError(
                    f"the buffer {name} has changed its shape or dtype, so it cannot be shared; "
                    "register it with persistent=False"
                )
        return {name: in_model[name] for name in self.agreed}


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Unlike `torch.equal`, it takes a constant NaN for unchanged."""
    return not one.numel() or torch.equal(*(t.view(-1).view(torch.uint8) for t in (one, other)))
