"""A codec is bound to one dtype, and then run on whole tensors. All that it does is checked."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol, TypeAlias

import torch

from peergrad.averaging._errors import CodecError
from peergrad.averaging._tensors._bus import copy_across, copy_to_host, move
from peergrad.averaging._tensors._checks import FLOAT_DTYPES, is_flat_on_cpu, require_finite
from peergrad.averaging._tensors._device import Device, is_out_of_memory
from peergrad.averaging._tensors._reductions import WeightedMean
from peergrad.averaging._tensors._subnormals import keeping_subnormals
from peergrad.utils import ProtocolError, UsageError, require_int

logger = logging.getLogger("peergrad.averaging")

MAX_BLOCK_SIZE = 2**20
_TRIAL_BLOCKS = 8

Check: TypeAlias = Callable[[torch.Tensor], None]
"""It raises if the tensor is not finite, or for one on a device may note that for later."""


class BlockCodec(Protocol):
    """It is the part of a `Codec` that its author writes."""

    block_size: int
    is_sparse: bool

    def block_bytes(self, dtype: torch.dtype) -> int: ...

    def encode_blocks(self, blocks: torch.Tensor) -> torch.Tensor: ...

    def decode_blocks(self, records: torch.Tensor, dtype: torch.dtype) -> torch.Tensor: ...

    def are_finite(self, records: torch.Tensor, dtype: torch.dtype) -> bool: ...


class BoundCodec:
    """Runs a codec on tensors of one dtype, and raises `CodecError` if the codec fails.

    A payload is a flat vector of records, one for each block.
    """

    _verdicts: ClassVar[dict[object, bool]] = {}

    def __init__(self, codec: BlockCodec, dtype: torch.dtype, *, is_ours: bool = False) -> None:
        """One that `is_ours` can fail only for want of memory, and needs no checks of its own."""
        self.codec, self.dtype, self._is_ours = codec, working_dtype(dtype), is_ours
        with blaming_codec(codec, "block_size"):
            self.block_size = require_block_size(codec.block_size)
        with blaming_codec(codec, "block_bytes"):
            self.record_bytes = require_int("its result", codec.block_bytes(self.dtype), minimum=1)

    def payload_bytes(self, shape: Sequence[int]) -> int:
        return -(-count_values(shape) // self.block_size) * self.record_bytes

    def runs_on(self, place: torch.device) -> bool:
        """Tells whether that device can encode, and decodes to the very bits that the CPU does."""
        if place.type == "cpu":
            return True
        if (key := (type(self.codec), repr(self.codec), self.dtype, place)) not in self._verdicts:
            if fault := self._try_out(place):
                logger.warning("the CPU runs %r for %s, since %s", self.codec, place, fault)
            self._verdicts[key] = not fault
        return self._verdicts[key]

    def encode(
        self,
        tensor: torch.Tensor,
        out: torch.Tensor | None = None,
        *,
        check: Check = require_finite,
        leave_error: bool = False,
    ) -> torch.Tensor:
        """Returns the payload, in `out` if that is given. It is on the device that has run it.

        With `leave_error`, a contiguous tensor is left with what the payload lacks of it.
        """
        flat = tensor.detach().view(-1) if leave_error else tensor.detach().reshape(-1)
        values = flat if self.runs_on(flat.device) else copy_to_host([flat])[0]
        if out is None:
            out = values.new_empty(self.payload_bytes(flat.shape), dtype=torch.uint8)
        self._encode_slabs(values, out, check)
        if leave_error:
            for slab, records in self.slabs(values, [out]):
                sent = slab.new_empty(slab.shape)
                self._decode_slabs([records.view(-1)], [1.0], sent)
                slab.sub_(sent).nan_to_num_()
            if values is not flat:
                copy_across([(flat, values)])
        return out

    def decode_sum(
        self, payloads: Sequence[torch.Tensor], factors: Sequence[float], out: torch.Tensor
    ) -> torch.Tensor:
        """Sums payloads that have been checked into `out`, on a device that this `runs_on`."""
        values = out if out.is_contiguous() else out.new_empty(out.shape)
        self._decode_slabs([move(each, out.device) for each in payloads], factors, values.view(-1))
        return out if values is out else out.copy_(values)

    def can_decode_into(self, tensor: torch.Tensor) -> bool:
        """Tells whether `decode_sum` can write to it, and fail only for want of memory."""
        if tensor.is_cpu:
            return self._is_ours and is_flat_on_cpu(tensor)
        return self._is_ours and self.runs_on(tensor.device)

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
            if not (self._is_ours or self.is_finite(records)):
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
        return max(Device.of(payload.device).piece_values // self.block_size, 1)

    def _encode_slabs(self, flat: torch.Tensor, payload: torch.Tensor, check: Check) -> None:
        for values, records in self.slabs(flat, [payload]):
            check(values)
            # It gets a copy, so that no codec can change the caller's tensor.
            blocks = flat.new_empty((len(records), self.block_size), dtype=self.dtype)
            pad_into(blocks, values)
            records.copy_(self.encode_blocks(blocks if blocks.is_cpu else blocks.nan_to_num_()))

    def _decode_slabs(
        self, payloads: Sequence[torch.Tensor], factors: Sequence[float], flat: torch.Tensor
    ) -> None:
        largest = torch.finfo(flat.dtype).max
        for values, first, *others in self.slabs(flat, payloads):
            total = self.decode_blocks(first) * factors[0]
            for records, factor in zip(others, factors[1:], strict=True):
                # They are multiplied and added apart, since only some hardware would fuse the two.
                total += self.decode_blocks(records) * factor
            values.copy_(total.clamp_(-largest, largest).reshape(-1)[: len(values)])

    def _try_out(self, place: torch.device) -> str | None:
        """Returns what is wrong with that device, if anything is."""
        values = keeping_subnormals(lambda: _trial_values(self.block_size, self.dtype))

        def encode(values: torch.Tensor) -> torch.Tensor:
            payload = values.new_empty(self.payload_bytes(values.shape), dtype=torch.uint8)
            self._encode_slabs(values, payload, lambda _: None)
            return payload

        def decode(payload: torch.Tensor) -> torch.Tensor:
            alone, mean = both = payload.new_empty((2, len(values)), dtype=self.dtype)
            self.decode_sum([payload], [1.0], alone)
            self.decode_sum([payload, payload], [1 / 3, 0.6], mean)
            return copy_to_host([both])[0].view(torch.uint8)

        payload = keeping_subnormals(lambda: encode(values))
        ours = keeping_subnormals(lambda: decode(payload))
        try:
            encode(move(values, place))
            theirs = decode(move(payload, place))
        except (CodecError, RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            return f"it fails there: {error}"
        return None if torch.equal(ours, theirs) else "that device rounds in another way"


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
        if is_out_of_memory(error):
            raise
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


def _trial_values(block_size: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns blocks of many sizes, from subnormal ones up."""
    generator, smallest = torch.Generator().manual_seed(0), torch.finfo(dtype).tiny
    shape = _TRIAL_BLOCKS, block_size
    blocks = torch.randn(shape, dtype=dtype, device="cpu", generator=generator)
    scales = blocks.new_tensor([smallest / 8, smallest * 8, 1e-20, 1e-8, 1e-3, 0.1, 1, 1e3])
    return blocks.mul_(scales[:, None]).view(-1)


def _require_layout(result: object, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(result, torch.Tensor):
        raise UsageError(f"it must return a tensor, not {result!r:.80}")
    if (result.dtype, result.shape) != (dtype, shape):
        found = f"{result.dtype} {list(result.shape)}"
        raise UsageError(f"it must return {dtype} {list(shape)}, not {found}")
    return result.detach()
