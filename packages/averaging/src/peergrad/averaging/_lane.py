"""What travels in a round, in lanes that follow each other: the tensors, then the buffers."""

from dataclasses import dataclass

import torch

from peergrad.averaging._tensors import Chunk, Source, Staging, is_finite
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError


@dataclass(frozen=True, kw_only=True)
class Lane:
    source: Source
    staging: Staging
    plan: dict[PeerId, list[Chunk]]
    is_clipped: bool


class StagingAreas:
    """One for each lane, kept between rounds."""

    def __init__(self) -> None:
        self.tensors = Staging([])
        self.buffers = Staging([])


def check_reduced(chunk: torch.Tensor) -> None:
    """Raises `ProtocolError` for what no sound reducer sends."""
    if chunk.is_floating_point() and not is_finite(chunk):
        raise ProtocolError("its mean holds NaN or infinity")
    if chunk.dtype == torch.bool and chunk.view(torch.uint8).max() > 1:
        raise ProtocolError("its maximum holds bools that are neither 0 nor 1")
