"""Matchmaking, as a state machine with no I/O.

Each averager tells its linked peers whether it is idle, ready (with an offer) or busy in a round.
The lowest id among the ready leads, of those that can be dialled if there are any: once everyone
awaited is ready, the group is full or its patience has run out, it sends the group to the members.

Views may differ, so two leaders may invite one peer. It takes the first invitation and declines
the other, whose round is then aborted and tried again. Safety rests on the commit alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from peergrad.averaging._group._group import MAX_GROUP_SIZE, MAX_REASON_CHARACTERS, Group
from peergrad.averaging._matchmaking import _wire_pb2 as wire
from peergrad.averaging._matchmaking._grid import Line
from peergrad.averaging._matchmaking._selection import (
    Offers,
    check_offer,
    describe_members,
    group_of,
    mismatches,
    pick_members,
    select,
)
from peergrad.averaging._matchmaking._shards import reduces
from peergrad.averaging._matchmaking._swarm_view import SwarmView
from peergrad.averaging._matchmaking._wait_list import WaitList
from peergrad.p2p import PeerId
from peergrad.utils import MismatchError, ProtocolError, UsageError

# A leader that sees fewer peers than we do may never act. Each rank waits this much longer than
# the one before, on top of its patience, and then leads.
TAKEOVER_SECONDS = 3.0
# A peer that spoiled a round is kept out of the retries for this long.
SHUN_SECONDS = 10.0
MAX_TURN = 2**62


@dataclass(frozen=True, kw_only=True)
class Search:
    """It says what one call offers, and whom it waits for."""

    offer: wire.Offer
    patience: float
    wait_for: WaitList | None = None
    """By default, it waits for every linked averager."""


def parse_availability(data: bytes) -> wire.Availability:
    """Raises `ProtocolError` if it is malformed."""
    status = wire.Availability.FromString(data)
    _check_turn(status.turn)
    if status.HasField("offer"):
        check_offer(status.offer)
    return status


def _check_turn(turn: int) -> None:
    if turn > MAX_TURN:
        raise ProtocolError("its turn is out of range")


class Matchmaker:
    """`poll` it after each message or change of view, and at `wake_at`, for an `outcome`."""

    def __init__(
        self,
        us: PeerId,
        view: SwarmView,
        group_size: int | None,
        random: Random,
        *,
        announce: Callable[[wire.Availability], None],
        send: Callable[[PeerId, wire.Answer], None],
        on_group: Callable[[Group, bool], None],
    ) -> None:
        """`on_group(group, accepted)` hears of every group that names us."""
        self._us = us
        self._view = view
        self._capacity = group_size or MAX_GROUP_SIZE
        self._random = random
        self._publish = announce
        self._send = send
        self._on_group = on_group
        self._status = wire.Availability(idle=wire.Idle())
        self._search: Search | None = None
        self._ticket = 0
        self._stray_at = 0.0
        self._enough_since: float | None = None
        self._shunned_until: dict[PeerId, float] = {}
        self._former_members: dict[PeerId, str] = {}
        self.line: Line | None = None
        """Our place in the grid, unless there is none or we have strayed from it."""
        self.outcome: Group | UsageError | None = None
        self.wake_at: float | None = None

    def seek(self, search: Search, now: float) -> None:
        self._search, self.outcome, self._enough_since = search, None, None
        self._ticket = self._random.getrandbits(64)
        self._stray_at = now + search.patience + TAKEOVER_SECONDS
        self._update_offer(search, now)

    def rest(self) -> None:
        self._search = self.outcome = self.wake_at = None
        self._shunned_until.clear()
        self._former_members.clear()
        self._announce(wire.Availability(idle=wire.Idle()))

    def note_abort(self, group: Group, reason: str, culprit: PeerId | None, now: float) -> None:
        for member in group.members:
            self._former_members[member] = f"it was dropped after an aborted attempt: {reason}"
        if culprit is not None and culprit != self._us:
            self._shunned_until[culprit] = now + SHUN_SECONDS

    def receive(self, sender: PeerId, answer: wire.Answer) -> None:
        """Raises `ProtocolError` if the answer is malformed."""
        match answer.WhichOneof("kind"):
            case "invitation":
                self._consider(sender, answer.invitation)
            case "refusal" if self._search and answer.refusal.ticket == self._ticket:
                self._refused(answer.refusal)

    def poll(self, now: float) -> None:
        if (search := self._search) is None:
            return
        self._update_offer(search, now)
        offers = self._view.offers_like(self._status.offer)
        must_wait = self._view.round_under_way(search.offer.topic)
        willing = [] if must_wait else select(offers)
        chosen = willing if any(reduces(offers[peer]) for peer in willing) else []
        timers = [*self._shunned_until.values(), *([self._stray_at] if self.line else [])]
        self.wake_at = min((timer for timer in timers if timer > now), default=None)
        if self._us not in chosen:
            self._enough_since = None
            if not (chosen or must_wait or self._missing(offers)):
                self._give_up_on(offers, willing, now)
            return
        if self._enough_since is None:
            self._enough_since = now
        rank = chosen.index(self._us)
        # The leader goes by the missing peers alone. The others must allow for its view of all.
        deadlines = {} if search.wait_for is None else search.wait_for.deadlines
        awaited = deadlines if rank else self._missing(offers)
        impatient_at = self._enough_since + search.patience
        lead_at = max([impatient_at, *(deadlines.get(peer, impatient_at) for peer in awaited)])
        lead_at += rank * TAKEOVER_SECONDS
        is_complete = len(chosen) >= self._capacity or not self._missing(offers)
        if now >= lead_at or (rank == 0 and is_complete):
            self._lead(chosen, offers)
        elif lead_at < math.inf:
            self.wake_at = min(lead_at, self.wake_at or lead_at)

    def describe_wait(self) -> str:
        view = self._view
        if self._search is None:
            return "the tensors are being prepared"
        if view.round_under_way(self._search.offer.topic):
            return "the others are in a round that began without us"
        offers, needed = view.offers_like(self._status.offer), self._search.offer.min_peers
        causes = []
        if view.unreachable:
            causes.append(f"{len(view.unreachable)} other peers are here but unreachable")
        elif not view.statuses:
            causes.append("nobody else is here")
        if missing := self._missing(offers):
            causes.append(f"{len(missing)} other peers are here but not ready")
        if reason := mismatches(offers).get(self._us):
            causes.append(reason)
        if len(offers) < needed:
            causes.append(f"{len(offers)} of the {needed} peers needed are ready")
        return "; ".join(causes) or "the peers that are ready cannot all work with each other"

    def _missing(self, offers: Offers) -> list[PeerId]:
        assert self._search is not None
        wait_for = self._search.wait_for
        awaited = None if wait_for is None else wait_for.deadlines
        expected = [] if self._status.offer.stray else self._view.expected(self.line)
        return [p for p in expected if p not in offers and (awaited is None or p in awaited)]

    def _give_up_on(self, offers: Offers, willing: list[PeerId], now: float) -> None:
        """All whom we expect are here, and make no group. If waiting is futile, all should hear."""
        if self.line is not None:  # One line says nothing about the swarm, so look further.
            self._stray_at = self.wake_at = now
        elif not self._status.offer.stray or offers.keys() >= self._view.statuses.keys():
            for peer, reason in mismatches(offers).items():
                self._refuse(peer, offers, reason)
            for peer in willing if self._search else ():
                reason = "every peer has a bandwidth of 0, so none can reduce"
                self._refuse(peer, offers, reason, mismatch=False)

    def _update_offer(self, search: Search, now: float) -> None:
        self._shunned_until = {peer: at for peer, at in self._shunned_until.items() if at > now}
        line, grid = self._view.current_line(), self._view.grid
        # A peer whose line does not come together takes any group that will have it.
        stray = line is not None and now >= self._stray_at and self._enough_since is None
        stray |= self._status.offer.stray and self._status.offer.ticket == self._ticket
        self.line = None if stray else line
        status = wire.Availability(offer=search.offer)
        status.offer.MergeFrom(
            wire.Offer(
                ticket=self._ticket,
                avoided=map(bytes, sorted({*self._view.unreachable, *self._shunned_until})),
                line=f"{self._view.turn}/{line.name}" if line else "",
                stray=stray,
                swarm_size=grid.size if grid else 0,
            )
        )
        self._announce(status)

    def _lead(self, chosen: list[PeerId], offers: Offers) -> None:
        members = pick_members(self._us, chosen, offers, self._capacity, self._random)
        excluded = dict.fromkeys(offers.keys() - chosen, "it cannot work with every member")
        if len(members) < self._capacity:
            for peer in self._missing(offers):
                status = self._view.statuses.get(peer, wire.Availability())
                aside = status.HasField("offer") and status.offer.topic != offers[self._us].topic
                excluded[peer] = "it has another topic" if aside else "it was not ready in time"
        for peer, reason in self._former_members.items():
            if peer in excluded or not (peer in self._view.statuses or peer == self._us):
                excluded[peer] = reason
        for peer, reason in mismatches(offers).items():
            if offers[peer].terms != offers[self._us].terms:
                excluded[peer] = reason
                self._refuse(peer, offers, reason)
        invitation = wire.Invitation(
            topic=offers[self._us].topic,
            turn=self._view.turn,
            round_id=self._random.randbytes(16).hex(),
            members=describe_members(members, offers),
            excluded=[
                wire.Exclusion(peer_id=bytes(peer), reason=excluded[peer][:MAX_REASON_CHARACTERS])
                for peer in sorted(excluded)
            ],
        )
        for peer in members[1:]:
            self._send(peer, wire.Answer(invitation=invitation))
            # Should the round abort before the peer says that it is busy, using its offer again
            # would abort the next one too.
            self._view.spend_offer(peer)
        self._consider(self._us, invitation)

    def _consider(self, leader: PeerId, invitation: wire.Invitation) -> None:
        group, search = group_of(invitation), self._search
        _check_turn(invitation.turn)
        if self._us not in group.members:
            raise ProtocolError("the leader invited us to a group that lacks us")
        if group.members[0] != leader:
            raise ProtocolError("the leader of a group must be its first member")
        ticket = invitation.members[group.members.index(self._us)].ticket
        if search is None or ticket != self._ticket:
            self._on_group(group, False)
            return
        if len(group.members) < search.offer.min_peers:
            raise ProtocolError("the leader formed a group smaller than our min_peers")
        self._search, self.outcome = None, group
        self._view.turn = max(self._view.turn, invitation.turn)
        self._announce(wire.Availability(busy=wire.Busy(topic=search.offer.topic)))
        self._on_group(group, True)

    def _refuse(self, peer: PeerId, offers: Offers, reason: str, *, mismatch: bool = True) -> None:
        refusal = wire.Refusal(ticket=offers[peer].ticket, reason=reason, mismatch=mismatch)
        if peer == self._us:
            self._refused(refusal)
        else:
            self._send(peer, wire.Answer(refusal=refusal))

    def _refused(self, refusal: wire.Refusal) -> None:
        kind, reason = MismatchError if refusal.mismatch else UsageError, refusal.reason
        self._search = None
        self.outcome = kind(f"this peer cannot average, since {reason[:MAX_REASON_CHARACTERS]}")

    def _announce(self, status: wire.Availability) -> None:
        status.turn = self._view.turn
        if status != self._status:
            self._status = status
            self._publish(status)
