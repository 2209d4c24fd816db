"""The codecs `"fp16"` and `"bf16"`. A power of two for each block brings it into their range."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from peergrad.averaging._codecs._codec import Codec
from peergrad.averaging._codecs._records import field, join
from peergrad.averaging._tensors import is_finite

# The integer dtype of the same size, the exponent's bias, and the bits of the mantissa.
_FORMATS = {torch.float32: (torch.int32, 127, 23), torch.float64: (torch.int64, 1023, 52)}


class _HalfFloats(Codec):
    _dtype: ClassVar[torch.dtype]
    _top_exponent: ClassVar[int]
    """A block's largest magnitude is scaled to just under two to this power."""

    def block_bytes(self, dtype: torch.dtype) -> int:
        return dtype.itemsize + 2 * self.block_size

    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        integers, bias, mantissa_bits = _FORMATS[blocks.dtype]
        exponents = torch.frexp(blocks.abs().amax(1, keepdim=True)).exponent.to(integers)
        biased = (exponents - self._top_exponent + bias).clamp_(min=1)
        scales = (biased << mantissa_bits).view(blocks.dtype)
        largest = torch.finfo(self._dtype).max
        return join(scales, (blocks / scales).clamp_(-largest, largest).to(self._dtype))

    def decode_blocks(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        values = field(records, dtype.itemsize, self.block_size, self._dtype)
        largest = torch.finfo(dtype).max
        return values.to(dtype).mul_(field(records, 0, 1, dtype)).clamp_(-largest, largest)

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool:
        values = field(records, dtype.itemsize, self.block_size, self._dtype)
        return is_finite(field(records, 0, 1, dtype)) and is_finite(values)


@dataclass(frozen=True, repr=False)
class Float16(_HalfFloats):
    """A value x is off by at most |x| / 2**11 + its block's largest magnitude / 2**40."""

    _dtype = torch.float16
    _top_exponent = 16


@dataclass(frozen=True, repr=False)
class BFloat16(_HalfFloats):
    """A value x is off by at most |x| / 2**8 + its block's largest magnitude / 2**250."""

    _dtype = torch.bfloat16
    _top_exponent = 127
