"""Measures the norms of gradients, for clipping and as the inner optimizer sees them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from peergrad.optim._state._shards import (
    is_sharded,
    norm_over_shards,
    spread_like,
    sums_by_place,
    sums_of_each,
)
from peergrad.optim._state._tree import as_real, at_least_float32, read_numbers

SECOND_MOMENTS = ("exp_avg_sq", "square_avg")
# A second moment is floored at this part of its tensor's mean. Otherwise the first gradient of a
# rare embedding would be divided by almost nothing, and drown all the others.
MOMENT_FLOOR = 0.01
# Until then the moments are missing or rough, and norms cannot be compared with later ones.
SETTLING_STEPS = 5


def clipping_factor(norm: float, max_norm: float) -> float:
    """Returns what `clip_grad_norm_` would multiply by, as a float32 for all devices."""
    return float(np.float32(min(max_norm / (norm + 1e-6), 1)))


def norm_of(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Returns their norm as one vector, on the first one's device. They must not be sharded."""
    norms = _norms(tensors, 2)
    if not norms:
        return torch.zeros((), device="cpu")
    norm: torch.Tensor = torch.linalg.vector_norm(
        torch.stack([n.to(norms[0].device) for n in norms])
    )
    return norm


def are_finite(tensors: Collection[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Goes by their sum, which takes one pass and no copy. One that overflows is useless too."""
    if any(each.is_cpu or is_sharded(each) for each in tensors):
        sums = sums_by_place(tensors)
    else:  # One kernel takes the magnitudes of many tensors. On the CPU, a plain sum is quicker.
        sums = _norms(tensors, 1)
    if not sums:
        return torch.ones((), dtype=torch.bool, device=device)
    return torch.stack([each.to(device) for each in sums]).isfinite().all()


def _norms(tensors: Iterable[torch.Tensor], order: int) -> list[torch.Tensor]:
    """They are float32 or wider, since fp16 would overflow, and in no particular order."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor.detach())
    return [
        norm
        for (_, dtype), group in groups.items()
        for norm in torch._foreach_norm(group, order, at_least_float32(dtype))  # noqa: SLF001
    ]


class PreconditionedNorms:
    """This measures gradients after the scaling that an optimizer like Adam would give them."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]
    ) -> None:
        self._optimizer = optimizer
        self._parameters = parameters
        self._is_sharded = any(map(is_sharded, parameters))
        self._scales: dict[int, torch.Tensor] | None = None

    def forget_scales(self) -> None:
        """Call it when the optimizer's state has changed."""
        self._scales = None

    @torch.no_grad()
    def norm(self, gradients: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """They may be on any device. It waits for that only if the model is sharded."""
        scaled = self._scaled(gradients)
        if self._is_sharded:
            return torch.tensor(norm_over_shards(scaled), dtype=torch.float64, device="cpu")
        return norm_of(torch.linalg.vector_norm(each) for each in scaled)

    def has_settled(self) -> bool:
        """Returns whether norms from now on can be compared with later ones."""
        optimizer = self._optimizer
        if not (states := list(filter(None, optimizer.state.values()))):
            return "eps" not in optimizer.defaults
        steps = [s.get("step", math.inf) for s in states if not s.keys().isdisjoint(SECOND_MOMENTS)]
        return not steps or max(read_numbers(steps)) >= SETTLING_STEPS

    def _scaled(self, gradients: Mapping[int, torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yields them one at a time, since each is a copy."""
        if self._scales is None:
            self._scales = dict(self._find_scales())
        for index, gradient in gradients.items():
            gradient = gradient.to(at_least_float32(gradient.dtype))
            if not self._scales:
                yield gradient
            elif (scale := self._scales.get(index)) is not None:
                yield spread_like(scale, gradient).to(scale.device) * scale

    def _find_scales(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields what an optimizer like Adam multiplies each gradient by, to a few bits."""
        optimizer = self._optimizer
        groups = (group for group in optimizer.param_groups for _ in group["params"])
        found = []
        for index, (parameter, group) in enumerate(zip(self._parameters, groups, strict=True)):
            state = optimizer.state.get(parameter, {})
            moment, shape = _second_moment(state), as_real(parameter).shape
            if moment is not None and moment.shape == shape and parameter.requires_grad:
                found.append((index, moment, 1 - _bias(state, group)))
        totals = sums_of_each([moment for _, moment, _ in found])
        for (index, moment, correction), total in zip(found, totals, strict=True):
            floor = MOMENT_FLOOR * total / max(moment.numel(), 1)
            floored = moment.to(at_least_float32(moment.dtype)) + floor
            scale = floored.div_(correction).rsqrt_().nan_to_num_(0, 0, 0)
            yield index, scale.to(self._parameters[index].device, torch.bfloat16)


def _second_moment(state: dict[str, Any]) -> torch.Tensor | None:
    moment = next((state[key] for key in SECOND_MOMENTS if key in state), None)
    if isinstance(moment, torch.Tensor) and (values := as_real(moment)).is_floating_point():
        return values
    return None


def _bias(state: dict[str, Any], group: dict[str, Any]) -> torch.Tensor | float:
    """Returns the part of a second moment that is still its start at zero."""
    decay = float(group["betas"][1] if "betas" in group else group.get("alpha", 0))
    if isinstance(step := state.get("step"), torch.Tensor) and not step.is_cpu:
        bias: torch.Tensor = decay**step * (step > 0)  # Reading it would wait for the device.
        return bias
    return math.pow(decay, float(step)) if step else 0
