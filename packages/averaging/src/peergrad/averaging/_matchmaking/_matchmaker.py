"""Matchmaking is a state machine with no I/O.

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
from typing import Any

from peergrad.averaging._group._group import MAX_GROUP_SIZE, MAX_REASON_CHARACTERS, Formation, Group
from peergrad.averaging._group._schema import SchemaLookup
from peergrad.averaging._matchmaking import _wire_pb2 as wire
from peergrad.averaging._matchmaking._grid import Line
from peergrad.averaging._matchmaking._invitations import InvitationCodec
from peergrad.averaging._matchmaking._limits import MatchmakingLimits
from peergrad.averaging._matchmaking._selection import (
    Offers,
    check_offer,
    choose_probed,
    describe_members,
    formation_of,
    group_of,
    mismatches,
    pick_members,
    select,
)
from peergrad.averaging._matchmaking._shards import reduces
from peergrad.averaging._matchmaking._view import AvailabilityView
from peergrad.averaging._matchmaking._wait_list import WaitList
from peergrad.p2p import PeerId
from peergrad.utils import MismatchError, ProtocolError, UsageError

# It leaves room to count on in a uint64.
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
    availability = wire.Availability.FromString(data)
    _check_turn(availability.turn)
    if availability.HasField("offer"):
        check_offer(availability.offer)
    return availability


def _check_turn(turn: int) -> None:
    if turn > MAX_TURN:
        raise ProtocolError("its turn is out of range")


def _encode(**kind: Any) -> bytes:
    return wire.LeaderAnswer(**kind).SerializeToString()


class Matchmaker:
    """Finds a group for one search at a time.

    After `seek`, `poll` it after each message or change of view, and at `wake_at`, until it has an
    `outcome`. `become_idle` ends a search early.
    """

    def __init__(
        self,
        us: PeerId,
        view: AvailabilityView,
        invitations: InvitationCodec,
        random: Random,
        limits: MatchmakingLimits,
        *,
        schema_of: SchemaLookup,
        announce: Callable[[wire.Availability], None],
        send: Callable[[PeerId, bytes], None],
        on_group: Callable[[Group, bool], None],
    ) -> None:
        """`send` takes a `LeaderAnswer`. `on_group(group, accepted)` hears of our groups."""
        self._us = us
        self._view = view
        self._invitations = invitations
        self._capacity = view.group_size or MAX_GROUP_SIZE
        self._limits = limits
        self._random = random
        self._schema_of = schema_of
        self._publish = announce
        self._send = send
        self._on_group = on_group
        self._ours = wire.Availability(idle=wire.Idle())
        self._search: Search | None = None
        self._search_id = random.getrandbits(62)  # It counts on from there, which compresses well.
        self._offered: object = None
        self._leave_grid_at = 0.0
        self._enough_since: float | None = None
        self._invited_until = -math.inf
        """Until then we wait for an invitation in full, and lead no group against its sender's."""
        self._banned_until: dict[PeerId, float] = {}
        self._former_members: dict[PeerId, str] = {}
        self.line: Line | None = None
        """It is our place in the grid, unless there is none or we have left it."""
        self.outcome: Group | UsageError | None = None
        self.formation = Formation()
        """It is that of the last group that we accepted."""
        self.wake_at: float | None = None

    @property
    def next_search_id(self) -> int:
        return self._search_id + 1

    def seek(self, search: Search, now: float) -> None:
        assert self._search is None, "the last search has not ended"
        self._search, self.outcome, self._enough_since = search, None, None
        self._search_id, self._invited_until = self.next_search_id, -math.inf
        self._leave_grid_at = now + search.patience + self._limits.takeover_seconds
        self._update_offer(search, now)

    def become_idle(self) -> None:
        """Ends any search, and forgets the call's aborted attempts."""
        self._search = self.outcome = self.wake_at = None
        self._banned_until.clear()
        self._former_members.clear()
        self._announce(wire.Availability(idle=wire.Idle()))

    def note_abort(self, group: Group, reason: str, culprit: PeerId | None, now: float) -> None:
        for member in group.members:
            self._former_members[member] = f"it was dropped after an aborted attempt: {reason}"
        if culprit is not None and culprit != self._us:
            self._banned_until[culprit] = now + self._limits.ban_seconds

    def receive(self, sender: PeerId, answer: wire.LeaderAnswer, now: float) -> None:
        """Raises `ProtocolError` if the answer is malformed."""
        match answer.WhichOneof("kind"):
            case "invitation" if invitation := self._invitations.restore(answer.invitation):
                self._consider(sender, invitation)
            case "invitation":
                self._send(sender, _encode(repeat_in_full=answer.invitation.round_id))
                self._invited_until = now + self._limits.takeover_seconds
            case "repeat_in_full":
                if invitation := self._invitations.take_full(sender, answer.repeat_in_full):
                    self._send(sender, _encode(invitation=invitation))
            case "refusal" if self._search and answer.refusal.search_id == self._search_id:
                self._refused(answer.refusal)

    def poll(self, now: float) -> None:
        if (search := self._search) is None:
            return
        assert self.outcome is None
        assert self._ours.HasField("offer")
        self._update_offer(search, now)
        offers = self._view.offers_like(self._ours.offer)
        is_held = now < self._invited_until or bool(self._view.relinking)
        must_wait = is_held or self._view.round_under_way(search.offer.topic)
        willing = [] if must_wait else select(offers)
        chosen = willing if any(reduces(offers[peer]) for peer in willing) else []
        timers = [self._invited_until, *self._banned_until.values()]
        timers += [self._leave_grid_at] if self.line else []
        self.wake_at = min((timer for timer in timers if timer > now), default=None)
        if self._us not in chosen:
            self._enough_since = None
            if not (chosen or must_wait or self._missing(offers)):
                self._give_up_on(offers, willing, now)
            return
        if self._enough_since is None:
            self._enough_since = now
        position = chosen.index(self._us)
        # The leader goes by the missing peers alone. The others must allow for its view of all.
        deadlines = {} if search.wait_for is None else search.wait_for.deadlines
        awaited = deadlines if position else self._missing(offers)
        impatient_at = self._enough_since + search.patience
        lead_at = max([impatient_at, *(deadlines.get(peer, impatient_at) for peer in awaited)])
        lead_at += position * self._limits.takeover_seconds
        is_complete = len(chosen) >= self._capacity or not self._missing(offers)
        if now >= lead_at or (position == 0 and is_complete):
            self._lead(chosen, offers)
        elif lead_at < math.inf:
            self.wake_at = min(lead_at, self.wake_at or lead_at)

    def describe_wait(self) -> str:
        view = self._view
        if self._search is None:
            return "the tensors are being prepared"
        if view.round_under_way(self._search.offer.topic):
            return "the others are in a round that began without us"
        if view.relinking:
            return f"{len(view.relinking)} other peers have lost their relay, and may be back soon"
        offers, needed = view.offers_like(self._ours.offer), self._search.offer.min_peers
        causes = []
        if view.unreachable:
            causes.append(f"{len(view.unreachable)} other peers are here but unreachable")
        elif not view.availabilities:
            causes.append("nobody else is here")
        if missing := self._missing(offers):
            causes.append(f"{len(missing)} other peers are here but not ready")
        if reason := mismatches(offers, self._schema_of).get(self._us):
            causes.append(reason)
        if len(offers) < needed:
            causes.append(f"{len(offers)} of the {needed} peers needed are ready")
        return "; ".join(causes) or "the peers that are ready cannot all work with each other"

    def _missing(self, offers: Offers) -> list[PeerId]:
        assert self._search is not None
        wait_for = self._search.wait_for
        awaited = None if wait_for is None else wait_for.deadlines
        expected = [] if self._ours.offer.off_grid else self._view.expected(self.line)
        return [p for p in expected if p not in offers and (awaited is None or p in awaited)]

    def _give_up_on(self, offers: Offers, willing: list[PeerId], now: float) -> None:
        """All whom we expect are here, and make no group. If waiting is futile, all should hear."""
        if self.line is not None:  # One line says nothing about the swarm, so look further.
            self._leave_grid_at = self.wake_at = now
        elif not self._ours.offer.off_grid or offers.keys() >= self._view.availabilities.keys():
            for peer, reason in mismatches(offers, self._schema_of).items():
                self._refuse(peer, offers, reason)
            for peer in willing if self._search else ():
                reason = "every peer has a bandwidth of 0, so none can reduce"
                self._refuse(peer, offers, reason, mismatch=False)

    def _update_offer(self, search: Search, now: float) -> None:
        self._banned_until = {peer: at for peer, at in self._banned_until.items() if at > now}
        line, grid = self._view.catch_up_with_line(), self._view.grid
        # A peer whose line does not come together takes any group that will have it.
        off_grid = line is not None and now >= self._leave_grid_at and self._enough_since is None
        off_grid |= self._ours.offer.off_grid and self._ours.offer.search_id == self._search_id
        self.line = None if off_grid else line
        avoided = sorted({*self._view.unreachable, *self._banned_until})
        # Most polls change none of this.
        facts = self._search_id, avoided, self._view.turn, line, off_grid, grid and grid.size
        if facts == self._offered:
            return
        self._offered = facts
        availability = wire.Availability(offer=search.offer)
        availability.offer.MergeFrom(
            wire.Offer(
                search_id=self._search_id,
                avoided=map(bytes, avoided),
                line=f"{self._view.turn}/{line.name}" if line else "",
                off_grid=off_grid,
                swarm_size=grid.size if grid else 0,
            )
        )
        self._invitations.note_offer(self._us, availability.offer)
        self._announce(availability)

    def _lead(self, chosen: list[PeerId], offers: Offers) -> None:
        members = pick_members(self._us, chosen, offers, self._capacity, self._random)
        assert members[0] == self._us
        assert len(members) <= self._capacity
        assert all(offers[peer].schema == offers[self._us].schema for peer in members)
        excluded = dict.fromkeys(offers.keys() - chosen, "it cannot work with every member")
        if len(members) < self._capacity:
            for peer in self._missing(offers):
                availability = self._view.availabilities.get(peer, wire.Availability())
                aside = (
                    availability.HasField("offer")
                    and availability.offer.topic != offers[self._us].topic
                )
                excluded[peer] = "it has another topic" if aside else "it was not ready in time"
        for peer, reason in self._former_members.items():
            if peer in excluded or not (peer in self._view.availabilities or peer == self._us):
                excluded[peer] = reason
        for peer, reason in mismatches(offers, self._schema_of).items():
            if offers[peer].schema != offers[self._us].schema:
                excluded[peer] = reason
                self._refuse(peer, offers, reason)
        described = describe_members(members, offers)
        invitation = wire.Invitation(
            topic=offers[self._us].topic,
            turn=self._view.turn,
            round_id=self._random.randbytes(16).hex(),
            members=described,
            probed=choose_probed(described, offers),
            excluded=[
                wire.ExcludedPeer(
                    peer_id=bytes(peer), reason=excluded[peer][:MAX_REASON_CHARACTERS]
                )
                for peer in sorted(excluded)
            ],
        )
        answer = _encode(invitation=self._invitations.abridge(invitation))
        for peer in members[1:]:
            self._send(peer, answer)
            # Should the round abort before the peer says that it is busy, using its offer again
            # would abort the next one too.
            self._view.assume_busy(peer)
        self._consider(self._us, invitation)
        assert isinstance(self.outcome, Group), "a leader accepts its own invitation"

    def _consider(self, leader: PeerId, invitation: wire.Invitation) -> None:
        group, search = group_of(invitation), self._search
        _check_turn(invitation.turn)
        if self._us not in group.members:
            raise ProtocolError("the leader invited us to a group that lacks us")
        if group.members[0] != leader:
            raise ProtocolError("the leader of a group must be its first member")
        search_id = invitation.members[group.members.index(self._us)].search_id
        if search is None or search_id != self._search_id:
            self._on_group(group, False)
            return
        if len(group.members) < search.offer.min_peers:
            raise ProtocolError("the leader formed a group smaller than our min_peers")
        self._search, self.outcome = None, group
        self.formation = formation_of(invitation, group)
        self._view.advance_to(invitation.turn)
        self._announce(wire.Availability(busy=wire.Busy(topic=search.offer.topic)))
        self._on_group(group, True)

    def _refuse(self, peer: PeerId, offers: Offers, reason: str, *, mismatch: bool = True) -> None:
        refusal = wire.Refusal(search_id=offers[peer].search_id, reason=reason, mismatch=mismatch)
        if peer == self._us:
            self._refused(refusal)
        else:
            self._send(peer, _encode(refusal=refusal))

    def _refused(self, refusal: wire.Refusal) -> None:
        kind, reason = MismatchError if refusal.mismatch else UsageError, refusal.reason
        assert self._search is not None
        self._search = None
        self.outcome = kind(f"this peer cannot average, since {reason[:MAX_REASON_CHARACTERS]}")

    def _announce(self, availability: wire.Availability) -> None:
        availability.turn = self._view.turn
        if availability != self._ours:
            self._ours = availability
            self._publish(availability)
