"""Runs the collectives of one step on the averager, as `StepMachine` asks for them."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from peergrad.averaging import (
    AsyncAverager,
    NoContributorsError,
    RoundFailedError,
    RoundResult,
    WaitList,
)
from peergrad.optim._local._contribution import Contribution
from peergrad.optim._local._round_metadata import majority
from peergrad.optim._local._updates import Update
from peergrad.optim._progress._status import Status
from peergrad.optim._step import _messages as m
from peergrad.optim._step._limits import StepLimits
from peergrad.p2p import AsyncNode, PeerId

T = TypeVar("T")


class Collectives:
    """It prepares each collective's tensors once, however long that collective waits."""

    def __init__(
        self,
        node: AsyncNode,
        averager: AsyncAverager,
        ours: Status,
        contribution: Contribution,
        limits: StepLimits,
    ) -> None:
        self._us, self._offload = node.peer_id, node.runtime.offload
        self._averager = averager
        self._head = ours.history
        self._subject = ours.config_digest + contribution.trainable
        self._contribution = contribution
        self._is_small = contribution.nbytes <= limits.max_inline_bytes
        self._wait_list = WaitList({})
        self._so_far: RoundResult | None = None
        """This is the result of the last collective, with the costs of all of this step's."""
        self._is_concluding = False

    @property
    def is_in_group(self) -> bool:
        """It holds from when a group forms until that aborts, or its outcome is known."""
        return self._averager.in_round or self._is_concluding

    def start(self, action: m.Average) -> Coroutine[Any, Any, tuple[m.Outcome, list[Update]]]:
        self._wait_list = WaitList(action.deadlines)
        if not action.follows:
            self._so_far = None
        return self._average(action)

    def revise(self, deadlines: Mapping[PeerId, float]) -> None:
        self._wait_list.revise(deadlines)

    async def _average(self, action: m.Average) -> tuple[m.Outcome, list[Update]]:
        ours, earlier = self._contribution, self._so_far
        collective = await self._compute(partial(ours.resume, earlier) if earlier else ours.begin)
        try:
            result = await self._averager.average(
                collective.tensors,
                weight=ours.samples,
                # Only peers with the same state meet, and only those who have come the same way.
                topic=self._head.branch(self._subject + action.follows.encode()).digest.hex(),
                wait_for=self._wait_list,
                patience=action.patience,
                **collective.options,
            )
        except RoundFailedError as error:
            return m.RoundFailed(str(error)), []
        except NoContributorsError as error:
            return m.Outvoted() if ours.voter.is_outvoted else m.NothingToAverage(error), []
        self._so_far = result = _with_costs_of(earlier, result) if earlier else result
        if not collective.is_last:
            return m.Reduced(result.id, frozenset(result.metadata)), []
        if ours.voter.is_outvoted:
            return m.Outvoted(), []
        self._is_concluding = True
        update = await self._compute(partial(ours.conclude, self._head, result, self._us))
        digest, holders = majority(result, "weights_digest")
        realign_with = () if ours.weights_digest in (None, digest) else holders
        return m.Committed(update.history, result.seconds["exchange"], realign_with), [update]

    async def _compute(self, function: Callable[[], T]) -> T:
        """A cancellation waits for the thread, so that two never use the contribution at once."""
        if self._is_small:
            return function()
        work = asyncio.ensure_future(self._offload(function))
        try:
            return await asyncio.shield(work)
        finally:
            if not work.done():
                await asyncio.wait([work])


def _with_costs_of(first: RoundResult, second: RoundResult) -> RoundResult:
    missing = {peer: why for peer, why in first.excluded.items() if peer not in second.weights}
    return replace(
        second,
        excluded={**missing, **second.excluded},
        attempts=first.attempts + second.attempts - 1,
        bytes_sent=first.bytes_sent + second.bytes_sent,
        bytes_received=first.bytes_received + second.bytes_received,
        seconds={phase: first.seconds[phase] + each for phase, each in second.seconds.items()},
    )
