"""Tensors are known by their positions in a tree, in the order of `map_leaves`."""

from collections.abc import Iterable
from typing import Any

import torch

from peergrad.utils import map_leaves


def with_tensors(tree: Any, others: Iterable[Any]) -> Any:
    """Returns a copy of the tree that has `others` in the places of its tensors."""
    rest = iter(others)
    return map_leaves(tree, lambda leaf: next(rest) if isinstance(leaf, torch.Tensor) else leaf)
