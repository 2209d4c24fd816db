"""Writes a committed round into the caller's tensors, and into its error feedback."""

from collections.abc import Mapping
from functools import partial

import torch

from peergrad.averaging._allreduce._all_reduce import Exchanged
from peergrad.averaging._allreduce._contribution import Contribution
from peergrad.averaging._allreduce._lane import StagingAreas
from peergrad.averaging._averager._call import Call
from peergrad.averaging._codecs._buckets import Coding
from peergrad.averaging._codecs._codec import mean_factors
from peergrad.averaging._tensors._subnormals import keeping_subnormals
from peergrad.p2p import PeerId


def apply(
    call: Call, ours: Contribution, exchanged: Exchanged, staging: StagingAreas, us: PeerId
) -> None:
    """It reads and writes every value, so run it off the loop."""
    keeping_subnormals(partial(_apply, call, ours, exchanged, staging, us))


def _apply(
    call: Call, ours: Contribution, exchanged: Exchanged, staging: StagingAreas, us: PeerId
) -> None:
    coding = ours.coding
    staged = [call.tensors[index] for index in coding.staged]
    places = dict(zip(coding.staged, staging.decoded.places_of(staged), strict=True))
    # Only this can fail, so it comes before the first write.
    _decode(call, coding, exchanged, places)
    staging.decoded.copy_to(staged)
    with torch.inference_mode():  # As in `copy_to`.
        _decode(
            call,
            coding,
            exchanged,
            {i: call.tensors[i] for i in exchanged.payloads if i not in places},
        )
    staging.tensors.copy_to([call.tensors[index] for index in coding.plain])
    if exchanged.changed:
        staging.buffers.copy_to([call.buffers[index] for index in exchanged.changed])
    if call.error_feedback is not None and us in exchanged.factors:
        # Clipping shrinks the error with the values, or an outlier would linger in it.
        call.error_feedback._carry(ours.errors, ours.weight * exchanged.factors[us])


def _decode(
    call: Call, coding: Coding, exchanged: Exchanged, places: Mapping[int, torch.Tensor]
) -> None:
    """Decodes the means of those tensors that `places` has, by their indices."""
    senders = sorted(exchanged.factors)
    sparse_factors = mean_factors(
        [exchanged.headers[peer].weight for peer in senders],
        [exchanged.factors[peer] for peer in senders],
    )
    for bundle in coding.bundles:
        factors = sparse_factors if bundle.is_sparse else [1.0]
        for index in filter(places.__contains__, bundle.sizes):
            device = call.tensors[index].device
            payloads = [payload.to(device) for payload in exchanged.payloads[index]]
            bundle.form.decode_sum(payloads, factors, out=places[index])
