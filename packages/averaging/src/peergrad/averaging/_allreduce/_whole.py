"""In a small group, small tensors travel whole in the headers, and each member sums them itself.

That saves the trip back from a shard's owner. The sum uses only exactly rounded operations, so
unlike processors still get the same bytes.

Such a header depends on nothing about its group. So a member sends it to its last group's members
as soon as it begins to search for the next, and it has arrived by the time that group has formed.
"""

from collections.abc import Mapping
from functools import partial

import torch
import xxhash

from peergrad.averaging._allreduce._input import PreparedInput
from peergrad.averaging._allreduce._limits import AllReduceLimits
from peergrad.averaging._allreduce._wire_pb2 import UploadHeader
from peergrad.averaging._errors import AllReduceError
from peergrad.averaging._tensors._memory import Chunk, Staging, bytes_of
from peergrad.averaging._tensors._reductions import WeightedMean
from peergrad.averaging._tensors._subnormals import keeping_subnormals
from peergrad.p2p import PeerId
from peergrad.utils import Offload


def travels_whole(
    ours: PreparedInput, staging: Staging, members: int, limits: AllReduceLimits
) -> bool:
    """Members with the same schema and the same group get the same answer."""
    if ours.buffers or ours.plan.buckets or not 1 < members <= limits.max_whole_members:
        return False
    return (members - 1) * sum(each.nbytes for each in _vectors(staging)) <= limits.max_whole_bytes


async def read_whole(ours: PreparedInput, staging: Staging, offload: Offload) -> list[bytes]:
    """Returns our values of each dtype, or nothing if we do not contribute."""
    vectors = _vectors(staging) if ours.weight else []
    return [bytes(await ours.plain.read(each, offload)) for each in vectors]


def reduce_whole(
    headers: Mapping[PeerId, UploadHeader], factors: Mapping[PeerId, float], staging: Staging
) -> bytes:
    """Stages the mean of the contributors in `factors`, and returns its digest."""
    contributors, vectors = list(factors), _vectors(staging)
    for peer in contributors:
        if list(map(len, headers[peer].values)) != [each.nbytes for each in vectors]:
            raise AllReduceError(f"{peer} sent too many values, or too few", peer)
    weights = [headers[peer].weight for peer in contributors]
    mean, digest = WeightedMean(weights, list(factors.values()), is_exact=True), xxhash.xxh3_128()
    for index, vector in enumerate(vectors):
        values = (bytearray(headers[peer].values[index]) for peer in contributors)
        parts = [torch.frombuffer(each, dtype=vector.dtype) for each in values]
        staged = staging.view(vector)
        if (bad := keeping_subnormals(partial(mean.compute, parts, staged))) is not None:
            raise AllReduceError(f"{contributors[bad]} sent NaN or infinity", contributors[bad])
        digest.update(bytes_of(staged))
    return digest.digest()


def _vectors(staging: Staging) -> list[Chunk]:
    return [Chunk(dtype, 0, count) for dtype, count in staging.counts.items()]
