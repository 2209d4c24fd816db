"""The codec `"topk"` sends only the largest values of each block."""

from dataclasses import dataclass
from functools import partial

import torch

from peergrad.averaging._codecs._bound import BoundCodec, register_fast_path, require_block_size
from peergrad.averaging._codecs._codec import Codec
from peergrad.averaging._codecs._levels import fit_levels, signed_levels
from peergrad.averaging._codecs._records import field, join, pack_bits, unpack_bits
from peergrad.averaging._tensors._checks import is_finite
from peergrad.utils import UsageError, require_int


@dataclass(frozen=True, kw_only=True, repr=False)
class TopK(Codec):
    """Keeps the `k` largest magnitudes of each block, as an index, a sign and one of two levels.

    It needs error feedback. In each block, the square norm of the error is at most
    1 - 1 / (k + block_size / k) of the values'.

    `block_size` must be a power of two.
    """

    k: int = 128
    block_size: int = 4096
    is_sparse = True

    def __post_init__(self) -> None:
        size, k = require_block_size(self.block_size), require_int("k", self.k, minimum=1)
        if size & (size - 1):
            raise UsageError(f"block_size must be a power of two, not {size}")
        if k > size:
            raise UsageError(f"k must be at most block_size, {size}, not {k}")
        object.__setattr__(self, "block_size", size)
        object.__setattr__(self, "k", k)

    def block_bytes(self, dtype: torch.dtype) -> int:
        return 2 * dtype.itemsize + -(-self.k * self._code_bits // 8)

    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        magnitudes, indices = blocks.abs().topk(self.k, dim=1)
        is_kept = magnitudes > 0
        levels, is_high = fit_levels(magnitudes, is_kept, steps=1)
        codes = indices.int() << 2 | (blocks.gather(1, indices) < 0).int() << 1 | is_high.int()
        # No level stands for zero, so a block with few values repeats its largest.
        return join(levels, pack_bits(torch.where(is_kept, codes, codes[:, :1]), self._code_bits))

    def decode_blocks(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        levels = field(records, 0, 2, dtype)
        codes = unpack_bits(records[:, 2 * dtype.itemsize :], self._code_bits, self.k)
        values = signed_levels(levels, codes & 3)
        # Unlike a plain scatter, the maximum does not depend on the order of repeated indices.
        blocks = levels.new_zeros(len(records), self.block_size)
        return blocks.scatter_reduce_(1, codes >> 2, values, "amax", include_self=False)

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool:
        return is_finite(field(records, 0, 2, dtype))

    @property
    def _code_bits(self) -> int:
        return (self.block_size - 1).bit_length() + 2


register_fast_path(TopK, partial(BoundCodec, is_ours=True))
