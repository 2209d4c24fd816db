"""Copies, compares and hashes trees of tensors and plain data."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
import xxhash

from peergrad.averaging import Device, PackedState, copy_to_host
from peergrad.utils import ProtocolError, deserialize, map_leaves, serialize

Layout: TypeAlias = tuple[str, tuple[int, ...]]
"""A layout is the dtype and the shape of a tensor."""

# The `max_bytes` of a state that we trust, or whose outline we check against our own model.
UNLIMITED_BYTES = 2**60


def is_plain(tree: Any) -> bool:
    """Returns whether it holds no tensor, and so can be compared with `==`."""
    return not PackedState.of(tree).tensors


def make_layout(dtype: torch.dtype, shape: Sequence[int]) -> Layout:
    return str(dtype).removeprefix("torch."), tuple(shape)


def layout_of(tensor: torch.Tensor) -> Layout:
    return make_layout(tensor.dtype, tensor.shape)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of a complex tensor as pairs of reals, and any other tensor as it is."""
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def copy_to_cpu(tree: Any) -> Any:
    copies = iter(copy_to_host(tensors_in(tree)))
    return map_leaves(tree, lambda leaf: next(copies) if isinstance(leaf, torch.Tensor) else leaf)


def read_numbers(values: Sequence[float | torch.Tensor]) -> list[float]:
    """Waits once for each device that any of them is on."""
    on_devices = [each for each in values if isinstance(each, torch.Tensor) and not each.is_cpu]
    copies = dict(zip(map(id, on_devices), copy_to_host(on_devices), strict=True))
    return [float(copies.get(id(each), each)) for each in values]


def in_pieces(first: torch.Tensor, *others: torch.Tensor) -> Iterable[Sequence[torch.Tensor]]:
    """Cuts tensors of one shape alike, into views of so many rows that a temporary stays small."""
    if first.numel() <= (values := Device.of(first.device).piece_values):
        return [(first, *others)]
    rows = max(values * len(first) // first.numel(), 1)
    return zip(*(torch.split(each, rows) for each in (first, *others)), strict=True)


def digest_of_tree(tree: Any) -> bytes:
    packed = PackedState.of(tree)
    digest = xxhash.xxh3_128(packed.outline)
    for memory in packed.raw():
        digest.update(memory)
    return digest.digest()


def have_same_bits(one: Any, other: Any) -> bool:
    """Unlike `torch.equal`, it takes a constant NaN for unchanged."""
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return digest_of_tree(one) == digest_of_tree(other)
    if layout_of(one) != layout_of(other):
        return False
    flat = (
        each.detach().cpu().contiguous().as_strided((each.numel(),), (1,)) for each in (one, other)
    )
    return not one.numel() or torch.equal(*(each.view(torch.uint8) for each in flat))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    map_leaves(tree, leaves.append)
    return [each for each in leaves if isinstance(each, torch.Tensor)]


def tensor_bytes(tree: Any) -> int:
    return sum(each.nbytes for each in tensors_in(tree))


def size_of_tree(tree: Any) -> int:
    packed = PackedState.of(tree)
    return len(packed.outline) + sum(each.nbytes for each in packed.tensors)


def encode_tree(tree: Any) -> bytes:
    packed = PackedState.of(tree)
    return serialize([packed.outline, b"".join(packed.raw())])


def decode_tree(data: bytes) -> Any:
    """Raises `ProtocolError` if it is malformed."""
    match deserialize(data):
        case [bytes(outline), bytes(values)]:
            packed, start = PackedState.empty(outline, max_bytes=len(values)), 0
            for memory in packed.raw():
                memory[:] = values[start : start + memory.nbytes]
                start += memory.nbytes
            return packed.unpack()
    raise ProtocolError("a tree of tensors is malformed")
