"""Matchmaking, as a state machine with no I/O.

Each averager tells its linked peers whether it is idle, ready (with an offer) or busy in a round.
The lowest id among the ready leads: once everyone awaited is ready, the group is full or its
patience has run out, it sends the group to the members.

Views may differ, so two leaders may invite one peer. It takes the first invitation and declines
the other, whose round is then aborted and tried again. Safety rests on the commit alone.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from random import Random

from peergrad.averaging import _wire_pb2 as wire
from peergrad.averaging._group import MAX_GROUP_SIZE, Group, parse_addresses, parse_metadata
from peergrad.averaging._selection import commonest_terms, select
from peergrad.averaging._terms import describe_difference
from peergrad.p2p import PeerId
from peergrad.utils import MismatchError, ProtocolError, UsageError, require_number

# A leader that sees fewer peers than we do may never act. Each rank waits this much longer than
# the one before, on top of its patience, and then leads.
TAKEOVER_SECONDS = 3.0
# A peer that spoiled a round is kept out of the retries for this long.
SHUN_SECONDS = 10.0
MAX_REASON_CHARACTERS = 500


@dataclass(frozen=True, kw_only=True)
class Search:
    offer: wire.Offer
    group_size: int | None
    patience: float
    wait_for: Collection[PeerId] | None = None


class Matchmaker:
    """Feed it events, and call `poll` after each and at `wake_at`, until there is an `outcome`."""

    def __init__(
        self,
        us: PeerId,
        random: Random,
        *,
        send: Callable[[PeerId, wire.Control], None],
        on_group: Callable[[Group, bool], None],
    ) -> None:
        """`on_group(group, accepted)` hears of every group that names us."""
        self._us = us
        self._random = random
        self._send = send
        self._on_group = on_group
        self._statuses: dict[PeerId, wire.Control] = {}
        self._status = _idle()
        self._search: Search | None = None
        self._ticket = 0
        self._enough_since: float | None = None
        self._unreachable: set[PeerId] = set()
        self._shunned_until: dict[PeerId, float] = {}
        self._former_members: dict[PeerId, str] = {}
        self.outcome: Group | MismatchError | None = None
        self.wake_at: float | None = None

    def seek(self, search: Search) -> None:
        self._search, self.outcome, self._enough_since = search, None, None
        self._ticket = self._random.getrandbits(64)
        self._offer()

    def rest(self) -> None:
        self._search = self.outcome = self.wake_at = None
        self._shunned_until.clear()
        self._former_members.clear()
        self._announce(_idle())

    def note_abort(self, group: Group, reason: str, culprit: PeerId | None, now: float) -> None:
        for member in group.members:
            self._former_members[member] = f"it was dropped after an aborted attempt: {reason}"
        if culprit is not None and culprit != self._us:
            self._shunned_until[culprit] = now + SHUN_SECONDS

    def set_unreachable(self, peer: PeerId, unreachable: bool) -> None:
        if unreachable != (peer in self._unreachable):
            self._unreachable ^= {peer}
            self._offer()

    def link_up(self, peer: PeerId) -> None:
        self.set_unreachable(peer, False)
        self._statuses[peer] = _idle()
        if not self._status.HasField("idle"):
            self._send(peer, self._status)

    def link_down(self, peer: PeerId) -> None:
        del self._statuses[peer]

    def receive(self, sender: PeerId, message: wire.Control) -> None:
        """Raises `ProtocolError` if the message is malformed."""
        match message.WhichOneof("kind"):
            case "offer":
                _check_offer(message.offer)
                self._statuses[sender] = message
            case "idle" | "busy":
                self._statuses[sender] = message
            case "invitation":
                self._consider(sender, message.invitation)
            case "refusal" if self._search and message.refusal.ticket == self._ticket:
                self._refused(message.refusal.reason[:MAX_REASON_CHARACTERS])

    def poll(self, now: float) -> None:
        if (search := self._search) is None:
            return
        if forgiven := [peer for peer, until in self._shunned_until.items() if until <= now]:
            for peer in forgiven:
                del self._shunned_until[peer]
            self._offer()
        self.wake_at = min(self._shunned_until.values(), default=None)
        offers = self._offers()
        chosen = [] if self._round_under_way() else select(offers)
        if self._us not in chosen:
            self._enough_since = None
            if not chosen and not self._missing():
                self._refuse_all_if_mismatched(offers)
            return
        if self._enough_since is None:
            self._enough_since = now
        capacity, rank = search.group_size or MAX_GROUP_SIZE, chosen.index(self._us)
        act_at = self._enough_since + search.patience + rank * TAKEOVER_SECONDS
        if now >= act_at or (rank == 0 and (len(chosen) >= capacity or not self._missing())):
            others = [peer for peer in chosen if peer != self._us]
            self._random.shuffle(others)  # So that capped groups mix.
            self._lead([self._us, *others[: capacity - 1]], chosen, offers)
        else:
            self.wake_at = min(act_at, self.wake_at or act_at)

    def describe_wait(self) -> str:
        if self._search is None:
            return "the tensors are being prepared"
        if self._round_under_way():
            return "the others are in a round that began without us"
        ready, needed = len(self._offers()), self._search.offer.min_peers
        counts = f"{ready} of the {needed} peers needed are ready" if ready < needed else ""
        if self._unreachable:
            here = f"{len(self._unreachable)} other peers are here but unreachable"
        elif not self._statuses:
            here = "nobody else is here"
        elif missing := self._missing():
            here = f"{len(missing)} other peers are here but not ready"
        elif self._shunned_until or ready >= needed:
            here = "the peers that are ready cannot all work with each other"
        else:
            here = ""
        return "; ".join(filter(None, [here, counts]))

    def _offers(self) -> dict[PeerId, wire.Offer]:
        statuses = {self._us: self._status} | self._statuses
        return {
            peer: status.offer
            for peer, status in statuses.items()
            if status.HasField("offer") and status.offer.topic == self._status.offer.topic
        }

    def _missing(self) -> list[PeerId]:
        assert self._search is not None
        ready, awaited = self._offers(), self._search.wait_for
        absent = (peer for peer in self._statuses if peer not in ready)
        return [peer for peer in absent if awaited is None or peer in awaited]

    def _round_under_way(self) -> bool:
        """Without a cap there is one group at a time, so a latecomer waits for the next."""
        assert self._search is not None
        return self._search.group_size is None and any(
            status.HasField("busy") and status.busy.topic == self._search.offer.topic
            for status in self._statuses.values()
        )

    def _lead(
        self, members: list[PeerId], chosen: list[PeerId], offers: dict[PeerId, wire.Offer]
    ) -> None:
        assert self._search is not None
        excluded = dict.fromkeys(offers.keys() - chosen, "it cannot work with every member")
        if len(members) != self._search.group_size:
            excluded |= dict.fromkeys(self._missing(), "it was not ready in time")
        for peer, reason in self._former_members.items():
            if peer in excluded or not (peer in self._statuses or peer == self._us):
                excluded[peer] = reason
        for peer in offers:
            if offers[peer].terms != offers[self._us].terms:
                excluded[peer] = self._refuse(peer, self._us, offers)
        invitation = wire.Invitation(
            round_id=self._random.randbytes(16).hex(),
            members=[_member(peer, offers[peer]) for peer in members],
            excluded=[
                wire.Exclusion(peer_id=bytes(peer), reason=excluded[peer])
                for peer in sorted(excluded)
            ],
        )
        for peer in members[1:]:
            self._send(peer, wire.Control(invitation=invitation))
        self._consider(self._us, invitation)

    def _consider(self, leader: PeerId, invitation: wire.Invitation) -> None:
        group = Group.from_wire(invitation)
        if self._us not in group.members:
            raise ProtocolError("the leader invited us to a group that lacks us")
        if group.members[0] != leader:
            raise ProtocolError("the leader of a group must be its first member")
        ticket = invitation.members[group.members.index(self._us)].ticket
        search = self._search
        accepted = search is not None and ticket == self._ticket
        if search is not None and accepted:
            if len(group.members) < search.offer.min_peers:
                raise ProtocolError("the leader formed a group smaller than our min_peers")
            self._search, self.outcome = None, group
            self._announce(wire.Control(busy=wire.Busy(topic=search.offer.topic)))
        self._on_group(group, accepted)

    def _refuse_all_if_mismatched(self, offers: dict[PeerId, wire.Offer]) -> None:
        """Everyone is here, and there is no group. If differing terms are why, all should hear."""
        terms = commonest_terms(offers)
        usual = [peer for peer in offers if offers[peer].terms == terms]
        odd = [peer for peer in offers if offers[peer].terms != terms]
        if odd and not self._round_under_way():
            for peer in offers:
                self._refuse(peer, usual[0] if peer in odd else odd[0], offers)

    def _refuse(self, peer: PeerId, other: PeerId, offers: dict[PeerId, wire.Offer]) -> str:
        difference = describe_difference(offers[peer].terms, offers[other].terms)
        reason = f"it differs from {other}: {difference}"[:MAX_REASON_CHARACTERS]
        if peer == self._us:
            self._refused(reason)
        else:
            refusal = wire.Refusal(ticket=offers[peer].ticket, reason=reason)
            self._send(peer, wire.Control(refusal=refusal))
        return reason

    def _refused(self, reason: str) -> None:
        self._search = None
        self.outcome = MismatchError(f"this peer cannot average with the others, since {reason}")

    def _offer(self) -> None:
        if self._search is not None:
            status = wire.Control(offer=self._search.offer)
            status.offer.ticket = self._ticket
            avoided = sorted(self._unreachable | self._shunned_until.keys())
            status.offer.avoided.extend(map(bytes, avoided))
            self._announce(status)

    def _announce(self, status: wire.Control) -> None:
        self._status = status
        for peer in self._statuses:
            self._send(peer, status)


def _idle() -> wire.Control:
    return wire.Control(idle=wire.Idle())


def _member(peer: PeerId, offer: wire.Offer) -> wire.Member:
    return wire.Member(
        peer_id=bytes(peer),
        ticket=offer.ticket,
        weight=offer.weight,
        share=1,
        metadata=offer.metadata,
        addresses=offer.addresses,
    )


def _check_offer(offer: wire.Offer) -> None:
    parse_metadata(offer.metadata)
    parse_addresses(offer.addresses)
    try:
        require_number("its weight", offer.weight, allow_zero=True)
    except UsageError as error:
        raise ProtocolError(str(error)) from None
