"""Does linear algebra whose results do not depend on the hardware or the number of threads."""

import numpy as np
import torch

from peergrad.averaging import Device, copy_across, move

# A column with less than this part of its length left lies in the span of those before it.
DEPENDENT = 1e-12
FLOAT64_BITS = 53


def orthonormalized(matrix: torch.Tensor) -> torch.Tensor:
    """Uses Gram-Schmidt. Dependent columns become zero. numpy's sums have a fixed order."""
    columns = np.array(matrix.T.numpy(force=True), dtype=np.float64, order="C")
    for index, column in enumerate(columns):
        column /= np.abs(column).max() or 1  # So that the squares stay in range.
        for earlier in [*columns[:index]] * 2:  # The second pass removes the first one's rounding.
            column -= earlier * np.sum(earlier * column)
        length = np.sqrt(np.sum(column * column))
        column *= 1 / length if length > DEPENDENT else 0
    return torch.from_numpy(columns).T.to(matrix).contiguous()


def exact_product(left: torch.Tensor, right: torch.Tensor, place: torch.device) -> torch.Tensor:
    """Returns `left @ right.T` there, of factors cut to so few bits that no sum is ever rounded.

    That takes float64, so the CPU does it for a device that has none.
    """
    device = Device.of(place if Device.of(place).has_float64 else torch.device("cpu"))
    bits = (FLOAT64_BITS - left.shape[1].bit_length()) // 2
    rows, columns = (move(_cut(each, bits), device.place) for each in (left, right))
    product = torch.empty(len(left), len(right), dtype=left.dtype, device=place)
    step = max(device.piece_values // len(right), 1)
    for out, part in zip(torch.split(product, step), torch.split(rows, step), strict=True):
        copy_across([(out, part @ columns.T)])
    return product.nan_to_num_()


def _cut(matrix: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row becomes integers of up to `bits` bits, times a power of two."""
    rows = matrix.numpy(force=True).astype(np.float64)
    exponents = np.frexp(np.abs(rows).max(axis=1, keepdims=True))[1] - bits
    return torch.from_numpy(np.ldexp(np.rint(np.ldexp(rows, -exponents)), exponents))
