"""Keeps the mean of this peer's gradients over several batches and ranks."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch

from peergrad.averaging import Device, copy_to_host
from peergrad.optim._replica._norms import are_finite
from peergrad.optim._replica._ranks import Ranks
from peergrad.optim._runner._rounds import Counts
from peergrad.optim._state._lazy import LazyTensors
from peergrad.optim._state._shards import is_sharded, local_part
from peergrad.optim._state._tree import as_real, at_least_float32, in_pieces


class _Unchecked(NamedTuple):
    """Only the device knows yet whether this batch counts."""

    is_finite: torch.Tensor
    samples: int
    used: frozenset[int]


class MeanGradient:
    """This is a running mean, so it can be averaged in place and one batch passes through exactly.

    The device gives a batch that is not finite a weight of zero, so `add` never waits for it. The
    host learns of that in `check`.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], ranks: Ranks) -> None:
        self._parameters = parameters
        self._ranks = ranks
        self.clear()

    def clear(self) -> None:
        self._means: dict[int, torch.Tensor] = {}
        self._weight: torch.Tensor | int = 0
        """The means hold this many samples, as the device counts them."""
        self._unchecked: list[_Unchecked] = []
        self._used: set[int] = set()
        self._samples = self._samples_of_all_ranks = self._batches = 0

    @property
    def means(self) -> Mapping[int, torch.Tensor]:
        return self._means

    @property
    def counts(self) -> Counts:
        """These are the batches that `check` has found to count."""
        return Counts(-(-self._samples_of_all_ranks // self._ranks.count), self._batches)

    @torch.no_grad()
    def add(self, gradients: Mapping[int, torch.Tensor], samples: int, scale: float) -> None:
        """Adds `gradients` over `scale`. A parameter that has none counts as zero."""
        # A scaler has checked each value, and may scale them so far that their sum would overflow.
        is_finite = are_finite(gradients.values() if scale == 1 else (), self._parameters[0].device)
        # The CPU has the answer at once, which saves it a copy of each gradient.
        is_known_finite = scale != 1 or (is_finite.is_cpu and bool(is_finite.numpy()))
        weight = is_finite * samples
        self._weight = total = self._weight + weight

        @cache
        def fraction(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
            return weight.to(device, dtype) / total.to(device, dtype).clamp(min=1)

        for index in sorted(self._means.keys() | gradients.keys()):
            if index not in self._means:
                self._means[index] = _zeros_for(self._parameters[index])
            mean = local_part(self._means[index])
            part = fraction(mean.device, mean.dtype)
            if index not in gradients:
                mean.mul_(1 - part)
                continue
            for piece, values in in_pieces(mean, local_part(gradients[index])):
                gradient = values.to(mean.dtype)
                if not is_known_finite:  # A weight of zero would not cancel a NaN.
                    gradient = gradient.nan_to_num(0, 0, 0)
                piece.lerp_(gradient if scale == 1 else gradient / scale, part)
        used = frozenset(gradients)
        if self._unchecked and self._unchecked[-1].used == used:
            used = self._unchecked[-1].used  # A step may have thousands of batches.
        self._unchecked.append(_Unchecked(is_finite, samples, used))

    def check(self) -> list[bool]:
        """Waits for the device, and says of each new batch whether it was finite on all ranks."""
        batches, self._unchecked = self._unchecked, []
        if not batches:
            return []
        ours = copy_to_host([torch.stack([each.is_finite for each in batches])])[0].tolist()
        # Under DDP's `no_sync`, a batch may be finite on only some of the ranks.
        counts = self._ranks.add_up(ours)
        for batch, is_finite, ranks in zip(batches, ours, counts, strict=True):
            self._samples += batch.samples * is_finite
            self._samples_of_all_ranks += batch.samples * ranks
            self._batches += ranks > 0
            self._used |= batch.used if is_finite else set()
        return [count == self._ranks.count for count in counts]

    def take(self, indices: Sequence[int]) -> tuple[LazyTensors, list[bool], float]:
        """Returns our means of these, whether any rank used each, and our weight as a rank."""
        assert not self._unchecked
        means, ranks = self._means, self._ranks
        used = [count > 0 for count in ranks.add_up([index in self._used for index in indices])]
        weight = self._samples * ranks.count / (self._samples_of_all_ranks or 1)
        self.clear()

        def make(position: int) -> torch.Tensor:
            mean = means.pop(indices[position], None)
            return _zeros_for(self._parameters[indices[position]]) if mean is None else mean

        return LazyTensors(len(indices), make), used, weight


def _zeros_for(parameter: torch.Tensor) -> torch.Tensor:
    parameter = as_real(parameter)
    dtype = at_least_float32(parameter.dtype)
    if is_sharded(parameter):
        return torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
    return Device.of(parameter.device).empty(parameter.shape, dtype).zero_()
