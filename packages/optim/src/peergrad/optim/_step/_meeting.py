"""The exchanges of one step: whom they wait for, and when they are no longer worth having."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from peergrad.averaging import AsyncAverager, RoundResult
from peergrad.optim._local._updates import Collective, Contribution
from peergrad.optim._progress._progress import Call
from peergrad.optim._progress._tracker import Tracker
from peergrad.optim._state._history import History
from peergrad.optim._wire_pb2 import Status
from peergrad.p2p import PeerId
from peergrad.utils import Runtime

# Time for the others' offers to arrive.
MIN_PATIENCE_SECONDS = 1.0
# The others get time to copy and encode their tensors at this rate, which a slow CPU can keep up.
PREPARED_BYTES_PER_SECOND = 2**25


class Meeting:
    def __init__(
        self,
        averager: AsyncAverager,
        tracker: Tracker,
        runtime: Runtime,
        head: History,
        contribution: Contribution,
        *,
        min_peers: int,
        is_stale: bool,
        replay_seconds: float,
    ) -> None:
        self._averager = averager
        self._tracker = tracker
        self._clock, self._offload = runtime.clock, runtime.offload
        self._head = head
        self._contribution = contribution
        self._min_peers = min_peers
        self._is_stale = is_stale
        self._replay_seconds = replay_seconds
        self._grace_seconds = contribution.dense_bytes / PREPARED_BYTES_PER_SECOND
        self._called_at = self._clock()
        self._sketched: RoundResult | None = None
        """If our round follows a sketch, that exchange."""

    @property
    def has_samples(self) -> bool:
        """Ours, or those of a peer that has called the step."""
        return bool(self._contribution.samples or self._tracker.progress.callers(self._head))

    async def hold(self) -> RoundResult | None:
        """Returns None if nobody has samples any more, or a better history has turned up."""
        while True:
            self._announce(sketched=None)
            if not self._is_worthwhile():
                return None
            if self._is_left_out():
                await self._tracker.wait_for_news()
            elif result := await self._collectives():
                return result

    async def _collectives(self) -> RoundResult | None:
        collective = await self._offload(self._contribution.begin)
        result = await self._average(collective.tensors, **collective.options)
        while result is not None and not collective.is_last:
            self._announce(sketched=result)
            collective = await self._offload(partial(self._contribution.resume, result))
            result = await self._follow_up(result, collective)
        return result

    async def _follow_up(self, earlier: RoundResult, collective: Collective) -> RoundResult | None:
        while self._is_worthwhile():
            if result := await self._average(collective.tensors, **collective.options):
                return _with_costs_of(earlier, result)
        return None

    async def _average(self, tensors: list[torch.Tensor], **options: Any) -> RoundResult | None:
        averager, ours, awaited = self._averager, self._contribution, self._awaited()
        patience = max([MIN_PATIENCE_SECONDS, *awaited.values()])
        impatient_at = self._clock() + patience
        subject = self._tracker.status.kind + ours.trainable + self._sketch_id.encode()

        def is_current() -> bool:
            now_awaited = self._awaited().keys()
            if not now_awaited <= awaited.keys():
                return False
            # The averager itself stops waiting for the dead, and at the end of its patience.
            is_ending = self._clock() + MIN_PATIENCE_SECONDS > impatient_at
            return is_ending or now_awaited == awaited.keys() & averager.peers

        call = asyncio.create_task(
            averager.average(
                tensors,
                weight=ours.samples,
                topic=self._head.branch(subject).digest.hex(),
                wait_for=awaited.keys(),
                patience=patience,
                **options,
            )
        )

        def may_go_on() -> bool:
            # Members of our own round report the next step while we are still finishing it.
            if averager.in_round:
                return True
            self._tracker.claim()  # We may be waiting for the very peers that must give way.
            return self._is_worthwhile() and not self._is_left_out() and is_current()

        return call.result() if await self._tracker.run_while(may_go_on, call) else None

    @property
    def _sketch_id(self) -> str:
        return "" if self._sketched is None else self._sketched.id

    def _announce(self, *, sketched: RoundResult | None) -> None:
        if sketched is not self._sketched:
            self._sketched, self._called_at = sketched, self._clock()
        self._tracker.announce(
            Status.READY,
            ready_samples=self._contribution.samples,
            is_stale=self._is_stale,
            sketch_id=self._sketch_id,
        )

    def _is_worthwhile(self) -> bool:
        if self._sketched is not None and len(self._awaited()) + 1 < self._min_peers:
            return False  # Newcomers can help only if we all start again.
        return self.has_samples and self._tracker.better_than(self._head) is None

    def _is_left_out(self) -> bool:
        """Whether others have made a sketch without us. To make our own would fork the run."""
        sketchers = self._tracker.progress.sketchers(self._head)
        return self._sketched is None and any(peer in self._averager.peers for peer in sketchers)

    def _awaited(self) -> Mapping[PeerId, float]:
        progress = self._tracker.progress
        peers = tuple(
            peer for peer in self._averager.peers if peer not in self._tracker.incompatible
        )
        call = Call(
            self._head, self._called_at, self._grace_seconds, self._replay_seconds, self._sketch_id
        )
        if self._sketched is not None:
            peers = tuple(peer for peer in peers if peer in self._sketched.metadata)
        return progress.awaited(peers, call, self._clock())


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
