"""Runs the collectives of one step on the averager, as `StepMachine` asks for them."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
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
from peergrad.optim._edits._drift import Drift
from peergrad.optim._local._contribution import Contribution
from peergrad.optim._local._round_metadata import RoundMetadata, majority
from peergrad.optim._local._updates import Update
from peergrad.optim._progress._status import Status
from peergrad.optim._step import _messages as m
from peergrad.optim._step._limits import StepLimits
from peergrad.p2p import AsyncNode, PeerId
from peergrad.utils import outlast_cancellation

T = TypeVar("T")


class Collectives:
    """It prepares each collective's tensors once, however long that collective waits."""

    def __init__(
        self,
        node: AsyncNode,
        averager: AsyncAverager,
        ours: Status,
        contribution: Contribution,
        drift: Drift,
        limits: StepLimits,
    ) -> None:
        self._us, self._offload = node.peer_id, node.runtime.offload
        self._averager = averager
        self._head = ours.history
        self._subject = ours.config_digest + contribution.trainable
        self._contribution = contribution
        self._drift = drift
        is_small = contribution.nbytes <= limits.max_inline_bytes
        self._is_quick = is_small and not contribution.uses_device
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
        collective = await self._compute(ours.resume if earlier else ours.begin)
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
            if (empty := ours.conclude_empty(self._head)) is not None:
                return m.Committed(empty.history), [empty]
            return m.Outvoted() if ours.voter.is_outvoted else m.NothingToAverage(error), []
        self._so_far = result = _with_costs_of(earlier, result) if earlier else result
        if not collective.is_last:
            return m.Reduced(result.id, frozenset(result.metadata)), []
        if ours.voter.is_outvoted:
            return m.Outvoted(), []
        self._is_concluding = True
        update = await self._compute(partial(ours.conclude, self._head, result, self._us))
        realign_with = self._peers_to_realign_with(result)
        return m.Committed(update.history, result.seconds["exchange"], realign_with), [update]

    def _peers_to_realign_with(self, result: RoundResult) -> Sequence[PeerId]:
        ours, trainable = self._contribution.metadata, self._contribution.trainable
        digest, holders = majority(result, "weights_digest")
        if digest is None or ours.weights_digest in (None, digest):
            return ()
        theirs = RoundMetadata.of(result, holders[0]).weights_sketch
        return (
            holders if self._drift.needs_realigning(ours.weights_sketch, theirs, trainable) else ()
        )

    async def _compute(self, function: Callable[[], T]) -> T:
        """A cancellation waits for the thread, so that two never use the contribution at once."""
        if self._is_quick:
            return function()
        return await outlast_cancellation(self._offload(function))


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
