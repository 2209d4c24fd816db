"""Handles weights that FSDP2 has split over ranks. Peers exchange whole tensors.

For a sharded tensor most functions are collectives. For any other, none needs `torch.distributed`.

Nothing can end a collective on the user's mesh if another rank fails instead of joining it. So
within a call on an `Optimizer` they run on its own ranks. What only the mesh can do, it does once
all ranks have said that they are ready.
"""

import math
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from itertools import product
from typing import Any, Protocol

import torch

from peergrad.averaging import copy_across
from peergrad.optim._state._tree import at_least_float32


class ShardHolders(Protocol):
    """This is what the functions here need of `Ranks`, which says what each method does."""

    members: list[int]

    def collect(self, action: str, value: bytes) -> list[bytes]: ...

    def share(self, action: str, parts: Iterable[tuple[int, torch.Tensor]]) -> None: ...

    def committed(self, action: str) -> AbstractContextManager[None]: ...


calling_ranks: ContextVar[ShardHolders | None] = ContextVar("calling_ranks", default=None)
"""These ranks are in a call together."""


def is_sharded(tensor: object) -> bool:
    # That module takes long to import, and nobody holds a DTensor before it has been.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gather(leaf: Any) -> Any:
    """Returns the whole of a sharded tensor, on the CPU. Anything else is returned as it is."""
    if not is_sharded(leaf):
        return leaf
    leaf, mesh = leaf.detach(), leaf.device_mesh
    action = f"a gather of {leaf.numel()} values of {leaf.dtype}"
    if (ranks := _ranks_of(mesh)) is None or not _is_in_blocks(leaf.placements):
        with _committed(action):
            return leaf.full_tensor().to("cpu", copy=True)
    whole = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
    _block(whole, leaf, mesh.get_coordinate()).copy_(leaf.to_local())
    blocks = {int(mesh.mesh[at]): _block(whole, leaf, at) for at in _owners(leaf)}
    buffers = {rank: block.contiguous() for rank, block in blocks.items()}
    ranks.share(action, buffers.items())
    for rank, block in blocks.items():
        block.copy_(buffers[rank])  # It does nothing where the block was contiguous.
    return whole


def local_part(tensor: Any) -> torch.Tensor:
    """Returns this rank's shard, with no collective. Any other tensor is returned as it is."""
    part: torch.Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def sums_by_place(tensors: Iterable[Any]) -> list[torch.Tensor]:
    """Returns the sum of their values on each device or mesh. It stays there, so nothing waits."""
    sums = defaultdict(list)
    for tensor in tensors:
        total = local_part(tensor).sum(dtype=at_least_float32(tensor.dtype))
        if is_sharded(tensor):
            sums[tensor.device_mesh].append(total if _is_ours(tensor) else torch.zeros_like(total))
        else:
            sums[tensor.device].append(total)
    return [_sum_over(place, torch.stack(each).sum()) for place, each in sums.items()]


def norm_over_shards(tensors: Iterable[Any]) -> float:
    """Returns their norm as one vector. It is float32 or wider, since fp16 would overflow."""
    norms = defaultdict(list)
    for each in tensors:
        tensor = each if not is_sharded(each) or _is_in_blocks(each.placements) else gather(each)
        norm = torch.linalg.vector_norm(local_part(tensor), dtype=at_least_float32(tensor.dtype))
        if is_sharded(tensor):
            norms[tensor.device_mesh].append(norm if _is_ours(tensor) else torch.zeros_like(norm))
        else:
            norms[tensor.device].append(norm)
    squares = (
        _sum_over(place, torch.linalg.vector_norm(torch.stack(each)).cpu().double().square())
        for place, each in norms.items()
    )
    return math.sqrt(sum(each.item() for each in squares))


def spread_like(weight: Any, whole: torch.Tensor) -> torch.Tensor:
    """Splits `whole` as `weight` is split, or repeats it on each rank if its shape is another.

    It must be the same on all ranks, since each takes its own part of it.
    """
    if not is_sharded(weight) or is_sharded(whole) or not whole.dim():
        return whole
    from torch.distributed.tensor import DTensor, distribute_tensor

    mesh = weight.device_mesh
    if whole.shape != weight.shape:
        return DTensor.from_local(whole.to(weight.device, copy=True), mesh)
    if not _is_in_blocks(weight.placements):
        copy = whole.to(weight.device, copy=True)
        with _committed(f"a scatter of {whole.numel()} values"):
            return distribute_tensor(copy, mesh, weight.placements)
    block = _block(whole, weight, mesh.get_coordinate())
    block = block.to(weight.device, copy=True, memory_format=torch.contiguous_format)
    stride = torch.empty(whole.shape, device="meta").stride()
    return DTensor.from_local(block, mesh, weight.placements, shape=whole.shape, stride=stride)


@torch.no_grad()
def assign(target: torch.Tensor, whole: torch.Tensor) -> None:
    copy_across([(target, spread_like(target, whole))])


def _ranks_of(mesh: Any) -> ShardHolders | None:
    ranks = calling_ranks.get()
    return ranks if ranks and set(ranks.members) == set(mesh.mesh.flatten().tolist()) else None


def _committed(action: str) -> AbstractContextManager[None]:
    return nullcontext() if (ranks := calling_ranks.get()) is None else ranks.committed(action)


def _sum_over(place: Any, total: torch.Tensor) -> torch.Tensor:
    if isinstance(place, torch.device):
        return total
    if total.is_cpu and (ranks := _ranks_of(place)) is not None:
        value = complex(total.item())
        parts = ranks.collect("a sum over shards", struct.pack("<2d", value.real, value.imag))
        value = sum(complex(*struct.unpack("<2d", each)) for each in parts)
        return total.new_tensor(value if total.is_complex() else value.real)
    from torch.distributed.tensor import DTensor, Partial

    partial = DTensor.from_local(total, place, [Partial()] * place.ndim)
    with _committed("a sum over shards"):
        return partial.full_tensor()


def _is_in_blocks(placements: Sequence[Any]) -> bool:
    """So it is under FSDP2 alone. With tensor parallelism, shards may interleave or add up."""
    from torch.distributed.tensor import Replicate, Shard

    return all(type(each) in (Shard, Replicate) for each in placements)


def _owners(tensor: Any) -> Iterable[tuple[int, ...]]:
    """Returns the coordinate in the mesh of the first replica of each shard."""
    pairs = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return product(*(range(1 if each.is_replicate() else size) for each, size in pairs))


def _is_ours(tensor: Any) -> bool:
    """Returns whether we hold the first replica of our shard, which alone counts in a sum."""
    pairs = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(each.is_replicate() and index for each, index in pairs)


def _block(whole: torch.Tensor, like: Any, coordinate: Sequence[int]) -> torch.Tensor:
    """Returns a view of the shard at `coordinate`. As in `torch.chunk`, the last may be empty."""
    for each, count, index in zip(like.placements, like.device_mesh.shape, coordinate, strict=True):
        if each.is_shard():
            length = whole.shape[each.dim]
            size = -(-length // count)
            start = min(index * size, length)
            whole = whole.narrow(each.dim, start, min(size, length - start))
    return whole
