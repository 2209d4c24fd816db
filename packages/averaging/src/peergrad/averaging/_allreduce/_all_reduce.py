"""One attempt at an all-reduce is a reduce-scatter and an all-gather, pipelined in chunks.

Each member sends a header to each other. It also opens a stream to each that owns a shard, sends
its values for that shard, and gets their mean back on the same stream. The owner of a chunk
computes its mean once, and everyone stages those very bytes. The inputs are only read. Small
tensors travel whole in the headers instead, and need no stream.

The chunks of buffers follow the tensors' on the same streams, once the headers have settled which
buffers travel. A sparse payload has no owner: it goes to everyone, ahead of the means.

Members are trusted not to lie, but may send anything by accident, stall or die. An attempt then
raises, and names the member if that is known to be at fault. It does not know whether the others
have finished: the commit settles that, by the digest.
"""

import asyncio
import enum
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import xxhash

from peergrad.averaging._allreduce._bandwidth import BandwidthEstimator
from peergrad.averaging._allreduce._costs import CostMeter
from peergrad.averaging._allreduce._header_channel import HeaderChannel
from peergrad.averaging._allreduce._headers import HeaderExchange
from peergrad.averaging._allreduce._inbound import InboundStreams
from peergrad.averaging._allreduce._input import PreparedInput, check_changed_by_others
from peergrad.averaging._allreduce._limits import AllReduceLimits
from peergrad.averaging._allreduce._member_tasks import MemberTasks, await_each, most_telling
from peergrad.averaging._allreduce._plan import ChunkPlanner
from peergrad.averaging._allreduce._prefetcher import ChunkPrefetcher, count_prefetched
from peergrad.averaging._allreduce._reducer import ShardReducer
from peergrad.averaging._allreduce._round_streams import RoundStreams
from peergrad.averaging._allreduce._segments import SegmentLayout, StagingAreas
from peergrad.averaging._allreduce._whole import read_whole, reduce_whole, travels_whole
from peergrad.averaging._allreduce._wire_pb2 import Confirmation, HeaderMessage, UploadHeader
from peergrad.averaging._allreduce._workers import ResultChecker
from peergrad.averaging._channel._chunk_stream import ChunkStream
from peergrad.averaging._errors import AllReduceError
from peergrad.averaging._group._group import Formation, Group
from peergrad.averaging._group._schema import SchemaLookup
from peergrad.averaging._tensors._memory import Staging, TensorReader, bytes_of
from peergrad.averaging._tensors._reductions import clipping_factors
from peergrad.p2p import PeerId, Stream
from peergrad.utils import (
    AcyclicTaskGroup,
    ChangeNotifier,
    Runtime,
    UsageError,
    serialize,
)


@dataclass(frozen=True, kw_only=True)
class AllReduceContext:
    """Holds what all the rounds of one averager share."""

    us: PeerId
    runtime: Runtime
    limits: AllReduceLimits
    inbound: InboundStreams
    bandwidth: BandwidthEstimator
    headers: HeaderChannel
    schema_of: SchemaLookup
    link: Callable[[PeerId], Awaitable[None]]
    """It returns once there is a link to the peer, for headers to travel on."""
    open_stream: Callable[[PeerId], Awaitable[Stream]]


@dataclass(frozen=True, kw_only=True)
class AllReduceResult:
    """Describes what an attempt has staged."""

    group: Group
    headers: dict[PeerId, UploadHeader]
    factors: dict[PeerId, float]
    """Each contributor's values were scaled by its factor. It is empty if nobody contributed."""
    changed: tuple[int, ...]
    """These buffers were staged."""
    payloads: dict[int, list[torch.Tensor]]
    """See `RoundResult.payloads`."""
    flats: list[torch.Tensor]
    """They hold the payloads of the dense buckets."""
    digest: bytes
    """It covers the headers and all the staged bytes."""
    rates_up: list[float]
    rates_down: list[float]
    probed: PeerId | None


class _AllReducePhase(enum.IntEnum):
    """An attempt goes through these in order. Our own values may leave in any of them."""

    HEADERS = enum.auto()
    """We wait for the others' headers, and check the buffers that they changed."""
    CONFIRMATIONS = enum.auto()
    """We know whether we contribute, and wait for the others to confirm that they do."""
    CHUNKS = enum.auto()
    """The contributors and the segments are final, so chunks are reduced and gathered."""


class AllReduce:
    """Plays one member's part in one attempt."""

    def __init__(
        self,
        context: AllReduceContext,
        group: Group,
        ours: PreparedInput,
        staging: StagingAreas,
        costs: CostMeter,
        formation: Formation,
    ) -> None:
        assert context.us in group.members
        self._context = context
        self._group = group
        self._ours = ours
        self._staging = staging
        self._costs = costs
        self._search_ids, self._probed = formation.search_ids, formation.probed
        self._others = [member for member in group.members if member != context.us]
        self._is_whole = travels_whole(ours, staging.plain, len(group.members), context.limits)
        self._checker = ResultChecker(context.runtime.offload)
        planner = ChunkPlanner(group, context.limits.chunk_sizes)
        self._headers = HeaderExchange(group, context.us, ours, planner.digest(), context.schema_of)
        self._layout = SegmentLayout(planner, ours, staging)
        self._streams = RoundStreams(costs, stall_seconds=context.limits.stall_seconds)
        self._tasks = MemberTasks()
        self._cleanup = ExitStack()
        self._phase = _AllReducePhase.HEADERS
        self._phase_changes = ChangeNotifier()
        self._confirmers: list[PeerId] = []
        self._digests: dict[PeerId, bytes] = {}
        self._rates_up: list[float] = []

    async def run(self) -> AllReduceResult:
        """Fills the staging areas, unless all weights are zero, or raises `AllReduceError`.

        It raises `UsageError` if our codec fails, or if a buffer that another member changed cannot
        be written here.
        """
        try:
            with self._cleanup:
                async with AcyclicTaskGroup() as supervision:
                    watching = supervision.create_task(self._watch_for_stalls())
                    async with self._tasks:
                        factors = await self._settle_contributors()
                        prefetchers = await self._reduce(factors) if factors else []
                    watching.cancel()
        except* (AllReduceError, UsageError) as errors:
            error = most_telling(errors)
            raise error from error.__cause__
        return AllReduceResult(
            group=self._group,
            headers=self._headers.headers,
            factors=factors,
            changed=self._headers.travelling,
            payloads=self._layout.payloads(),
            flats=self._layout.dense_flats,
            digest=self._digest(),
            rates_up=self._rates_up,
            rates_down=[prefetcher.rate for prefetcher in prefetchers],
            probed=self._probed,
        )

    def describe_wait(self) -> str:
        if self._phase < _AllReducePhase.CHUNKS:
            return "the members are agreeing on who contributes"
        return f"the exchange {self._streams.describe()}"

    # The main task moves through the phases.

    async def _settle_contributors(self) -> dict[PeerId, float]:
        """Returns the clipping factor of each contributor."""
        us, limits, headers = self._context.us, self._context.limits, self._headers
        if self._is_whole:
            offload = self._context.runtime.offload
            headers.our_header.values.extend(
                await read_whole(self._ours, self._staging.plain, offload)
            )
        header = HeaderMessage(header=headers.our_header).SerializeToString()
        for member in self._others:
            self._tasks.spawn(member, self._send_to(member, header))
        seconds = limits.stall_seconds
        await await_each(self._others, self._receive_header, seconds=seconds, what="nothing")
        if self._ours.buffers:
            self._confirmers = headers.unconfirmed
            await self._check_buffers()
            self._enter(_AllReducePhase.CONFIRMATIONS)
            confirmers = [member for member in self._confirmers if member != us]
            seconds += limits.blame_margin_seconds
            await await_each(
                confirmers, self._receive_confirmation, seconds=seconds, what="no confirmation"
            )
            await self._load_buffers()
        contributors = headers.contributors
        self._layout.add_sparse_buckets(contributors, us)
        self._enter(_AllReducePhase.CHUNKS)
        norms = [headers.header_of(member).norm for member in contributors]
        return dict(zip(contributors, clipping_factors(norms, self._ours.clip), strict=True))

    async def _check_buffers(self) -> None:
        ours, offload = self._ours, self._context.runtime.offload
        new = {i: ours.buffers[i] for i in self._headers.travelling if i not in ours.changed}
        if new and (reason := await offload(lambda: check_changed_by_others(ours, new))):
            assert self._context.us in self._confirmers, "the others would not hear of our skip"
            self._headers.skip(self._context.us, reason)

    async def _load_buffers(self) -> None:
        if buffers := [self._ours.buffers[i].detach() for i in self._headers.travelling]:
            values, earlier = buffers if self._contributes else [], self._staging.buffers

            def load() -> tuple[TensorReader, Staging]:
                with self._ours.fence.in_order():
                    return TensorReader(values), earlier.reused_for(buffers)

            reader, self._staging.buffers = await self._context.runtime.offload(load)
            self._cleanup.callback(reader.release)
            self._layout.add_buffers(reader, self._staging.buffers)

    async def _reduce(self, factors: dict[PeerId, float]) -> list[ChunkPrefetcher]:
        """Stages every result, and sends ours. Returns what read the others' values."""
        if self._is_whole:
            digest = reduce_whole(self._headers.headers, factors, self._staging.plain)
            self._digests = dict.fromkeys(self._group.members, digest)
            return []
        count = sum(len(self._layout.results_of(member)) for member in self._others)
        self._tasks.create_task(self._check_results(count))
        return (
            await self._reduce_shard(factors) if self._layout.results_of(self._context.us) else []
        )

    async def _reduce_shard(self, factors: dict[PeerId, float]) -> list[ChunkPrefetcher]:
        us, limits, inbound = self._context.us, self._context.limits, self._streams.inbound
        seconds = limits.stall_seconds + limits.blame_margin_seconds
        await await_each(self._others, self._receive_stream, seconds=seconds, what="no stream")
        shard = [chunk for _, chunk in self._layout.shard_of(us)]
        senders = [member for member in factors if member != us]
        prefetchers = {
            member: ChunkPrefetcher(inbound[member], shard, limits, senders=len(senders))
            for member in senders
        }
        reducer = ShardReducer(us, self._layout, prefetchers, self._context.runtime.offload)
        for member, target in inbound.items():
            self._tasks.spawn(member, self._send_results(reducer, target))
        for index, (member, prefetcher) in enumerate(prefetchers.items()):
            filling = prefetcher.fill(self._staging.plain, index, self._context.runtime.clock)
            self._tasks.spawn(member, filling)
        weights = {member: self._headers.header_of(member).weight for member in factors}
        self._digests[us] = await reducer.reduce(weights, factors)
        return list(prefetchers.values())

    async def _check_results(self, count: int) -> None:
        self._digests.update(await self._checker.run(count))

    # Each of these deals with one other member.

    async def _receive_header(self, member: PeerId) -> None:
        search_id = self._search_ids.get(member) if self._is_whole else None
        header = await self._context.headers.header_from(member, self._group.id, search_id)
        self._headers.admit(member, header)
        self._costs.bytes_received += sum(map(len, header.values))

    async def _receive_confirmation(self, member: PeerId) -> None:
        confirmation = await self._context.headers.confirmation_from(member, self._group.id)
        if confirmation.skip_reason:
            self._headers.skip(member, confirmation.skip_reason)

    async def _receive_stream(self, member: PeerId) -> None:
        self._streams.add_inbound(await self._context.inbound.wait_for(self._group.id, member))

    async def _send_to(self, member: PeerId, header: bytes) -> None:
        us, headers, channel = self._context.us, self._headers, self._context.headers
        # The commit needs a link to every member, and matchmaking needed only the leader's.
        await self._context.link(member)
        if not (self._is_whole and channel.has_sent_early(member, self._search_ids.get(us))):
            channel.send(member, header)
        self._costs.bytes_sent += sum(map(len, headers.our_header.values))
        if headers.may_owe_confirmation:
            await self._reach(_AllReducePhase.CONFIRMATIONS)
            if us in self._confirmers:
                reason = headers.header_of(us).skip_reason
                ours = Confirmation(round_id=self._group.id, skip_reason=reason)
                channel.send(member, HeaderMessage(confirmation=ours).SerializeToString())
        if self._is_whole:
            return
        if not self._layout.shard_of(member):  # It may yet have buffers or a payload for us.
            await self._reach(_AllReducePhase.CHUNKS)
        if self._layout.results_of(member):
            await self._upload(member)

    async def _upload(self, reducer: PeerId) -> None:
        stream = self._cleanup.enter_context(await self._context.open_stream(reducer))
        target = self._streams.add_outbound(stream)
        # Among more, values that came early would take memory, and spoil the timing for the shares.
        if len(self._others) == 1:
            stream.take_head_start()
        await stream.write_message(self._group.id.encode())
        self._tasks.spawn(reducer, self._download(reducer, target))
        if self._contributes:
            if self._probed is not None and self._probed not in (reducer, self._context.us):
                await self._make_way_for_probe([self._probed])
            sent = await self._send_values(reducer, target, start=0)
            if self._ours.buffers:
                await self._reach(_AllReducePhase.CHUNKS)
                await self._send_values(reducer, target, start=sent)
        stream.close_write()

    async def _send_results(self, reducer: ShardReducer, target: ChunkStream) -> None:
        if self._probed == self._context.us:  # Our means would slow the values that are timed.
            await self._make_way_for_probe(self._others)
        keepalive_seconds = self._context.limits.stall_seconds / 3
        await reducer.send_results(target, keepalive_seconds=keepalive_seconds)

    async def _make_way_for_probe(self, owners: list[PeerId]) -> None:
        """Waits about as long as we need to send them the chunks that they time."""
        nbytes = 0
        for owner in owners:
            shard = [chunk for _, chunk in self._layout.shard_of(owner)]
            nbytes += sum(c.nbytes for c in shard[: count_prefetched(shard, self._context.limits)])
        await asyncio.sleep(self._context.bandwidth.probe_seconds(nbytes))

    async def _send_values(self, reducer: PeerId, target: ChunkStream, *, start: int) -> int:
        """Sends as far as the segments are known, and returns the index of the next chunk."""
        shard = self._layout.shard_of(reducer)
        for index, (segment, chunk) in enumerate(shard[start:], start):
            await target.send(index, await segment.ours.read(chunk, self._context.runtime.offload))
        return len(shard)

    async def _download(self, reducer: PeerId, source: ChunkStream) -> None:
        await self._reach(_AllReducePhase.CHUNKS)
        if not self._headers.has_contributors:
            return
        results = self._layout.results_of(reducer)
        source.stream.widen_window(sum(chunk.nbytes for _, chunk in results))
        for index, (segment, chunk) in enumerate(results):
            staged = segment.staged(reducer, chunk)
            await source.receive(index, bytes_of(staged), may_wait=True)
            self._checker.add(reducer, segment, staged)
        rate = await source.receive_rate()
        if self._contributes and self._layout.shard_of(reducer):
            self._rates_up.append(rate)
        await source.receive_end()

    # All the tasks share the rest.

    @property
    def _contributes(self) -> bool:
        return self._headers.header_of(self._context.us).weight > 0

    def _enter(self, phase: _AllReducePhase) -> None:
        assert phase > self._phase
        self._phase = phase
        self._phase_changes.notify()

    async def _reach(self, phase: _AllReducePhase) -> None:
        await self._phase_changes.wait_until(lambda: self._phase >= phase)

    async def _watch_for_stalls(self) -> None:
        if self._ours.buffers:  # Others may be waiting for a header, or for a confirmation.
            await self._reach(_AllReducePhase.CHUNKS)
            await asyncio.sleep(2 * self._context.limits.blame_margin_seconds)
        await self._streams.watch_for_stalls()

    def _digest(self) -> bytes:
        digest = xxhash.xxh3_128()
        for member, header in self._headers.headers.items():
            facts = header.weight, header.skip_reason, header.norm, self._digests.get(member)
            digest.update(serialize(facts) + header.changed)
            digest.update(header.attachment)
        return digest.digest()
