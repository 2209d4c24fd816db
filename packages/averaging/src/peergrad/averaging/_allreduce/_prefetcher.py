"""One sender's chunks of our shard are read a little ahead, into reused memory."""

import asyncio

import torch

from peergrad.averaging._allreduce._bandwidth import initial_rate
from peergrad.averaging._allreduce._limits import AllReduceLimits
from peergrad.averaging._channel._chunk_stream import ChunkStream
from peergrad.averaging._tensors._memory import CACHE_LINE_BYTES, Chunk, Staging, bytes_of
from peergrad.utils import Clock


def count_prefetched(shard: list[Chunk], limits: AllReduceLimits) -> int:
    """Says how many chunks of a shard its owner reads ahead, and times."""
    wanted = len(shard) // limits.chunks_per_prefetched_chunk
    affordable = limits.max_prefetched_bytes // max((chunk.nbytes for chunk in shard), default=1)
    return max(min(wanted, affordable), limits.min_prefetched_chunks)


class ChunkPrefetcher:
    """Fills a ring of slots with one sender's chunks. Call `recycle` after each `next`."""

    def __init__(
        self, source: ChunkStream, shard: list[Chunk], limits: AllReduceLimits, *, senders: int
    ) -> None:
        self._source = source
        self._shard = shard
        largest = max((chunk.nbytes for chunk in shard), default=1)
        self._slot_bytes = -(-largest // CACHE_LINE_BYTES) * CACHE_LINE_BYTES  # It suits any dtype.
        self._slots = count_prefetched(shard, limits)
        total = sum(chunk.nbytes for chunk in shard)
        window = max(total // limits.windows_per_shard, limits.min_total_window_bytes // senders)
        source.stream.limit_window(window)
        source.stream.widen_window(total)
        self._free = asyncio.Semaphore(self._slots)
        self._filled: asyncio.Queue[torch.Tensor] = asyncio.Queue()
        self.rate = 0.0
        """It is that of the first chunks, which wait for no other sender, or 0 if it is unknown."""

    async def fill(self, staging: Staging, scratch_index: int, clock: Clock) -> None:
        """Reads the whole shard. Each prefetcher of a round needs a `scratch_index` of its own."""
        slots, size = self._slots, self._slot_bytes
        scratch = bytes_of(staging.scratch(scratch_index, slots * size))
        stream, first_chunks = self._source.stream, self._shard[:slots]
        started_at, received_before = clock(), stream.bytes_received
        for index, chunk in enumerate(self._shard):
            await self._free.acquire()
            slot = scratch[index % slots * size :][: chunk.nbytes]
            await self._source.receive(index, slot, may_wait=False)
            if index == len(first_chunks) - 1:
                timed_bytes = stream.bytes_received - received_before
                first_bytes = sum(each.nbytes for each in first_chunks)
                self.rate = initial_rate(first_bytes, timed_bytes, clock() - started_at)
            self._filled.put_nowait(torch.frombuffer(slot, dtype=chunk.dtype))
        await self._source.receive_end()

    async def next(self) -> torch.Tensor:
        return await self._filled.get()

    def recycle(self) -> None:
        self._free.release()
