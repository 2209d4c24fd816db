"""Weights that FSDP2 has split over ranks. Peers exchange whole tensors, however each splits them.

For a sharded tensor each function is a collective. For any other, none needs `torch.distributed`.
"""

import sys
from typing import Any

import torch


def is_sharded(tensor: object) -> bool:
    # That module takes long to import, and nobody holds a DTensor before it has been.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gather(leaf: Any) -> Any:
    """The whole of a sharded tensor, on the CPU. Anything else is returned as it is."""
    return leaf.detach().full_tensor().to("cpu", copy=True) if is_sharded(leaf) else leaf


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
