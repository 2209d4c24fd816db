"""The codecs `"int8"` and `"int4"` take even steps up to each block's largest magnitude."""

from abc import abstractmethod
from dataclasses import dataclass

import torch

from peergrad.averaging._codecs._bound import require_block_size
from peergrad.averaging._codecs._records import field, set_field
from peergrad.averaging._codecs._scaled import ScaledCodec, ScaledKernel
from peergrad.averaging._tensors._checks import is_finite
from peergrad.utils import UsageError


class _IntegerKernel(ScaledKernel):
    """Rounds to `unit` steps on each side of zero, which is kept exactly."""

    def encode_into(
        self, blocks: torch.Tensor, peaks: torch.Tensor, spare: torch.Tensor, out: torch.Tensor
    ) -> None:
        set_field(out, 0, peaks, peaks.dtype)
        torch.div(blocks, torch.where(peaks > 0, peaks, 1), out=spare).mul_(self.unit).round_()
        self._pack(spare, out[:, peaks.dtype.itemsize :].view(torch.int8))

    def read_codes(self, records: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        self._unpack(records[:, out.dtype.itemsize :].view(torch.int8), out)
        return out

    def decode_into(self, records: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        steps = self.read_codes(records, out).clamp_(min=-self.unit)
        # The divisor is a tensor, since a GPU may divide by a number through its reciprocal.
        return steps.div_(out.new_full((1, 1), self.unit)).mul_(field(records, 0, 1, out.dtype))

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool:
        return is_finite(field(records, 0, 1, dtype))

    @abstractmethod
    def _pack(self, steps: torch.Tensor, out: torch.Tensor) -> None:
        """Turns whole floats into int8."""

    @abstractmethod
    def _unpack(self, packed: torch.Tensor, out: torch.Tensor) -> None:
        """Reverses `_pack`."""


class _Int8Kernel(_IntegerKernel):
    """Keeps one code in each byte."""

    code_bits = 8
    unit = 127

    def _pack(self, steps: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(steps)

    def _unpack(self, packed: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(packed)


class _Int4Kernel(_IntegerKernel):
    """Keeps a block's first half in the low bits of the bytes, and its second in the high ones."""

    code_bits = 4
    unit = 7

    def _pack(self, steps: torch.Tensor, out: torch.Tensor) -> None:
        low, high = steps.to(torch.int8).chunk(2, dim=1)
        torch.add(low & 15, high, alpha=16, out=out)

    def _unpack(self, packed: torch.Tensor, out: torch.Tensor) -> None:
        low, high = out.chunk(2, dim=1)
        # Shifting a signed byte to the right restores each half's sign.
        low.copy_(packed << 4 >> 4)
        high.copy_(packed >> 4)


@dataclass(frozen=True, kw_only=True, repr=False)
class _IntegerCodec(ScaledCodec):
    """Lets the user choose the size of a block."""

    block_size: int = 256

    def __post_init__(self) -> None:
        if (size := require_block_size(self.block_size)) * self._kernel.code_bits % 8:
            raise UsageError(f"block_size must be even, to fill whole bytes, not {size}")
        object.__setattr__(self, "block_size", size)


@dataclass(frozen=True, kw_only=True, repr=False)
class Int8(_IntegerCodec, kernel=_Int8Kernel()):
    """A value is off by at most its block's largest magnitude / 254."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Int4(_IntegerCodec, kernel=_Int4Kernel()):
    """A value is off by at most its block's largest magnitude / 14.

    `block_size` must be even.
    """
