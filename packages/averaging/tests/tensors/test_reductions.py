"""The weighted mean is exact where it can be, and never overflows."""

import pytest
import torch

from peergrad.averaging._tensors._reductions import WeightedMean


def mean(values, weights, dtype=torch.float32):
    out = torch.empty(1, dtype=dtype)
    WeightedMean(weights).compute([torch.tensor([value], dtype=dtype) for value in values], out)
    return out.item()


def test_the_mean_of_small_integers_is_exact():
    assert mean([1, 2, 3], [1, 1, 1]) == 2
    assert mean([7] * 7, [3] * 7) == 7
    assert mean([1, 11], [7, 3]) == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "weights", [[1e308, 1e308, 1e308], [5e-324] * 3, [0.1, 0.7, 0.3], [1, 5, 3]]
)
def test_neither_huge_values_nor_extreme_weights_overflow(dtype, weights):
    largest = torch.finfo(dtype).max
    assert mean([largest] * 3, weights, dtype) == pytest.approx(largest, rel=1e-6)


def test_half_precision_is_summed_in_single():
    assert mean([256] + [1] * 255, [1] * 256, torch.bfloat16) == 2  # In bf16, 256 + 1 is 256.
