"""A committed round is written into the caller's tensors, and into its error feedback."""

from collections.abc import Mapping, Sequence

import torch

from peergrad.averaging._allreduce._all_reduce import AllReduceResult
from peergrad.averaging._allreduce._input import AllReduceInput, PreparedInput
from peergrad.averaging._allreduce._segments import StagingAreas
from peergrad.averaging._codecs._bound import working_dtype
from peergrad.averaging._codecs._buckets import BucketPlan
from peergrad.averaging._codecs._codec import mean_factors
from peergrad.averaging._tensors._device import Device, Fence
from peergrad.averaging._tensors._subnormals import keeping_subnormals
from peergrad.p2p import PeerId

# Decoding on a device takes about this many temporaries, of a piece each.
_DECODING_PIECES = 4


def apply(
    given: AllReduceInput,
    ours: PreparedInput,
    result: AllReduceResult,
    staging: StagingAreas,
    us: PeerId,
) -> None:
    """It reads and writes every value, so run it off the loop."""
    assert result.factors, "a round with no contributors has staged nothing"
    keeping_subnormals(lambda: _write(given, ours.plan, result, staging))
    if given.error_feedback is not None and us in result.factors:
        # Clipping shrinks the error with the values, or an outlier would linger in it.
        given.error_feedback.carry_errors(ours.errors, ours.weight * result.factors[us])


def _write(
    given: AllReduceInput, plan: BucketPlan, result: AllReduceResult, staging: StagingAreas
) -> None:
    tensors = [] if given.encoded else given.tensors
    buffers = [given.buffers[index] for index in result.changed]
    with given.fence.in_order():
        if tensors:
            _write_tensors(given, plan, result, staging)
        if buffers:
            staging.buffers.copy_to(buffers)
        Fence([*tensors, *buffers]).wait()  # The caller may go on to read them on any stream.


def _write_tensors(
    given: AllReduceInput, plan: BucketPlan, result: AllReduceResult, staging: StagingAreas
) -> None:
    staged = {index: given.tensors[index] for index in plan.staged(given.tensors)}
    in_place = {index: given.tensors[index] for index in result.payloads if index not in staged}
    # Only these two can fail, so they come before the first write.
    places = dict(zip(staged, staging.decoded.places_of(list(staged.values())), strict=True))
    _decode(plan, result, places)
    _require_room(given.tensors, result)
    staging.decoded.copy_to(list(staged.values()))
    with torch.inference_mode():  # It may write to any tensor, as in `copy_to`.
        _decode(plan, result, in_place)
    staging.plain.copy_to([given.tensors[index] for index in plan.plain])


def _require_room(tensors: Sequence[torch.Tensor], result: AllReduceResult) -> None:
    """Has torch raise now if a device lacks the memory that writing the tensors will take."""
    needs: dict[torch.device, int] = {}
    for index, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            size = 0 if tensor.is_contiguous() else tensor.nbytes
            if payloads := result.payloads.get(index):
                piece = min(tensor.numel(), Device.of(tensor.device).piece_values)
                size += sum(each.nbytes for each in payloads)
                size += _DECODING_PIECES * piece * working_dtype(tensor.dtype).itemsize
            needs[tensor.device] = max(needs.get(tensor.device, 0), size)
    for place, size in needs.items():
        torch.empty(size, dtype=torch.uint8, device=place)


def _decode(
    plan: BucketPlan,
    result: AllReduceResult,
    places: Mapping[int, torch.Tensor],
) -> None:
    """Decodes the means of those tensors that `places` has, by their indices."""
    senders = sorted(result.factors)
    sparse_factors = mean_factors(
        [result.headers[peer].weight for peer in senders],
        [result.factors[peer] for peer in senders],
    )
    for bucket in plan.buckets:
        factors = sparse_factors if bucket.is_sparse else [1.0]
        for index in filter(places.__contains__, bucket.sizes):
            bucket.bound.decode_sum(result.payloads[index], factors, out=places[index])
