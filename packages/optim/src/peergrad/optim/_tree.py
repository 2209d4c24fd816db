"""Nested state, as `state_dict()` gives it, in forms that can be saved and sent without pickle."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from peergrad.utils import MismatchError, ProtocolError

# Stands for a value that cannot travel, such as a function. Each peer keeps its own.
_LOCAL = "<peergrad: local value>"
_TENSOR = "<peergrad: tensor>"


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict) and _TENSOR not in tree:
        return {key: map_leaves(value, change) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_leaves(item, change) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return change(tree)


def to_portable(tree: Any) -> Any:
    """Keeps tensors and plain data, and marks whatever else is there as local."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            leaf = leaf.item()
        if isinstance(leaf, torch.Tensor):
            return leaf.detach()
        return leaf if isinstance(leaf, bool | int | float | str | bytes | None) else _LOCAL

    return map_leaves(tree, convert)


def from_portable(tree: Any, ours: Any) -> Any:
    """Undoes `to_portable`, with the local values of `ours`, our own state of the same kind."""
    if isinstance(tree, dict):
        known = ours if isinstance(ours, dict) else {}
        restored = {key: from_portable(each, known.get(key, _LOCAL)) for key, each in tree.items()}
        return Counter(restored) if isinstance(ours, Counter) else restored
    if isinstance(tree, list | tuple):
        known = dict(enumerate(ours)) if isinstance(ours, list | tuple) else {}
        return type(tree)(from_portable(each, known.get(i, _LOCAL)) for i, each in enumerate(tree))
    if isinstance(tree, str) and tree == _LOCAL:
        if ours is _LOCAL:
            raise MismatchError("the state holds a value that is neither a tensor nor plain data")
        return ours
    return tree


def split_tensors(tree: Any) -> tuple[Any, list[torch.Tensor]]:
    """Takes the tensors out of a portable tree, and leaves their descriptions."""
    tensors = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors.append(leaf)
        return {_TENSOR: describe(leaf)}

    return map_leaves(tree, take), tensors


def outline_tensors(skeleton: Any, max_bytes: int) -> Any:
    """Puts a meta tensor, which takes no memory, in the place of each description."""
    total = 0

    def outline(leaf: Any) -> Any:
        nonlocal total
        if not isinstance(leaf, dict):
            return leaf
        match leaf[_TENSOR]:
            case str(name), tuple(shape) if all(type(size) is int and size >= 0 for size in shape):
                dtype = vars(torch).get(name)
                if isinstance(dtype, torch.dtype):
                    total += math.prod(max(size, 1) for size in shape) * dtype.itemsize
                    if total > max_bytes:
                        raise ProtocolError(f"a snapshot is larger than {max_bytes:,} bytes")
                    return torch.empty(shape, dtype=dtype, device="meta")
        raise ProtocolError("a snapshot describes a tensor wrongly")

    return map_leaves(skeleton, outline)


def describe(tensor: torch.Tensor) -> tuple[str, tuple[int, ...]]:
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)


def copy_to_cpu(tree: Any) -> Any:
    def copy(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu").copy_(leaf)
        return leaf

    return map_leaves(tree, copy)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a tensor that `copy_to_cpu` made."""
    if not tensor.numel():
        return memoryview(b"")
    return tensor.view(-1).view(torch.uint8).numpy().data
