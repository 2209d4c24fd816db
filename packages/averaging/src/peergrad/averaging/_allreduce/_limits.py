"""The all-reduce takes its sizes and timeouts as one object."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ChunkSizes:
    """Says how shards are cut into chunks. All the members of a group must have the same."""

    max_bytes: int = 2**21 - 2**12
    """It is just under 32 full Noise messages. Smaller chunks cost more Python for each byte, and
    larger ones gain little for their memory. docs/internals/benchmarks.md has the sweep."""
    min_bytes: int = 2**18 - 2**11
    many_owners: int = 8
    max_half_shard_bytes: int = 2**20
    """Among many owners, a small shard has only two chunks, since their streams overlap anyway."""
    per_shard: int = 12
    """Several chunks let sending, summing and returning overlap, and keep scratch memory small."""
    per_uneven_shard: int = 64
    """A member that reduces little has nothing to receive until the first chunk of each shard has
    gone up. Its link is the slowest, so the whole round is longer by that much."""
    min_uneven_bytes: int = 2**16 - 2**10


@dataclass(frozen=True, kw_only=True)
class AllReduceLimits:
    """These bound a round's memory, and how long it waits for a member that is alive."""

    chunk_sizes: ChunkSizes = field(default_factory=ChunkSizes)

    stall_seconds: float = 30
    """A member that owes a header or values, and sends none for this long, is blamed."""
    blame_margin_seconds: float = 5
    """A member that may itself be waiting gets this much longer, so that the cause is blamed."""
    early_stream_seconds: float = 30
    """A stream is held this long for a round that we have not been invited to."""
    max_held_headers: int = 4
    """It is for each peer, which may go on to other rounds while it is in doubt about one."""

    max_whole_members: int = 8
    max_whole_bytes: int = 2**15
    """Tensors travel whole if a member sends no more in all. That takes 26 ms at 10 Mbit/s."""

    min_prefetched_chunks: int = 2
    """While one chunk is being summed, the next can arrive."""
    chunks_per_prefetched_chunk: int = 5
    """What is read ahead is also what measures the bandwidth, so a long shard gets more."""
    max_prefetched_bytes: int = 2**21
    """It is for each sender, and gives way to `min_prefetched_chunks`."""
    windows_per_shard: int = 6
    """A sender that is ahead of the others fills its window, so that bounds a round's memory. This
    leaves a shard a few round trips at the least, which a window needs to grow anyway."""
    min_total_window_bytes: int = 12 * 2**20
    """All the senders' windows together may grow to this, however small the shard."""
