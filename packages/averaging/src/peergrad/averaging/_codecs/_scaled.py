"""A scaled codec's record is a scale and then a code for each value, and it works in place.

This is the hot path of a lossy round. A pass over values in the cache costs a small part of what a
pass over memory does, or a temporary whose pages are new. So each slab is read once, worked on in
one reused scratch, and written once, to where it is needed. These codecs cannot fail, so they need
none of the checks that a user's gets.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import torch

from peergrad.averaging._codecs._bound import (
    BoundCodec,
    Check,
    pad_into,
    register_fast_path,
)
from peergrad.averaging._codecs._codec import Codec
from peergrad.averaging._codecs._records import field
from peergrad.averaging._tensors._checks import is_finite
from peergrad.averaging._tensors._memory import empty
from peergrad.averaging._tensors._reductions import WeightedMean


class ScaledKernel(ABC):
    """Does the arithmetic of one scaled codec, in memory that it is given."""

    code_bits: int
    unit: int
    """This code stands for the scale itself."""

    @abstractmethod
    def encode_into(
        self, blocks: torch.Tensor, peaks: torch.Tensor, spare: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Writes records to `out`. It overwrites `spare`, which may be `blocks` itself."""

    @abstractmethod
    def read_codes(self, records: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Writes the codes to `out` as floats, and returns it."""

    @abstractmethod
    def decode_into(self, records: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Writes the values to `out`, and returns it."""

    @abstractmethod
    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool: ...


class ScaledCodec(Codec):
    """Makes a codec of a kernel, which a subclass names in its `class` statement."""

    _kernel: ClassVar[ScaledKernel]

    def __init_subclass__(cls, *, kernel: ScaledKernel | None = None) -> None:
        super().__init_subclass__()
        if kernel is not None:
            cls._kernel = kernel
            register_fast_path(cls, partial(BoundScaledCodec, kernel=kernel))

    def block_bytes(self, dtype: torch.dtype) -> int:
        return dtype.itemsize + self.block_size * self._kernel.code_bits // 8

    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        blocks, shape = blocks.detach(), (len(blocks), self.block_bytes(blocks.dtype))
        records, spare = blocks.new_empty(shape, dtype=torch.uint8), blocks.new_empty(blocks.shape)
        self._kernel.encode_into(blocks, _peaks_of(blocks, spare), spare, records)
        return records

    def decode_blocks(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        blocks = records.new_empty((len(records), self.block_size), dtype=dtype)
        return self._kernel.decode_into(records, blocks)

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool:
        return self._kernel.are_finite(records, dtype)


class BoundScaledCodec(BoundCodec):
    """Runs a scaled codec's kernel straight on the tensors' memory."""

    _sum_scratch = empty(0, torch.uint8)
    """It is kept from one chunk's mean to the next."""

    def __init__(self, codec: ScaledCodec, dtype: torch.dtype, *, kernel: ScaledKernel) -> None:
        super().__init__(codec, dtype, is_ours=True)
        self._kernel = kernel

    def encode_mean(
        self, payloads: Sequence[torch.Tensor], mean: WeightedMean, out: torch.Tensor
    ) -> int | None:
        kernel, records = self._kernel, self.records(out)
        factors = [fraction / kernel.unit for fraction in mean.fractions]
        if min(factors) < torch.finfo(self.dtype).tiny:  # It would lose its precision.
            return super().encode_mean(payloads, mean, out)
        if len(self._sum_scratch) < 2 * len(records):
            self._sum_scratch = empty(2 * len(records) * self.block_size, self.dtype)
            self._sum_scratch = self._sum_scratch.view(-1, self.block_size)
        total, spare = self._sum_scratch[: 2 * len(records)].chunk(2)
        total.zero_()
        for part, factor in zip(map(self.records, payloads), factors, strict=True):
            codes, scales = kernel.read_codes(part, spare), field(part, 0, 1, self.dtype)
            total.addcmul_(codes, scales, value=factor)
        # NaN or infinity in any part shows here. So does a mean at the very end of the range.
        if not is_finite(peaks := _peaks_of(total, spare)):
            return super().encode_mean(payloads, mean, out)
        kernel.encode_into(total, peaks, total, records)
        return None

    def _encode_slabs(self, flat: torch.Tensor, payload: torch.Tensor, check: Check) -> None:
        scratch = self._scratch_for(payload)
        for values, records in self.slabs(flat, [payload]):
            spare = scratch[: len(records)]
            if self._is_blocks(values):
                blocks = values.view(spare.shape)
            else:
                blocks = pad_into(torch.empty_like(spare), values)
            check(peaks := _peaks_of(blocks, spare))
            self._kernel.encode_into(blocks, peaks, spare, records)

    def _decode_slabs(
        self, payloads: Sequence[torch.Tensor], factors: Sequence[float], flat: torch.Tensor
    ) -> None:
        if list(factors) != [1]:
            super()._decode_slabs(payloads, factors, flat)
            return
        largest = torch.finfo(flat.dtype).max
        for values, records in self.slabs(flat, payloads):
            if self._is_blocks(values):
                self._kernel.decode_into(records, values.view(-1, self.block_size))
            else:
                blocks = self._kernel.decode_into(records, self._scratch_for(records.view(-1)))
                values.copy_(blocks.clamp_(-largest, largest).view(-1)[: len(values)])

    def _scratch_for(self, payload: torch.Tensor) -> torch.Tensor:
        count = min(self.slab_blocks(payload), len(payload) // self.record_bytes)
        return payload.new_empty((count, self.block_size), dtype=self.dtype)

    def _is_blocks(self, values: torch.Tensor) -> bool:
        return values.dtype == self.dtype and len(values) % self.block_size == 0


def _peaks_of(blocks: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
    """Returns each block's largest magnitude, or NaN."""
    return torch.abs(blocks, out=spare).amax(1, keepdim=True)
