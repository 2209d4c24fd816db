"""One call to average: find a group, run the round, try again if it aborts, and apply it."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Unpack

import torch

from peergrad.averaging._call import Call, CallOptions
from peergrad.averaging._errors import NoContributorsError, RoundFailedError, RoundTimeoutError
from peergrad.averaging._exchange import Contribution, Exchanged
from peergrad.averaging._group import MAX_GROUP_SIZE, Group, encode_addresses
from peergrad.averaging._matchmaker import Search
from peergrad.averaging._result import RoundResult
from peergrad.averaging._session import AbortedError, Session
from peergrad.averaging._tensors import Source, Staging, count_elements, describe, is_finite
from peergrad.averaging._terms import Terms
from peergrad.averaging._wire_pb2 import Offer
from peergrad.dht import AsyncDHT
from peergrad.p2p import PeerId
from peergrad.utils import AsyncResource, UsageError, require_int, require_name

logger = logging.getLogger("peergrad.averaging")

# Each fault costs one attempt, so only a fault that keeps coming back uses them all.
MAX_ATTEMPTS = 30
ATTEMPTS_WITHOUT_PAUSE = 3
MAX_PAUSE_SECONDS = 1.0
WAIT_NOTICE_SECONDS = 30.0


class AsyncAverager(AsyncResource):
    """Averages tensors with the other averagers called `name`, on the running event loop.

    Args:
        dht: Where the averagers find each other. This one is announced from when it starts.
        name: What the averagers have in common. Several names may share a DHT.
        codec: How values travel. `"none"` sends them as they are.
        min_peers: The smallest group to be part of, counting this peer.
        group_size: The largest group. By default, all who are ready form one.
    """

    def __init__(
        self,
        dht: AsyncDHT,
        name: str,
        *,
        codec: str = "none",
        min_peers: int = 2,
        group_size: int | None = None,
    ) -> None:
        if not isinstance(dht, AsyncDHT):
            raise UsageError(f"dht must be an AsyncDHT here, not {type(dht).__name__}")
        if codec != "none":
            raise UsageError(f"unknown codec {codec!r}; the codecs are: 'none'")
        self._min_peers = require_int("min_peers", min_peers, minimum=1)
        if group_size is not None:
            group_size = require_int("group_size", group_size, minimum=self._min_peers)
        if (group_size or self._min_peers) > MAX_GROUP_SIZE:
            raise UsageError(f"a group has at most {MAX_GROUP_SIZE} members")
        super().__init__(parent=dht)
        self._node = dht.node
        self._name = require_name("name", name)
        self._group_size = group_size
        self._settings = {"codec": codec, "group_size": group_size}
        self._session = Session(dht, name)
        self._staging = Staging({})
        self._one_call = asyncio.Lock()

    @property
    def peers(self) -> tuple[PeerId, ...]:
        """The other averagers of this name that are alive and linked to this one."""
        return self._session.peers

    @property
    def in_round(self) -> bool:
        """Whether a call has found its group, as opposed to searching or being idle."""
        return self._session.group is not None

    async def average(
        self, tensors: Iterable[torch.Tensor], **options: Unpack[CallOptions]
    ) -> RoundResult:
        """Replaces `tensors`, in place, with their weighted mean over a group of peers.

        It returns with the whole mean, or raises and leaves the tensors as they were. They must
        not change meanwhile. If a member fails, the others try again without it. A cancellation
        that comes while the mean is being copied in takes effect after the call has returned.

        Args:
            tensors: Floating-point tensors, with the same shapes and dtypes on every peer.
            weight: This peer's weight in the mean; 1 by default. With 0, it only receives.
            metadata: A small value that every member gets in the result.
            timeout: The seconds allowed for the whole call. By default there is no limit.
            topic: Only calls with the same topic average together.
            wait_for: The peers that are worth waiting for. By default, all of `peers`.
            patience: How long to wait for those once `min_peers` are ready; 5 s by default.
        """
        return await self._run(Call.of(tensors, **options), may_apply=lambda: True)

    async def _open(self) -> None:
        await self._session.open()

    async def _close(self) -> None:
        async with self._one_call:  # A mean that is being copied in is copied whole.
            await self._session.close()
            self._staging = Staging({})

    async def _run(self, call: Call, may_apply: Callable[[], bool]) -> RoundResult:
        waiting_for, round_id = "an earlier call on this averager is still running", None
        try:
            async with asyncio.timeout(call.timeout) as time_limit, self._one_call:
                try:
                    result = await self._call(self._agree(call))
                    if time_limit.expired() or not may_apply():
                        raise asyncio.CancelledError
                    time_limit.reschedule(None)
                    await _finish_despite_cancellation(
                        self._node.runtime.offload(lambda: self._staging.copy_to(call.tensors))
                    )
                    return result
                except asyncio.CancelledError:
                    waiting_for = self._session.describe_wait()
                    round_id = self._session.round_in_doubt
                    raise
                finally:
                    self._session.rest()
        except TimeoutError:
            message = f"no round of {self._name!r} finished in {call.timeout:g} s: {waiting_for}"
            raise RoundTimeoutError(message, round_id=round_id) from None

    async def _agree(self, call: Call) -> RoundResult:
        """Leaves the mean of a committed round in the staging area."""
        contribution = await self._node.runtime.offload(lambda: self._prepare(call))
        if (counts := count_elements(call.tensors)) != self._staging.counts:
            self._staging = Staging(counts)
        offer = Offer(
            topic=call.topic,
            terms=contribution.terms,
            min_peers=self._min_peers,
            weight=contribution.weight,
            metadata=call.metadata,
            addresses=encode_addresses(self._node.addresses),
        )
        search = Search(
            offer=offer, group_size=self._group_size, patience=call.patience, wait_for=call.wait_for
        )
        notices = self._tasks.spawn(self._explain_long_waits())
        try:
            for attempt in itertools.count(1):
                group = await self._session.form_group(search)
                try:
                    exchanged = await self._session.run_round(group, contribution, self._staging)
                    break
                except AbortedError as aborted:
                    await self._pause_after(attempt, aborted)
        finally:
            notices.cancel()
        return _summarize(group, exchanged)

    def _prepare(self, call: Call) -> Contribution:
        terms = Terms(self._settings, describe(call.tensors)).encode()
        if call.weight == 0:
            return Contribution(terms=terms, weight=0, source=Source([]))
        for index, tensor in enumerate(call.tensors):
            if not is_finite(tensor.detach()):
                excuse = f"its tensor {index} holds NaN or infinity"
                return Contribution(terms=terms, weight=0, excuse=excuse, source=Source([]))
        return Contribution(terms=terms, weight=call.weight, source=Source(call.tensors))

    async def _pause_after(self, attempt: int, aborted: AbortedError) -> None:
        logger.info("a round of %r was aborted: %s", self._name, aborted)
        if attempt == MAX_ATTEMPTS:
            raise RoundFailedError(
                f"{MAX_ATTEMPTS} rounds of {self._name!r} in a row were aborted; "
                f"the last, because {aborted}"
            ) from None
        if attempt >= ATTEMPTS_WITHOUT_PAUSE:
            await asyncio.sleep(self._node.runtime.random.uniform(0, MAX_PAUSE_SECONDS))

    async def _explain_long_waits(self) -> None:
        while True:
            await asyncio.sleep(WAIT_NOTICE_SECONDS)
            if not self.in_round:
                logger.warning("%r is waiting: %s", self._name, self._session.describe_wait())


def _summarize(group: Group, exchanged: Exchanged) -> RoundResult:
    headers = exchanged.headers
    excuses = {member: header.excuse for member, header in headers.items() if header.excuse}
    if not any(header.weight for header in headers.values()):
        causes = [f"{member}: {excuses.get(member, 'its weight is zero')}" for member in headers]
        raise NoContributorsError(f"there is nothing to average ({'; '.join(causes)})")
    return RoundResult(
        id=group.id,
        weights={member: each.weight for member, each in headers.items() if not each.excuse},
        metadata=dict(group.metadata),
        excluded={**group.excluded, **excuses},
    )


async def _finish_despite_cancellation(work: Awaitable[None]) -> None:
    """Puts a cancellation off until the task next waits, when the caller has its result."""
    future, task = asyncio.ensure_future(work), asyncio.current_task()
    assert task is not None

    def cancel_again() -> None:
        # A timeout that caused it has withdrawn it by now, unless the task is still inside it.
        if task.cancelling() > cancellations:
            task.uncancel()
            task.cancel()

    cancellations = task.cancelling()
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future])
    if task.cancelling() > cancellations:
        asyncio.get_running_loop().call_soon(cancel_again)
    future.result()
