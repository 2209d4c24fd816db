"""The codecs `"fp16"` and `"bf16"` bring each block into their range with a power of two."""

from dataclasses import dataclass

import numpy as np
import torch

from peergrad.averaging._codecs._records import borrow_field, field, set_field
from peergrad.averaging._codecs._scaled import ScaledCodec, ScaledKernel
from peergrad.averaging._tensors._checks import is_finite

# Each has the integer dtype of the same size, the exponent's bias, and the bits of the mantissa.
_LAYOUTS = {torch.float32: (torch.int32, 127, 23), torch.float64: (torch.int64, 1023, 52)}


class _HalfFloatKernel(ScaledKernel):
    """Scales a block's largest magnitude to just under two to the power of `top_exponent`."""

    code_bits = 16
    unit = 1

    def __init__(self, dtype: torch.dtype, *, infinity_bits: int, top_exponent: int) -> None:
        self._dtype = dtype
        self._infinity_bits = infinity_bits
        self._top_exponent = top_exponent

    def encode_into(
        self, blocks: torch.Tensor, peaks: torch.Tensor, spare: torch.Tensor, out: torch.Tensor
    ) -> None:
        dtype, largest = blocks.dtype, torch.finfo(self._dtype).max
        integers, bias, mantissa_bits = _LAYOUTS[dtype]
        # Not every device has `frexp`, so we read the exponent's bits.
        exponents = torch.where(peaks == 0, bias, (peaks.view(integers) >> mantissa_bits) + 1)
        biased = exponents.sub_(self._top_exponent).clamp_(min=1)
        scales = (biased << mantissa_bits).view(dtype)
        set_field(out, 0, scales, dtype)
        codes = torch.div(blocks, scales, out=spare).clamp_(-largest, largest)
        set_field(out, dtype.itemsize, codes, self._dtype)

    def read_codes(self, records: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return out.copy_(self._codes(records, out.dtype))

    def decode_into(self, records: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        scales, largest = field(records, 0, 1, out.dtype), torch.finfo(out.dtype).max
        return self.read_codes(records, out).mul_(scales).clamp_(-largest, largest)

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool:
        if records.is_cpu and self._are_surely_finite(records):
            return True
        return is_finite(field(records, 0, 1, dtype)) and is_finite(self._codes(records, dtype))

    def _are_surely_finite(self, records: torch.Tensor) -> bool:
        """It is several times as quick as the exact test, and doubts only huge finite scales.

        Read as one of our values, the top of a scale that is not finite is not finite either.
        """
        words = borrow_field(records, 0, records.shape[1] // 2, torch.int16).numpy()
        positive, negative = words.max(initial=0), words.view(np.uint16).max(initial=0)
        return bool(positive < self._infinity_bits and negative < 0x8000 | self._infinity_bits)

    def _codes(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        count = (records.shape[1] - dtype.itemsize) // 2
        return borrow_field(records, dtype.itemsize, count, self._dtype)


_FLOAT16 = _HalfFloatKernel(torch.float16, infinity_bits=0x7C00, top_exponent=16)
_BFLOAT16 = _HalfFloatKernel(torch.bfloat16, infinity_bits=0x7F80, top_exponent=127)


@dataclass(frozen=True, repr=False)
class Float16(ScaledCodec, kernel=_FLOAT16):
    """A value x is off by at most |x| / 2**11 + its block's largest magnitude / 2**40."""


@dataclass(frozen=True, repr=False)
class BFloat16(ScaledCodec, kernel=_BFLOAT16):
    """A value x is off by at most |x| / 2**8 + its block's largest magnitude / 2**250."""
