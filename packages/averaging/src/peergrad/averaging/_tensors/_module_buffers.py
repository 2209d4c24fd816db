"""A call may bring a model's buffers, and a mask tells the others which of them changed."""

from collections.abc import Collection, Iterable, Sequence
from numbers import Integral

import numpy as np
import torch

from peergrad.averaging._tensors._checks import DTYPES, list_of, storage_fault
from peergrad.utils import ProtocolError, UsageError

# No model has nearly so many. It bounds the mask in a member's header.
MAX_BUFFERS = 2**20
MAX_MASK_BYTES = MAX_BUFFERS // 8


def check_buffers(buffers: object) -> list[torch.Tensor]:
    """Asks only for a shape and a dtype, since a buffer may never travel."""
    listed = list_of("buffers", buffers)
    if len(listed) > MAX_BUFFERS:
        raise UsageError(f"there are {len(listed):,} buffers, and the limit is {MAX_BUFFERS:,}")
    for index, buffer in enumerate(listed):
        if not isinstance(buffer, torch.Tensor):
            raise UsageError(f"buffer {index} is a {type(buffer).__name__}, not a torch.Tensor")
        if buffer.is_nested or torch.nn.parameter.is_lazy(buffer):
            raise UsageError(f"buffer {index} {storage_fault(buffer)}")
    return listed


def check_changed(changed: object, buffers: Sequence[torch.Tensor]) -> frozenset[int]:
    if changed is None:
        changed = range(len(buffers))
    if isinstance(changed, str | bytes) or not isinstance(changed, Collection):
        raise UsageError(f"changed must be a collection of indices, not {changed!r:.80}")
    for index in changed:
        if isinstance(index, bool) or not isinstance(index, Integral):
            raise UsageError(f"changed must hold indices into buffers, not {index!r:.80}")
        if not 0 <= int(index) < len(buffers):
            raise UsageError(f"changed holds {index}, but there are {len(buffers)} buffers")
    indices = frozenset(map(int, changed))
    for index in sorted(indices):
        if fault := travel_fault(buffers[index]):
            raise UsageError(f"buffer {index} counts as changed, but it {fault}")
    return indices


def travel_fault(buffer: torch.Tensor) -> str | None:
    if buffer.dtype not in DTYPES:
        return f"is {buffer.dtype}; only integers, bools and floats of 16 bits or more can travel"
    return storage_fault(buffer)


def encode_mask(changed: Iterable[int], count: int) -> bytes:
    bits = np.zeros(count, dtype=bool)
    bits[list(changed)] = True
    return np.packbits(bits, bitorder="little").tobytes().rstrip(b"\0")


def decode_mask(mask: bytes, buffers: Sequence[torch.Tensor]) -> frozenset[int]:
    """Returns the indices that another member lists as changed, or raises `ProtocolError`."""
    if len(mask) > (len(buffers) + 7) // 8 or int.from_bytes(mask, "little") >> len(buffers):
        raise ProtocolError(f"its mask of changed buffers goes beyond the {len(buffers)} there are")
    bits = np.unpackbits(np.frombuffer(mask, dtype=np.uint8), bitorder="little")
    changed = np.flatnonzero(bits).tolist()
    for index in changed:
        if (dtype := buffers[index].dtype) not in DTYPES:
            raise ProtocolError(f"it lists buffer {index} as changed, but {dtype} cannot travel")
    return frozenset(changed)
