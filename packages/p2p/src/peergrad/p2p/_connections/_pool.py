"""A node's open connections: one for each peer in the end, and a bounded number in all."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable

from peergrad.p2p._base._address import Address
from peergrad.p2p._base._errors import IdentityInUseError, UnreachableError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._security._upgrade import IDENTITY_IN_USE, SecuredPeer
from peergrad.p2p._transport._socket import Socket

# With the unfinished handshakes, this fits the 1,024 descriptors that a process usually gets.
MAX_CONNECTIONS = 640
# Past this, each new connection retires those that have been idle for longest.
ROOMY_CONNECTIONS = 512
# Dials that cross make two, and each may have a dead forerunner that nobody has noticed.
MAX_CONNECTIONS_PER_PEER = 4
# A node that restarts after its machine hung waits this long, beyond two round trips.
TWIN_SECONDS = 1.0


class ConnectionPool:
    def __init__(self, our_id: PeerId) -> None:
        self._our_id = our_id
        self._by_peer: dict[PeerId, list[Connection]] = {}  # Oldest first.
        self._instances: dict[Connection, bytes] = {}
        self._claims: dict[Socket, tuple[SecuredPeer, asyncio.Event]] = {}
        self._protections: list[Callable[[PeerId], bool]] = []
        self._grew = asyncio.Event()

    @property
    def peers(self) -> tuple[PeerId, ...]:
        # A copy, since the blocking node reads this from another thread.
        return tuple(
            dict.fromkeys(c.peer_id for c in self._instances.copy() if not c.is_relay_only)
        )

    @property
    def connections(self) -> list[Connection]:
        return list(self._instances)

    @property
    def plain_connections(self) -> list[Connection]:
        """Those that one side simply dialled, oldest first."""
        return [c for c in self._instances if not (c.retired or c.is_relayed or c.is_punched)]

    def usable(self, peer_id: PeerId) -> Connection | None:
        # The newest, since a peer that dials again may know that the older one is dead.
        for connection in reversed(self._by_peer.get(peer_id, ())):
            if not connection.retired and not connection.is_relay_only:
                return connection
        return None

    def direct(self, peer_id: PeerId) -> Connection | None:
        """For relaying: the newest that is no circuit itself, though it be a guest's."""
        for connection in reversed(self._by_peer.get(peer_id, ())):
            if not connection.retired and not connection.is_relayed:
                return connection
        return None

    def place_of(self, peer_id: PeerId) -> Address | None:
        """The far end of the newest connection that is no circuit, though it be winding down."""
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
        await self._claim(peer)
        if rivals := self._rivals_of(peer):
            pings = [each.is_alive(TWIN_SECONDS + 2 * each.round_trip) for each in rivals]
            if any(await asyncio.gather(*pings)):
                raise IdentityInUseError(IDENTITY_IN_USE)
            for connection in rivals:
                connection.socket.abort("the peer has restarted")
        if len(self._instances) >= ROOMY_CONNECTIONS:
            self._retire_idlest()
        self._require_room()

    def check(self, peer: SecuredPeer) -> None:
        """Repeats what another handshake may have made untrue since `make_room`."""
        if self._rivals_of(peer):
            raise UnreachableError("two nodes with one key are connecting at once")
        self._require_room()

    def end_claim(self, socket: Socket) -> None:
        """Once a handshake is over, however it ended."""
        if claim := self._claims.pop(socket, None):
            claim[1].set()

    def add(self, connection: Connection, instance: bytes) -> None:
        group = self._by_peer.setdefault(connection.peer_id, [])
        group.append(connection)
        self._instances[connection] = instance
        self._grew.set()
        if len(group) > MAX_CONNECTIONS_PER_PEER:
            group[0].socket.abort("the peer has made too many connections")

    def remove(self, connection: Connection) -> None:
        del self._instances[connection]
        group = self._by_peer[connection.peer_id]
        group.remove(connection)
        if not group:
            del self._by_peer[connection.peer_id]

    def retire_duplicates(self, peer_id: PeerId) -> None:
        """Each side retires only what it dialled, so that the two never drop one each.

        The exception is a circuit, which both give up for a newer direct connection.
        """
        live = [each for each in self._by_peer.get(peer_id, ()) if not each.retired]
        if not live:
            return
        if not live[-1].is_relayed:
            for connection in live:
                if connection.is_relayed:
                    connection.retire()
        live = [each for each in live if each.is_relayed == live[-1].is_relayed]
        ours = [each for each in live if each.outbound]
        we_yield = len(ours) < len(live) and self._our_id > peer_id
        for connection in ours if we_yield else ours[:-1]:
            connection.retire()

    def _retire_idlest(self) -> None:
        """Makes room for one, and for those that came while none was idle."""
        surplus = 1 + sum(not each.retired for each in self._instances) - ROOMY_CONNECTIONS
        idle = sorted((c for c in self._instances if c.is_idle), key=lambda c: c.idle_since)
        spare = (c for c in idle if not any(keeps(c.peer_id) for keeps in self._protections))
        for connection in itertools.islice(spare, max(surplus, 0)):
            connection.retire()

    async def _claim(self, peer: SecuredPeer) -> None:
        """Of nodes that start together with one key, the later wait, and then find the first."""
        earlier = [
            ended
            for other, ended in self._claims.values()
            if other.peer_id == peer.peer_id and other.instance != peer.instance
        ]
        self._claims[peer.channel.socket] = peer, asyncio.Event()
        if earlier:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(2 * TWIN_SECONDS):
                    for ended in earlier:
                        await ended.wait()

    def _rivals_of(self, peer: SecuredPeer) -> list[Connection]:
        group = self._by_peer.get(peer.peer_id, ())
        return [each for each in group if self._instances[each] != peer.instance]

    def _require_room(self) -> None:
        if len(self._instances) >= MAX_CONNECTIONS:
            raise UnreachableError(f"the limit of {MAX_CONNECTIONS} connections is reached")
