"""Finds each token's best live cells of a grid, in which a cell's score is a sum over the axes.

The search goes axis by axis, and asks only about the prefixes in its beam. In a full grid a beam of
k is exact. Where holes may have hidden a better cell, it searches again with a wider one.
"""

from collections.abc import Collection, Generator, Sequence
from typing import TypeAlias, TypeVar

import torch

T = TypeVar("T")

Prefix: TypeAlias = tuple[int, ...]
Search: TypeAlias = Generator[list[Prefix], Sequence[Collection[int]], T]
"""It yields prefixes, and is sent for each the numbers with which a live cell continues it."""

NO_CELL = -1
_LARGEST_SCORE = 1e30


def find_best_cells(scores: Sequence[torch.Tensor], k: int) -> Search[torch.Tensor]:
    """Takes `[tokens, size]` on the CPU for each axis, and returns `[tokens, k]`, the best first.

    A cell is its index in the flattened grid, and `NO_CELL` fills up if fewer than k are alive.
    """
    finite = [each.double().nan_to_num(0, _LARGEST_SCORE, -_LARGEST_SCORE) for each in scores]
    grid = _KnownGrid([each.shape[1] for each in scores])
    cells = torch.full((len(finite[0]), k), NO_CELL, device="cpu")
    tokens, width = torch.arange(len(cells), device="cpu"), k
    while len(tokens):
        found, is_sure = yield from _search([each[tokens] for each in finite], k, width, grid)
        cells[tokens, : found.shape[1]] = found
        tokens, width = tokens[~is_sure], 2 * width
    return cells


def unflatten(cell: int, sizes: Sequence[int]) -> Prefix:
    prefix: list[int] = []
    for size in reversed(sizes):
        cell, number = divmod(cell, size)
        prefix.append(number)
    return tuple(reversed(prefix))


class _KnownGrid:
    """Remembers the answers of one search, so that a wider beam asks only about what is new."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._children: dict[Prefix, Collection[int]] = {}

    def live_children(self, axis: int, prefixes: torch.Tensor) -> Search[torch.Tensor]:
        """Returns a mask over `axis` for each flattened prefix of the axes before it."""
        distinct, positions = torch.unique(prefixes, return_inverse=True)
        rows = {
            row: unflatten(each, self._sizes[:axis])
            for row, each in enumerate(distinct.tolist())
            if each != NO_CELL
        }
        if unknown := [each for each in rows.values() if each not in self._children]:
            self._children |= zip(unknown, (yield unknown), strict=True)
        size = self._sizes[axis]
        live = [
            row * size + n for row, p in rows.items() for n in self._children[p] if 0 <= n < size
        ]
        mask = torch.zeros(len(distinct) * size, dtype=torch.bool, device="cpu")
        mask[live] = True
        return mask.view(-1, size)[positions]


def _search(
    scores: list[torch.Tensor], k: int, width: int, grid: _KnownGrid
) -> Search[tuple[torch.Tensor, torch.Tensor]]:
    """Returns up to k cells for each token, and whether no better one can have been missed."""
    totals = scores[0].new_zeros(len(scores[0]), 1)
    prefixes, missed = totals.long(), torch.full_like(totals, -torch.inf)
    for axis, own in enumerate(scores):
        size, later = own.shape[1], scores[axis + 1 :]
        is_live = yield from grid.live_children(axis, prefixes)
        sums = (totals[:, :, None] + own[:, None, :]).masked_fill_(~is_live, -torch.inf).flatten(1)
        kept = min(width if later else k, max(int(is_live.sum((1, 2)).max()), 1))
        best, places = sums.topk(min(kept + 1, sums.shape[1]))
        if later and best.shape[1] > kept:
            bound = best[:, kept:]  # No cell under a prefix that is dropped can score more.
            for each in later:
                bound = bound + each.amax(1, keepdim=True)
            missed = missed.maximum(bound)
        totals, places = best[:, :kept], places[:, :kept]
        prefixes = prefixes.gather(1, places // size) * size + places % size
        prefixes.masked_fill_(totals == -torch.inf, NO_CELL)
    worst = totals[:, -1] if totals.shape[1] == k else torch.full_like(totals[:, 0], -torch.inf)
    return prefixes, missed[:, 0] <= worst
