"""A call's tensors are checked and encoded once, however many attempts the call takes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from peergrad.averaging._codecs._bound import BoundCodec, NotFiniteError
from peergrad.averaging._codecs._buckets import Bucket, BucketPlan, Choices, choose_codecs
from peergrad.averaging._codecs._feedback import ErrorFeedback, error_of
from peergrad.averaging._group._schema import Schema
from peergrad.averaging._tensors._checks import describe, is_finite
from peergrad.averaging._tensors._memory import PayloadPool, TensorReader
from peergrad.averaging._tensors._module_buffers import travel_fault
from peergrad.utils import UsageError

# It goes to each member in a header, which must arrive before the stream is taken to have stalled.
MAX_ATTACHMENT_BYTES = 2 * 2**20


@dataclass(frozen=True, kw_only=True)
class AllReduceInput:
    """Holds the caller's tensors, and says how they travel. Their values have not been read."""

    tensors: list[torch.Tensor]
    buffers: list[torch.Tensor]
    changed: frozenset[int]
    attachment: bytes
    weight: float
    codec: Choices
    names: list[str] | None
    roles: list[str] | None
    error_feedback: ErrorFeedback | None
    clip: float | None
    fences: list[torch.Event]
    """The values are ready once these have passed."""

    def plan_buckets(self) -> BucketPlan:
        codecs = choose_codecs(self.codec, self.tensors, self.names, self.roles)
        return BucketPlan.of(codecs, self.tensors)

    def encode_schema(self, plan: BucketPlan, settings: Mapping[str, Any]) -> bytes:
        """`settings` are whatever else the members of a group must agree on."""
        shared = {"codec": plan.description, **settings, "clip": self.clip}
        return Schema.of(shared, describe(self.tensors), describe(self.buffers)).encode()


@dataclass(frozen=True, kw_only=True)
class PreparedInput:
    """Holds what this peer brings to a round, checked and ready to send.

    If its weight is zero, it has no values, payloads, errors, changed buffers or attachment.
    """

    schema: bytes
    plan: BucketPlan
    weight: float
    skip_reason: str
    """It says why the weight is zero, if that was not the caller's choice."""
    plain: TensorReader
    """It reads the tensors that travel as they are."""
    flats: dict[Bucket, torch.Tensor]
    """These are the payloads of the other tensors, on the CPU."""
    errors: dict[int, torch.Tensor]
    """The payloads lack these, which the error feedback carries if the round commits."""
    buffers: list[torch.Tensor]
    changed: frozenset[int]
    """We ask for these buffers to travel."""
    attachment: bytes
    norm: float
    clip: float | None

    def skipping(self, reason: str) -> Self:
        """Returns the input for one attempt that is to leave our values out."""
        return replace(
            self,
            weight=0,
            skip_reason=reason,
            plain=TensorReader([]),
            flats={},
            errors={},
            changed=frozenset(),
            attachment=b"",
            norm=0,
        )

    def release(self) -> None:
        """Lets go of the values at once, without waiting for the garbage collector."""
        self.plain.release()
        self.flats.clear()
        self.errors.clear()
        self.buffers.clear()


def prepare(given: AllReduceInput, settings: Mapping[str, Any], pool: PayloadPool) -> PreparedInput:
    """It reads every value, so run it off the loop."""
    for fence in given.fences:
        fence.synchronize()
    if given.error_feedback is not None:
        given.error_feedback.require_same_tensors(given.tensors)
    plan, encoder, skip_reason = given.plan_buckets(), _BucketEncoder(given, pool), ""
    schema = given.encode_schema(plan, settings)
    if given.weight:
        skip_reason = _check_values(given, plan) or encoder.encode(plan.buckets)
    weight = 0 if skip_reason else given.weight
    values = [given.tensors[index].detach() for index in plan.plain] if weight else []
    return PreparedInput(
        schema=schema,
        plan=plan,
        weight=weight,
        skip_reason=skip_reason,
        plain=TensorReader(values),
        flats=encoder.flats,
        errors=encoder.errors,
        buffers=list(given.buffers),
        changed=given.changed if weight else frozenset(),
        attachment=given.attachment if weight else b"",
        norm=math.hypot(*map(_norm, values), *encoder.norms) if given.clip else 0,
        clip=given.clip,
    )


def check_changed_by_others(buffers: Mapping[int, torch.Tensor], weight: float) -> str:
    """Returns a skip reason, if these buffers give one. It reads them, so run it off the loop."""
    for index, buffer in buffers.items():
        if fault := travel_fault(buffer):
            raise UsageError(f"another peer changed buffer {index}, but here it {fault}")
    return _find_skip_reason("buffer", buffers.items()) if weight else ""


class _BucketEncoder:
    """Takes one tensor at a time, so that only one is ever held with its error added."""

    def __init__(self, given: AllReduceInput, pool: PayloadPool) -> None:
        self._given = given
        self._pool = pool
        self.flats: dict[Bucket, torch.Tensor] = {}
        self.errors: dict[int, torch.Tensor] = {}
        self.norms: list[float] = []

    def encode(self, buckets: Iterable[Bucket]) -> str:
        """Returns a skip reason, and keeps nothing, if a tensor gives one."""
        for bucket in buckets:
            self.flats[bucket] = flat = self._pool.take(bucket.nbytes)
            for index, place in bucket.split(flat).items():
                try:
                    self._encode_tensor(bucket.bound, index, place)
                except NotFiniteError:
                    self.flats, self.errors, self.norms = {}, {}, []
                    return _not_finite("tensor", index)
        return ""

    def _encode_tensor(self, bound: BoundCodec, index: int, place: torch.Tensor) -> None:
        values, feedback = self._given.tensors[index].detach(), self._given.error_feedback
        if feedback is not None:
            values = feedback.add_error_to(index, values, self._given.weight)
        payload = bound.encode(values, out=place if values.is_cpu else None)
        if payload is not place:
            place.copy_(payload)
        if feedback is not None and feedback.covers_tensor(index):
            self.errors[index] = error_of(bound, values, payload)
        if self._given.clip is not None:
            self.norms.append(_norm(values))


def _check_values(given: AllReduceInput, plan: BucketPlan) -> str:
    # Encoding finds NaN and infinity as it goes, but adding a carried error would hide them.
    unchecked = plan.plain if given.error_feedback is None else range(len(given.tensors))
    tensors = ((index, given.tensors[index]) for index in unchecked)
    changed = ((index, given.buffers[index]) for index in sorted(given.changed))
    return _find_skip_reason("tensor", tensors) or _find_skip_reason("buffer", changed)


@torch.inference_mode()  # It spares each operation the bookkeeping for gradients.
def _find_skip_reason(kind: str, numbered: Iterable[tuple[int, torch.Tensor]]) -> str:
    for index, tensor in numbered:
        if tensor.is_floating_point() and not is_finite(tensor):
            return _not_finite(kind, index)
    return ""


def _not_finite(kind: str, index: int) -> str:
    return f"its {kind} {index} holds NaN or infinity"


def _norm(tensor: torch.Tensor) -> float:
    # It goes in pieces, since the wider dtype, which keeps squares in range, costs a copy.
    pieces = torch.split(tensor.reshape(-1), 2**20)
    return math.hypot(*(torch.linalg.vector_norm(each.double()).item() for each in pieces))
