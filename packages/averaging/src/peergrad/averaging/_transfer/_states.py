"""A donor offers a `SharedState`, and a downloader gets a `DownloadedState`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from peergrad.p2p import PeerId
from peergrad.utils import UsageError


@dataclass(frozen=True, kw_only=True, eq=False)
class SharedState:
    """Offers a state. The donor holds this object while an upload of it lasts or lingers.

    It is encoded and hashed once, however many peers download it, so offer the same object again
    if you can.
    """

    state: Any = field(repr=False)
    """It nests dicts, lists, tuples, plain values and tensors, which must not change meanwhile."""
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
