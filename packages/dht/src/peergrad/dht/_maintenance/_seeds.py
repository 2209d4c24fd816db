"""The initial peers, as places to look for the rest of the swarm for as long as the node runs."""

import math
from dataclasses import dataclass

from peergrad.dht._routing._backoff import FIRST_PAUSE_SECONDS, LAST_PAUSE_SECONDS
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import Contact
from peergrad.p2p import Address, AsyncNode, PeerId
from peergrad.utils import NetworkError, PeerError, UsageError


@dataclass
class Seed:
    addresses: list[Address]
    peer_id: PeerId | None
    """Who answered there last. An address with no id may have another peer after a restart."""
    was_reached: bool = True
    pause: float = FIRST_PAUSE_SECONDS
    retry_at: float = -math.inf


class Seeds:
    def __init__(self, node: AsyncNode, neighbours: Neighbours) -> None:
        self._node = node
        self._neighbours = neighbours
        self._clock = node.runtime.clock
        groups = Address.group_by_peer(node.initial_peers)
        self._seeds = [Seed(addresses, addresses[0].peer_id) for addresses in groups]

    def all(self) -> list[Seed]:
        return list(self._seeds)

    def take_due(self) -> list[Seed]:
        """Those that are missing, and have waited long enough for another try."""
        now = self._clock()
        due = [seed for seed in self._seeds if now >= seed.retry_at and self._is_missing(seed)]
        for seed in due:
            seed.retry_at, seed.pause = now + seed.pause, min(2 * seed.pause, LAST_PAUSE_SECONDS)
        return due

    async def reach(self, seed: Seed) -> Contact | None:
        try:
            if not self._has(seed):
                seed.peer_id = await self._node.connect(seed.addresses)
        except (NetworkError, PeerError):
            seed.was_reached = False
            return None
        except UsageError:  # It is this node.
            self._seeds = [each for each in self._seeds if each is not seed]
            return None
        assert seed.peer_id is not None
        seed.was_reached, seed.pause = True, FIRST_PAUSE_SECONDS
        return Contact.of(seed.peer_id)

    def _is_missing(self, seed: Seed) -> bool:
        # Not merely unconnected: a busy seed closes idle connections, and must not get them back.
        lost = self._neighbours.backoffs.lost_members()
        return not seed.was_reached or any(each.contact.peer_id == seed.peer_id for each in lost)

    def _has(self, seed: Seed) -> bool:
        return seed.peer_id is not None and self._node.is_connected(seed.peer_id)
