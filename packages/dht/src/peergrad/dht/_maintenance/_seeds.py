"""Keeps the initial peers as places to look for the swarm, for as long as the node runs."""

import math
from dataclasses import dataclass

from peergrad.dht._limits import DHTLimits
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import Contact
from peergrad.p2p import Address, AsyncNode, PeerId
from peergrad.utils import NetworkError, PeerError, UsageError


@dataclass
class Seed:
    """Holds one initial peer's addresses, and when to try them again."""

    addresses: list[Address]
    peer_id: PeerId | None
    """It answered there last. An address with no id may have another peer after a restart."""
    pause: float
    was_reached: bool = True
    retry_at: float = -math.inf


class Seeds:
    """Tracks which initial peers are missing, and dials them with a backoff."""

    def __init__(self, node: AsyncNode, neighbours: Neighbours, limits: DHTLimits) -> None:
        self._limits = limits
        self._node = node
        self._neighbours = neighbours
        self._clock = node.runtime.clock
        groups = Address.group_by_peer(node.initial_peers)
        self._seeds = [Seed(each, each[0].peer_id, limits.first_backoff_seconds) for each in groups]

    def all(self) -> list[Seed]:
        return list(self._seeds)

    def take_due(self) -> list[Seed]:
        """Returns those that are missing, and have waited long enough for another try."""
        now = self._clock()
        due = [seed for seed in self._seeds if now >= seed.retry_at and self._is_missing(seed)]
        for seed in due:
            seed.retry_at = now + seed.pause
            seed.pause = min(2 * seed.pause, self._limits.last_backoff_seconds)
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
        seed.was_reached, seed.pause = True, self._limits.first_backoff_seconds
        return Contact.of(seed.peer_id)

    def _is_missing(self, seed: Seed) -> bool:
        # Being unconnected is not enough: a busy seed closes idle connections on purpose.
        lost = self._neighbours.backoffs.lost_members()
        return not seed.was_reached or any(each.contact.peer_id == seed.peer_id for each in lost)

    def _has(self, seed: Seed) -> bool:
        return seed.peer_id is not None and self._node.is_connected(seed.peer_id)
