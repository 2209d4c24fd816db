"""The codec `"none"`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from peergrad.averaging._codecs._codec import Codec, require_payload
from peergrad.averaging._codecs._records import field, join


@dataclass(frozen=True)
class Lossless(Codec):
    """Values travel as they are, in their own dtype."""

    block_size = 1

    def block_bytes(self, dtype: torch.dtype) -> int:
        return dtype.itemsize

    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        return join(blocks)

    def decode_blocks(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return field(records, 0, 1, dtype)

    def payload_bytes(self, shape: Sequence[int], dtype: torch.dtype) -> int:
        return math.prod(shape) * dtype.itemsize

    def encode(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.encode_blocks(tensor.detach().reshape(-1, 1)).view(-1)

    def decode(
        self, payload: torch.Tensor, shape: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        require_payload(payload, self.payload_bytes(shape, dtype))
        return self.decode_blocks(payload.reshape(-1, dtype.itemsize), dtype).view(tuple(shape))

    def decode_mean(
        self,
        payloads: Sequence[torch.Tensor],
        weights: Sequence[float],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> torch.Tensor:
        wide = [self.encode(self.decode(each, shape, dtype).double()) for each in payloads]
        return super().decode_mean(wide, weights, shape, torch.float64).to(dtype)
