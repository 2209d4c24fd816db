"""The owner of a shard computes each chunk's mean once, and sends those bytes to everyone."""

import asyncio
from collections.abc import Mapping
from functools import partial

import torch
import xxhash

from peergrad.averaging._allreduce._prefetcher import ChunkPrefetcher
from peergrad.averaging._allreduce._segments import ReducedSegment, SegmentLayout
from peergrad.averaging._allreduce._workers import compute
from peergrad.averaging._channel._chunk_stream import ChunkStream
from peergrad.averaging._errors import AllReduceError
from peergrad.averaging._tensors._memory import Chunk, bytes_of
from peergrad.averaging._tensors._reductions import WeightedMean
from peergrad.p2p import PeerId
from peergrad.utils import ChangeNotifier, Offload, wait_at_most


class ShardReducer:
    """Does our end of the reduce-scatter in `reduce`, and of the all-gather in `send_results`."""

    def __init__(
        self,
        us: PeerId,
        layout: SegmentLayout,
        prefetchers: Mapping[PeerId, ChunkPrefetcher],
        offload: Offload,
    ) -> None:
        """There is a prefetcher for each contributor but us."""
        self._us = us
        self._offload = offload
        self._layout = layout
        self._prefetchers = prefetchers
        self._result_count = len(layout.results_of(us))
        self._results: list[memoryview] = []
        self._progress = ChangeNotifier()
        self._digest = xxhash.xxh3_128()

    async def reduce(
        self, weights: Mapping[PeerId, float], factors: Mapping[PeerId, float]
    ) -> bytes:
        """Stages all our results, and returns their digest. It sums in the order of `weights`."""
        contributors, prefetchers = list(weights), self._prefetchers
        assert contributors == list(factors)
        assert prefetchers.keys() == weights.keys() - {self._us}
        clipped_mean = WeightedMean(list(weights.values()), list(factors.values()))
        plain_mean = WeightedMean(list(weights.values()))
        for gathered, chunk in self._layout.gathered_from(self._us):
            data = bytes_of(gathered.staged(self._us, chunk))
            self._add_result(data)
            await compute(partial(self._digest.update, data), chunk.nbytes, self._offload)
        for segment, chunk in self._layout.shard_of(self._us):
            parts = [await self._part_of(peer, segment, chunk) for peer in contributors]
            staged = segment.staged(self._us, chunk)
            mean = clipped_mean if segment.is_clipped else plain_mean
            work = partial(self._reduce_chunk, segment, parts, mean, staged)
            if (bad := await compute(work, len(parts) * chunk.nbytes, self._offload)) is not None:
                raise AllReduceError(f"{contributors[bad]} sent NaN or infinity", contributors[bad])
            for prefetcher in prefetchers.values():
                prefetcher.recycle()
            self._add_result(bytes_of(staged))
            await asyncio.sleep(0)  # With no other sender, nothing else would yield to the loop.
        assert len(self._results) == self._result_count
        return self._digest.digest()

    async def send_results(self, target: ChunkStream, *, keepalive_seconds: float) -> None:
        """Sends one member each result as soon as it is there, and then the rate of its upload."""
        for index in range(self._result_count):
            while len(self._results) <= index:
                if not await wait_at_most(keepalive_seconds, self._progress.wait()):
                    await target.send_still_waiting()
            await target.send(index, self._results[index])
        prefetcher = self._prefetchers.get(target.stream.peer_id)
        await target.send_rate(prefetcher.rate if prefetcher else 0)
        target.stream.close_write()

    async def _part_of(self, peer: PeerId, segment: ReducedSegment, chunk: Chunk) -> torch.Tensor:
        if peer != self._us:
            return await self._prefetchers[peer].next()
        return torch.frombuffer(await segment.ours.read(chunk, self._offload), dtype=chunk.dtype)

    def _reduce_chunk(
        self,
        segment: ReducedSegment,
        parts: list[torch.Tensor],
        mean: WeightedMean,
        staged: torch.Tensor,
    ) -> int | None:
        bad = segment.reduce(parts, mean, staged)
        self._digest.update(bytes_of(staged))
        return bad

    def _add_result(self, data: memoryview) -> None:
        self._results.append(data)
        self._progress.notify()
