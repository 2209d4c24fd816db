"""Which of the ready peers can form a group. Pure functions of their offers."""

from collections import Counter
from collections.abc import Mapping

from peergrad.averaging._wire_pb2 import Offer
from peergrad.p2p import PeerId


def commonest_terms(offers: Mapping[PeerId, Offer]) -> bytes:
    """A tie goes to the lowest id, so that peers with the same view agree."""
    return Counter(offers[peer].terms for peer in sorted(offers)).most_common(1)[0][0]


def select(offers: Mapping[PeerId, Offer]) -> list[PeerId]:
    """As many peers as can work together, in the order of their ids; perhaps none."""
    terms = commonest_terms(offers)
    peers = _without_conflicts({peer: each for peer, each in offers.items() if each.terms == terms})
    peers.sort(key=lambda peer: offers[peer].min_peers)
    while peers and offers[peers[-1]].min_peers > len(peers):
        peers.pop()
    return sorted(peers)


def _without_conflicts(offers: Mapping[PeerId, Offer]) -> list[PeerId]:
    """Drops whoever has the most conflicts, until there are none."""
    by_bytes = {bytes(peer): peer for peer in offers}
    conflicts: dict[PeerId, set[PeerId]] = {peer: set() for peer in offers}
    for peer, offer in offers.items():
        for avoided in offer.avoided:
            if (other := by_bytes.get(avoided)) not in (None, peer):
                assert other is not None
                conflicts[peer].add(other)
                conflicts[other].add(peer)
    while any(conflicts.values()):
        worst = max(conflicts, key=lambda peer: (len(conflicts[peer]), peer))
        for other in conflicts.pop(worst):
            conflicts[other].remove(worst)
    return list(conflicts)
