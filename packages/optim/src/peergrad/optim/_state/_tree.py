"""Puts what `state_dict()` gives into forms that can be saved and sent without pickle."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
import xxhash

from peergrad.averaging import PackedState
from peergrad.utils import MismatchError, map_leaves

Layout: TypeAlias = tuple[str, tuple[int, ...]]
"""A layout is the dtype and the shape of a tensor."""

# The `max_bytes` of a state that we trust, or whose outline we check against our own model.
UNLIMITED_BYTES = 2**60

# Stands for a value that cannot travel, such as a function. Each peer keeps its own.
_LOCAL = "<peergrad: local value>"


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


def is_plain(tree: Any) -> bool:
    """Returns whether it holds no tensor, and so can be compared with `==`."""
    return not PackedState.of(tree).tensors


def make_layout(dtype: torch.dtype, shape: Sequence[int]) -> Layout:
    return str(dtype).removeprefix("torch."), tuple(shape)


def layout_of(tensor: torch.Tensor) -> Layout:
    return make_layout(tensor.dtype, tensor.shape)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def copy_to_cpu(tree: Any) -> Any:
    def copy(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu").copy_(leaf.detach())
        return leaf

    return map_leaves(tree, copy)


def digest_of_tree(tree: Any) -> bytes:
    packed = PackedState.of(tree)
    digest = xxhash.xxh3_128(packed.outline)
    for memory in packed.raw():
        digest.update(memory)
    return digest.digest()
