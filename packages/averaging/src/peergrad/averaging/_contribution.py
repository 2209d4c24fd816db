"""What this peer brings to a round, checked and ready to send."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from peergrad.averaging._tensors import Source, is_finite


@dataclass(frozen=True, kw_only=True)
class Contribution:
    terms: bytes
    weight: float
    source: Source
    excuse: str = ""
    """Why the weight is zero, if that was not the caller's choice."""
    norm: float = 0.0
    clip: float | None = None


def prepare(
    tensors: Sequence[torch.Tensor], weight: float, terms: bytes, clip: float | None
) -> Contribution:
    """Reads every value, so run it off the loop."""
    values = [tensor.detach() for tensor in tensors] if weight else []
    for index, tensor in enumerate(values):
        if not is_finite(tensor):
            excuse = f"its tensor {index} holds NaN or infinity"
            return Contribution(terms=terms, weight=0, source=Source([]), excuse=excuse, clip=clip)
    norm = math.hypot(*map(_norm, values)) if clip else 0.0
    return Contribution(terms=terms, weight=weight, source=Source(values), norm=norm, clip=clip)


def _norm(tensor: torch.Tensor) -> float:
    # In pieces, since the wider dtype, which keeps squares in range, costs a copy.
    pieces = torch.split(tensor.reshape(-1), 2**20)
    return math.hypot(*(torch.linalg.vector_norm(each.double()).item() for each in pieces))
