"""Projects tensors onto a few numbers, by which peers can tell if they are nearly the same."""

import math
import struct
from collections.abc import Sequence

import torch

SUMS = 12
SKETCH = struct.Struct(f"<{SUMS}f")
# Products of these fit in 64 bits, so every device gets the same weights.
_MULTIPLIER, _MODULUS = 950_706_376, 2**31 - 1


def project(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Returns sums of their values with pseudo-random weights, so that each one's place matters."""
    count = max(each.numel() for each in tensors) // SUMS + 1
    places = torch.arange(1, count + 1, device=tensors[0].device)
    places.mul_(_MULTIPLIER).remainder_(_MODULUS).square_().remainder_(_MODULUS)
    weights = places.float().div_(_MODULUS).sub_(0.5)
    sums = weights.new_zeros(SUMS)
    for number, tensor in enumerate(tensors, start=1):
        factor = 1 + number * _MULTIPLIER % _MODULUS / _MODULUS
        values, (length, rest) = tensor.reshape(-1).float(), divmod(tensor.numel(), SUMS)
        sums.addmv_(values[rest:].view(SUMS, length), weights[1 : length + 1], alpha=factor)
        sums[:rest].add_(values[:rest] * weights[:1], alpha=factor)
    return sums


def are_close(ours: Sequence[float], theirs: Sequence[float], tolerance: float) -> bool:
    return (
        0 < (size := math.hypot(*ours)) < math.inf and math.dist(ours, theirs) <= tolerance * size
    )
