"""A committed round is written into the caller's tensors, and into its error feedback."""

from collections.abc import Mapping

import torch

from peergrad.averaging._allreduce._all_reduce import AllReduceResult
from peergrad.averaging._allreduce._input import AllReduceInput, PreparedInput
from peergrad.averaging._allreduce._segments import StagingAreas
from peergrad.averaging._codecs._buckets import BucketPlan
from peergrad.averaging._codecs._codec import mean_factors
from peergrad.averaging._tensors._subnormals import keeping_subnormals
from peergrad.p2p import PeerId


def apply(
    given: AllReduceInput,
    ours: PreparedInput,
    result: AllReduceResult,
    staging: StagingAreas,
    us: PeerId,
) -> None:
    """It reads and writes every value, so run it off the loop."""
    assert result.factors, "a round with no contributors has staged nothing"
    keeping_subnormals(lambda: _write_tensors(given, ours.plan, result, staging))
    if given.error_feedback is not None and us in result.factors:
        # Clipping shrinks the error with the values, or an outlier would linger in it.
        given.error_feedback.carry_errors(ours.errors, ours.weight * result.factors[us])


def _write_tensors(
    given: AllReduceInput, plan: BucketPlan, result: AllReduceResult, staging: StagingAreas
) -> None:
    staged = [given.tensors[index] for index in plan.staged]
    places = dict(zip(plan.staged, staging.decoded.places_of(staged), strict=True))
    # Only this can fail, so it comes before the first write.
    _decode(given, plan, result, places)
    staging.decoded.copy_to(staged)
    in_place = {index: given.tensors[index] for index in result.payloads if index not in places}
    with torch.inference_mode():  # It may write to any tensor, as in `copy_to`.
        _decode(given, plan, result, in_place)
    staging.plain.copy_to([given.tensors[index] for index in plan.plain])
    if result.changed:
        staging.buffers.copy_to([given.buffers[index] for index in result.changed])


def _decode(
    given: AllReduceInput,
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
            device = given.tensors[index].device
            payloads = [payload.to(device) for payload in result.payloads[index]]
            bucket.bound.decode_sum(payloads, factors, out=places[index])
