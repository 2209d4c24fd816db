"""A call's tensors are checked and encoded once, however many attempts the call takes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from peergrad.averaging._allreduce._encoded import EncodedTensors
from peergrad.averaging._codecs._buckets import Bucket, BucketPlan, Choices, choose_codecs
from peergrad.averaging._codecs._codec import Codec
from peergrad.averaging._codecs._feedback import ErrorFeedback
from peergrad.averaging._group._schema import Schema
from peergrad.averaging._tensors._checks import FiniteChecks, NotFiniteError, describe
from peergrad.averaging._tensors._device import Fence
from peergrad.averaging._tensors._exact_norm import ExactNorm
from peergrad.averaging._tensors._memory import PayloadPool, TensorReader
from peergrad.averaging._tensors._module_buffers import travel_fault
from peergrad.utils import UsageError

# It goes to each member in a header, which must arrive before the stream is taken to have stalled.
MAX_ATTACHMENT_BYTES = 2 * 2**20


@dataclass(frozen=True, kw_only=True)
class AllReduceInput:
    """Holds the caller's tensors, and says how they travel. Their values have not been read."""

    tensors: list[torch.Tensor]
    encoded: EncodedTensors | None
    """If the caller has encoded the tensors, `tensors` gives only their shapes and dtypes."""
    buffers: list[torch.Tensor]
    changed: frozenset[int]
    attachment: bytes
    weight: float
    codec: Choices
    names: list[str] | None
    roles: list[str] | None
    error_feedback: ErrorFeedback | None
    clip: float | None
    fence: Fence

    def choose_codecs(self) -> list[Codec]:
        return choose_codecs(self.codec, self.tensors, self.names, self.roles)

    def plan_buckets(self) -> BucketPlan:
        if self.encoded is not None:
            return self.encoded.plan
        return BucketPlan.of(self.choose_codecs(), self.tensors)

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
    plain: TensorReader = field(default_factory=lambda: TensorReader([]))
    """It reads the tensors that travel as they are."""
    payloads: dict[Bucket, TensorReader] = field(default_factory=dict)
    """They read the payloads of the other tensors."""
    flats: dict[Bucket, torch.Tensor] = field(default_factory=dict)
    """These hold those payloads that are on the host, as all sparse ones are."""
    errors: dict[int, torch.Tensor] = field(default_factory=dict)
    """The payloads lack these, which the error feedback carries if the round commits."""
    buffers: list[torch.Tensor]
    changed: frozenset[int] = frozenset()
    """We ask for these buffers to travel."""
    attachment: bytes = b""
    norm: float = 0
    clip: float | None
    fence: Fence
    """The buffers are behind it."""

    def skipping(self, reason: str) -> Self:
        """Returns the input for one attempt that is to leave our values out."""
        return type(self)(
            schema=self.schema,
            plan=self.plan,
            weight=0,
            skip_reason=reason,
            buffers=self.buffers,
            clip=self.clip,
            fence=self.fence,
        )

    def release(self) -> None:
        """Lets go of the values at once, without waiting for the garbage collector."""
        for reader in self.plain, *self.payloads.values():
            reader.release()
        self.flats.clear()
        self.errors.clear()
        self.buffers.clear()


def prepare(given: AllReduceInput, settings: Mapping[str, Any], pool: PayloadPool) -> PreparedInput:
    """It reads every value, so run it off the loop, and in order with `given.fence`."""
    if (feedback := given.error_feedback) is not None:
        feedback.require_same_tensors(given.tensors)
    encoded = given.encoded or EncodedTensors(given.tensors, given.choose_codecs(), pool)
    empty = PreparedInput(
        schema=given.encode_schema(encoded.plan, settings),
        plan=encoded.plan,
        weight=0,
        skip_reason="",
        buffers=list(given.buffers),
        clip=given.clip,
        fence=given.fence,
    )
    if not given.weight:
        return empty
    # Encoding finds NaN and infinity as it goes, but adding a carried error would hide them.
    if feedback is not None and (reason := _find_skip_reason("tensor", enumerate(given.tensors))):
        return empty.skipping(reason)
    errors, norm = ({}, 0.0) if given.encoded else _encode(given, encoded)
    if encoded.not_finite is not None:
        return empty.skipping(_not_finite("tensor", encoded.not_finite))
    changed = ((index, given.buffers[index]) for index in sorted(given.changed))
    if reason := _find_skip_reason("buffer", changed):
        return empty.skipping(reason)
    return replace(
        empty,
        weight=given.weight,
        plain=TensorReader(encoded.plain, encoded.fence),
        payloads={bucket: _reader_of(encoded, bucket) for bucket in encoded.plan.buckets},
        flats=dict(encoded.flats),
        errors=errors,
        changed=given.changed,
        attachment=given.attachment,
        norm=norm,
    )


def check_changed_by_others(ours: PreparedInput, buffers: Mapping[int, torch.Tensor]) -> str:
    """Returns a skip reason, if these buffers give one. It reads them, so run it off the loop."""
    for index, buffer in buffers.items():
        if fault := travel_fault(buffer):
            raise UsageError(f"another peer changed buffer {index}, but here it {fault}")
    with ours.fence.in_order():
        return _find_skip_reason("buffer", buffers.items()) if ours.weight else ""


def _encode(given: AllReduceInput, out: EncodedTensors) -> tuple[dict[int, torch.Tensor], float]:
    """Returns the errors to carry, and with `clip` the norm of what was encoded."""
    feedback, plain, errors, norm = given.error_feedback, set(out.plan.plain), {}, ExactNorm()
    for index, tensor in enumerate(each.detach() for each in given.tensors):
        if feedback is not None and feedback.covers_tensor(index) and index not in plain:
            tensor = errors[index] = feedback.add_error_to(index, tensor, given.weight)
        if given.clip is not None:
            norm.add(tensor)
        out.add(tensor, leave_error=index in errors)
    out.finish()
    return errors, norm.read() if out.not_finite is None else 0


def _reader_of(encoded: EncodedTensors, bucket: Bucket) -> TensorReader:
    parts = encoded.payloads[bucket]
    is_flat = all(each.is_cpu for each in parts)  # Then no chunk has to be joined from several.
    return TensorReader([encoded.flats[bucket]] if is_flat else parts, encoded.fence)


@torch.inference_mode()  # It spares each operation the bookkeeping for gradients.
def _find_skip_reason(kind: str, numbered: Iterable[tuple[int, torch.Tensor]]) -> str:
    checks = FiniteChecks()
    for index, tensor in numbered:
        try:
            if tensor.is_floating_point():
                checks.add(index, tensor)
        except NotFiniteError:
            return _not_finite(kind, index)
    failure = checks.first_failure()
    return "" if failure is None else _not_finite(kind, failure)


def _not_finite(kind: str, index: int) -> str:
    return f"its {kind} {index} holds NaN or infinity"
