"""Who reduces which chunks. Every member works out the same plan from the group."""

import itertools
from collections.abc import Mapping

import torch

from peergrad.averaging._group._group import Group
from peergrad.averaging._tensors._tensors import Chunk
from peergrad.p2p import PeerId

# Just under 32 full Noise messages. Smaller chunks cost more Python for each byte, and larger ones
# gain little for their memory. docs/internals/benchmarks.md has the sweep.
MAX_CHUNK_BYTES = 2**21 - 2**12
MIN_CHUNK_BYTES = 2**18 - 2**11
# Several chunks to a share let sending, summing and returning overlap, and keep scratch small.
CHUNKS_A_SHARE = 12
# A member that reduces little or nothing has nothing to receive until the first chunk of each share
# has gone up, so its round is longer by that much. It is there because its link is the slowest.
FINE_CHUNKS_A_SHARE = 64
MIN_FINE_CHUNK_BYTES = 2**16 - 2**10
# Shares and chunks start at multiples of this many elements.
ALIGNMENT = 256


def plan_chunks(group: Group, counts: Mapping[torch.dtype, int]) -> dict[PeerId, list[Chunk]]:
    chunk_bytes = _chunk_bytes(group, sum(n * dtype.itemsize for dtype, n in counts.items()))
    plan: dict[PeerId, list[Chunk]] = {member: [] for member in group.members}
    for dtype, count in counts.items():
        step = chunk_bytes // dtype.itemsize // ALIGNMENT * ALIGNMENT
        for member, chunks in _cut(group, dtype, count, ALIGNMENT, step).items():
            plan[member] += chunks
    return plan


def plan_records(
    group: Group, nbytes: int, record_bytes: int, block_size: int
) -> dict[PeerId, list[Chunk]]:
    """Chunks of a codec's payload. They must fit in the cache both as they are and decoded."""
    in_cache = MAX_CHUNK_BYTES // (block_size * torch.float32.itemsize)
    records = max(min(in_cache, _chunk_bytes(group, nbytes) // record_bytes), 1)
    return _cut(group, torch.uint8, nbytes, record_bytes, records * record_bytes)


def _chunk_bytes(group: Group, total_bytes: int) -> int:
    shares = group.shares.values()
    is_even = 2 * min(shares) >= max(shares)
    chunks = (CHUNKS_A_SHARE if is_even else FINE_CHUNKS_A_SHARE) * sum(map(bool, shares))
    least = MIN_CHUNK_BYTES if is_even else MIN_FINE_CHUNK_BYTES
    return min(max(total_bytes // chunks, least), MAX_CHUNK_BYTES)


def _cut(
    group: Group, dtype: torch.dtype, count: int, alignment: int, step: int
) -> dict[PeerId, list[Chunk]]:
    ends = list(itertools.accumulate(group.shares[member] for member in group.members))
    blocks = -(-count // alignment)
    # Divided first, so that the last share ends at exactly the last block.
    cuts = [0, *(min(round(end / ends[-1] * blocks) * alignment, count) for end in ends)]
    return {
        member: [Chunk(dtype, at, min(at + step, stop)) for at in range(start, stop, step)]
        for member, (start, stop) in zip(group.members, itertools.pairwise(cuts), strict=True)
    }
