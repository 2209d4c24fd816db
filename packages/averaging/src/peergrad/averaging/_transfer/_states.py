"""A donor offers a `SharedState`, and a downloader gets a `DownloadedState`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch

from peergrad.p2p import PeerId
from peergrad.utils import UsageError


class TensorSource(ABC):
    """Stands in a `SharedState` for a tensor that is not in the host's memory.

    A donor reads it a chunk at a time, once to hash it and again for each downloader. It arrives as
    a tensor, and no codec applies to it.
    """

    def __init__(self, dtype: torch.dtype, shape: Sequence[int]) -> None:
        self.dtype, self.shape = dtype, tuple(shape)
        self.nbytes = math.prod(shape) * dtype.itemsize

    @abstractmethod
    def read(self, start: int, stop: int) -> memoryview:
        """Returns that range of a contiguous tensor's bytes. Worker threads call it at once."""


@dataclass(frozen=True, kw_only=True, eq=False)
class SharedState:
    """Offers a state. The donor holds this object while an upload of it lasts or lingers.

    It is encoded and hashed once, however many peers download it, so offer the same object again
    if you can.
    """

    state: Any = field(repr=False)
    """It nests dicts, lists, tuples, plain values, tensors and `TensorSource`s. None may change."""
    version: int = 0
    """Downloaders prefer the highest."""

    def __post_init__(self) -> None:
        is_integer = isinstance(self.version, Integral) and not isinstance(self.version, bool)
        if not is_integer or not -(2**63) <= self.version < 2**64:
            raise UsageError(f"version must be a 64-bit integer, not {self.version!r:.80}")


@dataclass(frozen=True, kw_only=True, eq=False)
class DownloadedState:
    """Holds a copy of one `SharedState`."""

    state: Any = field(repr=False)
    """Its tensors are new, contiguous and on the CPU."""
    version: int
    donors: Mapping[PeerId, int]
    """It has the bytes of good chunks that each donor was first to send, which may be 0."""
