"""Handles weights that FSDP2 has split over ranks. Peers exchange whole tensors.

For a sharded tensor most functions are collectives. For any other, none needs `torch.distributed`.

Nothing can end a collective on the user's mesh if another rank fails instead of joining it. So
within a call on an `Optimizer`, the mesh carries only what should not leave its devices, once all
ranks have the memory for that and have said so. It never gets a tensor from another kind of device,
since NCCL takes none from the CPU, where `CPUOffloadPolicy` keeps the shards.
"""

import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from itertools import product
from typing import Any, Protocol, TypeAlias

import torch

from peergrad.averaging import copy_across, copy_to_host, move
from peergrad.optim._state._pieces import Bundle, cut_into_pieces
from peergrad.optim._state._tree import at_least_float32, tensors_in
from peergrad.utils import map_leaves

_CPU = torch.device("cpu")

Parts: TypeAlias = Mapping[int, Sequence[torch.Tensor]]
"""For each global rank, it has the tensors whose values that rank is to give to all."""


class ShardHolders(Protocol):
    """This is what the functions here need of `Ranks`, which says what each method does."""

    members: list[int]

    @property
    def is_first(self) -> bool: ...

    def total(self, values: torch.Tensor) -> torch.Tensor: ...

    def share(self, parts: Parts) -> None: ...

    def committed(self, action: str) -> AbstractContextManager[None]: ...


calling_ranks: ContextVar[ShardHolders | None] = ContextVar("calling_ranks", default=None)
"""These ranks are in a call together."""


def is_sharded(tensor: object) -> bool:
    # That module takes long to import, and nobody holds a DTensor before it has been.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gather(leaf: Any) -> Any:
    """Returns the whole of a sharded tensor, on the CPU. Anything else is returned as it is."""
    return gather_piece([leaf], _CPU)[0] if is_sharded(leaf) else leaf


def gather_piece(tensors: Sequence[Any], device: torch.device | None = None) -> list[torch.Tensor]:
    """Returns the whole of each sharded one, on `device` or else where its shard is."""
    wholes: list[torch.Tensor] = []
    routes: defaultdict[Any, defaultdict[int, list[torch.Tensor]]]
    routes = defaultdict(lambda: defaultdict(list))
    for tensor in tensors:
        if not is_sharded(tensor):
            wholes.append(tensor)
            continue
        mesh, place = tensor.device_mesh, device or tensor.device
        if _ranks_of(mesh) is None or not _is_in_blocks(tensor.placements):
            wholes.append(move(_full(tensor.detach()), place, copy=True))
            continue
        wholes.append(whole := torch.empty(tensor.shape, dtype=tensor.dtype, device=place))
        copy_across([(_block(whole, tensor, mesh.get_coordinate()), tensor.detach().to_local())])
        parts, members = routes[_route(mesh, whole)], mesh.mesh
        for coordinate in _owners(tensor):
            parts[int(members[coordinate])].append(_block(whole, tensor, coordinate))
    for route, parts in routes.items():
        _share(route, parts)
    return wholes


def copy_to_first(tree: Any) -> Any:
    """Returns whole copies on the host. A rank other than the first gets them without values."""
    ranks, tensors, copies = calling_ranks.get(), tensors_in(tree), []
    for piece in cut_into_pieces(each.nbytes for each in tensors):
        given = [tensors[position] for position in piece]
        if ranks is None or ranks.is_first:
            plain = iter(copy_to_host([each for each in given if not is_sharded(each)]))
            pairs = zip(given, gather_piece(given, _CPU), strict=True)
            copies += [whole if is_sharded(each) else next(plain) for each, whole in pairs]
        else:
            copies += map(_blank, gather_piece(given, _CPU))
    remaining = iter(copies)
    return map_leaves(tree, lambda x: next(remaining) if isinstance(x, torch.Tensor) else x)


def local_part(tensor: Any) -> torch.Tensor:
    """Returns this rank's shard, with no collective. Any other tensor is returned as it is."""
    part: torch.Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def sums_by_place(tensors: Iterable[Any]) -> list[torch.Tensor]:
    """Returns the sum of their values on each device or mesh. It stays there, so nothing waits."""
    sums = defaultdict(list)
    for tensor in tensors:
        sums[_place_of(tensor)].append(_our_sum(tensor))
    return [_sum_over(mesh, torch.stack(each).sum()) for (mesh, _), each in sums.items()]


def sums_of_each(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """Takes one collective for all those of a mesh."""
    sums, positions = list(map(_our_sum, tensors)), defaultdict(list)
    for position, tensor in enumerate(tensors):
        if is_sharded(tensor):
            positions[_place_of(tensor)].append(position)
    for (mesh, _), group in positions.items():
        totals = _sum_over(mesh, torch.stack([sums[position] for position in group]))
        for position, total in zip(group, totals.unbind(), strict=True):
            sums[position] = total
    return sums


def norm_over_shards(tensors: Iterable[Any]) -> float:
    """Returns their norm as one vector. It is float32 or wider, since fp16 would overflow."""
    norms = defaultdict(list)
    for each in tensors:
        tensor = each if not is_sharded(each) or _is_in_blocks(each.placements) else gather(each)
        norm = torch.linalg.vector_norm(local_part(tensor), dtype=at_least_float32(tensor.dtype))
        counts = not is_sharded(tensor) or _is_ours(tensor)
        norms[_place_of(tensor)].append(norm if counts else torch.zeros_like(norm))
    squares = (
        _sum_over(mesh, torch.linalg.vector_norm(torch.stack(each)).cpu().double().square())
        for (mesh, _), each in norms.items()
    )
    return math.sqrt(sum(each.item() for each in squares))


def spread_like(weight: Any, whole: torch.Tensor) -> torch.Tensor:
    """Splits `whole` as `weight` is split, or repeats it on each rank if its shape is another.

    It must be the same on all ranks, since each takes its own part of it.
    """
    if not is_sharded(weight) or is_sharded(whole) or not whole.dim():
        return whole
    from torch.distributed.tensor import DTensor, Replicate

    mesh = weight.device_mesh
    if whole.shape != weight.shape:
        block, placements = whole, [Replicate()] * mesh.ndim
    elif _is_in_blocks(placements := weight.placements):
        block = _block(whole, weight, mesh.get_coordinate())
    else:
        return _distribute(whole, weight)
    # Given values, `from_local` would move them to the mesh's device.
    blank, stride = _blank(block), _blank(whole).stride()
    outline = DTensor.from_local(blank, mesh, placements, shape=whole.shape, stride=stride)
    spread = torch.empty_like(outline, device=weight.device)
    copy_across([(local_part(spread), block.detach())])
    return spread


def spread_from_first(pairs: Sequence[tuple[Any, torch.Tensor]]) -> list[torch.Tensor]:
    """Is `spread_like` for weights and wholes. The others' wholes get the first rank's values."""
    if (ranks := calling_ranks.get()) is not None:
        routes = defaultdict(list)
        for weight, whole in pairs:
            routes[_route(weight.device_mesh, whole)].append(whole)
        for route, wholes in routes.items():
            _share(route, {ranks.members[0]: wholes})
    return [spread_like(weight, whole) for weight, whole in pairs]


@torch.no_grad()
def assign(target: torch.Tensor, whole: torch.Tensor) -> None:
    copy_across([(target, spread_like(target, whole))])


def _ranks_of(mesh: Any) -> ShardHolders | None:
    ranks = calling_ranks.get()
    return ranks if ranks and set(ranks.members) == set(mesh.mesh.flatten().tolist()) else None


def _committed(action: str) -> AbstractContextManager[None]:
    return nullcontext() if (ranks := calling_ranks.get()) is None else ranks.committed(action)


def _route(mesh: Any, tensor: torch.Tensor) -> Any:
    """Returns the mesh if that is to carry the tensor, and None if our own group is."""
    is_on_mesh = not tensor.is_cpu and tensor.device.type == mesh.device_type
    return mesh if is_on_mesh and _ranks_of(mesh) is not None else None


def _share(mesh: Any, parts: Parts) -> None:
    """Is `Ranks.share`, over `mesh` if there is one."""
    ranks, us = calling_ranks.get(), torch.distributed.get_rank()
    assert ranks is not None
    if mesh is None:
        ranks.share(parts)
        return
    bundles = {rank: Bundle(tensors, tensors[0].device) for rank, tensors in parts.items()}
    if us in bundles:
        bundles[us].pack()
    filled = {rank: each.buffer for rank, each in bundles.items() if len(each.buffer)}
    with ranks.committed(f"{sum(map(len, filled.values()))} bytes on the mesh"):
        for rank, buffer in filled.items():
            _broadcast(mesh, buffer, rank)
    for rank in bundles.keys() - {us}:
        bundles[rank].unpack()


def _broadcast(mesh: Any, buffer: torch.Tensor, source: int) -> None:
    """A mesh has groups only along its dimensions, so the values cross those in turn."""
    ours, members = tuple(mesh.get_coordinate()), mesh.mesh
    theirs = tuple((members == source).nonzero()[0].tolist())
    for dim in range(mesh.ndim):
        if ours[dim + 1 :] == theirs[dim + 1 :]:
            root = int(members[ours[:dim] + theirs[dim:]])
            torch.distributed.broadcast(buffer, root, mesh.get_group(dim))


def _full(tensor: Any) -> torch.Tensor:
    """Has torch gather it, where we cannot."""
    on_mesh = _on_mesh(tensor, tensor.device_mesh)
    with _committed(f"a gather of {tensor.numel()} values of {tensor.dtype}"):
        whole: torch.Tensor = on_mesh.full_tensor()
    return whole


def _distribute(whole: torch.Tensor, weight: Any) -> torch.Tensor:
    """Has torch split it, where we cannot. Only from 2.7 on can it do so with no collective."""
    from torch.distributed.tensor import distribute_tensor

    arguments = _on_mesh(whole, weight.device_mesh), weight.device_mesh, weight.placements
    if "src_data_rank" in inspect.signature(distribute_tensor).parameters:
        spread = distribute_tensor(*arguments, src_data_rank=None)
    else:
        with _committed(f"a scatter of {whole.numel()} values"):
            spread = distribute_tensor(*arguments)
    return spread.to(weight.device, copy=True)  # The shard may be a view of the whole.


def _on_mesh(tensor: Any, mesh: Any) -> Any:
    return tensor if tensor.device.type == mesh.device_type else tensor.to(mesh.device_type)


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


def _our_sum(tensor: Any) -> torch.Tensor:
    total = local_part(tensor).sum(dtype=at_least_float32(tensor.dtype))
    return total if not is_sharded(tensor) or _is_ours(tensor) else torch.zeros_like(total)


def _place_of(tensor: Any) -> tuple[Any, torch.device]:
    """Returns its mesh, if any, and its device. FSDP2 may offload only some of a mesh's shards."""
    return tensor.device_mesh if is_sharded(tensor) else None, tensor.device


def _sum_over(mesh: Any, total: torch.Tensor) -> torch.Tensor:
    """It may overwrite `total`."""
    if mesh is None:
        return total
    if total.is_cpu and (ranks := _ranks_of(mesh)) is not None:
        return ranks.total(total)
    on_mesh = _on_mesh(total, mesh)
    with _committed("a sum over shards"):
        for dim in range(mesh.ndim):
            torch.distributed.all_reduce(on_mesh, group=mesh.get_group(dim))
    return move(on_mesh, total.device)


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
