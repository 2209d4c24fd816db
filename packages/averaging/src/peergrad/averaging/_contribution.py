"""What this peer brings to a round, checked and ready to send."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from peergrad.averaging._buffers import travel_fault
from peergrad.averaging._call import Call
from peergrad.averaging._codecs._codec import Codec
from peergrad.averaging._coding import Bundle, bundle_up
from peergrad.averaging._tensors import Source, is_finite
from peergrad.utils import UsageError


@dataclass(frozen=True, kw_only=True)
class Contribution:
    terms: bytes
    weight: float
    plain: list[int]
    """The tensors that travel as they are."""
    source: Source
    """Their values."""
    bundles: list[Bundle]
    """The other tensors."""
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


def prepare(call: Call, codecs: Sequence[Codec], terms: bytes, clip: float | None) -> Contribution:
    """Reads every value, so run it off the loop."""
    excuse = ""
    if call.weight:
        changed = ((index, call.buffers[index]) for index in sorted(call.changed))
        excuse = _find_excuse("tensor", enumerate(call.tensors)) or _find_excuse("buffer", changed)
    weight = 0 if excuse else call.weight
    bundles = bundle_up(codecs, call.tensors)
    encoded = {index for bundle in bundles for index in bundle.sizes}
    plain = [index for index in range(len(call.tensors)) if index not in encoded]
    values = [call.tensors[index].detach() for index in plain] if weight else []
    norms = list(map(_norm, values)) if clip else []
    for bundle in bundles if weight else ():
        for index in bundle.sizes:
            tensor = call.tensors[index].detach()
            if call.error_feedback is not None:
                tensor = call.error_feedback._corrected(index, tensor, weight)
            bundle.payloads[index] = bundle.codec.encode(tensor).cpu()
            norms += [_norm(tensor)] if clip else []
    return Contribution(
        terms=terms,
        weight=weight,
        plain=plain,
        source=Source(values),
        bundles=bundles,
        buffers=list(call.buffers),
        changed=call.changed if weight else frozenset(),
        excuse=excuse,
        norm=math.hypot(*norms),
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
