"""The codec `"none"` sends values as they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch

from peergrad.averaging._codecs._bound import count_values, working_dtype
from peergrad.averaging._codecs._codec import Codec, require_dense, require_payload
from peergrad.averaging._codecs._records import field, join


@final
@dataclass(frozen=True, repr=False)
class Lossless(Codec):
    """Values travel as they are, in their own dtype. `encode` and `decode` let NaN through."""

    block_size = 1

    def block_bytes(self, dtype: torch.dtype) -> int:
        return dtype.itemsize

    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        return join(blocks)

    def decode_blocks(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return field(records, 0, 1, dtype)

    def payload_bytes(self, shape: Sequence[int], dtype: torch.dtype) -> int:
        return count_values(shape) * dtype.itemsize

    def encode(self, tensor: torch.Tensor) -> torch.Tensor:
        require_dense(tensor)
        return self.encode_blocks(tensor.detach().resolve_neg().reshape(-1, 1)).view(-1)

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
        *,
        scales: Sequence[float] | None = None,
        device: torch.device | None = None,
    ) -> torch.Tensor:
        if (working := working_dtype(dtype)) != dtype:  # Blocks are never of half precision.
            payloads = [self.encode(self.decode(p, shape, dtype).to(working)) for p in payloads]
        mean = super().decode_mean(payloads, weights, shape, working, scales=scales, device=device)
        return mean.to(dtype)
