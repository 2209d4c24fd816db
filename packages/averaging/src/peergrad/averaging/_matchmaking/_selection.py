"""These pure functions of the offers say which of the ready peers form a group."""

from collections import Counter
from collections.abc import Mapping, Sequence
from random import Random
from typing import TypeAlias

from peergrad.averaging._group._group import (
    Formation,
    Group,
    check_addresses,
    decode_addresses,
    parse_metadata,
)
from peergrad.averaging._group._schema import SchemaLookup, describe_difference
from peergrad.averaging._matchmaking import _wire_pb2 as wire
from peergrad.averaging._matchmaking._invitations import describe_member
from peergrad.averaging._matchmaking._shards import reduces, shares_of
from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError, UsageError, require_number

Offers: TypeAlias = Mapping[PeerId, wire.Offer]


def check_offer(offer: wire.Offer) -> None:
    parse_metadata(offer.metadata)
    check_addresses(offer.addresses)
    try:
        require_number("its weight", offer.weight, allow_zero=True)
        require_number("its bandwidth", offer.bandwidth, allow_zero=True)
    except UsageError as error:
        raise ProtocolError(str(error)) from None


def select(offers: Offers) -> list[PeerId]:
    """Returns as many peers as can work together, if any, in the order in which they lead."""
    schema = _commonest_schema(offers)
    peers = _without_conflicts(
        {peer: each for peer, each in offers.items() if each.schema == schema}
    )
    peers.sort(key=lambda peer: offers[peer].min_peers)
    while peers and offers[peers[-1]].min_peers > len(peers):
        peers.pop()
    return sorted(peers, key=lambda peer: (offers[peer].off_grid, offers[peer].hidden, peer))


def pick_members(
    leader: PeerId, chosen: Sequence[PeerId], offers: Offers, capacity: int, random: Random
) -> list[PeerId]:
    """Fills a group, with peers that are off the grid last, and with a reducer if there is one."""
    others = [peer for peer in chosen if peer != leader]
    random.shuffle(others)
    others.sort(key=lambda peer: offers[peer].off_grid)
    if not any(reduces(offers[peer]) for peer in [leader, *others[: capacity - 1]]):
        others.sort(key=lambda peer: not reduces(offers[peer]))
    return [leader, *sorted(others[: capacity - 1])]


def describe_members(members: Sequence[PeerId], offers: Offers) -> list[wire.Member]:
    shares = _shares({peer: offers[peer] for peer in members})
    return [describe_member(bytes(peer), offers[peer], shares[peer]) for peer in members]


def choose_probed(members: Sequence[wire.Member], offers: Offers) -> int | None:
    """Between two members, shares make no difference. One with no share gets no values to time."""
    wanting = (
        index
        for index, member in enumerate(members)
        if member.share and offers[PeerId(member.peer_id)].wants_probe
    )
    return next(wanting, None) if len(members) > 2 else None


def formation_of(invitation: wire.Invitation, group: Group) -> Formation:
    search_ids = (member.search_id for member in invitation.members)
    is_probing = invitation.HasField("probed") and invitation.probed < len(group.members)
    probed = group.members[invitation.probed] if is_probing else None
    return Formation(dict(zip(group.members, search_ids, strict=True)), probed)


def group_of(invitation: wire.Invitation) -> Group:
    """Raises `ProtocolError` if the invitation is malformed."""
    try:
        members = [(PeerId(member.peer_id), member) for member in invitation.members]
        return Group(
            id=invitation.round_id,
            topic=invitation.topic,
            members=tuple(peer for peer, _ in members),
            weights={peer: member.weight for peer, member in members},
            shares={peer: member.share for peer, member in members},
            metadata={peer: parse_metadata(member.metadata) for peer, member in members},
            addresses={peer: decode_addresses(each.addresses, peer) for peer, each in members},
            excluded={PeerId(each.peer_id): each.reason for each in invitation.excluded},
        )
    except UsageError as error:
        raise ProtocolError(f"the leader sent a bad group: {error}") from None


def mismatches(offers: Offers, schema_of: SchemaLookup) -> dict[PeerId, str]:
    """If the offers' schemas are not all the same, says how each differs from one of the others."""
    schema = _commonest_schema(offers)
    usual = next(peer for peer in offers if offers[peer].schema == schema)
    odd = next((peer for peer in offers if offers[peer].schema != schema), None)
    if odd is None:
        return {}

    def explain(peer: PeerId, other: PeerId) -> str:
        difference = describe_difference(schema_of(peer), schema_of(other))
        return f"it differs from {other}: {difference}"

    return {peer: explain(peer, odd if offers[peer].schema == schema else usual) for peer in offers}


def _shares(offers: Offers) -> dict[PeerId, float]:
    """If a peer that can be dialled reduces, only such peers do, and no values need a relay."""
    if any(reduces(offer) and not offer.hidden for offer in offers.values()):
        idle = wire.Offer(bandwidth=0)
        offers = {peer: idle if offer.hidden else offer for peer, offer in offers.items()}
    return dict(zip(offers, shares_of(list(offers.values())), strict=True))


def _commonest_schema(offers: Offers) -> bytes:
    """A tie goes to the lowest id, so that peers with the same view agree."""
    if len(schemas := {offer.schema for offer in offers.values()}) == 1:
        return schemas.pop()
    return Counter(offers[peer].schema for peer in sorted(offers)).most_common(1)[0][0]


def _without_conflicts(offers: Offers) -> list[PeerId]:
    """Drops whoever has the most conflicts, until there are none."""
    if not any(offer.avoided for offer in offers.values()):
        return list(offers)
    by_bytes = {bytes(peer): peer for peer in offers}
    conflicts: dict[PeerId, set[PeerId]] = {peer: set() for peer in offers}
    for peer, offer in offers.items():
        for other in filter(None, map(by_bytes.get, offer.avoided)):
            if other != peer:
                conflicts[peer].add(other)
                conflicts[other].add(peer)
    while any(conflicts.values()):
        worst = max(conflicts, key=lambda peer: (len(conflicts[peer]), peer))
        for other in conflicts.pop(worst):
            conflicts[other].remove(worst)
    return list(conflicts)
