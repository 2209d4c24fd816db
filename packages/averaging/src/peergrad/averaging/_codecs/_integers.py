"""The codecs `"int8"` and `"int4"`: even steps up to each block's largest magnitude."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from peergrad.averaging._codecs._format import require_block_size
from peergrad.averaging._codecs._records import field, set_field
from peergrad.averaging._codecs._scaled import ScaledCodec, works_in_place
from peergrad.averaging._tensors._tensors import is_finite
from peergrad.utils import UsageError


@dataclass(frozen=True, kw_only=True, repr=False)
class _Integers(ScaledCodec):
    block_size: int = 256
    _bits: ClassVar[int]

    def __post_init__(self) -> None:
        if (size := require_block_size(self.block_size)) * self._bits % 8:
            raise UsageError(f"block_size must be even, to fill whole bytes, not {size}")
        object.__setattr__(self, "block_size", size)

    def block_bytes(self, dtype: torch.dtype) -> int:
        return dtype.itemsize + self.block_size * self._bits // 8

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool:
        return is_finite(field(records, 0, 1, dtype))

    @property
    def _unit(self) -> int:
        """The steps on each side of zero, which is kept exactly."""
        return (1 << (self._bits - 1)) - 1

    def _encode_into(
        self, blocks: torch.Tensor, peaks: torch.Tensor, spare: torch.Tensor, out: torch.Tensor
    ) -> None:
        set_field(out, 0, peaks, peaks.dtype)
        torch.div(blocks, torch.where(peaks > 0, peaks, 1), out=spare).mul_(self._unit).round_()
        self._pack(spare, out[:, peaks.dtype.itemsize :].view(torch.int8))

    def _read_codes(self, records: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        self._unpack(records[:, out.dtype.itemsize :].view(torch.int8), out)
        return out

    def _decode_into(self, records: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        steps = self._read_codes(records, out).clamp_(min=-self._unit)
        # As a tensor, since CUDA divides by a number through its rounded reciprocal.
        return steps.div_(out.new_full((1, 1), self._unit)).mul_(field(records, 0, 1, out.dtype))

    @abstractmethod
    def _pack(self, steps: torch.Tensor, out: torch.Tensor) -> None:
        """From floats to int8."""

    @abstractmethod
    def _unpack(self, packed: torch.Tensor, out: torch.Tensor) -> None:
        """The reverse."""


@works_in_place
@dataclass(frozen=True, kw_only=True, repr=False)
class Int8(_Integers):
    """A value is off by at most its block's largest magnitude / 254."""

    _bits = 8

    def _pack(self, steps: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(steps)

    def _unpack(self, packed: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(packed)


@works_in_place
@dataclass(frozen=True, kw_only=True, repr=False)
class Int4(_Integers):
    """A value is off by at most its block's largest magnitude / 14.

    `block_size` must be even.
    """

    _bits = 4

    def _pack(self, steps: torch.Tensor, out: torch.Tensor) -> None:
        low, high = steps.to(torch.int8).chunk(2, dim=1)
        torch.add(low & 15, high, alpha=16, out=out)

    def _unpack(self, packed: torch.Tensor, out: torch.Tensor) -> None:
        low, high = out.chunk(2, dim=1)
        # Shifting a signed byte to the right restores each half's sign.
        low.copy_(packed << 4 >> 4)
        high.copy_(packed >> 4)
