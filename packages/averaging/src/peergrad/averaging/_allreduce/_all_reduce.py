"""The exchange: reduce-scatter and all-gather, pipelined in chunks.

Each member opens a stream to each other. It sends its weight and then its values for the other's
share, and gets that share's mean back on the same stream. The owner of a chunk computes its mean
once, and everyone stages those very bytes. The inputs are only read.

The chunks of buffers follow the tensors' on the same streams, once the opening has settled which
buffers travel. A sparse payload has no owner: it goes to everyone, ahead of the means.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from peergrad.averaging._allreduce._arrivals import Arrival
from peergrad.averaging._allreduce._chunk_stream import ChunkStream
from peergrad.averaging._allreduce._contribution import Contribution, check_changed_by_others
from peergrad.averaging._allreduce._headers import Opening
from peergrad.averaging._allreduce._lane import (
    EncodedLane,
    GatheredLane,
    Lane,
    PlainLane,
    ReducedLane,
    StagingAreas,
)
from peergrad.averaging._allreduce._prefetcher import Feed
from peergrad.averaging._allreduce._stalls import KNOCK_ON_SECONDS, STALL_SECONDS, watch_for_stalls
from peergrad.averaging._allreduce._wire_pb2 import Upload
from peergrad.averaging._averager._call import Costs
from peergrad.averaging._codecs._buckets import Bundle
from peergrad.averaging._errors import CodecError, ExchangeError
from peergrad.averaging._group._group import Group
from peergrad.averaging._tensors._mean import WeightedMean, clipping_factors
from peergrad.averaging._tensors._tensors import Chunk, Source, bytes_of
from peergrad.p2p import PeerId, Stream
from peergrad.utils import (
    DeadlineError,
    PeergradError,
    ProtocolError,
    UsageError,
    deadline,
    serialize,
)

STILL_WAITING_SECONDS = STALL_SECONDS / 3


@dataclass(frozen=True, kw_only=True)
class Exchanged:
    group: Group
    headers: dict[PeerId, Upload]
    factors: dict[PeerId, float]
    """For each contributor, what its values were scaled by."""
    changed: tuple[int, ...]
    """The buffers that were staged."""
    payloads: dict[int, list[torch.Tensor]]
    """See `RoundResult.payloads`."""
    runs: list[torch.Tensor]
    """The memory of the dense codecs' payloads."""
    digest: bytes
    """Of the headers and all the staged bytes."""
    rates_up: list[float]
    rates_down: list[float]


class Exchange:
    """One member's part in one round."""

    def __init__(
        self,
        group: Group,
        us: PeerId,
        contribution: Contribution,
        staging: StagingAreas,
        costs: Costs,
        *,
        offload: Callable[[Callable[[], Any]], Awaitable[Any]],
        open_stream: Callable[[PeerId], Awaitable[Stream]],
        wait_for_stream: Callable[[PeerId], Awaitable[Arrival]],
    ) -> None:
        self._group = group
        self._costs = costs
        self._us = us
        self._others = [member for member in group.members if member != us]
        self._contribution = contribution
        self._staging = staging
        self._offload = offload
        self._open_stream = open_stream
        self._wait_for_stream = wait_for_stream
        self._opening = Opening(group, us, contribution)
        self._encoded = {
            each: EncodedLane(group, each, contribution.runs.get(each), staging.runs)
            for each in contribution.coding.bundles
            if not each.is_sparse
        }
        self._gathered: dict[Bundle, GatheredLane] = {}
        plain = PlainLane(group, contribution.source, staging.tensors, is_clipped=True)
        self._lanes: list[ReducedLane] = [plain, *self._encoded.values()]
        self._digests = {member: xxhash.xxh3_128() for member in group.members}
        self._inbound: dict[PeerId, ChunkStream] = {}
        self._outbound: dict[PeerId, ChunkStream] = {}
        self._checked = asyncio.Event()
        self._confirmation: str | None = None
        """Once `_checked`: our excuse, or an empty one, if we owe a confirmation."""
        self._settled = asyncio.Event()
        self._factors: dict[PeerId, float] = {}
        self._feeds: dict[PeerId, Feed] = {}
        self._rates_up: list[float] = []
        self._results: list[memoryview] = []
        self._reduced_more = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self._cleanup = ExitStack()

    async def run(self) -> Exchanged:
        """Fills the staging areas, unless all weights are zero, or raises `ExchangeError`.

        It raises `UsageError` if our codec fails, or if a buffer that another member changed cannot
        be written here.
        """
        try:
            with self._cleanup:
                async with asyncio.TaskGroup() as supervision:
                    watching = supervision.create_task(self._watch())
                    async with self._tasks:
                        await self._direct()
                    watching.cancel()
        except* (ExchangeError, UsageError) as errors:
            error = _most_telling(errors)
            raise error from error.__cause__
        headers, digest = self._opening.headers, xxhash.xxh3_128()
        for member, header in headers.items():
            facts = header.weight, header.excuse, header.norm, self._digests[member].digest()
            digest.update(serialize(facts) + header.changed)
        return Exchanged(
            group=self._group,
            headers=headers,
            factors=self._factors,
            changed=self._opening.travelling,
            payloads=self._payloads(),
            runs=[lane.run for lane in self._encoded.values()],
            digest=digest.digest(),
            rates_up=self._rates_up,
            rates_down=[feed.rate for feed in self._feeds.values()],
        )

    async def _direct(self) -> None:
        for member in self._others:
            self._spawn(member, self._upload(member))
        await self._for_each(self._others, self._admit)
        if self._contribution.buffers:
            await self._confirm_buffers()
            await self._load_buffers()
        contributors, headers = self._opening.contributors, self._opening.headers
        norms = [headers[member].norm for member in contributors]
        factors = clipping_factors(norms, self._contribution.clip)
        self._factors = dict(zip(contributors, factors, strict=True))
        for bundle in self._contribution.coding.bundles:
            if bundle.is_sparse:
                ours = self._contribution.runs.get(bundle)
                self._gathered[bundle] = GatheredLane(bundle, contributors, self._us, ours)
        self._settled.set()
        if contributors:
            for member in self._others:
                self._spawn(member, self._return_means(member))
            await self._reduce(contributors, [headers[member].weight for member in contributors])

    async def _watch(self) -> None:
        if self._contribution.buffers:  # Others may be waiting for a header, or a confirmation.
            await self._settled.wait()
            await asyncio.sleep(2 * KNOCK_ON_SECONDS)
        await watch_for_stalls(self._inbound, self._outbound)

    async def _admit(self, member: PeerId) -> None:
        async with deadline(STALL_SECONDS, f"it sent nothing for {STALL_SECONDS} s"):
            arrival = await self._wait_for_stream(member)
        self._opening.admit(member, arrival.header)
        self._inbound[member] = ChunkStream(arrival.stream, self._costs)

    async def _confirm_buffers(self) -> None:
        ours, unconfirmed, excuse = self._contribution, self._opening.unconfirmed, ""
        new = {i: ours.buffers[i] for i in self._opening.travelling if i not in ours.changed}
        if new:
            excuse = await self._offload(lambda: check_changed_by_others(new, ours.weight))
        if excuse:
            self._opening.excuse(self._us, excuse)
        self._confirmation = excuse if self._us in unconfirmed else None
        self._checked.set()
        await self._for_each([each for each in unconfirmed if each != self._us], self._confirm)

    async def _confirm(self, member: PeerId) -> None:
        limit = STALL_SECONDS + KNOCK_ON_SECONDS
        async with deadline(limit, f"it sent no confirmation for {limit} s"):
            if excuse := await self._inbound[member].receive_confirmation():
                self._opening.excuse(member, excuse)

    async def _load_buffers(self) -> None:
        if buffers := [self._contribution.buffers[i].detach() for i in self._opening.travelling]:
            values = buffers if self._us in self._opening.contributors else []
            staging = self._staging.buffers
            source, staging = await self._offload(
                lambda: (Source(values), staging.reused_for(buffers))
            )
            self._staging.buffers = staging
            self._cleanup.callback(source.release)
            self._lanes.append(PlainLane(self._group, source, staging, is_clipped=False))

    async def _upload(self, reducer: PeerId) -> None:
        stream = self._cleanup.enter_context(await self._open_stream(reducer))
        channel = self._outbound[reducer] = ChunkStream(stream, self._costs)
        await stream.write_message(self._opening.our_header.SerializeToString())
        self._spawn(reducer, self._download(reducer, channel))
        if self._opening.may_owe_confirmation:
            await self._checked.wait()
            if self._confirmation is not None:
                await channel.send_confirmation(self._confirmation)
        if self._contribution.weight > 0 and not self._confirmation:
            sent = await self._send_values(reducer, start=0)
            if self._contribution.buffers:
                await self._settled.wait()
                await self._send_values(reducer, start=sent)
        stream.close_write()

    async def _send_values(self, reducer: PeerId, start: int) -> int:
        """Sends as far as the lanes are known, and returns the index of the next chunk."""
        share = self._share_of(reducer)
        for index, (lane, chunk) in enumerate(share[start:], start):
            await self._outbound[reducer].send(index, lane.source.read_bytes(chunk))
        return len(share)

    async def _download(self, reducer: PeerId, channel: ChunkStream) -> None:
        await self._settled.wait()
        if self._factors:
            for index, (lane, chunk) in enumerate(self._results_of(reducer)):
                staged = lane.staged(reducer, chunk)
                await channel.receive(index, data := bytes_of(staged), may_wait=True)
                lane.check(staged)
                self._digests[reducer].update(data)
            rate = await channel.receive_rate()
            if self._share_of(reducer) and self._us in self._factors:
                self._rates_up.append(rate)
            await channel.receive_end()

    async def _reduce(self, contributors: list[PeerId], weights: list[float]) -> None:
        clipped_mean = WeightedMean(weights, list(self._factors.values()))
        plain_mean = WeightedMean(weights)
        share, feeds = self._share_of(self._us), self._feeds
        chunks = [chunk for _, chunk in share]
        senders = [member for member in contributors if member != self._us]
        for slot, member in enumerate(senders):
            feed = Feed(self._inbound[member], chunks, self._costs.clock, senders=len(senders))
            feeds[member] = feed
            self._spawn(member, feed.fill(self._staging.tensors, slot))
        for gathered, chunk in self._gathered_from(self._us):
            self._note_result(gathered.staged(self._us, chunk))
        for lane, chunk in share:
            parts = [
                await feeds[member].next() if member in feeds else lane.source.read(chunk)
                for member in contributors
            ]
            staged = lane.staged(self._us, chunk)
            mean = clipped_mean if lane.is_clipped else plain_mean
            if (bad := lane.reduce(parts, mean, staged)) is not None:
                raise ExchangeError(f"{contributors[bad]} sent NaN or infinity", contributors[bad])
            for feed in feeds.values():
                feed.recycle()
            self._note_result(staged)
            await asyncio.sleep(0)  # With no other sender, nothing else would yield to the loop.

    def _note_result(self, staged: torch.Tensor) -> None:
        self._results.append(data := bytes_of(staged))
        self._digests[self._us].update(data)
        self._reduced_more.set()

    async def _return_means(self, member: PeerId) -> None:
        channel = self._inbound[member]
        for index in range(len(self._results_of(self._us))):
            while len(self._results) <= index:
                self._reduced_more.clear()
                try:
                    async with asyncio.timeout(STILL_WAITING_SECONDS):
                        await self._reduced_more.wait()
                except TimeoutError:
                    await channel.send_still_waiting()
            await channel.send(index, self._results[index])
        await channel.send_rate(self._feeds[member].rate if member in self._feeds else 0)
        channel.stream.close_write()

    def _share_of(self, member: PeerId) -> list[tuple[ReducedLane, Chunk]]:
        return [(lane, chunk) for lane in self._lanes for chunk in lane.plan[member]]

    def _gathered_from(self, member: PeerId) -> list[tuple[Lane, Chunk]]:
        lanes = self._gathered.values() if member in self._factors else ()
        return [(lane, chunk) for lane in lanes for chunk in lane.chunks]

    def _results_of(self, member: PeerId) -> list[tuple[Lane, Chunk]]:
        """What it sends to everyone."""
        return [*self._gathered_from(member), *self._share_of(member)]

    def _payloads(self) -> dict[int, list[torch.Tensor]]:
        runs = [(bundle, lane.run) for bundle, lane in self._encoded.items()]
        for bundle, gathered in self._gathered.items():
            runs += [(bundle, run) for run in gathered.runs.values()]
        payloads: dict[int, list[torch.Tensor]] = {}
        for bundle, run in runs:
            for index, payload in bundle.split(run).items():
                payloads.setdefault(index, []).append(payload)
        return payloads

    async def _for_each(
        self, members: Iterable[PeerId], step: Callable[[PeerId], Coroutine[Any, Any, None]]
    ) -> None:
        await asyncio.gather(*(self._spawn(member, step(member)) for member in members))

    def _spawn(self, member: PeerId, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def run() -> None:
            async with _blaming(member):
                await coroutine

        task = self._tasks.create_task(run())
        task.add_done_callback(lambda _: coroutine.close())  # It may be cancelled before it starts.
        return task


@asynccontextmanager
async def _blaming(member: PeerId) -> AsyncIterator[None]:
    try:
        yield
    except CodecError:
        raise
    except (ProtocolError, DeadlineError) as error:
        raise ExchangeError(f"{member} broke the exchange: {error}", member) from None
    except PeergradError as error:
        # A reset says nothing about who began it, and a dead peer drops out by itself.
        raise ExchangeError(str(error)) from None


def _most_telling(errors: BaseException) -> ExchangeError | UsageError:
    """The caller's own fault, or else one that names a culprit."""
    if isinstance(errors, BaseExceptionGroup):
        return max(
            map(_most_telling, errors.exceptions),
            key=lambda each: 2 if isinstance(each, UsageError) else each.culprit is not None,
        )
    assert isinstance(errors, ExchangeError | UsageError)
    return errors
