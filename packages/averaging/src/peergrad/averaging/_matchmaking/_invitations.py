"""An invitation refers to the members' offers, which each member has already had from the others.

If it repeated them, its leader would send the square of the group's size. A member that lacks an
offer asks for the full invitation, which costs the round a round trip. That is rare, since the
offers that came last, and so may still be on their way to others, are always given in full.
"""

from peergrad.averaging._group._group import MAX_GROUP_SIZE
from peergrad.averaging._matchmaking import _wire_pb2 as wire
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError


class InvitationCodec:
    """Keeps each peer's latest offer, also once that peer is busy, and leaves those out."""

    def __init__(self, full_members: int) -> None:
        self._full_members = full_members
        self._offers: dict[bytes, wire.Offer] = {}
        """They go by the bytes of a peer's id, in the order in which their searches began."""
        self._sent: dict[bytes, wire.Invitation] = {}
        """Each peer's last invitation from us is here in full, if it was abridged."""

    def note_offer(self, peer: PeerId, offer: wire.Offer) -> None:
        if (key := bytes(peer)) in self._offers and self._offers[key].search_id != offer.search_id:
            del self._offers[key]
        self._offers[key] = offer

    def forget(self, peer: PeerId) -> None:
        self._offers.pop(bytes(peer), None)
        self._sent.pop(bytes(peer), None)

    def abridge(self, invitation: wire.Invitation) -> wire.Invitation:
        """Returns what a leader sends to the members of its group."""
        members = {member.peer_id: member for member in invitation.members}
        by_arrival = [peer for peer in self._offers if peer in members]
        if not (known := set(by_arrival[: max(len(members) - self._full_members, 0)])):
            return invitation
        self._sent |= dict.fromkeys(members, invitation)
        brief = (_without_offer(each) if peer in known else each for peer, each in members.items())
        return _with_members(invitation, list(brief))

    def restore(self, invitation: wire.Invitation) -> wire.Invitation | None:
        """Returns the invitation in full, or None if we lack one of the offers that it names."""
        if len(invitation.members) > MAX_GROUP_SIZE:
            raise ProtocolError(f"the leader invited {len(invitation.members):,} members")
        members = []
        for member in invitation.members:
            if member.is_abridged:
                offer = self._offers.get(member.peer_id)
                if offer is None or offer.search_id != member.search_id:
                    return None
                member = describe_member(member.peer_id, offer, member.share)
            members.append(member)
        return _with_members(invitation, members)

    def take_full(self, peer: PeerId, round_id: str) -> wire.Invitation | None:
        """Returns None if `peer` has had it already, or has been invited to a later round."""
        latest = self._sent.get(bytes(peer))
        return self._sent.pop(bytes(peer)) if latest and latest.round_id == round_id else None


def describe_member(peer_id: bytes, offer: wire.Offer, share: float) -> wire.Member:
    return wire.Member(
        peer_id=peer_id,
        search_id=offer.search_id,
        share=share,
        weight=offer.weight,
        metadata=offer.metadata,
        addresses=offer.addresses,
    )


def _without_offer(member: wire.Member) -> wire.Member:
    return wire.Member(
        peer_id=member.peer_id, search_id=member.search_id, share=member.share, is_abridged=True
    )


def _with_members(invitation: wire.Invitation, members: list[wire.Member]) -> wire.Invitation:
    copy = wire.Invitation()
    copy.CopyFrom(invitation)
    del copy.members[:]
    copy.members.extend(members)
    return copy
