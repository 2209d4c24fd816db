"""Brings a model's buffers together in each round, since each forward pass may change them.

A buffer takes the mean or the maximum of the peers'. Some changes have neither: a new shape, a
first finite value after an infinite one, or a module's extra state, which counts as a buffer here.
Those travel whole, as *replacements*, and all peers take those of one contributor.

With overlap, batches go on while a round is under way. Replacing the buffers with the round's
result would undo what those batches did, and halve the pace of every statistic and counter. So
each peer keeps its own, and moves them toward the result.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from peergrad.optim._replica._module_state import ModuleState
from peergrad.optim._state._names import is_extra_state
from peergrad.optim._state._tree import (
    at_least_float32,
    copy_to_cpu,
    have_same_bits,
    layout_of,
    size_of_tree,
)
from peergrad.utils import UsageError

logger = logging.getLogger("peergrad.optim")

# The part of a peer's distance from a round's mean that it makes up. A running statistic forgets
# some of that distance by itself meanwhile, so making up all of it would overshoot for ever.
CORRECTION = 0.5
# They must fit in a round's attachment, with their packing. The rest wait for the next round.
MAX_REPLACEMENT_BYTES = 2 * 2**20 - 2**16
_PACKING_BYTES = 16


@dataclass(frozen=True, eq=False)
class BufferChanges:
    """This is what one peer brings to a round of its buffers, which it knows by their index."""

    tensors: list[torch.Tensor]
    """It has a copy of each buffer, in the shape that all peers have. Extra states come later."""
    changed: list[int] = field(default_factory=list)
    replacements: dict[int, Any] = field(default_factory=dict)


class ModuleBuffers:
    """This keeps copies of the buffers, on the CPU. They are replaced, and never written to."""

    def __init__(self, model: torch.nn.Module | None, names: Sequence[str]) -> None:
        self._names = sorted(names, key=is_extra_state)
        self.in_model = ModuleState(model, self._names)
        self.agreed = self.in_model.read()
        """The latest step left these values."""
        self._committed = self.agreed
        """The latest round left these, which with overlap may be a step later."""
        self._sent: dict[str, Any] | None = None
        """These were ours when we went to the overlapped round that is under way."""
        self._last_seen = self.agreed
        """These were ours when a round last began or ended."""
        self._put_off: list[str] = []
        """These replacements did not fit in the last round, and go first in the next."""

    def read(self) -> dict[str, Any]:
        """Returns copies of what the model holds now."""
        return self.in_model.read(like=self._last_seen)

    def take(self, *, overlaps: bool) -> BufferChanges:
        ours, committed = self.read(), self._committed
        changed, replaced, sent = [], [], dict(committed)
        # By value, since batch norm writes its statistics without touching their version counters.
        for index, name in enumerate(self._names):
            if have_same_bits(ours[name], committed[name]):
                continue
            if not is_extra_state(name) and _is_spoilt(ours[name], committed[name]):
                logger.warning("the buffer %s is not finite, so our changes are dropped", name)
                self.in_model.write({name: committed[name]})
                ours[name] = committed[name].clone()
            elif not is_extra_state(name) and _have_a_mean(ours[name], committed[name]):
                changed.append(index)
                sent[name] = ours[name].clone() if overlaps else ours[name]
            else:
                replaced.append(name)
        replacements = self._those_that_fit({name: ours[name] for name in replaced})
        ours |= {name: copy_to_cpu(committed[name]) for name in replaced}
        self._sent = sent | replacements if overlaps else None
        self._last_seen = self._sent or committed
        by_index = {i: replacements[n] for i, n in enumerate(self._names) if n in replacements}
        return BufferChanges(_tensors_of(ours), changed, by_index)

    def unchanged(self) -> BufferChanges:
        return BufferChanges(copy_to_cpu(_tensors_of(self._committed)))

    def can_take(self, index: object, value: object) -> bool:
        """Tells whether a round may have this result."""
        if type(index) is not int or index not in range(len(self._names)):
            return False
        return isinstance(value, torch.Tensor) or is_extra_state(self._names[index])

    def merge(self, results: Mapping[int, Any], *, is_ours: bool) -> None:
        """Gives the model a round's results. Those of a round that we missed replace ours."""
        sent, self._sent = self._sent if is_ours else None, None
        by_name = self._by_name(results)
        self._committed = self._last_seen = values = self._committed | by_name
        if sent is not None:
            ours = self.read()
            self._last_seen = values = {n: _merged(n, ours[n], sent[n], values[n]) for n in values}
        kept = set(self._put_off if is_ours else ()) - by_name.keys()
        self.in_model.write({name: each for name, each in values.items() if name not in kept})

    def agree_on(self, results: Mapping[int, Any]) -> None:
        """Call it when the step of a round that has been merged is taken."""
        self.agreed = self.agreed | self._by_name(results)

    def accept_edits(self) -> dict[str, Any]:
        """Makes part of the step what has changed since the model held `agreed`, and returns it."""
        ours = self.read()
        edits = {n: each for n, each in ours.items() if not have_same_bits(each, self.agreed[n])}
        self.agreed, self._committed = self.agreed | edits, self._committed | edits
        self._last_seen = self._last_seen | edits
        self._sent = self._sent and self._sent | edits
        return edits

    def load(self, values: Mapping[str, Any]) -> None:
        self.agreed = self._committed = self._last_seen = {n: values[n] for n in self._names}
        self._sent, self._put_off = None, []
        self.in_model.write(self.agreed)

    def are_untouched(self) -> bool:
        """Returns whether nothing has changed them since a round last began or ended."""
        ours = self.read()
        return all(have_same_bits(each, self._last_seen[name]) for name, each in ours.items())

    def _those_that_fit(self, values: Mapping[str, Any]) -> dict[str, Any]:
        names = [name for name in dict.fromkeys([*self._put_off, *values]) if name in values]
        fitting, put_off, room = {}, [], MAX_REPLACEMENT_BYTES
        for name in names:
            if (size := size_of_tree(values[name]) + _PACKING_BYTES) > MAX_REPLACEMENT_BYTES:
                raise UsageError(
                    f"{name} has changed in a way that has no mean, and takes {size:,} bytes, but "
                    f"a round carries only {MAX_REPLACEMENT_BYTES:,} of those; keep it in a float "
                    "buffer of one shape, or in one with persistent=False"
                )
            if size > room:
                put_off.append(name)
            else:
                fitting[name], room = values[name], room - size
        self._put_off = put_off
        return fitting

    def _by_name(self, results: Mapping[int, Any]) -> dict[str, Any]:
        return {self._names[index]: value for index, value in results.items()}


def _tensors_of(values: Mapping[str, Any]) -> list[torch.Tensor]:
    return [each for name, each in values.items() if not is_extra_state(name)]


def _is_spoilt(ours: torch.Tensor, before: torch.Tensor) -> bool:
    """An observer of ranges begins with infinities, so only new ones are a sign of divergence."""
    if _is_finite(ours):
        return False
    is_new = layout_of(ours) == layout_of(before) and _is_finite(before)
    return is_new or bool(ours.isnan().any())


def _have_a_mean(*buffers: torch.Tensor) -> bool:
    dtype = buffers[0].dtype
    is_plain = not dtype.is_complex and not (dtype.is_floating_point and dtype.itemsize == 1)
    return is_plain and len(set(map(layout_of, buffers))) == 1 and all(map(_is_finite, buffers))


def _is_finite(buffer: torch.Tensor) -> bool:
    return buffer.dtype.itemsize == 1 or bool(buffer.isfinite().all())


def _merged(name: str, ours: Any, sent: Any, result: Any) -> Any:
    """Returns our new buffer, if it was `sent` when the round began and has become `ours`."""
    if have_same_bits(ours, sent):
        return result
    if have_same_bits(result, sent) or is_extra_state(name) or not _have_a_mean(ours, sent, result):
        return ours
    if not ours.is_floating_point():
        return torch.where(result == sent, ours, torch.maximum(ours, result))
    wide = at_least_float32(ours.dtype)
    corrected = (ours + CORRECTION * (result.to(wide) - sent)).to(ours.dtype)
    # A variance must stay positive.
    return torch.where((corrected <= 0) & (ours > 0) & (result > 0), ours, corrected)
