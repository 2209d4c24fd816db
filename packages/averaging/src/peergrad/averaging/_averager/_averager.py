"""A call to `average` prepares its tensors, tries rounds until one commits, and applies that one.

The caller's tensors are written only in the last step, which cannot be cancelled half way.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Unpack, cast

import torch

from peergrad.averaging._allreduce._all_reduce import AllReduceResult
from peergrad.averaging._allreduce._apply import apply
from peergrad.averaging._allreduce._bandwidth import sustained_rate
from peergrad.averaging._allreduce._costs import CostMeter
from peergrad.averaging._allreduce._input import AllReduceInput, PreparedInput, prepare
from peergrad.averaging._allreduce._segments import StagingAreas
from peergrad.averaging._averager._arguments import (
    CallArguments,
    CallOptions,
    MatchmakingArguments,
    SearchOptions,
    Tensors,
    require_known,
)
from peergrad.averaging._averager._cancellation import finish_despite_cancellation
from peergrad.averaging._averager._config import AveragerConfig, AveragerOptions
from peergrad.averaging._averager._result import RoundResult, summarize
from peergrad.averaging._averager._session import Session
from peergrad.averaging._errors import NoContributorsError, RoundFailedError, RoundTimeoutError
from peergrad.averaging._group._group import Group, encode_addresses
from peergrad.averaging._group._schema import schema_digest
from peergrad.averaging._matchmaking._matchmaker import Search
from peergrad.averaging._matchmaking._wire_pb2 import Offer
from peergrad.averaging._membership._directory import FixedPeers
from peergrad.averaging._membership._membership import Membership
from peergrad.averaging._tensors._memory import PayloadPool, Staging
from peergrad.dht import AsyncDHT
from peergrad.p2p import PeerId, Reachability
from peergrad.utils import AsyncResource, WaitNotice, require_name

logger = logging.getLogger("peergrad.averaging")

_EARLIER_CALL = "an earlier call on this averager is still running"


class AsyncAverager(AsyncResource):
    """Averages tensors with the other averagers called `name`, on the running event loop.

    Calls run one at a time. A peer whose shapes, dtypes, codecs, `group_size` or `clip` differ from
    most others' gets a `MismatchError`.

    Args:
        dht: Where the averagers find each other: an `AsyncDHT`, or `FixedPeers`.
        name: What the averagers have in common. Several names may share a node.
        codec: How values travel: `"none"`, the default, `"fp16"`, `"bf16"`, `"int8"`, `"int4"`,
            `"int2"`, `"topk"`, a `Codec`, a `CodecChoice`, or a list with one for each tensor.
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
        self._config = config = AveragerConfig.of(**options)
        # A `Membership` that is given serves one averager. Its owner opens it after making this.
        self._owns_membership = not isinstance(dht, Membership)
        if not isinstance(dht, Membership):
            is_partial = config.group_size is not None
            dht = Membership(dht, name, is_partial=is_partial, limits=config.limits.membership)
        super().__init__(parent=dht.parent)
        self._membership, self._node = dht, dht.node
        self._session = Session(dht, name, config, self._tasks)
        self._bandwidth = self._session.bandwidth
        self._staging = StagingAreas()
        self._one_call = asyncio.Lock()
        self._round_in_doubt: str | None = None

    @property
    def peers(self) -> tuple[PeerId, ...]:
        """These other averagers of this name are alive and linked to this one."""
        return self._session.peers

    @property
    def listed_peers(self) -> tuple[PeerId, ...]:
        """The DHT or the fixed list names these other averagers, dead or alive."""
        return tuple(sorted(self._membership.table.listed))

    @property
    def busy_peers(self) -> tuple[PeerId, ...]:
        """These of `peers` are in a group from matchmaking, as far as this one has heard.

        A peer counts from when its group forms until it has applied the result or given up.
        """
        return self._session.busy_peers

    @property
    def in_round(self) -> bool:
        """It holds while this peer is in a group, as opposed to searching for one or being idle."""
        return self._session.group is not None

    @property
    def round_in_doubt(self) -> str | None:
        """It names the round of the last call, if that was cut short after doing its part."""
        return self._round_in_doubt

    async def was_committed(self, round_id: str) -> bool:
        """Waits for the verdict on a recent round of ours, such as `round_in_doubt`."""
        self._require_open()
        with self._notice(partial(self._session.describe_verdict, round_id)):
            return await self._call(self._session.was_committed(round_id))

    async def average(self, tensors: Tensors, **options: Unpack[CallOptions]) -> RoundResult:
        """Replaces `tensors`, in place, with their weighted mean over a group of peers.

        It returns with the whole mean, or raises and leaves the tensors as they were. They must
        not change meanwhile. If a member fails, the others try again without it. A cancellation
        that comes while the mean is being copied in takes effect after the call has returned.

        Args:
            tensors: Floating-point tensors, with the same shapes and dtypes on every peer, on
                any device. With `EncodedTensors`, the means are in the result instead.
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
            attachment: Up to 2 MiB that every member gets in the result, if our values count.
            skip_if: Sees each group before the exchange, on the node's loop. If it returns a
                reason, our values are left out of that group's mean, which we still get.
            timeout: The seconds allowed for the whole call. By default there is no limit.
            topic: Only calls with the same topic average together.
            wait_for: The peers that are worth waiting for. By default, all of `peers`.
            patience: How long to wait for those once `min_peers` are ready; 5 s by default.
            group: Skips matchmaking for the first attempt. It comes from `form_group`, or from you.
            retry: With False, an aborted round raises `RoundFailedError` at once.
        """
        return await self.run_checked(self.check_call(tensors, options), may_apply=lambda: True)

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
        call = CallArguments.of(self._node.peer_id, self._config, like, cast(CallOptions, options))
        async with self._one_at_a_time(call):
            schema = call.input.encode_schema(call.input.plan_buckets(), self._config.shared)
            self._session.publish_schema(schema)
            search = self._search_for(call.matchmaking, schema, call.input.weight)
            group = await self._call(self._session.form_group(search))
            self._session.hold_group()
            return group

    # The blocking twin does the two halves of `average` on two threads, through these three.

    def check_call(self, tensors: Tensors, options: CallOptions) -> CallArguments:
        """Checks the arguments of `average`, on the thread that computed the tensors."""
        require_known("average", options, CallOptions.__optional_keys__)
        return CallArguments.of(self._node.peer_id, self._config, tensors, options)

    async def run_checked(self, call: CallArguments, may_apply: Callable[[], bool]) -> RoundResult:
        """Does the rest of `average`. It is cancelled if `may_apply` refuses the committed mean."""
        costs = CostMeter(self._node.runtime.clock)
        async with self._one_at_a_time(call) as time_limit:
            ours, result = await self._call(self._commit_a_round(call, costs))
            try:
                if time_limit.expired() or not may_apply():
                    raise asyncio.CancelledError
                time_limit.reschedule(None)
                write = partial(apply, call.input, ours, result, self._staging, self._node.peer_id)
                with costs.timing("apply"):
                    await finish_despite_cancellation(self._node.runtime.offload(write))
                flats = [] if call.keep_payloads else [*ours.flats.values(), *result.flats]
                self._staging.payloads = PayloadPool(flats)
                payloads = self._payloads(call, ours, result)
            finally:
                ours.release()
            # Nothing suspends from here on, so the caller has the result once `in_round` is False.
            self._session.end_call()
        return summarize(result, costs, payloads)

    async def wait_for_last_call(self) -> None:
        """Returns once the calls so far have ended, including any that were cancelled."""
        async with self._turn():
            pass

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

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        with self._notice(lambda: _EARLIER_CALL) if self._one_call.locked() else nullcontext():
            await self._one_call.acquire()
        try:
            yield
        finally:
            self._one_call.release()

    @asynccontextmanager
    async def _one_at_a_time(self, call: CallArguments) -> AsyncIterator[asyncio.Timeout]:
        """Gives one call at a time the session, within its timeout, and tidies up if it fails."""
        self._require_open()
        waiting_for, round_id = _EARLIER_CALL, None
        try:
            async with asyncio.timeout(call.timeout) as time_limit, self._turn():
                try:
                    self._round_in_doubt = None
                    self._session.begin_call(call.group)
                    with self._notice(self._session.describe_wait):
                        yield time_limit
                except BaseException as error:
                    waiting_for = self._session.describe_wait()
                    if not isinstance(error, NoContributorsError):
                        self._round_in_doubt = round_id = self._session.round_in_doubt
                    if round_id is not None:
                        error.add_note(f"the others may have committed the round {round_id}")
                    self._session.end_call()
                    raise
        except TimeoutError:
            message = f"no round of {self._name!r} finished in {call.timeout:g} s: {waiting_for}"
            raise RoundTimeoutError(message, round_id=round_id) from None

    async def _commit_a_round(
        self, call: CallArguments, costs: CostMeter
    ) -> tuple[PreparedInput, AllReduceResult]:
        """The caller must release the prepared input."""
        with costs.timing("prepare"):
            ours, self._staging.plain, self._staging.decoded = await self._node.runtime.offload(
                partial(self._prepare, call.input)
            )
        try:
            result = await self._attempt_rounds(call, ours, costs)
            _require_contributors(result)
        except BaseException:
            ours.release()
            raise
        self._note_bandwidth(result, costs)
        return ours, result

    def _prepare(self, given: AllReduceInput) -> tuple[PreparedInput, Staging, Staging]:
        """It runs on a worker thread, perhaps after its call has ended, so it assigns nothing."""
        with given.fence.in_order():
            ours = prepare(given, self._config.shared, self._staging.payloads)
            staged = [] if given.encoded else ours.plan.staged(given.tensors)
        return (
            ours,
            self._staging.plain.reused_for([given.tensors[index] for index in ours.plan.plain]),
            self._staging.decoded.reused_for([given.tensors[index] for index in staged]),
        )

    def _payloads(
        self, call: CallArguments, ours: PreparedInput, result: AllReduceResult
    ) -> dict[int, list[torch.Tensor]]:
        if not call.input.encoded:
            return result.payloads if call.keep_payloads else {}
        indices = ours.plan.plain
        means = self._staging.plain.hand_over([call.input.tensors[index] for index in indices])
        return result.payloads | {i: [mean] for i, mean in zip(indices, means, strict=True)}

    async def _attempt_rounds(
        self, call: CallArguments, ours: PreparedInput, costs: CostMeter
    ) -> AllReduceResult:
        self._session.publish_schema(ours.schema)
        search, group = self._search_for(call.matchmaking, ours.schema, ours.weight), call.group
        while True:
            costs.attempts += 1
            with costs.timing("matchmaking"):
                if group is None:
                    if call.skip_if is None:  # Otherwise our header depends on the group.
                        await self._session.send_ahead(ours, self._staging)
                    group = await self._session.form_group(search)
                else:
                    await self._session.meet(group)
            brought = ours.skipping(reason) if (reason := call.reason_to_skip(group)) else ours
            outcome = await self._session.run_round(group, brought, self._staging, costs)
            if isinstance(outcome, AllReduceResult):
                return outcome
            with costs.timing("matchmaking"):
                await self._pause_before_retry(call, costs.attempts, outcome.reason)
            group = None

    def _search_for(self, wanted: MatchmakingArguments, schema: bytes, weight: float) -> Search:
        declared, addresses = self._config.bandwidth, self._node.addresses
        # Peers on one machine have no links, and a probe would only measure its processors.
        is_local = bool(addresses) and all(each.is_loopback for each in addresses)
        offer = Offer(
            topic=wanted.topic,
            schema=schema_digest(schema),
            min_peers=self._config.min_peers,
            weight=weight,
            metadata=wanted.metadata,
            addresses=encode_addresses(addresses),
            bandwidth=self._bandwidth.estimate if declared is None else declared,
            measured=declared is None,
            wants_probe=declared is None and self._bandwidth.wants_probe and not is_local,
            hidden=self._node.reachability != Reachability.DIRECT,
        )
        return Search(offer=offer, patience=wanted.patience, wait_for=wanted.wait_for)

    def _notice(self, describe: Callable[[], str]) -> WaitNotice:
        seconds = self._config.limits.wait_notice_seconds
        return WaitNotice(
            logger, lambda: f"{self._name!r} is waiting: {describe()}", seconds=seconds
        )

    async def _pause_before_retry(self, call: CallArguments, attempts: int, reason: str) -> None:
        logger.info("a round of %r was aborted: %s", self._name, reason)
        limits = self._config.limits
        if not call.retry or attempts == limits.max_attempts:
            rounds = f"{attempts} rounds in a row" if call.retry else "the round"
            raise RoundFailedError(f"{rounds} of {self._name!r} failed: {reason}")
        if attempts >= limits.attempts_without_pause:
            longest = limits.max_pause_seconds * attempts / limits.max_attempts
            await asyncio.sleep(self._node.runtime.random.uniform(0, longest))

    def _note_bandwidth(self, result: AllReduceResult, costs: CostMeter) -> None:
        if result.probed not in (None, self._node.peer_id):
            return  # Our uploads did not start together, so their rates do not add up.
        # What an aborted attempt sent may never have left.
        moved = min(costs.bytes_sent, costs.bytes_received) if costs.attempts == 1 else 0
        seconds = costs.seconds["exchange"] + costs.seconds["commit"]
        floor = sustained_rate(moved, len(result.headers) - 1, seconds)
        self._bandwidth.update(up=result.rates_up, down=result.rates_down, floor=floor)
        if result.probed is not None:
            self._bandwidth.note_probe()


def _require_contributors(result: AllReduceResult) -> None:
    if not result.factors:
        causes = "; ".join(
            f"{member}: {header.skip_reason or 'its weight is zero'}"
            for member, header in result.headers.items()
        )
        raise NoContributorsError(f"there is nothing to average ({causes})")
