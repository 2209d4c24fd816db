"""A fingerprint changes with any value, and depends on nothing but the values."""

import pytest
import torch

from peergrad.optim._state._fingerprints import BLOCK_BYTES, SLICES, fingerprints, slice_of

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.int8, torch.bool]


def of(tensor, **options):
    return fingerprints({"it": tensor}, **options)["it"]


def noise(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 7, BLOCK_BYTES + 3, 2**20 + 5])
def test_it_shows_one_flipped_bit_wherever_the_tensor_lies_in_memory(dtype, size):
    shifted = noise(size + 1, dtype=dtype)[1:]
    before = of(tensor := shifted.clone())
    assert of(shifted) == before
    for position in 0, tensor.nbytes // 2, -1:
        tensor.view(torch.uint8)[position] ^= 1
        assert of(tensor) != before
        tensor.view(torch.uint8)[position] ^= 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda each: each.neg_(),
        lambda each: each[:, 1].neg_(),
        lambda each: each[:, 1].mul_(2),
        lambda each: each.copy_(each.flip(0)),
        lambda each: each.copy_(each.T.clone()),
    ],
)
def test_it_shows_edits_that_a_plain_sum_would_miss(edit):
    tensor = noise(256, 256)
    assert of(edit(tensor.clone())) != of(tensor)


def test_it_goes_by_the_order_of_the_values_and_not_by_their_strides():
    tensor = noise(4, 3, 5, 5)
    assert of(tensor.contiguous(memory_format=torch.channels_last)) == of(tensor)
    assert of(tensor[:0]) == b""


def test_it_is_the_same_on_every_machine():
    assert of(torch.arange(5.0)).hex() == "0000c06ab7d3afb4"


@pytest.mark.parametrize("blocks", [1, 5, 17, 64])
def test_the_slices_of_any_few_turns_cover_the_tensor(blocks):
    tensor = noise(blocks * BLOCK_BYTES // 4 - 1)
    whole, slices = of(tensor), [of(tensor, turn=turn) for turn in range(3, 3 + SLICES)]
    assert slices == [slice_of(whole, turn) for turn in range(3, 3 + SLICES)]
    assert sum(map(len, set(slices))) == len(whole)
    assert max(map(len, slices)) == 8 * -(-blocks // SLICES)
