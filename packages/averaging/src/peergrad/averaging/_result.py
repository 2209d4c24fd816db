"""What a committed round tells its members."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from peergrad.p2p import PeerId


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    """The same on every member that returns the same `id`, as are the tensors' bytes."""

    id: str
    weights: Mapping[PeerId, float]
    """The tensors now hold the mean over exactly these peers, with these weights."""
    metadata: Mapping[PeerId, Any]
    """What each member passed as `metadata`."""
    excluded: Mapping[PeerId, str]
    """The peers whose values were left out, and why."""
