"""Writes a committed round into the caller's tensors, and into its error feedback."""

from collections.abc import Mapping

import torch

from peergrad.averaging._call import Call
from peergrad.averaging._codecs._codec import decode_sum, normalized
from peergrad.averaging._contribution import Contribution
from peergrad.averaging._exchange import Exchanged
from peergrad.averaging._lane import StagingAreas
from peergrad.p2p import PeerId


def apply(
    call: Call, ours: Contribution, exchanged: Exchanged, staging: StagingAreas, us: PeerId
) -> None:
    """It reads and writes every value, so run it off the loop."""
    if us in exchanged.factors:
        _note_errors(call, ours)
    staging.tensors.copy_to([call.tensors[index] for index in ours.plain])
    shares = _shares(exchanged)
    for bundle in ours.bundles:
        factors = [shares[peer] for peer in sorted(shares)] if bundle.codec.is_sparse else [1.0]
        for index in bundle.sizes:
            tensor = call.tensors[index]
            payloads = [payload.to(tensor.device) for payload in exchanged.payloads[index]]
            mean = decode_sum(bundle.codec, payloads, factors, tensor.shape, tensor.dtype)
            with torch.inference_mode():
                tensor.copy_(mean)
    if exchanged.changed:
        staging.buffers.copy_to([call.buffers[index] for index in exchanged.changed])


def _note_errors(call: Call, ours: Contribution) -> None:
    if (feedback := call.error_feedback) is None:
        return
    for bundle in ours.bundles:
        for index, payload in bundle.payloads.items():
            tensor = call.tensors[index]
            sent = bundle.codec.decode(payload.to(tensor.device), tensor.shape, bundle.dtype)
            feedback._note(index, tensor, sent, ours.weight)
    feedback._finish(ours.weight)


def _shares(exchanged: Exchanged) -> Mapping[PeerId, float]:
    """With no clipping, they are bit for bit those of `Codec.decode_mean`."""
    weights = {peer: exchanged.headers[peer].weight for peer in exchanged.factors}
    shares = normalized(list(weights.values()))
    return {
        peer: share * exchanged.factors[peer] for peer, share in zip(weights, shares, strict=True)
    }
