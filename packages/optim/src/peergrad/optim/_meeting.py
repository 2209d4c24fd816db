"""The round of one step: whom it waits for, and when it is no longer worth having."""

import asyncio
from collections.abc import Mapping

from peergrad.averaging import AsyncAverager, RoundResult
from peergrad.optim._ballot import Ballot
from peergrad.optim._history import History
from peergrad.optim._tracker import Tracker
from peergrad.optim._updates import Contribution
from peergrad.p2p import PeerId
from peergrad.utils import Clock

# Time for the others' offers to arrive.
MIN_PATIENCE_SECONDS = 1.0


class Meeting:
    def __init__(
        self,
        averager: AsyncAverager,
        tracker: Tracker,
        clock: Clock,
        head: History,
        contribution: Contribution,
        ballot: Ballot,
    ) -> None:
        self._averager = averager
        self._tracker = tracker
        self._clock = clock
        self._head = head
        self._contribution = contribution
        self._ballot = ballot
        self._called_at = clock()

    @property
    def has_samples(self) -> bool:
        """Ours, or those of a peer that has called the step."""
        return bool(self._contribution.samples or self._tracker.progress.callers(self._head))

    async def hold(self) -> RoundResult | None:
        """Returns None if nobody has samples any more, or a better history has turned up."""
        while self._is_worthwhile():
            if (result := await self._average(self._awaited())) is not None:
                return result
        return None

    async def _average(self, awaited: Mapping[PeerId, float]) -> RoundResult | None:
        averager, ours = self._averager, self._contribution
        patience = max([MIN_PATIENCE_SECONDS, *awaited.values()])
        impatient_at = self._clock() + patience

        def is_current() -> bool:
            now_awaited = self._awaited().keys()
            if not now_awaited <= awaited.keys():
                return False
            # The averager itself stops waiting for the dead, and at the end of its patience.
            is_ending = self._clock() + MIN_PATIENCE_SECONDS > impatient_at
            return is_ending or now_awaited == awaited.keys() & averager.peers

        call = asyncio.create_task(
            averager.average(
                ours.tensors,
                buffers=ours.buffers,
                changed=ours.changed_buffers,
                weight=ours.samples,
                metadata=self._ballot.to_metadata(),
                topic=self._head.branch(self._tracker.status.kind + ours.trainable).digest.hex(),
                wait_for=awaited.keys(),
                patience=patience,
            )
        )

        def may_go_on() -> bool:
            # Members of our own round report the next step while we are still finishing it.
            return averager.in_round or (self._is_worthwhile() and is_current())

        return call.result() if await self._tracker.run_while(may_go_on, call) else None

    def _is_worthwhile(self) -> bool:
        return self.has_samples and self._tracker.progress.better_than(self._head) is None

    def _awaited(self) -> dict[PeerId, float]:
        progress, now = self._tracker.progress, self._clock()
        return progress.awaited(self._averager.peers, self._head, self._called_at, now)
