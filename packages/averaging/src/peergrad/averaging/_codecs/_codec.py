"""What every codec does: it turns blocks of values into records of a fixed size."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from peergrad.averaging._tensors import FLOAT_DTYPES, is_finite
from peergrad.utils import ProtocolError, UsageError, require_int, require_number

# A tensor is worked on in slabs of about this many values, which bounds the temporaries.
CPU_SLAB_VALUES = 2**18
DEVICE_SLAB_VALUES = 2**24
MAX_BLOCK_SIZE = 2**20


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """What a `CodecChoice` may go by."""

    name: str
    role: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class CodecChoice(ABC):
    """Gives each tensor a codec. Peers compare its `repr`, which must show all of its settings."""

    @abstractmethod
    def codec_for(self, tensor: TensorInfo) -> "Codec": ...

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(settings)})"


class Codec(CodecChoice):
    """To write one, implement `block_bytes`, `encode_blocks` and `decode_blocks`.

    They see only float32, or float64 for tensors of that dtype. A block never spans two tensors,
    and a tensor's last one is padded with zeros.
    """

    block_size: int = 256
    is_sparse: bool = False
    """If so, each member's payload goes to all the others, and the mean is not encoded again."""

    @abstractmethod
    def block_bytes(self, dtype: torch.dtype) -> int:
        """The size of one block's record."""

    @abstractmethod
    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        """From finite values of `[n, block_size]`, left unchanged, to uint8 of `[n, block_bytes]`."""

    @abstractmethod
    def decode_blocks(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The reverse, for any bytes. Exactly rounded operations give all hardware the same bits."""

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool:
        """Whether they stand for finite values. Override it if that shows without decoding."""
        return is_finite(decode_records(self, records, dtype))

    def codec_for(self, tensor: TensorInfo) -> "Codec":
        return self

    def payload_bytes(self, shape: Sequence[int], dtype: torch.dtype) -> int:
        size = require_int("block_size", self.block_size, minimum=1)
        return -(-math.prod(shape) // size) * self.block_bytes(working_dtype(dtype))

    def encode(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a flat uint8 payload, on the tensor's device. The values must be finite."""
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise UsageError(f"only a dense tensor can be encoded, not {tensor!r:.80}")
        dtype, flat = working_dtype(tensor.dtype), tensor.detach().reshape(-1)
        payload = flat.new_empty(self.payload_bytes(flat.shape, dtype), dtype=torch.uint8)
        for values, records in self._slabs(flat, payload):
            if not is_finite(values):
                raise UsageError("a tensor that holds NaN or infinity cannot be encoded")
            values = values.to(dtype)
            if padding := -len(values) % self.block_size:
                values = torch.nn.functional.pad(values, (0, padding))
            records.copy_(encode_records(self, values.reshape(-1, self.block_size)))
        return payload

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
    ) -> torch.Tensor:
        """The weighted mean of several payloads, summed in their order."""
        if not payloads or len(payloads) != len(weights):
            raise UsageError(f"there are {len(payloads)} payloads and {len(weights)} weights")
        factors = normalized([require_number("a weight", weight) for weight in weights])
        return decode_sum(self, payloads, factors, shape, dtype)

    def _slabs(self, flat: torch.Tensor, *payloads: torch.Tensor) -> Iterator[list[torch.Tensor]]:
        """Runs of values, each with its records in each payload."""
        size, record_bytes = self.block_size, self.block_bytes(working_dtype(flat.dtype))
        blocks = max((CPU_SLAB_VALUES if flat.is_cpu else DEVICE_SLAB_VALUES) // size, 1)
        tables = [payload.reshape(-1, record_bytes) for payload in payloads]
        for first in range(0, len(tables[0]), blocks):
            values = flat[first * size : (first + blocks) * size]
            yield [values, *(table[first : first + blocks] for table in tables)]


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in FLOAT_DTYPES:
        raise UsageError(f"a codec takes float16, bfloat16, float32 and float64, not {dtype}")
    return torch.promote_types(dtype, torch.float32)


def require_block_size(size: int, *, multiple_of: int = 1) -> int:
    size = require_int("block_size", size, minimum=multiple_of)
    if size > MAX_BLOCK_SIZE or size % multiple_of:
        raise UsageError(
            f"block_size must be a multiple of {multiple_of}, up to {MAX_BLOCK_SIZE:,}, not {size}"
        )
    return size


def normalized(weights: Sequence[float]) -> list[float]:
    largest = max(weights)
    total = math.fsum(weight / largest for weight in weights)
    return [weight / largest / total for weight in weights]


def encode_records(codec: Codec, blocks: torch.Tensor) -> torch.Tensor:
    shape = len(blocks), codec.block_bytes(blocks.dtype)
    return _require_layout(codec.encode_blocks(blocks), shape, torch.uint8, codec, "encode_blocks")


def decode_records(codec: Codec, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    shape = len(records), codec.block_size
    return _require_layout(
        codec.decode_blocks(records, dtype), shape, dtype, codec, "decode_blocks"
    )


def decode_sum(
    codec: Codec,
    payloads: Sequence[torch.Tensor],
    factors: Sequence[float],
    shape: Sequence[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    working, largest = working_dtype(dtype), torch.finfo(dtype).max
    for payload in payloads:
        require_payload(payload, codec.payload_bytes(shape, dtype))
        records = payload.reshape(-1, codec.block_bytes(working))
        if len(records) and not codec.are_finite(records, working):
            raise ProtocolError("a payload stands for NaN or infinity")
    result = torch.empty(tuple(shape), dtype=dtype, device=payloads[0].device)
    for values, *tables in codec._slabs(result.view(-1), *payloads):
        total = None
        for records, factor in zip(tables, factors, strict=True):
            # Multiplied and added apart, since only some hardware would fuse the two.
            part = decode_records(codec, records, working)
            part = part if factor == 1 else part.clamp(-largest, largest).mul_(factor)
            total = part if total is None else total + part
        assert total is not None
        values.copy_(total.reshape(-1)[: len(values)].clamp(-largest, largest))
    return result


def require_payload(payload: object, size: int) -> None:
    if not isinstance(payload, torch.Tensor) or (payload.dtype, payload.dim()) != (torch.uint8, 1):
        raise ProtocolError("a payload must be a flat uint8 tensor")
    if len(payload) != size:
        raise ProtocolError(f"a payload has {len(payload):,} bytes, in place of {size:,}")


def _require_layout(
    result: object, shape: tuple[int, int], dtype: torch.dtype, codec: Codec, method: str
) -> torch.Tensor:
    if not isinstance(result, torch.Tensor) or (result.shape, result.dtype) != (shape, dtype):
        found = f"{result.dtype} {list(result.shape)}" if torch.is_tensor(result) else repr(result)
        raise UsageError(f"{codec!r}.{method} must return {dtype} {list(shape)}, not {found:.80}")
    return result
