"""What this peer brings to a round, checked and ready to send."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from peergrad.averaging._averager._call import Call
from peergrad.averaging._codecs._buckets import Bundle, Coding
from peergrad.averaging._codecs._feedback import error_of
from peergrad.averaging._codecs._format import Format, NotFiniteError
from peergrad.averaging._tensors._module_buffers import travel_fault
from peergrad.averaging._tensors._tensors import Source, SpareRuns, is_finite
from peergrad.utils import UsageError


@dataclass(frozen=True, kw_only=True)
class Contribution:
    terms: bytes
    weight: float
    coding: Coding
    source: Source
    """The values of the tensors that travel as they are."""
    runs: dict[Bundle, torch.Tensor]
    """The payloads of the others, on the CPU; none if the weight is zero."""
    errors: dict[int, torch.Tensor]
    """What those lack, for the error feedback to carry if the round commits."""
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
        self.runs.clear()
        self.errors.clear()
        self.buffers.clear()


def prepare(
    call: Call, coding: Coding, terms: bytes, clip: float | None, spare: SpareRuns
) -> Contribution:
    """Reads every value, so run it off the loop."""
    encoder = _Encoder(call, spare, measures_norms=clip is not None)
    excuse = (_check_values(call, coding) or encoder.encode(coding.bundles)) if call.weight else ""
    weight = 0 if excuse else call.weight
    values = [call.tensors[index].detach() for index in coding.plain] if weight else []
    return Contribution(
        terms=terms,
        weight=weight,
        coding=coding,
        source=Source(values),
        runs=encoder.runs,
        errors=encoder.errors,
        buffers=list(call.buffers),
        changed=call.changed if weight else frozenset(),
        excuse=excuse,
        norm=math.hypot(*map(_norm, values), *encoder.norms) if clip else 0,
        clip=clip,
    )


def check_changed_by_others(buffers: Mapping[int, torch.Tensor], weight: float) -> str:
    """Returns our excuse, if these buffers give us one. It reads them, so run it off the loop."""
    for index, buffer in buffers.items():
        if fault := travel_fault(buffer):
            raise UsageError(f"another peer changed buffer {index}, but here it {fault}")
    return _find_excuse("buffer", buffers.items()) if weight else ""


class _Encoder:
    """Takes one tensor at a time, so that only one is ever held with its error added."""

    def __init__(self, call: Call, spare: SpareRuns, *, measures_norms: bool) -> None:
        self._call = call
        self._spare = spare
        self._measures_norms = measures_norms
        self.runs: dict[Bundle, torch.Tensor] = {}
        self.errors: dict[int, torch.Tensor] = {}
        self.norms: list[float] = []

    def encode(self, bundles: Iterable[Bundle]) -> str:
        """Returns our excuse, and keeps nothing, if a tensor gives us one."""
        for bundle in bundles:
            self.runs[bundle] = run = self._spare.take(bundle.nbytes)
            for index, place in bundle.split(run).items():
                try:
                    self._encode_tensor(bundle.form, index, place)
                except NotFiniteError:
                    self.runs, self.errors, self.norms = {}, {}, []
                    return _excuse_for("tensor", index)
        return ""

    def _encode_tensor(self, form: Format, index: int, place: torch.Tensor) -> None:
        values, feedback = self._call.tensors[index].detach(), self._call.error_feedback
        if feedback is not None:
            values = feedback._corrected(index, values, self._call.weight)
        payload = form.encode(values, out=place if values.is_cpu else None)
        if payload is not place:
            place.copy_(payload)
        if feedback is not None and feedback._covers(index):
            self.errors[index] = error_of(form, values, payload)
        if self._measures_norms:
            self.norms.append(_norm(values))


def _check_values(call: Call, coding: Coding) -> str:
    # Encoding finds NaN and infinity as it goes, but adding a carried error would hide them.
    unchecked = coding.plain if call.error_feedback is None else range(len(call.tensors))
    tensors = ((index, call.tensors[index]) for index in unchecked)
    changed = ((index, call.buffers[index]) for index in sorted(call.changed))
    return _find_excuse("tensor", tensors) or _find_excuse("buffer", changed)


@torch.inference_mode()  # It spares each operation the bookkeeping for gradients.
def _find_excuse(kind: str, numbered: Iterable[tuple[int, torch.Tensor]]) -> str:
    for index, tensor in numbered:
        if tensor.is_floating_point() and not is_finite(tensor):
            return _excuse_for(kind, index)
    return ""


def _excuse_for(kind: str, index: int) -> str:
    return f"its {kind} {index} holds NaN or infinity"


def _norm(tensor: torch.Tensor) -> float:
    # In pieces, since the wider dtype, which keeps squares in range, costs a copy.
    pieces = torch.split(tensor.reshape(-1), 2**20)
    return math.hypot(*(torch.linalg.vector_norm(each.double()).item() for each in pieces))
