"""The codec `"int2"` sends each value as a sign and one of its block's two magnitudes."""

from dataclasses import dataclass
from functools import partial

import torch

from peergrad.averaging._codecs._bound import BoundCodec, register_fast_path, require_block_size
from peergrad.averaging._codecs._codec import Codec
from peergrad.averaging._codecs._levels import fit_levels, signed_levels
from peergrad.averaging._codecs._records import field, join
from peergrad.averaging._tensors._checks import is_finite
from peergrad.utils import UsageError

CODES_PER_BYTE = 4
# Normal values need one, and more suit a block whose rows differ in size.
LLOYD_STEPS = 3


@dataclass(frozen=True, kw_only=True, repr=False)
class Int2(Codec):
    """Keeps a sign for each value, and which of two magnitudes is nearer. They fit the block.

    It needs error feedback, and keeps no zero exactly unless the block is mostly zeros. For normal
    values, the square norm of the error is 12% of theirs. `block_size` must be a multiple of 4.
    """

    block_size: int = 256

    def __post_init__(self) -> None:
        if (size := require_block_size(self.block_size)) % CODES_PER_BYTE:
            raise UsageError(f"block_size must be a multiple of 4, to fill whole bytes, not {size}")
        object.__setattr__(self, "block_size", size)

    def block_bytes(self, dtype: torch.dtype) -> int:
        return 2 * dtype.itemsize + self.block_size // CODES_PER_BYTE

    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        magnitudes = blocks.abs()
        everywhere = torch.ones_like(blocks, dtype=torch.bool)
        levels, is_high = fit_levels(magnitudes, everywhere, steps=LLOYD_STEPS)
        codes = (blocks < 0).to(torch.uint8) << 1 | is_high.to(torch.uint8)
        first, second, third, fourth = codes.chunk(CODES_PER_BYTE, dim=1)
        return join(levels, first | second << 2 | third << 4 | fourth << 6)

    def decode_blocks(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        packed = records[:, 2 * dtype.itemsize :]
        codes = torch.cat([packed >> shift & 3 for shift in (0, 2, 4, 6)], dim=1)
        return signed_levels(field(records, 0, 2, dtype), codes.long())

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool:
        return is_finite(field(records, 0, 2, dtype))


register_fast_path(Int2, partial(BoundCodec, is_ours=True))
