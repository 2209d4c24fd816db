"""One sender's chunks of our share, read a little ahead into reused memory."""

import asyncio

import torch

from peergrad.averaging._allreduce._bandwidth import opening_rate
from peergrad.averaging._allreduce._chunk_stream import ChunkStream
from peergrad.averaging._tensors._tensors import Chunk, Staging, bytes_of
from peergrad.utils import Clock

# While one chunk is being summed, the next can arrive.
MIN_BUFFERS = 2
# What is read ahead is also what measures the bandwidth, so small chunks get more buffers.
CHUNKS_A_BUFFER = 5
MAX_AHEAD_BYTES = 2**21
# A sender that is ahead of the others fills its window, so that bounds a round's memory. This
# leaves a share a few round trips at the least, which a window needs to grow anyway.
WINDOWS_A_SHARE = 6
# What all the senders' windows together may grow to, however small the share.
MIN_WINDOWS_BYTES = 12 * 2**20


class Feed:
    def __init__(
        self, channel: ChunkStream, share: list[Chunk], clock: Clock, *, senders: int
    ) -> None:
        self._channel = channel
        self._share = share
        self._clock = clock
        self._chunk_bytes = max((chunk.nbytes for chunk in share), default=1)
        affordable = MAX_AHEAD_BYTES // self._chunk_bytes
        self._buffer_count = max(min(len(share) // CHUNKS_A_BUFFER, affordable), MIN_BUFFERS)
        window = sum(chunk.nbytes for chunk in share) // WINDOWS_A_SHARE
        channel.stream.limit_window(max(window, MIN_WINDOWS_BYTES // senders))
        self._free = asyncio.Semaphore(self._buffer_count)
        self._filled: asyncio.Queue[torch.Tensor] = asyncio.Queue()
        self.rate = 0.0
        """Of the first chunks, which wait for no other sender; 0 if they were too few to tell."""

    async def fill(self, staging: Staging, slot: int) -> None:
        """Each of a round's feeds needs a `slot` of its own."""
        count, size = self._buffer_count, -(-self._chunk_bytes // 64) * 64  # Aligned for any dtype.
        scratch = bytes_of(staging.scratch(slot, count * size))
        stream, opening = self._channel.stream, self._share[:count]
        started_at, received_before = self._clock(), stream.bytes_received
        for index, chunk in enumerate(self._share):
            await self._free.acquire()
            buffer = scratch[index % count * size :][: chunk.nbytes]
            await self._channel.receive(index, buffer, may_wait=False)
            if index == len(opening) - 1:
                timed = stream.bytes_received - received_before
                opening_bytes = sum(each.nbytes for each in opening)
                self.rate = opening_rate(opening_bytes, timed, self._clock() - started_at)
            self._filled.put_nowait(torch.frombuffer(buffer, dtype=chunk.dtype))
        await self._channel.receive_end()

    async def next(self) -> torch.Tensor:
        return await self._filled.get()

    def recycle(self) -> None:
        self._free.release()
