"""What a donor offers, and what a downloader gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from peergrad.p2p import PeerId


@dataclass(frozen=True, kw_only=True, eq=False)
class SharedState:
    """A state on offer. The donor holds this object while an upload of it lasts or lingers.

    It is hashed once, however many peers download it, so offer the same object again if you can.
    """

    state: Any = field(repr=False)
    """Dicts, lists, tuples, plain values and tensors. Nobody may change them while it is held."""
    version: int = 0
    """Downloaders prefer the highest."""


@dataclass(frozen=True, kw_only=True, eq=False)
class DownloadedState:
    """A copy of one `SharedState`."""

    state: Any = field(repr=False)
    """Its tensors are new, contiguous and on the CPU."""
    version: int
    donors: Mapping[PeerId, int]
    """The bytes of good chunks that each donor was first to send. It is 0 for one not needed."""
