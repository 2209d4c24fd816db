"""The exchange: reduce-scatter and all-gather, pipelined in chunks.

Each member opens a stream to each other. It sends its weight and then its values for the other's
share, and gets that share's mean back on the same stream. The owner of a chunk computes its mean
once, and everyone stages those very bytes. The inputs are only read.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from peergrad.averaging._arrivals import Arrival
from peergrad.averaging._chunk_stream import ChunkStream
from peergrad.averaging._group import Group
from peergrad.averaging._mean import WeightedMean
from peergrad.averaging._plan import plan_chunks
from peergrad.averaging._tensors import Chunk, Source, Staging, bytes_of, empty
from peergrad.averaging._wire_pb2 import Upload
from peergrad.p2p import PeerId, Stream
from peergrad.utils import DeadlineError, PeergradError, ProtocolError, deadline, serialize

# A member that owes us data and sends none for this long is at fault, whatever its heartbeats say.
STALL_SECONDS = 30
STILL_WAITING_SECONDS = STALL_SECONDS / 3
# While one chunk from a sender is being summed, its next can arrive.
BUFFERS_A_SENDER = 2


class ExchangeError(Exception):
    def __init__(self, reason: str, culprit: PeerId | None = None) -> None:
        super().__init__(reason)
        self.culprit = culprit


@dataclass(frozen=True, kw_only=True)
class Contribution:
    terms: bytes
    weight: float
    excuse: str = ""
    """Why the weight is zero, if that was not the caller's choice."""
    source: Source


@dataclass(frozen=True)
class Exchanged:
    headers: dict[PeerId, Upload]
    digest: bytes
    """Of the headers and all the staged bytes."""


class Exchange:
    """One member's part in one round."""

    def __init__(
        self,
        group: Group,
        us: PeerId,
        contribution: Contribution,
        staging: Staging,
        *,
        open_stream: Callable[[PeerId], Awaitable[Stream]],
        wait_for_stream: Callable[[PeerId], Awaitable[Arrival]],
    ) -> None:
        self._members = group.members
        self._us = us
        self._others = [member for member in group.members if member != us]
        self._source = contribution.source
        self._staging = staging
        self._open_stream = open_stream
        self._wait_for_stream = wait_for_stream
        self._plan = plan_chunks(group, staging.counts)
        shares = [(bytes(member), float(group.shares[member])) for member in group.members]
        self._headers = {
            us: Upload(
                round_id=group.id,
                plan=xxhash.xxh3_128_digest(contribution.terms + serialize(shares)),
                weight=contribution.weight,
                excuse=contribution.excuse,
            )
        }
        self._digests = {member: xxhash.xxh3_128() for member in group.members}
        self._inbound: dict[PeerId, ChunkStream] = {}
        self._outbound: dict[PeerId, ChunkStream] = {}
        self._all_admitted = asyncio.Event()
        self._chunks_reduced = 0
        self._reduced_more = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self._streams = ExitStack()

    async def run(self) -> Exchanged:
        """Fills the staging area, unless all weights are zero, or raises `ExchangeError`."""
        try:
            with self._streams:
                async with asyncio.TaskGroup() as supervision:
                    watching = supervision.create_task(self._watch_for_stalls())
                    async with self._tasks:
                        await self._direct()
                    watching.cancel()
        except* ExchangeError as errors:
            raise _most_telling(errors) from None
        digest = xxhash.xxh3_128()
        for member in self._members:
            header = self._headers[member]
            digest.update(serialize((header.weight, header.excuse, self._digests[member].digest())))
        return Exchanged(
            {member: self._headers[member] for member in self._members}, digest.digest()
        )

    async def _direct(self) -> None:
        for member in self._others:
            self._spawn(member, self._upload(member))
        for member in self._others:
            async with _blaming(member), deadline(STALL_SECONDS, "it did not begin to send"):
                self._admit(member, await self._wait_for_stream(member))
        self._all_admitted.set()
        if contributors := self._contributors():
            for member in self._others:
                self._spawn(member, self._return_means(self._inbound[member]))
            await self._reduce(contributors)

    def _admit(self, member: PeerId, arrival: Arrival) -> None:
        header = arrival.header
        if header.plan != self._headers[self._us].plan:
            raise ProtocolError("its tensors or its view of the group differ from ours")
        if not 0 <= header.weight < math.inf:
            raise ProtocolError(f"its weight is {header.weight}")
        self._headers[member] = header
        self._inbound[member] = ChunkStream(arrival.stream)

    def _contributors(self) -> list[PeerId]:
        return [member for member in self._members if self._headers[member].weight > 0]

    async def _upload(self, reducer: PeerId) -> None:
        stream = self._streams.enter_context(await self._open_stream(reducer))
        channel = self._outbound[reducer] = ChunkStream(stream)
        await stream.write_message(self._headers[self._us].SerializeToString())
        self._spawn(reducer, self._download(reducer, channel))
        if self._headers[self._us].weight > 0:
            for index, chunk in enumerate(self._plan[reducer]):
                await channel.send(index, bytes_of(self._source.read(chunk)))
        stream.close_write()

    async def _download(self, reducer: PeerId, channel: ChunkStream) -> None:
        await self._all_admitted.wait()
        if self._contributors():
            for index, chunk in enumerate(self._plan[reducer]):
                staged = bytes_of(self._staging.view(chunk))
                await channel.receive(index, staged, may_wait=True)
                self._digests[reducer].update(staged)
            await channel.receive_end()

    async def _reduce(self, contributors: list[PeerId]) -> None:
        mean = WeightedMean([self._headers[member].weight for member in contributors])
        share = self._plan[self._us]
        feeds = {member: _Feed(share) for member in contributors if member != self._us}
        for member, feed in feeds.items():
            self._spawn(member, feed.fill_from(self._inbound[member]))
        for chunk in share:
            parts = [
                await feeds[member].next() if member in feeds else self._source.read(chunk)
                for member in contributors
            ]
            staged = self._staging.view(chunk)
            if (bad := mean.compute(parts, staged)) is not None:
                raise ExchangeError(f"{contributors[bad]} sent NaN or infinity", contributors[bad])
            for feed in feeds.values():
                feed.recycle()
            self._digests[self._us].update(bytes_of(staged))
            self._chunks_reduced += 1
            self._reduced_more.set()
            await asyncio.sleep(0)  # With no other sender, nothing else would yield to the loop.

    async def _return_means(self, channel: ChunkStream) -> None:
        for index, chunk in enumerate(self._plan[self._us]):
            while self._chunks_reduced <= index:
                self._reduced_more.clear()
                try:
                    async with asyncio.timeout(STILL_WAITING_SECONDS):
                        await self._reduced_more.wait()
                except TimeoutError:
                    await channel.send_still_waiting()
            await channel.send(index, bytes_of(self._staging.view(chunk)))
        channel.stream.close_write()

    async def _watch_for_stalls(self) -> None:
        # It counts ticks, not seconds, so that a stall of our own loop is blamed on nobody.
        while True:
            await asyncio.sleep(1)
            # Means are late whenever an upload to their reducer is, so they get longer.
            for channels, limit in (self._inbound, 1), (self._outbound, 2):
                for member, channel in channels.items():
                    if channel.count_silent_tick() >= limit * STALL_SECONDS:
                        seconds = limit * STALL_SECONDS
                        raise ExchangeError(f"{member} sent no data for {seconds} s", member)

    def _spawn(self, member: PeerId, coroutine: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            async with _blaming(member):
                await coroutine

        # Closing covers a task that is cancelled before it starts.
        self._tasks.create_task(run()).add_done_callback(lambda _: coroutine.close())


class _Feed:
    """One sender's chunks of our share, read a little ahead into reused memory."""

    def __init__(self, share: list[Chunk]) -> None:
        self._share = share
        self._free = asyncio.Semaphore(BUFFERS_A_SENDER)
        self._filled: asyncio.Queue[torch.Tensor] = asyncio.Queue()

    async def fill_from(self, channel: ChunkStream) -> None:
        size = max((chunk.nbytes for chunk in self._share), default=0)
        buffers = [empty(size, torch.uint8) for _ in range(BUFFERS_A_SENDER)]
        for index, chunk in enumerate(self._share):
            await self._free.acquire()
            buffer = buffers[index % BUFFERS_A_SENDER][: chunk.nbytes]
            await channel.receive(index, bytes_of(buffer), may_wait=False)
            self._filled.put_nowait(buffer.view(chunk.dtype))
        await channel.receive_end()

    async def next(self) -> torch.Tensor:
        return await self._filled.get()

    def recycle(self) -> None:
        self._free.release()


@asynccontextmanager
async def _blaming(member: PeerId) -> AsyncIterator[None]:
    try:
        yield
    except (ProtocolError, DeadlineError) as error:
        raise ExchangeError(f"{member} broke the exchange: {error}", member) from None
    except PeergradError as error:
        # A reset says nothing about who began it, and a dead peer drops out by itself.
        raise ExchangeError(str(error)) from None


def _most_telling(errors: BaseException) -> ExchangeError:
    if isinstance(errors, BaseExceptionGroup):
        return max(map(_most_telling, errors.exceptions), key=lambda each: each.culprit is not None)
    assert isinstance(errors, ExchangeError)
    return errors
