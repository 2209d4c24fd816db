"""The codecs `"int8"` and `"int4"`: even steps up to each block's largest magnitude."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from peergrad.averaging._codecs._codec import Codec
from peergrad.averaging._codecs._format import require_block_size
from peergrad.averaging._codecs._records import field, join
from peergrad.averaging._tensors import is_finite
from peergrad.utils import UsageError


@dataclass(frozen=True, kw_only=True, repr=False)
class _Integers(Codec):
    block_size: int = 256
    _bits: ClassVar[int]

    def __post_init__(self) -> None:
        if (size := require_block_size(self.block_size)) * self._bits % 8:
            raise UsageError(f"block_size must be even, to fill whole bytes, not {size}")
        object.__setattr__(self, "block_size", size)

    def block_bytes(self, dtype: torch.dtype) -> int:
        return dtype.itemsize + self.block_size * self._bits // 8

    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        peaks = blocks.abs().amax(1, keepdim=True)
        steps = (blocks / torch.where(peaks > 0, peaks, 1)).mul_(self._steps).round_()
        return join(peaks, self._pack(steps.to(torch.int8)))

    def decode_blocks(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        values = self._unpack(records[:, dtype.itemsize :].view(torch.int8)).to(dtype)
        # As a tensor, since CUDA divides by a number through its rounded reciprocal.
        steps = values.new_full((1, 1), self._steps)
        return values.clamp_(min=-self._steps).div_(steps).mul_(field(records, 0, 1, dtype))

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool:
        return is_finite(field(records, 0, 1, dtype))

    @property
    def _steps(self) -> int:
        """On each side of zero, which is kept exactly."""
        return (1 << (self._bits - 1)) - 1

    @abstractmethod
    def _pack(self, steps: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def _unpack(self, packed: torch.Tensor) -> torch.Tensor: ...


@dataclass(frozen=True, kw_only=True, repr=False)
class Int8(_Integers):
    """A value is off by at most its block's largest magnitude / 254."""

    _bits = 8

    def _pack(self, steps: torch.Tensor) -> torch.Tensor:
        return steps

    def _unpack(self, packed: torch.Tensor) -> torch.Tensor:
        return packed


@dataclass(frozen=True, kw_only=True, repr=False)
class Int4(_Integers):
    """A value is off by at most its block's largest magnitude / 14."""

    _bits = 4

    def _pack(self, steps: torch.Tensor) -> torch.Tensor:
        low, high = steps.chunk(2, dim=1)
        return (high << 4).bitwise_or_(low & 15)

    def _unpack(self, packed: torch.Tensor) -> torch.Tensor:
        # Shifting a signed byte to the right restores each half's sign.
        return torch.cat([packed << 4 >> 4, packed >> 4], dim=1)
