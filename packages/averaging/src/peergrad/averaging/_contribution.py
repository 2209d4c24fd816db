"""What this peer brings to a round, checked and ready to send."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from peergrad.averaging._buffers import travel_fault
from peergrad.averaging._call import Call
from peergrad.averaging._tensors import Source, is_finite
from peergrad.utils import UsageError


@dataclass(frozen=True, kw_only=True)
class Contribution:
    terms: bytes
    weight: float
    source: Source
    buffers: list[torch.Tensor]
    changed: frozenset[int]
    """The buffers that we ask to travel; none if the weight is zero."""
    excuse: str
    """Why the weight is zero, if that was not the caller's choice."""
    norm: float
    clip: float | None

    def release(self) -> None:
        """Lets go of the values now, without waiting for the garbage collector."""
        self.source.release()
        self.buffers.clear()


def prepare(call: Call, terms: bytes, clip: float | None) -> Contribution:
    """Reads every value, so run it off the loop."""
    excuse = ""
    if call.weight:
        changed = ((index, call.buffers[index]) for index in sorted(call.changed))
        excuse = _find_excuse("tensor", enumerate(call.tensors)) or _find_excuse("buffer", changed)
    weight = 0 if excuse else call.weight
    values = [tensor.detach() for tensor in call.tensors] if weight else []
    return Contribution(
        terms=terms,
        weight=weight,
        source=Source(values),
        buffers=list(call.buffers),
        changed=call.changed if weight else frozenset(),
        excuse=excuse,
        norm=math.hypot(*map(_norm, values)) if clip else 0.0,
        clip=clip,
    )


def check_changed_by_others(buffers: Mapping[int, torch.Tensor], weight: float) -> str:
    """Returns our excuse, if these buffers give us one. It reads them, so run it off the loop."""
    for index, buffer in buffers.items():
        if fault := travel_fault(buffer):
            raise UsageError(f"another peer changed buffer {index}, but here it {fault}")
    return _find_excuse("buffer", buffers.items()) if weight else ""


def _find_excuse(kind: str, numbered: Iterable[tuple[int, torch.Tensor]]) -> str:
    for index, tensor in numbered:
        if tensor.is_floating_point() and not is_finite(tensor.detach()):
            return f"its {kind} {index} holds NaN or infinity"
    return ""


def _norm(tensor: torch.Tensor) -> float:
    # In pieces, since the wider dtype, which keeps squares in range, costs a copy.
    pieces = torch.split(tensor.reshape(-1), 2**20)
    return math.hypot(*(torch.linalg.vector_norm(each.double()).item() for each in pieces))
