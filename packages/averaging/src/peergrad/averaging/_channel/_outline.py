"""An outline is parsed only once, since the calls of a model repeat a few of them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch

from peergrad.averaging._tensors._packed_state import PackedState
from peergrad.utils import ProtocolError, map_leaves

MAX_TREE_BYTES = 2**34
# The loop parses an outline, which takes it up to a few tenths of a second.
MAX_OUTLINE_BYTES = 2**20
_MAX_CACHED_BYTES = 2**12


class Outline:
    """Holds all of a tree but the values of its tensors. `Outline.parse` makes one."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.shapes = PackedState.empty(data, device="meta", max_bytes=MAX_TREE_BYTES)
        self.nbytes = size_of(self.shapes)
        """The tree takes this much, with no codec."""
        self._template = self.shapes.unpack()

    @staticmethod
    def parse(data: bytes) -> "Outline":
        """Raises `ProtocolError` if it is malformed, or past a limit."""
        if len(data) > MAX_OUTLINE_BYTES:
            raise ProtocolError(f"an outline takes {len(data):,} bytes")
        return _parse_cached(data) if len(data) <= _MAX_CACHED_BYTES else Outline(data)

    def fill(self, tensors: Iterable[Any]) -> Any:
        """Returns a new tree, which has these in the places of its tensors."""
        rest = iter(tensors)
        return map_leaves(self._template, lambda e: next(rest) if type(e) is torch.Tensor else e)


_parse_cached = lru_cache(256)(Outline)


def size_of(packed: PackedState) -> int:
    return len(packed.outline) + sum(each.nbytes for each in packed.tensors)
