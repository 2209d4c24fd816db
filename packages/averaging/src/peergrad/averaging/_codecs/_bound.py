"""A codec is bound to one dtype, and then run on whole tensors. All that it does is checked."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from peergrad.averaging._errors import CodecError
from peergrad.averaging._tensors._checks import FLOAT_DTYPES, is_finite
from peergrad.averaging._tensors._reductions import WeightedMean
from peergrad.utils import ProtocolError, UsageError, require_int

# A tensor is worked on in slabs of about this many values, which bounds the temporaries. On the CPU
# that is for each of torch's threads: few enough for the cache, and enough to hide Python's cost.
CPU_SLAB_VALUES = 2**19
DEVICE_SLAB_VALUES = 2**24
MAX_BLOCK_SIZE = 2**20


class BlockCodec(Protocol):
    """It is the part of a `Codec` that its author writes."""

    block_size: int
    is_sparse: bool

    def block_bytes(self, dtype: torch.dtype) -> int: ...

    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor: ...

    def decode_blocks(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor: ...

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool: ...


class NotFiniteError(UsageError):
    """A tensor that was to be encoded holds NaN or infinity."""

    def __init__(
        self, message: str = "a tensor that holds NaN or infinity cannot be encoded"
    ) -> None:
        super().__init__(message)


class BoundCodec:
    """Runs a codec on tensors of one dtype, and raises `CodecError` if the codec fails.

    A payload is a flat vector of records, one for each block.
    """

    def __init__(self, codec: BlockCodec, dtype: torch.dtype) -> None:
        self.codec, self.dtype = codec, working_dtype(dtype)
        with blaming_codec(codec, "block_size"):
            self.block_size = require_block_size(codec.block_size)
        with blaming_codec(codec, "block_bytes"):
            self.record_bytes = require_int("its result", codec.block_bytes(self.dtype), minimum=1)

    def payload_bytes(self, shape: Sequence[int]) -> int:
        return -(-count_values(shape) // self.block_size) * self.record_bytes

    def new_payload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty(self.payload_bytes(tensor.shape), dtype=torch.uint8)

    def encode(self, tensor: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the payload, in `out` if that is given. It is on the tensor's device."""
        flat = tensor.detach().reshape(-1)
        payload = self.new_payload(flat) if out is None else out
        for values, records in self.slabs(flat, [payload]):
            if not is_finite(values):
                raise NotFiniteError
            # It gets a copy, so that no codec can change the caller's tensor.
            blocks = flat.new_empty((len(records), self.block_size), dtype=self.dtype)
            records.copy_(self.encode_blocks(pad_into(blocks, values)))
        return payload

    def decode_sum(
        self, payloads: Sequence[torch.Tensor], factors: Sequence[float], out: torch.Tensor
    ) -> torch.Tensor:
        """Sums payloads that have been checked into `out`, which is contiguous, on any device."""
        largest = torch.finfo(out.dtype).max
        for values, first, *others in self.slabs(out.view(-1), payloads):
            total = self.decode_blocks(first) * factors[0]
            for records, factor in zip(others, factors[1:], strict=True):
                # They are multiplied and added apart, since only some hardware would fuse the two.
                total += self.decode_blocks(records) * factor
            values.copy_(total.clamp_(-largest, largest).reshape(-1)[: len(values)])
        return out

    def can_decode_into(self, tensor: torch.Tensor) -> bool:
        """Tells whether `decode_sum` can write to it, and fail only for want of memory."""
        return False

    def encode_mean(
        self, payloads: Sequence[torch.Tensor], mean: WeightedMean, out: torch.Tensor
    ) -> int | None:
        """Writes the mean of CPU payloads to `out`, or returns the index of one not finite."""
        for index, payload in enumerate(payloads):
            if not self.is_finite(payload):
                return index
        parts = [self.decode_blocks(self.records(payload)) for payload in payloads]
        blocks = parts[0].new_empty(parts[0].shape)
        if (bad := mean.compute(parts, blocks)) is None:
            self.records(out).copy_(self.encode_blocks(blocks))
        return bad

    def require_finite(self, payload: torch.Tensor) -> None:
        if not self.is_finite(payload):
            raise ProtocolError("its payload stands for NaN or infinity")

    def is_finite(self, payload: torch.Tensor) -> bool:
        records, step = self.records(payload), self.slab_blocks(payload)
        with blaming_codec(self.codec, "are_finite"):
            slabs = (records[first : first + step] for first in range(0, len(records), step))
            return all(self.codec.are_finite(slab, self.dtype) for slab in slabs)

    def records(self, payload: torch.Tensor) -> torch.Tensor:
        return payload.reshape(-1, self.record_bytes)

    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor:
        """It may overwrite `blocks`."""
        shape = len(blocks), self.record_bytes
        with blaming_codec(self.codec, "encode_blocks"):
            records = _require_layout(self.codec.encode_blocks(blocks), shape, torch.uint8)
            # Our peers would refuse them, and with no peers nobody would.
            if not self.is_finite(records):
                raise UsageError("it turned finite values into NaN or infinity")
        return records

    def decode_blocks(self, records: torch.Tensor) -> torch.Tensor:
        shape = len(records), self.block_size
        with blaming_codec(self.codec, "decode_blocks"):
            return _require_layout(self.codec.decode_blocks(records, self.dtype), shape, self.dtype)

    def slabs(
        self, flat: torch.Tensor, payloads: Sequence[torch.Tensor]
    ) -> Iterator[list[torch.Tensor]]:
        """Yields each slab of values, together with its records in each payload."""
        tables, step = list(map(self.records, payloads)), self.slab_blocks(payloads[0])
        for first in range(0, len(tables[0]), step):
            values = flat[first * self.block_size : (first + step) * self.block_size]
            yield [values, *(table[first : first + step] for table in tables)]

    def slab_blocks(self, payload: torch.Tensor) -> int:
        values = CPU_SLAB_VALUES * torch.get_num_threads() if payload.is_cpu else DEVICE_SLAB_VALUES
        return max(values // self.block_size, 1)


_FAST_PATHS: dict[type, Callable[[Any, torch.dtype], BoundCodec]] = {}


def register_fast_path(kind: type, binder: Callable[[Any, torch.dtype], BoundCodec]) -> None:
    """It holds for that very class. A subclass may override anything, so it is a user's codec."""
    _FAST_PATHS[kind] = binder


def bind(codec: BlockCodec, dtype: torch.dtype) -> BoundCodec:
    """Returns the quickest way to run `codec` on tensors of `dtype`."""
    return _FAST_PATHS.get(type(codec), BoundCodec)(codec, dtype)


@contextmanager
def blaming_codec(owner: object, method: str) -> Iterator[None]:
    """Names a user's code in what it raises, so that no peer gets the blame."""
    try:
        yield
    except CodecError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, UsageError) else repr(error)
        raise CodecError(f"{owner!r}.{method} failed: {cause}") from error


def pad_into(blocks: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Fills `blocks` with the values and then zeros, and returns it."""
    flat = blocks.view(-1)
    flat[: len(values)], flat[len(values) :] = values, 0
    return blocks


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in FLOAT_DTYPES:
        raise UsageError(f"a codec takes float16, bfloat16, float32 and float64, not {dtype}")
    return torch.promote_types(dtype, torch.float32)


def count_values(shape: Sequence[int]) -> int:
    return math.prod(require_int("a size in shape", size, minimum=0) for size in shape)


def require_block_size(size: int) -> int:
    return require_int("block_size", size, minimum=1, maximum=MAX_BLOCK_SIZE)


def _require_layout(result: object, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(result, torch.Tensor):
        raise UsageError(f"it must return a tensor, not {result!r:.80}")
    if (result.dtype, result.shape) != (dtype, shape):
        found = f"{result.dtype} {list(result.shape)}"
        raise UsageError(f"it must return {dtype} {list(shape)}, not {found}")
    return result.detach()
