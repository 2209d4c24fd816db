"""Every member works out from the group who reduces which chunks, and all get the same plan."""

import itertools
from collections.abc import Mapping

import torch
import xxhash

from peergrad.averaging._allreduce._limits import ChunkSizes
from peergrad.averaging._codecs._buckets import Bucket
from peergrad.averaging._group._group import Group
from peergrad.averaging._tensors._memory import Chunk
from peergrad.p2p import PeerId
from peergrad.utils import serialize

# Shards and chunks start at multiples of this many elements.
ALIGNMENT = 256
# A shard may be a block longer than its share, and a chunk a block shorter than its size.
_ROUNDING_BYTES = 2 * ALIGNMENT * torch.float64.itemsize


class ChunkPlanner:
    """Cuts vectors into one shard for each member of a group, and shards into chunks."""

    def __init__(self, group: Group, sizes: ChunkSizes) -> None:
        self._group = group
        self._sizes = sizes

    def digest(self) -> bytes:
        """Members with equal digests make equal plans for equal tensors."""
        shares = [(bytes(member), self._group.shares[member]) for member in self._group.members]
        return xxhash.xxh3_128_digest(serialize([shares, vars(self._sizes)]))

    def shard_elements(self, counts: Mapping[torch.dtype, int]) -> dict[PeerId, list[Chunk]]:
        """Returns each member's chunks of vectors that have `counts` elements."""
        chunk_bytes = self._chunk_bytes(sum(n * dtype.itemsize for dtype, n in counts.items()))
        shards: dict[PeerId, list[Chunk]] = {member: [] for member in self._group.members}
        for dtype, count in counts.items():
            step = chunk_bytes // dtype.itemsize // ALIGNMENT * ALIGNMENT
            for member, chunks in self._shard(dtype, count, ALIGNMENT, step).items():
                shards[member] += chunks
        return shards

    def shard_records(self, bucket: Bucket) -> dict[PeerId, list[Chunk]]:
        """Returns each member's chunks of a dense bucket. They fit in the cache even decoded."""
        nbytes, record_bytes = bucket.nbytes, bucket.bound.record_bytes
        in_cache = self._sizes.max_bytes // (bucket.bound.block_size * torch.float32.itemsize)
        records = max(min(in_cache, self._chunk_bytes(nbytes) // record_bytes), 1)
        return self._shard(torch.uint8, nbytes, record_bytes, records * record_bytes)

    def cut_records(self, bucket: Bucket) -> list[Chunk]:
        """Returns the chunks of a sparse bucket, which has no shards."""
        record_bytes = bucket.bound.record_bytes
        step = max(self._sizes.max_bytes // record_bytes, 1) * record_bytes
        return _cut(torch.uint8, 0, bucket.nbytes, step)

    def _chunk_bytes(self, total_bytes: int) -> int:
        shares, sizes = self._group.shares.values(), self._sizes
        is_even = 2 * min(shares) >= max(shares)
        owners = sum(map(bool, shares))
        chunks = (sizes.per_shard if is_even else sizes.per_uneven_shard) * owners
        least = sizes.min_bytes if is_even else sizes.min_uneven_bytes
        if is_even and owners >= sizes.many_owners:
            half = total_bytes // owners // 2 + _ROUNDING_BYTES
            least = max(least, half) if half <= sizes.max_half_shard_bytes else least
        return min(max(total_bytes // chunks, least), sizes.max_bytes)

    def _shard(
        self, dtype: torch.dtype, count: int, alignment: int, step: int
    ) -> dict[PeerId, list[Chunk]]:
        members = self._group.members
        ends = list(itertools.accumulate(self._group.shares[member] for member in members))
        blocks = -(-count // alignment)
        # It divides first, so that the last shard ends at exactly the last block.
        cuts = [0, *(min(round(end / ends[-1] * blocks) * alignment, count) for end in ends)]
        assert cuts[-1] == count, "the shards must cover every element"
        return {
            member: _cut(dtype, start, stop, step)
            for member, (start, stop) in zip(members, itertools.pairwise(cuts), strict=True)
        }


def _cut(dtype: torch.dtype, start: int, stop: int, step: int) -> list[Chunk]:
    return [Chunk(dtype, at, min(at + step, stop)) for at in range(start, stop, step)]
