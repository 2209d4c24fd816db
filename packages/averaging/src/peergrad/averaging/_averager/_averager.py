"""One call to average: find a group, run the round, try again if it aborts, and apply it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Unpack

import torch

from peergrad.averaging._allreduce._all_reduce import Exchanged
from peergrad.averaging._allreduce._apply import apply
from peergrad.averaging._allreduce._bandwidth import Bandwidth, sustained_rate
from peergrad.averaging._allreduce._contribution import Contribution, prepare
from peergrad.averaging._allreduce._lane import StagingAreas
from peergrad.averaging._averager._call import (
    Call,
    CallOptions,
    Costs,
    SearchOptions,
    require_known,
)
from peergrad.averaging._averager._cancellation import finish_despite_cancellation
from peergrad.averaging._averager._result import RoundResult, summarize
from peergrad.averaging._averager._session import Session
from peergrad.averaging._averager._settings import AveragerOptions, Settings
from peergrad.averaging._codecs._buckets import Coding, choose_codecs
from peergrad.averaging._errors import NoContributorsError, RoundFailedError, RoundTimeoutError
from peergrad.averaging._group._group import Group, encode_addresses
from peergrad.averaging._group._schema import BufferSchema, Schema
from peergrad.averaging._matchmaking._matchmaker import Search
from peergrad.averaging._matchmaking._wire_pb2 import Offer
from peergrad.averaging._membership._directory import FixedPeers
from peergrad.averaging._membership._membership import Membership
from peergrad.averaging._tensors._tensors import SpareRuns, Staging, describe
from peergrad.dht import AsyncDHT
from peergrad.p2p import PeerId, Reachability
from peergrad.utils import AsyncResource, require_name

logger = logging.getLogger("peergrad.averaging")

# Each fault costs one attempt, so only a fault that keeps coming back uses them all.
MAX_ATTEMPTS = 30
ATTEMPTS_WITHOUT_PAUSE = 3
MAX_PAUSE_SECONDS = 2.0
WAIT_NOTICE_SECONDS = 30.0


class AsyncAverager(AsyncResource):
    """Averages tensors with the other averagers called `name`, on the running event loop.

    Calls run one at a time. A peer whose shapes, dtypes, codecs, `group_size` or `clip` differ from
    most others' gets a `MismatchError`.

    Args:
        dht: Where the averagers find each other: an `AsyncDHT`, or `FixedPeers`.
        name: What the averagers have in common. Several names may share a node.
        codec: How values travel: `"none"`, the default, `"fp16"`, `"bf16"`, `"int8"`, `"int4"`,
            `"topk"`, a `Codec`, a `CodecChoice`, or a list with one of those for each tensor.
        min_peers: The smallest group to be part of, counting this peer; 2 by default.
        group_size: The largest group. In a larger swarm, the groups change from round to round so
            that all approach the swarm's mean. By default, all who are ready form one.
        bandwidth: In bytes a second, the lower of up and down. Faster peers reduce larger shares,
            and one with 0 reduces nothing. By default it is measured in each round, for the next.
        clip: Scales down each contribution whose norm is over this multiple of the median norm.
    """

    def __init__(
        self, dht: AsyncDHT | FixedPeers | Membership, name: str, **options: Unpack[AveragerOptions]
    ) -> None:
        require_known("Averager", options, AveragerOptions.__optional_keys__)
        self._name = require_name("name", name)
        self._settings = settings = Settings.of(**options)
        self._owns_membership = not isinstance(dht, Membership)
        if not isinstance(dht, Membership):
            dht = Membership(dht, name, is_partial=settings.group_size is not None)
        super().__init__(parent=dht.parent)
        self._membership, self._node = dht, dht.node
        self._session = Session(
            dht, name, self._tasks, group_size=settings.group_size, min_peers=settings.min_peers
        )
        self._bandwidth = Bandwidth()
        self._staging = StagingAreas()
        self._one_call = asyncio.Lock()
        self._round_in_doubt: str | None = None

    @property
    def peers(self) -> tuple[PeerId, ...]:
        """The other averagers of this name that are alive and linked to this one."""
        return self._session.peers

    @property
    def listed_peers(self) -> tuple[PeerId, ...]:
        """The other averagers that the DHT or the fixed list names, dead or alive."""
        return tuple(sorted(self._membership.table.listed))

    @property
    def busy_peers(self) -> tuple[PeerId, ...]:
        """Those of `peers` that are in a group from matchmaking now, as far as this one has heard.

        A peer counts from when its group forms until it has applied the result or given up.
        """
        return self._session.busy_peers

    @property
    def in_round(self) -> bool:
        """Whether this peer is in a group, as opposed to searching for one or being idle."""
        return self._session.group is not None

    @property
    def round_in_doubt(self) -> str | None:
        """If the last call was cut short after it had done its part of a round, that round's id."""
        return self._round_in_doubt

    async def was_committed(self, round_id: str) -> bool:
        """Waits for the verdict on a recent round of ours, such as `round_in_doubt`."""
        return await self._call(self._session.was_committed(round_id))

    async def average(
        self, tensors: Iterable[torch.Tensor], **options: Unpack[CallOptions]
    ) -> RoundResult:
        """Replaces `tensors`, in place, with their weighted mean over a group of peers.

        It returns with the whole mean, or raises and leaves the tensors as they were. They must
        not change meanwhile. If a member fails, the others try again without it. A cancellation
        that comes while the mean is being copied in takes effect after the call has returned.

        Args:
            tensors: Floating-point tensors, with the same shapes and dtypes on every peer.
            buffers: Tensors that travel only if a contributor changed them, with the same shapes
                and dtypes on every peer. Floats then take the weighted mean, never clipped, and
                integers and bools the maximum, as part of the same round.
            changed: The indices of the buffers that this peer changed. By default, all of them.
            codec: Takes the place of the averager's, for this call. Buffers never take one.
            names: One for each tensor, for a `CodecChoice` to go by. By default, their indices.
            roles: Likewise. By default they are empty.
            error_feedback: Carries what a lossy codec drops from our values into the next call.
            keep_payloads: Fills `RoundResult.payloads`, so that the mean can be stored compactly.
            weight: This peer's weight in the mean. With 0, it uploads nothing and gets the mean.
                By default it is 1, or the weight in `group`.
            metadata: A small value that every member gets in the result.
            timeout: The seconds allowed for the whole call. By default there is no limit.
            topic: Only calls with the same topic average together.
            wait_for: The peers that are worth waiting for. By default, all of `peers`.
            patience: How long to wait for those once `min_peers` are ready; 5 s by default.
            group: Skips matchmaking for the first attempt. It comes from `form_group`, or from you.
            retry: With False, an aborted round raises `RoundFailedError` at once.
        """
        require_known("average", options, CallOptions.__optional_keys__)
        call = Call.of(self._node.peer_id, tensors, **options)
        return await self._run(call, may_apply=lambda: True)

    async def form_group(
        self, like: Iterable[torch.Tensor], **options: Unpack[SearchOptions]
    ) -> Group:
        """Does the matchmaking of `average` alone, for tensors of the shapes and dtypes of `like`.

        Pass the group to `average` when the values and the weight are known. Members wait 30 s for
        each other there. Any other call gives the group up. Give the same `buffers` to both calls;
        only the `changed` of `average` counts.
        """
        require_known("form_group", options, SearchOptions.__optional_keys__)
        if options.get("changed") is None:
            options["changed"] = ()  # Not all buffers need be able to travel.
        call = Call.of(self._node.peer_id, like, **options)
        async with self._turn(call):
            search = self._search(call, self._terms(call, self._coding(call)), call.weight)
            group = await self._call(self._find_group(search))
            self._session.hold_group()
            return group

    async def _open(self) -> None:
        self._session.open()
        if self._owns_membership:
            await self._membership.open(self._tasks)

    async def _close(self) -> None:
        async with self._one_call:  # A mean that is being copied in is copied whole.
            await self._session.close()
            if self._owns_membership:
                await self._membership.close()
            self._staging = StagingAreas()

    async def _run(self, call: Call, may_apply: Callable[[], bool]) -> RoundResult:
        costs = Costs(self._node.runtime.clock)
        async with self._turn(call) as time_limit:
            ours, exchanged = await self._call(self._agree(call, costs))
            try:
                if time_limit.expired() or not may_apply():
                    raise asyncio.CancelledError
                time_limit.reschedule(None)
                write = partial(apply, call, ours, exchanged, self._staging, self._node.peer_id)
                with costs.timing("apply"):
                    await finish_despite_cancellation(self._node.runtime.offload(write))
                runs = [] if call.keep_payloads else [*ours.runs.values(), *exchanged.runs]
                self._staging.runs = SpareRuns(runs)
            finally:
                ours.release()
            self._session.rest()
        return summarize(exchanged, costs, keep_payloads=call.keep_payloads)

    @asynccontextmanager
    async def _turn(self, call: Call) -> AsyncIterator[asyncio.Timeout]:
        """Gives one call at a time the session, within its timeout, and tidies up if it fails."""
        self._require_open()
        waiting_for, round_id = "an earlier call on this averager is still running", None
        try:
            async with asyncio.timeout(call.timeout) as time_limit, self._one_call:
                try:
                    self._round_in_doubt = None
                    self._session.claim(call.group)
                    yield time_limit
                except BaseException as error:
                    waiting_for = self._session.describe_wait()
                    if not isinstance(error, NoContributorsError):
                        self._round_in_doubt = round_id = self._session.round_in_doubt
                    if round_id is not None:
                        error.add_note(f"the others may have committed the round {round_id}")
                    self._session.rest()
                    raise
        except TimeoutError:
            message = f"no round of {self._name!r} finished in {call.timeout:g} s: {waiting_for}"
            raise RoundTimeoutError(message, round_id=round_id) from None

    async def _agree(self, call: Call, costs: Costs) -> tuple[Contribution, Exchanged]:
        """Returns a committed round. The caller must release the contribution."""
        with costs.timing("prepare"):
            ours, self._staging.tensors, self._staging.decoded = await self._node.runtime.offload(
                lambda: self._prepare(call)
            )
        try:
            return ours, await self._attempt_rounds(call, ours, costs)
        except BaseException:
            ours.release()
            raise

    async def _attempt_rounds(
        self, call: Call, contribution: Contribution, costs: Costs
    ) -> Exchanged:
        search, group = self._search(call, contribution.terms, contribution.weight), call.group
        while True:
            costs.attempts += 1
            with costs.timing("matchmaking"):
                if group is None:
                    group = await self._find_group(search)
                else:
                    await self._session.meet(group)
            outcome = await self._session.run_round(group, contribution, self._staging, costs)
            if isinstance(outcome, Exchanged):
                break
            with costs.timing("matchmaking"):
                await self._pause_before_retry(call, costs.attempts, outcome.reason)
            group = None
        if not outcome.factors:
            causes = [
                f"{p}: {h.excuse or 'its weight is zero'}" for p, h in outcome.headers.items()
            ]
            raise NoContributorsError(f"there is nothing to average ({'; '.join(causes)})")
        self._note_bandwidth(outcome, costs)
        return outcome

    def _note_bandwidth(self, outcome: Exchanged, costs: Costs) -> None:
        # What an aborted attempt sent may never have left.
        moved = min(costs.bytes_sent, costs.bytes_received) if costs.attempts == 1 else 0
        seconds = costs.seconds["exchange"] + costs.seconds["commit"]
        floor = sustained_rate(moved, len(outcome.headers) - 1, seconds)
        self._bandwidth.update(up=outcome.rates_up, down=outcome.rates_down, floor=floor)

    def _prepare(self, call: Call) -> tuple[Contribution, Staging, Staging]:
        for work in call.pending_work:
            work.synchronize()
        if call.error_feedback is not None:
            call.error_feedback._require_fit(call.tensors)
        coding = self._coding(call)
        return (
            prepare(
                call, coding, self._terms(call, coding), self._settings.clip, self._staging.runs
            ),
            self._staging.tensors.reused_for([call.tensors[index] for index in coding.plain]),
            self._staging.decoded.reused_for([call.tensors[index] for index in coding.staged]),
        )

    def _coding(self, call: Call) -> Coding:
        choices = self._settings.codec if call.codec is None else call.codec
        return Coding.of(choose_codecs(choices, call.tensors, call.names, call.roles), call.tensors)

    def _terms(self, call: Call, coding: Coding) -> bytes:
        settings = {"codec": coding.description, **self._settings.shared}
        buffers = BufferSchema.of(describe(call.buffers))
        return Schema(settings, describe(call.tensors), buffers).encode()

    def _search(self, call: Call, terms: bytes, weight: float) -> Search:
        declared = self._settings.bandwidth
        offer = Offer(
            topic=call.topic,
            terms=terms,
            min_peers=self._settings.min_peers,
            weight=weight,
            metadata=call.metadata,
            addresses=encode_addresses(self._node.addresses),
            bandwidth=self._bandwidth.estimate if declared is None else declared,
            measured=declared is None,
            hidden=self._node.reachability != Reachability.DIRECT,
        )
        return Search(offer=offer, patience=call.patience, wait_for=call.wait_for)

    async def _find_group(self, search: Search) -> Group:
        async def explain() -> None:
            while True:
                await asyncio.sleep(WAIT_NOTICE_SECONDS)
                logger.warning("%r is waiting: %s", self._name, self._session.describe_wait())

        notices = self._tasks.spawn(explain())
        try:
            return await self._session.form_group(search)
        finally:
            notices.cancel()

    async def _pause_before_retry(self, call: Call, attempts: int, reason: str) -> None:
        logger.info("a round of %r was aborted: %s", self._name, reason)
        if not call.retry or attempts == MAX_ATTEMPTS:
            rounds = f"{attempts} rounds in a row" if call.retry else "the round"
            raise RoundFailedError(f"{rounds} of {self._name!r} failed: {reason}")
        if attempts >= ATTEMPTS_WITHOUT_PAUSE:
            longest = MAX_PAUSE_SECONDS * attempts / MAX_ATTEMPTS
            await asyncio.sleep(self._node.runtime.random.uniform(0, longest))
