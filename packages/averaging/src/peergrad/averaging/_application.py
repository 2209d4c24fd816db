"""Writes a committed round into the caller's tensors, and into its error feedback."""

from peergrad.averaging._call import Call
from peergrad.averaging._codecs._codec import mean_factors
from peergrad.averaging._coding import Coding
from peergrad.averaging._contribution import Contribution
from peergrad.averaging._exchange import Exchanged
from peergrad.averaging._lane import StagingAreas
from peergrad.averaging._tensors import Staging
from peergrad.p2p import PeerId


def apply(
    call: Call, ours: Contribution, exchanged: Exchanged, staging: StagingAreas, us: PeerId
) -> None:
    """It reads and writes every value, so run it off the loop."""
    # Only decoding can fail, so all of it comes before the first write.
    _decode(call, ours.coding, exchanged, staging.decoded)
    staging.decoded.copy_to([call.tensors[index] for index in ours.coding.encoded])
    staging.tensors.copy_to([call.tensors[index] for index in ours.coding.plain])
    if exchanged.changed:
        staging.buffers.copy_to([call.buffers[index] for index in exchanged.changed])
    if call.error_feedback is not None and us in exchanged.factors:
        # Clipping shrinks the error with the values, or an outlier would linger in it.
        call.error_feedback._carry(ours.errors, ours.weight * exchanged.factors[us])


def _decode(call: Call, coding: Coding, exchanged: Exchanged, staging: Staging) -> None:
    senders = sorted(exchanged.factors)
    sparse_factors = mean_factors(
        [exchanged.headers[peer].weight for peer in senders],
        [exchanged.factors[peer] for peer in senders],
    )
    places = staging.places_of([call.tensors[index] for index in coding.encoded])
    for bundle in coding.bundles:
        factors = sparse_factors if bundle.is_sparse else [1.0]
        for index in bundle.sizes:
            device = call.tensors[index].device
            payloads = [payload.to(device) for payload in exchanged.payloads[index]]
            bundle.form.decode_sum(payloads, factors, out=next(places))
