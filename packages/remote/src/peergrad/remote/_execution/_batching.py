"""Joins the tensors of several requests along their batch dimension, and parts the results."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch

from peergrad.averaging import EncodedTree, Outline
from peergrad.optim import tensors_in
from peergrad.remote._trees import with_tensors
from peergrad.utils import map_leaves, serialize


class NotBatchedError(Exception):
    """An output has no row for each row of the inputs, so nobody can say whose it is."""


def describe_batch(trees: Sequence[EncodedTree], dim: int) -> tuple[Hashable, int] | None:
    """Returns what requests must share in order to be joined, and the number of rows in these.

    It returns None unless all their tensors have that dimension, and agree on its size.
    """
    sizes = {each.shape[dim:][:1] for tree in trees for each in tree.outline.shapes.tensors}
    if len(sizes) != 1 or not any(rows := sizes.pop()):
        return None
    return tuple(_without_rows(tree.outline, dim) for tree in trees), rows[0]


def join(trees: Sequence[Any], dim: int) -> Any:
    if len(trees) == 1:
        return trees[0]
    columns = zip(*map(tensors_in, trees), strict=True)
    return with_tensors(trees[0], (torch.cat(each, dim) for each in columns))


def has_rows(tree: Any, rows: int, dim: int) -> bool:
    """A plain value, other than None, may depend on any of the rows."""
    leaves: list[Any] = []
    map_leaves(tree, leaves.append)
    return all(
        each is None or (isinstance(each, torch.Tensor) and each.shape[dim:][:1] == (rows,))
        for each in leaves
    )


def part(tree: Any, rows: Sequence[int], dim: int) -> list[Any]:
    if len(rows) == 1:
        return [tree]
    if not has_rows(tree, sum(rows), dim):
        raise NotBatchedError
    columns = [each.detach().split_with_sizes(rows, dim) for each in tensors_in(tree)]
    return [with_tensors(tree, (each[index] for each in columns)) for index in range(len(rows))]


@lru_cache(32)
def _without_rows(outline: Outline, dim: int) -> bytes:
    """Unlike a tuple, its bytes tell 1 from True."""
    layouts = (
        {None: (str(each.dtype), *each.shape[:dim], *each.shape[dim + 1 :])}
        for each in outline.shapes.tensors
    )
    return serialize(outline.fill(layouts))
