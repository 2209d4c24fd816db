"""A chunk of floats is reduced to its weighted mean, and any other to its maximum."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
import torch

from peergrad.averaging._tensors._checks import is_finite


class WeightedMean:
    """Sums in fp32 or wider, in the order given, and rounds to the result's dtype once."""

    def __init__(
        self,
        weights: Sequence[float],
        factors: Sequence[float] | None = None,
        *,
        is_exact: bool = False,
    ) -> None:
        """Each part is multiplied by its factor, which is at most 1.

        One that `is_exact` is slower, and gives the same bits on all hardware.
        """
        self._is_exact = is_exact
        # Scaling by a power of two is exact. It brings the total under 1, so that no sum of
        # finite values overflows, and leaves the mean of small integers exact.
        exponent = math.frexp(max(weights))[1] + len(weights).bit_length()
        self._weights = [math.ldexp(weight, -exponent) for weight in weights]
        self._total = math.fsum(self._weights)
        if factors is not None:
            self._weights = [w * factor for w, factor in zip(self._weights, factors, strict=True)]

    @property
    def fractions(self) -> list[float]:
        """Each part is multiplied by one of these, all told."""
        return [weight / self._total for weight in self._weights]

    def compute(self, parts: Sequence[torch.Tensor], out: torch.Tensor) -> int | None:
        """Writes the mean to `out`, or returns the index of a part that is not finite."""
        self._sum(parts, out)
        if is_finite(out):
            return None
        out.nan_to_num_()  # If the parts are finite, rounding took the mean just out of range.
        return next((index for index, part in enumerate(parts) if not is_finite(part)), None)

    def _sum(self, parts: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        if len(parts) == 1:
            out.copy_(parts[0])
            return
        if out.dtype.itemsize >= 4:
            total = torch.mul(parts[0], self._weights[0], out=out)
        else:
            total = parts[0].float().mul_(self._weights[0])
        for part, weight in zip(parts[1:], self._weights[1:], strict=True):
            if self._is_exact:  # Only some processors would fuse the product with the sum.
                total.add_(part.to(total.dtype) * weight)
            else:
                total.add_(part, alpha=weight)
        total.div_(self._total)
        if total is not out:
            out.copy_(total)


def maximum(parts: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    """Writes the maximum of integers or bools to `out`. They keep their dtype, so it is exact."""
    if out.dtype == torch.bool:
        # Any byte but zero is true, and only 0 and 1 are safe to read as a bool.
        maximum([part.view(torch.uint8) for part in parts], out.view(torch.uint8))
        out.view(torch.uint8).clamp_(max=1)
        return
    largest = out.copy_(parts[0]).numpy()  # torch has no maximum for uint16, uint32 and uint64.
    for part in parts[1:]:
        np.maximum(largest, part.numpy(), out=largest)


def clipping_factors(norms: Sequence[float], clip: float | None) -> list[float]:
    """Returns what brings each norm down to `clip` times the median, the lower of two."""
    limit = clip * statistics.median_low(norms) if clip and norms else math.inf
    return [1.0 if norm <= limit else limit / norm for norm in norms]
