"""Does this peer's passes of one attempt, through all the plans that revise it.

A micro-batch passes each replica on its route once, whatever comes twice. When a plan gives it
another neighbour, we send that what we have kept of it. So a replica that takes over from a lost
one gets both the activations and their gradients again, and no other stage repeats anything.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from peergrad.p2p import PeerId
from peergrad.remote._pipeline._compute import Compute
from peergrad.remote._pipeline._limits import MAX_MEMBERS
from peergrad.remote._pipeline._local._parcel import VOID, Parcel
from peergrad.remote._pipeline._local._source import EvaluationSource, HeldBatch, TrainingSource
from peergrad.remote._pipeline._local._stage import LocalStage, MicroBatch, SpoiltError
from peergrad.remote._pipeline._roster import Roster
from peergrad.remote._pipeline._rounds._neighbours import NeighbourStreams, ParcelName
from peergrad.remote._pipeline._rules._plan import Plan
from peergrad.remote._pipeline._rules._planner import ready_at
from peergrad.remote._pipeline._settings import PipelineSettings

T = TypeVar("T")

# With fewer micro-batches left, a new plan would cost more than a further replica saves.
MIN_TO_SHARE = 4


class BrokenPlanError(Exception):
    """The plan cannot be finished. The work that we have done for it still holds."""


class LostWorkError(BrokenPlanError):
    """Our part of the attempt cannot be mended, so the next plan must begin another."""

    def __init__(self, reason: str, spoilt: int | None = None) -> None:
        super().__init__(reason)
        self.spoilt = spoilt
        """This micro-batch is the cause, and must not be tried again."""


@dataclass(frozen=True, kw_only=True)
class AttemptContext:
    """Holds what all the attempts of one peer share."""

    settings: PipelineSettings
    roster: Roster
    neighbours: NeighbourStreams
    compute: Compute


class Attempt:
    """It takes a backward pass before a forward one, and keeps few forward passes waiting."""

    def __init__(
        self,
        context: AttemptContext,
        plan: Plan,
        stage: LocalStage,
        source: TrainingSource | EvaluationSource,
        round_trip: float,
    ) -> None:
        """A micro-batch has taken `round_trip` seconds to come back to us in an empty pipeline."""
        self._context, self._stage, self._source = context, stage, source
        self._us, self._clock = context.roster.us, context.roster.clock
        self._usual_round_trip = round_trip
        self.plan = plan
        self._begun: set[int] = set()
        self._take_micro_batches()
        self._invited = set(plan.members)
        self._in_flight: dict[int, float] = {}
        self._kept: dict[ParcelName, Parcel | None] = {}
        self._kept_bytes = 0
        self.batches: dict[int, HeldBatch] = {}
        self.counted: list[int] = []
        self.weight = self.weighted_loss = 0.0
        self.busy_seconds, self.round_trip = 0.0, math.inf

    @property
    def queued(self) -> int:
        return sum(name.attempt == self.plan.attempt for name in self._context.neighbours.inbox)

    @property
    def unstarted(self) -> tuple[int, ...]:
        return tuple(sorted(self._todo))

    def follow(self, plan: Plan, failed: set[PeerId]) -> None:
        """Takes a plan that revises ours. What we had sent to the `failed` peers may be lost."""
        earlier, self.plan = self.plan, plan
        self._take_micro_batches()
        for name, parcel in self._kept.items():
            receiver = self._receiver_of(name, plan)
            if receiver in failed or receiver != self._receiver_of(name, earlier):
                if parcel is None:
                    raise LostWorkError("what a lost replica had been sent was not kept")
                self._context.neighbours.send(receiver, name, parcel)

    async def run_passes(self, require_intact: Callable[[], None]) -> None:
        """Returns once all our micro-batches are done. No pass is cut short if the plan breaks."""
        window = self._window()

        def can_go_on() -> bool:
            require_intact()
            self._invite_newcomers()
            return not (self._todo or self._in_flight) or self._next_pass(window) is not None

        while self._todo or self._in_flight:
            await self._context.roster.wait_until(can_go_on, self._describe_wait)
            name = self._next_pass(window)
            assert name is not None
            try:
                await (self._backward(name) if name.is_backward else self._forward(name))
            except SpoiltError:
                text = f"a micro-batch has given NaN or infinity in stage {self._stage.index}"
                raise LostWorkError(text, name.micro_batch) from None

    def _take_micro_batches(self) -> None:
        self._todo = {*self.plan.micro_batches_of(self._us)} - self._begun
        self._unread = deque(self.unstarted if self._stage.index == 0 else ())

    def _invite_newcomers(self) -> None:
        """Breaks the plan, once for each peer that has become ready to share what is left to us."""
        roster, plan = self._context.roster, self.plan
        self._invited |= plan.members.keys()
        if not plan.trains or len(self._todo) < MIN_TO_SHARE or len(plan.members) == MAX_MEMBERS:
            return
        for peer, each in ready_at(plan.history, roster.statuses).items():
            is_alike = (each.stage, each.generator) == (self._stage.index, self._stage.generator)
            if (
                is_alike
                and peer not in self._invited
                and not each.unlinked & roster.statuses.keys()
            ):
                self._invited.add(peer)
                raise BrokenPlanError(f"{peer} can take a part of stage {each.stage}")

    def _window(self) -> int:
        """Returns how many micro-batches must be in flight for this peer never to be idle."""
        plan, ours = self.plan, max(len(self.plan.micro_batches_of(self._us)), 1)
        later = sum(map(len, plan.replicas[self._stage.index :]))
        at_work = math.ceil(later * ours / max(plan.micro_batches, 1))
        on_their_way = (
            math.ceil(self._usual_round_trip * ours / plan.seconds) if plan.seconds else 0
        )
        return min(max(at_work, 1 + on_their_way) + 1, self._context.settings.max_in_flight)

    def _next_pass(self, window: int) -> ParcelName | None:
        inbox, attempt = self._context.neighbours.inbox, self.plan.attempt
        for name in [each for each in inbox if self._has_come_twice(each)]:
            del inbox[name]
        arrived = [name for name in inbox if name.attempt == attempt]
        if back := [e for e in arrived if e.is_backward and e.micro_batch in self._in_flight]:
            return min(back)
        if len(self._in_flight) >= window:
            return None
        if self._unread:
            return ParcelName(attempt, self._unread[0], is_backward=False)
        return min(
            (e for e in arrived if not e.is_backward and e.micro_batch in self._todo), default=None
        )

    def _has_come_twice(self, name: ParcelName) -> bool:
        is_awaited = name.is_backward and name.micro_batch in self._in_flight
        return (
            name.attempt == self.plan.attempt and name.micro_batch in self._begun and not is_awaited
        )

    async def _forward(self, name: ParcelName) -> None:
        index, stage = name.micro_batch, self._stage
        given = await self._read() if self._unread else self._context.neighbours.inbox.pop(name)
        self._todo.remove(index)
        self._begun.add(index)
        if isinstance(given, Parcel) and given.is_void:
            if not stage.is_last:
                self._send(name, VOID)
            return
        result = await self._timed(partial(stage.forward, index, given, trains=self.plan.trains))
        if stage.is_last:
            self.weight += result.weight
            self.weighted_loss += result.weight * result.loss
            self._finish(index, result.parcel)
        else:
            self._in_flight[index] = self._clock()
            self._send(name, result.parcel)

    async def _backward(self, name: ParcelName) -> None:
        index, given = name.micro_batch, self._context.neighbours.inbox.pop(name)
        self.round_trip = min(self.round_trip, self._clock() - self._in_flight.pop(index))
        self._finish(index, await self._timed(partial(self._stage.backward, index, given)))

    async def _read(self) -> MicroBatch | Parcel:
        index = self._unread.popleft()
        if (batch := await self._timed(self._source.take)) is None:
            return VOID
        if self.plan.trains:
            self.batches[index] = batch
        return VOID if batch.is_spoilt else batch.micro_batch

    def _finish(self, index: int, gradients: Parcel) -> None:
        self.counted += [] if gradients.is_void else [index]
        names = [ParcelName(self.plan.attempt, index, each) for each in (False, True)]
        if self._stage.index > 0:
            self._send(names[True], gradients)
        for name in names:
            if (parcel := self._kept.get(name)) and not self._is_worth_keeping(name):
                self._kept[name], self._kept_bytes = None, self._kept_bytes - parcel.nbytes

    def _is_worth_keeping(self, name: ParcelName) -> bool:
        """Nobody could take over from a stage's only replica, unless it has just lost another."""
        stage = self.plan.members[self._receiver_of(name, self.plan)].stage
        has_room = self._kept_bytes <= self._context.settings.max_kept_bytes
        return has_room and (len(self.plan.replicas[stage]) > 1 or bool(self.plan.revises))

    def _send(self, name: ParcelName, parcel: Parcel) -> None:
        self._kept[name], self._kept_bytes = parcel, self._kept_bytes + parcel.nbytes
        self._context.neighbours.send(self._receiver_of(name, self.plan), name, parcel)

    def _receiver_of(self, name: ParcelName, plan: Plan) -> PeerId:
        return plan.routes[self._stage.index + (-1 if name.is_backward else 1)][name.micro_batch]

    async def _timed(self, function: Callable[[], T]) -> T:
        started = self._clock()
        result = await self._context.compute(function)
        self.busy_seconds += self._clock() - started
        return result

    def _describe_wait(self) -> str:
        index, routes = self._stage.index, self.plan.routes
        if self._in_flight:
            return f"{routes[index + 1][min(self._in_flight)]} of stage {index + 1} owes gradients"
        return f"{routes[index - 1][min(self._todo)]} of stage {index - 1} owes a micro-batch"
