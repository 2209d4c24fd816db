"""A node's listeners, sockets and connections: one shared connection for each pair of peers."""

import asyncio
import copy
from collections.abc import Callable, Iterable, Sequence

from peergrad.p2p._address import Address
from peergrad.p2p._connection import Connection, ConnectionHost
from peergrad.p2p._dial import DialError, dial_first, explain
from peergrad.p2p._errors import UnreachableError
from peergrad.p2p._identity import Identity
from peergrad.p2p._inbox import WindowBudget
from peergrad.p2p._network import Listener, Network
from peergrad.p2p._peer_id import PeerId
from peergrad.p2p._socket import Socket
from peergrad.p2p._stream import Stream
from peergrad.p2p._upgrade import upgrade
from peergrad.utils import ClosedError, ExpiringStore, Runtime, TaskOwner, UsageError

MAX_INBOUND_HANDSHAKES = 512
MAX_KNOWN_PEERS = 10_000
MAX_ADDRESSES_A_PEER = 16
ADDRESS_SECONDS = 24 * 3600.0


class Switchboard:
    def __init__(
        self,
        identity: Identity,
        network: Network,
        runtime: Runtime,
        tasks: TaskOwner,
        on_stream: Callable[[Stream], None],
    ) -> None:
        self._identity = identity
        self._network = network
        self._random = runtime.random
        self._host = ConnectionHost(runtime.clock, WindowBudget(), on_stream, self._remove)
        self._tasks = tasks
        self._listeners: list[Listener] = []
        self._sockets: dict[Socket, None] = {}
        self._no_sockets = asyncio.Event()
        self._connections: dict[PeerId, list[Connection]] = {}  # Oldest first.
        self._dials: dict[PeerId, asyncio.Future[Exception | None]] = {}
        self._inbound_handshakes = 0
        self._address_book: ExpiringStore[PeerId, tuple[Address, ...]] = ExpiringStore(
            max_size=MAX_KNOWN_PEERS, clock=runtime.clock
        )

    @property
    def peers(self) -> tuple[PeerId, ...]:
        return tuple(self._connections)

    async def listen(self, address: Address) -> tuple[Address, ...]:
        try:
            listener = await self._network.listen(
                address, lambda: Socket(on_connected=self._accept, on_gone=self._forget_socket)
            )
        except OSError as error:
            raise UsageError(
                f"cannot listen on {address}: {explain(error)}; choose a free port, "
                "or 0 for any, on an address of this machine"
            ) from None
        self._listeners.append(listener)
        return listener.addresses

    def add_addresses(self, peer_id: PeerId, addresses: Iterable[Address]) -> None:
        known = self._address_book.get(peer_id) or ()
        merged = tuple(dict.fromkeys([*(each.with_peer(peer_id) for each in addresses), *known]))
        if merged:
            self._address_book.set(peer_id, merged[:MAX_ADDRESSES_A_PEER], ttl=ADDRESS_SECONDS)

    async def connection_to(self, peer_id: PeerId) -> Connection:
        """Callers share one dial, and a connection from the peer ends their wait too."""
        while (connection := self.usable(peer_id)) is None:
            if (outcome := self._dials.get(peer_id)) is None:
                outcome = asyncio.get_running_loop().create_future()
                self._tasks.spawn(self._dial_known(peer_id, outcome))
                self._dials[peer_id] = outcome
            if error := await asyncio.shield(outcome):
                raise copy.copy(error)
        return connection

    async def dial(self, addresses: Sequence[Address]) -> Connection:
        """Connects to one peer, at the first of its addresses that works."""
        return await dial_first(
            self._network,
            addresses,
            lambda: Socket(on_connected=self._track, on_gone=self._forget_socket),
            self._shake_hands,
        )

    async def close(self) -> None:
        """The owner of `tasks` has closed them by now."""
        for listener in self._listeners:
            listener.close()
        for outcome in self._dials.values():
            outcome.set_result(ClosedError("the node was closed during the call"))
        self._dials.clear()
        for connection in [each for group in self._connections.values() for each in group]:
            connection.close("this node was closed")
        for socket in list(self._sockets):
            if not socket.is_finishing:
                socket.abort("this node was closed")
        while self._sockets:
            self._no_sockets.clear()
            await self._no_sockets.wait()

    def usable(self, peer_id: PeerId) -> Connection | None:
        # The newest, since a peer that dials again may know that the older one is dead.
        newest_first = reversed(self._connections.get(peer_id, ()))
        return next((each for each in newest_first if not each.retired), None)

    async def _dial_known(self, peer_id: PeerId, outcome: asyncio.Future[Exception | None]) -> None:
        error: Exception = UnreachableError(f"cannot reach {peer_id}: no address of it is known")
        tried: set[Address] = set()
        # A newer address may be added while we are trying the old ones.
        while not outcome.done() and len(tried) < 2 * MAX_ADDRESSES_A_PEER:
            known = self._address_book.get(peer_id) or ()
            if not (fresh := [address for address in known if address not in tried]):
                break
            tried.update(fresh)
            try:
                await self.dial(fresh)
                error = UnreachableError(f"{peer_id} closed the connection at once")
            except DialError as failure:
                error = UnreachableError(str(failure))
            except Exception as failure:
                error = failure
        if not outcome.done():
            self._dials.pop(peer_id).set_result(error)

    async def _shake_hands(self, socket: Socket, address: Address | None) -> Connection:
        outbound = address is not None
        expected = address.peer_id if address else None
        started_at = self._host.clock()
        channel, peer_id = await upgrade(
            socket, self._identity, self._random, outbound=outbound, expected=expected
        )
        if address is not None:
            self.add_addresses(peer_id, [address])
        round_trip = (self._host.clock() - started_at) / 2  # The handshake takes two.
        connection = Connection(
            channel, peer_id, self._host, outbound=outbound, round_trip=round_trip
        )
        self._connections.setdefault(peer_id, []).append(connection)
        connection.start()
        self._retire_duplicates(peer_id)
        if self.usable(peer_id) and (outcome := self._dials.pop(peer_id, None)):
            outcome.set_result(None)
        return connection

    def _retire_duplicates(self, peer_id: PeerId) -> None:
        """Each side retires only what it dialled, so that the two never drop one each."""
        live = [each for each in self._connections.get(peer_id, ()) if not each.retired]
        ours = [each for each in live if each.outbound]
        we_yield = len(ours) < len(live) and self._identity.peer_id > peer_id
        for connection in ours if we_yield else ours[:-1]:
            connection.retire()

    def _remove(self, connection: Connection) -> None:
        group = self._connections[connection.peer_id]
        group.remove(connection)
        if not group:
            del self._connections[connection.peer_id]

    def _accept(self, socket: Socket) -> None:
        self._track(socket)
        if self._tasks.closed or self._inbound_handshakes >= MAX_INBOUND_HANDSHAKES:
            socket.abort("too many handshakes are under way")
            return
        self._inbound_handshakes += 1
        self._tasks.spawn(self._shake_hands(socket, None)).add_done_callback(self._count_handshake)

    def _count_handshake(self, _: object) -> None:
        self._inbound_handshakes -= 1

    def _track(self, socket: Socket) -> None:
        self._sockets[socket] = None

    def _forget_socket(self, socket: Socket) -> None:
        self._sockets.pop(socket, None)
        if not self._sockets:
            self._no_sockets.set()
