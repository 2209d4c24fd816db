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

import xxhash

from peergrad.averaging._arrivals import Arrival
from peergrad.averaging._call import Costs
from peergrad.averaging._chunk_stream import ChunkStream
from peergrad.averaging._contribution import Contribution
from peergrad.averaging._errors import ExchangeError
from peergrad.averaging._feed import Feed
from peergrad.averaging._group import Group
from peergrad.averaging._mean import WeightedMean, clipping_factors
from peergrad.averaging._plan import plan_chunks
from peergrad.averaging._stalls import STALL_SECONDS, watch_for_stalls
from peergrad.averaging._tensors import Staging, bytes_of, is_finite
from peergrad.averaging._terms import describe_difference
from peergrad.averaging._wire_pb2 import Upload
from peergrad.p2p import PeerId, Stream
from peergrad.utils import DeadlineError, PeergradError, ProtocolError, deadline, serialize

STILL_WAITING_SECONDS = STALL_SECONDS / 3


@dataclass(frozen=True, kw_only=True)
class Exchanged:
    group: Group
    headers: dict[PeerId, Upload]
    factors: dict[PeerId, float]
    """For each contributor, what its values were scaled by."""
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
        staging: Staging,
        costs: Costs,
        *,
        open_stream: Callable[[PeerId], Awaitable[Stream]],
        wait_for_stream: Callable[[PeerId], Awaitable[Arrival]],
    ) -> None:
        self._group = group
        self._members = group.members
        self._costs = costs
        self._clip = contribution.clip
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
                plan=xxhash.xxh3_128_digest(serialize(shares)),
                terms=contribution.terms,
                norm=contribution.norm,
                weight=contribution.weight,
                excuse=contribution.excuse,
            )
        }
        self._digests = {member: xxhash.xxh3_128() for member in group.members}
        self._inbound: dict[PeerId, ChunkStream] = {}
        self._outbound: dict[PeerId, ChunkStream] = {}
        self._all_admitted = asyncio.Event()
        self._factors: dict[PeerId, float] = {}
        self._feeds: dict[PeerId, Feed] = {}
        self._rates_up: list[float] = []
        self._chunks_reduced = 0
        self._reduced_more = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self._streams = ExitStack()

    async def run(self) -> Exchanged:
        """Fills the staging area, unless all weights are zero, or raises `ExchangeError`."""
        try:
            with self._streams:
                async with asyncio.TaskGroup() as supervision:
                    watching = supervision.create_task(
                        watch_for_stalls(self._inbound, self._outbound)
                    )
                    async with self._tasks:
                        await self._direct()
                    watching.cancel()
        except* ExchangeError as errors:
            raise _most_telling(errors) from None
        headers, digest = {each: self._headers[each] for each in self._members}, xxhash.xxh3_128()
        for member, header in headers.items():
            facts = header.weight, header.excuse, header.norm, self._digests[member].digest()
            digest.update(serialize(facts))
        return Exchanged(
            group=self._group,
            headers=headers,
            factors=self._factors,
            digest=digest.digest(),
            rates_up=self._rates_up,
            rates_down=[feed.rate for feed in self._feeds.values()],
        )

    async def _direct(self) -> None:
        for member in self._others:
            self._spawn(member, self._upload(member))
        if admissions := [self._spawn(member, self._admit(member)) for member in self._others]:
            await asyncio.wait(admissions)
        if len(self._headers) < len(self._members):
            return  # The task group is about to raise the reason.
        contributors = [member for member in self._members if self._headers[member].weight > 0]
        norms = [self._headers[member].norm for member in contributors]
        self._factors = dict(zip(contributors, clipping_factors(norms, self._clip), strict=True))
        self._all_admitted.set()
        if contributors:
            for member in self._others:
                self._spawn(member, self._return_means(member))
            await self._reduce(contributors)

    async def _admit(self, member: PeerId) -> None:
        async with deadline(STALL_SECONDS, f"it sent nothing for {STALL_SECONDS} s"):
            arrival = await self._wait_for_stream(member)
        header, ours = arrival.header, self._headers[self._us]
        # A difference does not say who is wrong. Matchmaking, if it follows, goes by the majority.
        if header.terms != ours.terms:
            difference = describe_difference(header.terms, ours.terms)
            raise ExchangeError(f"{member} differs from {self._us}: {difference}")
        if header.plan != ours.plan:
            raise ExchangeError(f"{member} has other members or shares than {self._us}")
        if not (0 <= header.weight < math.inf and header.norm >= 0):
            raise ProtocolError(f"its weight is {header.weight}, and its norm {header.norm}")
        self._headers[member] = header
        self._inbound[member] = ChunkStream(arrival.stream, self._costs)

    async def _upload(self, reducer: PeerId) -> None:
        stream = self._streams.enter_context(await self._open_stream(reducer))
        channel = self._outbound[reducer] = ChunkStream(stream, self._costs)
        await stream.write_message(self._headers[self._us].SerializeToString())
        self._spawn(reducer, self._download(reducer, channel))
        if self._headers[self._us].weight > 0:
            for index, chunk in enumerate(self._plan[reducer]):
                await channel.send(index, bytes_of(self._source.read(chunk)))
        stream.close_write()

    async def _download(self, reducer: PeerId, channel: ChunkStream) -> None:
        await self._all_admitted.wait()
        if self._factors:
            for index, chunk in enumerate(self._plan[reducer]):
                staged = self._staging.view(chunk)
                await channel.receive(index, data := bytes_of(staged), may_wait=True)
                if not is_finite(staged):
                    raise ProtocolError("its mean holds NaN or infinity")
                self._digests[reducer].update(data)
            rate = await channel.receive_rate()
            if self._plan[reducer] and self._us in self._factors:
                self._rates_up.append(rate)
            await channel.receive_end()

    async def _reduce(self, contributors: list[PeerId]) -> None:
        weights = [self._headers[member].weight for member in contributors]
        mean = WeightedMean(weights, list(self._factors.values()))
        share, feeds = self._plan[self._us], self._feeds
        for member in contributors:
            if member != self._us:
                feeds[member] = Feed(self._inbound[member], share, self._costs.clock)
                self._spawn(member, feeds[member].fill(self._staging, slot=len(feeds)))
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

    async def _return_means(self, member: PeerId) -> None:
        channel = self._inbound[member]
        for index, chunk in enumerate(self._plan[self._us]):
            while self._chunks_reduced <= index:
                self._reduced_more.clear()
                try:
                    async with asyncio.timeout(STILL_WAITING_SECONDS):
                        await self._reduced_more.wait()
                except TimeoutError:
                    await channel.send_still_waiting()
            await channel.send(index, bytes_of(self._staging.view(chunk)))
        await channel.send_rate(self._feeds[member].rate if member in self._feeds else 0)
        channel.stream.close_write()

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
