"""Keeps a node's open connections: one for each peer in the end, and a bounded number in all.

All connections under one peer id lead to one running node. A newcomer with the same key is refused
while the earlier node shows life, and replaces it otherwise. Of two connections that crossed, both
sides keep the same one.
"""

import asyncio
import itertools
from collections.abc import Callable

from peergrad.p2p._base._address import Address
from peergrad.p2p._base._errors import IdentityInUseError, UnreachableError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._limits import ConnectionLimits
from peergrad.p2p._security._upgrade import IDENTITY_IN_USE, SecuredPeer
from peergrad.p2p._transport._socket import Socket
from peergrad.utils import ThreadOwner, wait_at_most


class ConnectionPool:
    """Holds the connections. Another thread may read `peers` and `usable`, and nothing else."""

    def __init__(self, our_id: PeerId, limits: ConnectionLimits) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
        self._our_id = our_id
        self._by_peer: dict[PeerId, list[Connection]] = {}  # The oldest is first.
        self._instances: dict[Connection, bytes] = {}
        self._claims: dict[Socket, tuple[SecuredPeer, asyncio.Event]] = {}
        self._protections: list[Callable[[PeerId], bool]] = []
        self._grew = asyncio.Event()

    @property
    def peers(self) -> tuple[PeerId, ...]:
        # It takes a copy, since the blocking node reads this from another thread.
        return tuple(
            dict.fromkeys(c.peer_id for c in self._instances.copy() if not c.is_relay_only)
        )

    @property
    def connections(self) -> list[Connection]:
        return list(self._instances)

    @property
    def plain_connections(self) -> list[Connection]:
        """These are the live ones that one side simply dialled, oldest first."""
        return [
            c for c in self._instances if not (c.session.retired or c.is_relayed or c.is_punched)
        ]

    def usable(self, peer_id: PeerId) -> Connection | None:
        # The newest wins, since a peer that dials again may know that the older one is dead.
        for connection in reversed(self._by_peer.get(peer_id, ())):
            if not connection.session.retired and not connection.is_relay_only:
                return connection
        return None

    def direct(self, peer_id: PeerId) -> Connection | None:
        """Returns the newest that is no circuit, though it be for relaying only."""
        for connection in reversed(self._by_peer.get(peer_id, ())):
            if not connection.session.retired and not connection.is_relayed:
                return connection
        return None

    def place_of(self, peer_id: PeerId) -> Address | None:
        """Returns the far end of the newest connection that is no circuit, retired or not."""
        group = reversed(self._by_peer.get(peer_id, ()))
        return next((each.socket.remote_address for each in group if not each.is_relayed), None)

    def protect(self, is_protected: Callable[[PeerId], bool]) -> None:
        """Keeps those peers' connections from being closed for being idle."""
        self._protections.append(is_protected)

    async def wait_for_connection(self) -> None:
        self._grew.clear()
        await self._grew.wait()

    async def make_room(self, peer: SecuredPeer) -> None:
        """Drops what is left of an earlier node with the same key, unless that one is alive."""
        assert self._owner.is_current()
        await self._claim(peer)
        if others := self._others_with_key(peer):
            sessions, seconds = (
                [each.session for each in others],
                self._limits.duplicate_key_seconds,
            )
            pings = [each.is_alive(seconds + 2 * each.round_trip) for each in sessions]
            if any(await asyncio.gather(*pings)):
                raise IdentityInUseError(IDENTITY_IN_USE)
            for connection in others:
                connection.socket.abort("the peer has restarted")
        if len(self._instances) >= self._limits.high_water_connections:
            self._retire_idlest()
        self._require_room()

    def check(self, peer: SecuredPeer) -> None:
        """Repeats what another handshake may have made untrue since `make_room`."""
        if self._others_with_key(peer):
            raise UnreachableError("two nodes with one key are connecting at once")
        self._require_room()

    def end_claim(self, socket: Socket) -> None:
        """Call it once a handshake is over, however it ended."""
        if claim := self._claims.pop(socket, None):
            claim[1].set()

    def add(self, connection: Connection, instance: bytes) -> None:
        assert self._owner.is_current()
        group = self._by_peer.setdefault(connection.peer_id, [])
        group.append(connection)
        self._instances[connection] = instance
        assert len(self._instances) <= self._limits.max_connections
        assert all(self._instances[each] == instance for each in group), "one key, one node"
        self._grew.set()
        if len(group) > self._limits.max_connections_per_peer:
            group[0].socket.abort("the peer has made too many connections")

    def remove(self, connection: Connection) -> None:
        assert self._owner.is_current()
        del self._instances[connection]
        group = self._by_peer[connection.peer_id]
        group.remove(connection)
        if not group:
            del self._by_peer[connection.peer_id]

    def retire_duplicates(self, peer_id: PeerId) -> None:
        """Each side retires only what it dialled, so that the two never drop one each.

        The exception is a circuit, which both give up for a newer direct connection.
        """
        live = [each for each in self._by_peer.get(peer_id, ()) if not each.session.retired]
        if not live:
            return
        if not live[-1].is_relayed:
            for connection in live:
                if connection.is_relayed:
                    connection.session.retire()
        live = [each for each in live if each.is_relayed == live[-1].is_relayed]
        ours = [each for each in live if each.outbound]
        we_yield = len(ours) < len(live) and self._our_id > peer_id
        for connection in ours if we_yield else ours[:-1]:
            connection.session.retire()

    def _retire_idlest(self) -> None:
        """Makes room for one, and for those that came while none was idle."""
        live = [each for each in self._instances if not each.session.retired]
        surplus = 1 + len(live) - self._limits.high_water_connections
        idle = sorted((c for c in live if c.session.is_idle), key=lambda c: c.session.idle_since)
        spare = (c for c in idle if not any(keeps(c.peer_id) for keeps in self._protections))
        for connection in itertools.islice(spare, max(surplus, 0)):
            connection.session.retire()

    async def _claim(self, peer: SecuredPeer) -> None:
        """Of nodes that start together with one key, the later wait, and then find the first."""
        earlier = [
            ended
            for other, ended in self._claims.values()
            if other.peer_id == peer.peer_id and other.instance != peer.instance
        ]
        self._claims[peer.channel.socket] = peer, asyncio.Event()
        if earlier:
            await wait_at_most(2 * self._limits.duplicate_key_seconds, _wait_for_all(earlier))

    def _others_with_key(self, peer: SecuredPeer) -> list[Connection]:
        group = self._by_peer.get(peer.peer_id, ())
        return [each for each in group if self._instances[each] != peer.instance]

    def _require_room(self) -> None:
        if len(self._instances) >= (most := self._limits.max_connections):
            raise UnreachableError(f"the limit of {most} connections is reached")


async def _wait_for_all(events: list[asyncio.Event]) -> None:
    for event in events:
        await event.wait()
