"""Who reduces which chunks. Every member works out the same plan from the group."""

import itertools
from collections.abc import Mapping
from fractions import Fraction

import torch

from peergrad.averaging._group import Group
from peergrad.averaging._tensors import Chunk
from peergrad.p2p import PeerId

# Just under sixteen full Noise messages. Larger chunks fall out of the cache between their
# arrival and their sum; smaller ones cost more Python for each byte.
MAX_CHUNK_BYTES = 2**20 - 2**11
MIN_CHUNK_BYTES = 2**18 - 2**11
# Several chunks to a share let sending, summing and returning overlap, and keep scratch small.
CHUNKS_A_SHARE = 8
# Shares and chunks start at multiples of this many elements.
ALIGNMENT = 256


def plan_chunks(group: Group, counts: Mapping[torch.dtype, int]) -> dict[PeerId, list[Chunk]]:
    total_bytes = sum(count * dtype.itemsize for dtype, count in counts.items())
    chunk_bytes = total_bytes // (CHUNKS_A_SHARE * len(group.members))
    chunk_bytes = min(max(chunk_bytes, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)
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
    records = max(MAX_CHUNK_BYTES // max(record_bytes, block_size * torch.float32.itemsize), 1)
    return _cut(group, torch.uint8, nbytes, record_bytes, records * record_bytes)


def _cut(
    group: Group, dtype: torch.dtype, count: int, alignment: int, step: int
) -> dict[PeerId, list[Chunk]]:
    # Exact arithmetic, so that the last share ends at the last element.
    ends = list(itertools.accumulate(Fraction(group.shares[member]) for member in group.members))
    blocks = -(-count // alignment)
    cuts = [0, *(min(round(blocks * end / ends[-1]) * alignment, count) for end in ends)]
    return {
        member: [Chunk(dtype, at, min(at + step, stop)) for at in range(start, stop, step)]
        for member, (start, stop) in zip(group.members, itertools.pairwise(cuts), strict=True)
    }
