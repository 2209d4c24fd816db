"""Brings a model's buffers together in each round, since each forward pass may change them.

With overlap, batches go on while a round is under way. Replacing the buffers with the round's
result would undo what those batches did, and halve the pace of every statistic and counter. So
each peer keeps its own, and moves them toward the result.
"""

import logging
from collections.abc import Mapping

import torch

from peergrad.optim._state._names import named_tensors
from peergrad.optim._state._shards import assign, gather
from peergrad.optim._state._tree import Layout, at_least_float32, copy_to_cpu, layout_of
from peergrad.utils import UsageError

logger = logging.getLogger("peergrad.optim")

# The part of a peer's distance from a round's mean that it makes up. A running statistic forgets
# some of that distance by itself meanwhile, so making up all of it would overshoot for ever.
CORRECTION = 0.5


class ModuleBuffers:
    """This keeps copies of the buffers, on the CPU. They are replaced, and never written to."""

    def __init__(self, model: torch.nn.Module | None, buffers: Mapping[str, torch.Tensor]) -> None:
        self._model = model
        self.agreed = {name: _copy(buffer) for name, buffer in buffers.items()}
        """The latest step left these values."""
        self.layouts: list[Layout] = [layout_of(buffer) for buffer in buffers.values()]
        self._committed = self.agreed
        """The latest round left these, which with overlap may be a step later."""
        self._sent: dict[str, torch.Tensor] | None = None
        """These were ours when we went to the overlapped round that is under way."""
        self._last_seen = self.agreed
        """These were ours when a round last began or ended."""

    def take(self, *, overlaps: bool) -> tuple[list[torch.Tensor], list[int]]:
        """Returns copies of ours, and the indices of those that differ from the last round's."""
        copies, changed, sent = [], [], dict(self._committed)
        # By value, since batch norm writes its statistics without touching their version counters.
        for index, (name, live) in enumerate(self.live().items()):
            copy = _copy(live)
            if not _same_bits(copy, self._committed[name]):
                if copy.is_floating_point() and not copy.isfinite().all():
                    logger.warning("the buffer %s is not finite, so our changes are dropped", name)
                    assign(live, copy.copy_(self._committed[name]))
                else:
                    changed.append(index)
                    sent[name] = copy.clone() if overlaps else copy
            copies.append(copy)
        self._sent = sent if overlaps else None
        self._last_seen = self._sent or self._committed
        return copies, changed

    def merge(self, results: Mapping[int, torch.Tensor], *, is_ours: bool) -> None:
        """Gives the model a round's results. Those of a round that we missed replace ours."""
        sent, self._sent = self._sent if is_ours else None, None
        self._committed = self._committed | self._by_name(results)
        self._last_seen = dict(self._committed)
        for name, live in self.live().items():
            if sent is not None:
                self._last_seen[name] = _merged(_copy(live), sent[name], self._committed[name])
            assign(live, self._last_seen[name])

    def agree_on(self, results: Mapping[int, torch.Tensor]) -> None:
        """Call it when the step of a round that has been merged is taken."""
        self.agreed = self.agreed | self._by_name(results)

    def load(self, values: Mapping[str, torch.Tensor]) -> None:
        self.agreed = self._committed = self._last_seen = {
            name: values[name] for name in self.agreed
        }
        self._sent = None
        for name, live in self.live().items():
            assign(live, self.agreed[name])

    def are_untouched(self) -> bool:
        """Returns whether nothing has changed them since a round last began or ended."""
        return all(_same_bits(_copy(b), self._last_seen[name]) for name, b in self.live().items())

    def live(self) -> dict[str, torch.Tensor]:
        """They are looked up each time, since modules may replace their buffers."""
        if not self.agreed:
            return {}
        in_model = named_tensors(self._model)
        for name, layout in zip(self.agreed, self.layouts, strict=True):
            if name not in in_model or layout_of(in_model[name]) != layout:
                raise UsageError(
                    f"the buffer {name} has changed its shape or dtype, so it cannot be shared; "
                    "register it with persistent=False"
                )
        return {name: in_model[name] for name in self.agreed}

    def _by_name(self, results: Mapping[int, torch.Tensor]) -> dict[str, torch.Tensor]:
        names = list(self.agreed)
        return {names[index]: value for index, value in results.items()}


def _merged(ours: torch.Tensor, sent: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Returns our new buffer, if it was `sent` when the round began and has become `ours`."""
    if _same_bits(ours, sent):
        return result
    if _same_bits(result, sent):
        return ours
    if not ours.is_floating_point():
        return torch.where(result == sent, ours, torch.maximum(ours, result))
    wide = at_least_float32(ours.dtype)
    corrected = (ours + CORRECTION * (result.to(wide) - sent)).to(ours.dtype)
    # A variance must stay positive.
    return torch.where((corrected <= 0) & (ours > 0) & (result > 0), ours, corrected)


def _copy(buffer: torch.Tensor) -> torch.Tensor:
    copy: torch.Tensor = copy_to_cpu(gather(buffer))
    return copy


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Unlike `torch.equal`, it takes a constant NaN for unchanged."""
    return not one.numel() or torch.equal(*(t.view(-1).view(torch.uint8) for t in (one, other)))
