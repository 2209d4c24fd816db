"""Names the values of weights where they live, whatever the device and however they are sharded.

Checkpoints store these digests, so neither they nor the fingerprints behind them can change.
"""

from collections.abc import Mapping
from typing import Any

import torch

from peergrad.optim._state._fingerprints import abridge, fingerprint_of_part, fingerprints
from peergrad.optim._state._shards import gather, is_sharded, local_part


def digests(weights: Mapping[str, torch.Tensor], known: Mapping[str, bytes]) -> dict[str, str]:
    """`known` has any fingerprints that have been taken already. For shards it is a collective."""
    missing = {n: each for n, each in weights.items() if not (n in known or is_sharded(each))}
    found = {**known, **fingerprints(missing)}
    return {
        name: abridge(_fingerprint_over_shards(each) if is_sharded(each) else found[name]).hex()
        for name, each in weights.items()
    }


def _fingerprint_over_shards(weight: Any) -> bytes:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, placements = weight.device_mesh, weight.placements
    splits = [each for each in placements if type(each) is not Replicate]
    # Only a shard of whole rows, which is FSDP2's default, is one run of the tensor's bytes.
    if list(map(type, splits)) != [Shard] or splits[0].dim or not weight.numel():
        return fingerprints({"": gather(weight)})[""]
    axis, rows = placements.index(splits[0]), len(weight)
    first_row = min(mesh.get_local_rank(axis) * -(-rows // mesh.size(axis)), rows)
    total = weight.numel() * weight.dtype.itemsize
    part = fingerprint_of_part(local_part(weight.detach()), first_row * total // rows, total)
    ours = torch.frombuffer(bytearray(part), dtype=torch.int64)
    parts: torch.Tensor = gather(DTensor.from_local(ours[None], mesh, placements))
    return parts.sum(0).numpy().tobytes()
