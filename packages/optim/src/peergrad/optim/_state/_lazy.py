"""Stands for more tensors than there is memory for at once."""

from collections.abc import Callable, Iterator, Sequence
from typing import overload

import torch


class LazyTensors(Sequence[torch.Tensor]):
    """This makes each of its tensors when that is asked for.

    With `keeps`, it makes each only once, so that changes in place last until `drain`.
    """

    def __init__(
        self, count: int, make: Callable[[int], torch.Tensor], *, keeps: bool = False
    ) -> None:
        self._positions, self._make, self._keeps = range(count), make, keeps
        self._kept: dict[int, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self._get, self._positions)

    @overload
    def __getitem__(self, position: int) -> torch.Tensor: ...

    @overload
    def __getitem__(self, position: slice) -> "LazyTensors": ...

    def __getitem__(self, position: int | slice) -> "torch.Tensor | LazyTensors":
        if isinstance(position, slice):
            part = self._positions[position]
            return LazyTensors(len(part), lambda each: self._get(part[each]))
        return self._get(self._positions[position])

    def drain(self) -> Iterator[torch.Tensor]:
        """Yields them for the last time, and holds on to none."""
        for position in self._positions:
            yield self._kept.pop(position) if position in self._kept else self._make(position)

    def _get(self, position: int) -> torch.Tensor:
        if not self._keeps:
            return self._make(position)
        if position not in self._kept:
            self._kept[position] = self._make(position)
        return self._kept[position]
