"""Walks nested dicts, lists and tuples, such as a `state_dict()` gives."""

from collections.abc import Callable
from typing import Any


def map_leaves(
    tree: Any, change: Callable[[Any], Any], *, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Rebuilds `tree` from plain dicts, lists and tuples, with `change` applied to all else.

    Leaves are visited in order. A container for which `is_leaf` holds is passed to `change` whole.
    """
    if not isinstance(tree, dict | list | tuple) or (is_leaf is not None and is_leaf(tree)):
        return change(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(item, change, is_leaf=is_leaf) for key, item in tree.items()}
    items = [map_leaves(item, change, is_leaf=is_leaf) for item in tree]
    return items if isinstance(tree, list) else tuple(items)
