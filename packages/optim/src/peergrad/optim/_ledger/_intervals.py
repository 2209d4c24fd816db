"""Defines a set of integers whose size in memory follows its runs, and not its members."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from peergrad.utils import ProtocolError

LIMIT = 2**62
"""Every member is below this."""


@dataclass(frozen=True, slots=True)
class Intervals:
    """It is immutable, and has the operators of a `frozenset`."""

    bounds: tuple[int, ...] = ()
    """The start and the end of each interval come in turn, in strictly rising order."""

    @classmethod
    def span(cls, start: int, end: int) -> Self:
        return cls((start, end) if start < end else ())

    @property
    def size(self) -> int:
        return sum(self.bounds[1::2]) - sum(self.bounds[::2])

    @property
    def pieces(self) -> int:
        return len(self.bounds) // 2

    @property
    def start(self) -> int:
        return self.bounds[0]

    @property
    def end(self) -> int:
        return self.bounds[-1]

    def first(self, count: int) -> "Intervals":
        """Returns the lowest members, or all if there are fewer."""
        bounds: list[int] = []
        for each in self:
            if count <= 0:
                break
            bounds += each.start, min(each.stop, each.start + count)
            count -= each.stop - each.start
        return Intervals(tuple(bounds))

    def __iter__(self) -> Iterator[range]:
        return map(range, self.bounds[::2], self.bounds[1::2])

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __contains__(self, member: int) -> bool:
        return bisect_right(self.bounds, member) % 2 == 1

    def __or__(self, other: "Intervals") -> "Intervals":
        return self._combine(other, lambda ours, theirs: ours or theirs) if other else self

    def __and__(self, other: "Intervals") -> "Intervals":
        return self._combine(other, lambda ours, theirs: ours and theirs) if other else other

    def __sub__(self, other: "Intervals") -> "Intervals":
        return self._combine(other, lambda ours, theirs: ours and not theirs) if other else self

    def __le__(self, other: "Intervals") -> bool:
        return not self - other

    def to_tree(self) -> list[int]:
        return list(self.bounds)

    @classmethod
    def from_tree(cls, tree: object) -> Self:
        if (
            isinstance(tree, list | tuple)
            and len(tree) % 2 == 0
            and all(type(each) is int for each in tree)
            and all(low < high for low, high in pairwise([-1, *tree, LIMIT + 1]))
        ):
            return cls(tuple(tree))
        raise ProtocolError("a list of intervals is malformed")

    def _combine(self, other: "Intervals", keeps: Callable[[bool, bool], bool]) -> "Intervals":
        bounds: list[int] = []
        for point in sorted({*self.bounds, *other.bounds}):
            if keeps(point in self, point in other) != len(bounds) % 2:
                bounds.append(point)
        return Intervals(tuple(bounds))


NOTHING = Intervals()
