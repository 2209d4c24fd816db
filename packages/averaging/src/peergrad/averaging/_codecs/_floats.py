"""The codecs `"fp16"` and `"bf16"`. A power of two for each block brings it into their range."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from peergrad.averaging._codecs._records import borrow_field, field, set_field
from peergrad.averaging._codecs._scaled import ScaledCodec, works_in_place
from peergrad.averaging._tensors._tensors import is_finite

# The integer dtype of the same size, the exponent's bias, and the bits of the mantissa.
_FORMATS = {torch.float32: (torch.int32, 127, 23), torch.float64: (torch.int64, 1023, 52)}


class _HalfFloats(ScaledCodec):
    _dtype: ClassVar[torch.dtype]
    _infinity_bits: ClassVar[int]
    _top_exponent: ClassVar[int]
    """A block's largest magnitude is scaled to just under two to this power."""

    def block_bytes(self, dtype: torch.dtype) -> int:
        return dtype.itemsize + 2 * self.block_size

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool:
        if records.is_cpu and not self._may_hold_infinity(records):
            return True
        return is_finite(field(records, 0, 1, dtype)) and is_finite(self._codes(records, dtype))

    @property
    def _unit(self) -> int:
        return 1

    def _encode_into(
        self, blocks: torch.Tensor, peaks: torch.Tensor, spare: torch.Tensor, out: torch.Tensor
    ) -> None:
        dtype, largest = blocks.dtype, torch.finfo(self._dtype).max
        integers, bias, mantissa_bits = _FORMATS[dtype]
        exponents = torch.frexp(peaks).exponent.to(integers)
        biased = exponents.add_(bias - self._top_exponent).clamp_(min=1)
        scales = (biased << mantissa_bits).view(dtype)
        set_field(out, 0, scales, dtype)
        codes = torch.div(blocks, scales, out=spare).clamp_(-largest, largest)
        set_field(out, dtype.itemsize, codes, self._dtype)

    def _read_codes(self, records: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return out.copy_(self._codes(records, out.dtype))

    def _decode_into(self, records: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        scales, largest = field(records, 0, 1, out.dtype), torch.finfo(out.dtype).max
        return self._read_codes(records, out).mul_(scales).clamp_(-largest, largest)

    def _may_hold_infinity(self, records: torch.Tensor) -> bool:
        """Or NaN. Several times as quick as the exact test, and wrong only about huge scales.

        Read as one of our values, the top of a scale that is not finite is not finite either.
        """
        words = borrow_field(records, 0, records.shape[1] // 2, torch.int16).numpy()
        positive, negative = words.max(initial=0), words.view(np.uint16).max(initial=0)
        return bool(positive >= self._infinity_bits or negative >= 0x8000 | self._infinity_bits)

    def _codes(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return borrow_field(records, dtype.itemsize, self.block_size, self._dtype)


@works_in_place
@dataclass(frozen=True, repr=False)
class Float16(_HalfFloats):
    """A value x is off by at most |x| / 2**11 + its block's largest magnitude / 2**40."""

    _dtype = torch.float16
    _infinity_bits = 0x7C00
    _top_exponent = 16


@works_in_place
@dataclass(frozen=True, repr=False)
class BFloat16(_HalfFloats):
    """A value x is off by at most |x| / 2**8 + its block's largest magnitude / 2**250."""

    _dtype = torch.bfloat16
    _infinity_bits = 0x7F80
    _top_exponent = 127
