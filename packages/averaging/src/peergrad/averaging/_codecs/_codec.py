"""A codec turns blocks of values into records of a fixed size."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from peergrad.averaging._codecs._bound import BoundCodec, bind
from peergrad.averaging._codecs._repr import repr_of
from peergrad.averaging._tensors._bus import move
from peergrad.averaging._tensors._checks import is_finite
from peergrad.averaging._tensors._device import Device
from peergrad.averaging._tensors._subnormals import keeping_subnormals
from peergrad.utils import ProtocolError, UsageError, require_number


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """Describes a tensor to a `CodecChoice`."""

    name: str
    role: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class CodecChoice(ABC):
    """Gives each tensor a codec.

    Peers compare its `repr`, which by default shows every attribute of the object. Override it if
    one of them is not a setting, such as a cache, or does not print the same on every peer.
    """

    @abstractmethod
    def codec_for(self, tensor: TensorInfo) -> "Codec": ...

    def __repr__(self) -> str:
        return repr_of(self)


class Codec(CodecChoice):
    """Turns blocks of values into records of a fixed size, and back.

    To write one, implement `block_bytes`, `encode_blocks` and `decode_blocks`.
    They see only float32, or float64 for tensors of that dtype, and run on several threads. A block
    never spans two tensors, and a tensor's last one is padded with zeros. They are tried once on
    each device, and the CPU takes over if they fail there or decode to other bits.
    """

    block_size: int = 256
    is_sparse: bool = False
    """If so, each member's payload goes to all the others, and the mean is not encoded again."""

    @abstractmethod
    def block_bytes(self, dtype: torch.dtype) -> int:
        """Returns the size of one block's record."""

    @abstractmethod
    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        """Turns finite values of `[n, block_size]` into uint8 of `[n, block_bytes]`."""

    @abstractmethod
    def decode_blocks(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Reverses `encode_blocks` for any bytes, and leaves them unchanged.

        Use only exactly rounded operations, so that all hardware gives the same bits.
        """

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool:
        """Tells whether they stand for finite values. Override it if that needs no decoding."""
        return is_finite(BoundCodec(self, dtype).decode_blocks(records))

    def codec_for(self, tensor: TensorInfo) -> "Codec":
        return self

    def payload_bytes(self, shape: Sequence[int], dtype: torch.dtype) -> int:
        return BoundCodec(self, dtype).payload_bytes(shape)

    def encode(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a flat uint8 payload, on the tensor's device. The values must be finite."""
        require_dense(tensor)
        return move(bind(self, tensor.dtype).encode(tensor), tensor.device)

    def decode(
        self, payload: torch.Tensor, shape: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        """Returns a new tensor on the payload's device. A bad payload is a `ProtocolError`."""
        return self.decode_mean([payload], [1.0], shape, dtype)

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
        """Returns the weighted mean of several payloads, summed in their order.

        Each is first multiplied by its scale, such as its sender's in `RoundResult.clipped`. The
        mean is made on `device`, or else on that of the payloads.
        """
        scales = [1.0] * len(payloads) if scales is None else scales
        if not 0 < len(payloads) == len(weights) == len(scales):
            raise UsageError(
                f"there are {len(payloads)} payloads, {len(weights)} weights "
                f"and {len(scales)} scales"
            )
        weights = [require_number("a weight", weight) for weight in weights]
        scales = [require_number("a scale", scale, allow_zero=True) for scale in scales]
        bound = bind(self, dtype)
        for payload in payloads:
            require_payload(payload, bound.payload_bytes(shape))
            bound.require_finite(payload)

        device = device or payloads[0].device
        place = device if bound.runs_on(device) else torch.device("cpu")

        def decode() -> torch.Tensor:
            out = Device.of(place).empty(shape, dtype)
            return bound.decode_sum(payloads, mean_factors(weights, scales), out)

        return move(keeping_subnormals(decode) if place.type == "cpu" else decode(), device)


def mean_factors(weights: Sequence[float], scales: Sequence[float]) -> list[float]:
    """Returns what each payload is multiplied by in a mean."""
    largest = max(weights)  # Dividing by it first keeps the total in range.
    total = math.fsum(weight / largest for weight in weights)
    return [weight / largest / total * scale for weight, scale in zip(weights, scales, strict=True)]


def require_dense(tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise UsageError(f"only a dense tensor with values can be encoded, not {tensor!r:.80}")


def require_payload(payload: object, size: int) -> None:
    if not isinstance(payload, torch.Tensor) or (payload.dtype, payload.dim()) != (torch.uint8, 1):
        raise ProtocolError("its payload is not a flat uint8 tensor")
    if len(payload) != size:
        raise ProtocolError(f"its payload has {len(payload):,} bytes, in place of {size:,}")
