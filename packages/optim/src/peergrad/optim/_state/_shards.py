"""Handles weights that FSDP2 has split over ranks. Peers exchange whole tensors.

For a sharded tensor most functions are collectives. For any other, none needs `torch.distributed`.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from peergrad.optim._state._tree import at_least_float32


def is_sharded(tensor: object) -> bool:
    # That module takes long to import, and nobody holds a DTensor before it has been.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gather(leaf: Any) -> Any:
    """Returns the whole of a sharded tensor, on the CPU. Anything else is returned as it is."""
    return leaf.detach().full_tensor().to("cpu", copy=True) if is_sharded(leaf) else leaf


def local_part(tensor: Any) -> torch.Tensor:
    """Returns this rank's shard, with no collective. Any other tensor is returned as it is."""
    part: torch.Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def sums_by_place(tensors: Iterable[Any]) -> list[torch.Tensor]:
    """Returns the sum of their values on each device or mesh. It stays there, so nothing waits."""
    sums = defaultdict(list)
    for tensor in tensors:
        place = tensor.device_mesh if is_sharded(tensor) else tensor.device
        sums[place].append(tensor.sum(dtype=at_least_float32(tensor.dtype)))
    totals: list[Any] = [torch.stack(each).sum() for each in sums.values()]
    return [each.full_tensor() if is_sharded(each) else each for each in totals]


def spread_like(weight: Any, whole: torch.Tensor) -> torch.Tensor:
    """Splits `whole` as `weight` is split, or repeats it on each rank if its shape is another."""
    if not is_sharded(weight) or is_sharded(whole) or not whole.dim():
        return whole
    from torch.distributed.tensor import distribute_tensor

    placements = weight.placements if whole.shape == weight.shape else None
    return distribute_tensor(whole.to(weight.device, copy=True), weight.device_mesh, placements)


@torch.no_grad()
def assign(target: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    return target.copy_(spread_like(target, whole))
