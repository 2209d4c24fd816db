"""A node's listeners and sockets, and the dials and handshakes that make connections of them."""

import asyncio
import copy
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from peergrad.p2p._address import Address
from peergrad.p2p._connection import Connection, ConnectionHost
from peergrad.p2p._dial import DialError, dial_first, explain
from peergrad.p2p._errors import RefusedError, UnreachableError
from peergrad.p2p._gate import Gate
from peergrad.p2p._identity import Identity
from peergrad.p2p._inbox import WindowBudget
from peergrad.p2p._network import Listener, Network
from peergrad.p2p._peer_id import PeerId
from peergrad.p2p._permits import Permits
from peergrad.p2p._pool import Pool
from peergrad.p2p._secret import Secret
from peergrad.p2p._socket import Socket
from peergrad.p2p._stream import Stream
from peergrad.p2p._upgrade import Upgrader
from peergrad.utils import ClosedError, ExpiringStore, Runtime, TaskOwner, UsageError

logger = logging.getLogger("peergrad.p2p")

SECONDS_BETWEEN_WARNINGS = 600.0
MAX_INBOUND_HANDSHAKES = 256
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
        *,
        secret: Secret | None,
        permits: Permits,
        on_stream: Callable[[Stream], None],
    ) -> None:
        self.pool = Pool(identity.peer_id)
        self._network = network
        self._upgrader = Upgrader(identity, runtime.random)
        self._gate = Gate(secret, permits, self.pool.make_room)
        self._permits = permits
        self._host = ConnectionHost(runtime.clock, WindowBudget(), on_stream, self._remove)
        self._tasks = tasks
        self._listeners: list[Listener] = []
        self._sockets: dict[Socket, None] = {}
        self._no_sockets = asyncio.Event()
        self._dials: dict[PeerId, asyncio.Future[Exception | None]] = {}
        self._inbound_handshakes: dict[Socket, str] = {}  # With their hosts, oldest first.
        self._next_warning_at = -math.inf
        self._address_book: ExpiringStore[PeerId, tuple[Address, ...]] = ExpiringStore(
            max_size=MAX_KNOWN_PEERS, clock=runtime.clock
        )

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

    def addresses_of(self, peer_id: PeerId) -> tuple[Address, ...]:
        return self._address_book.get(peer_id) or ()

    def add_addresses(self, peer_id: PeerId, addresses: Iterable[Address]) -> None:
        known = self.addresses_of(peer_id)
        merged = tuple(dict.fromkeys([*(each.with_peer(peer_id) for each in addresses), *known]))
        if merged:
            self._address_book.set(peer_id, merged[:MAX_ADDRESSES_A_PEER], ttl=ADDRESS_SECONDS)

    async def connection_to(self, peer_id: PeerId) -> Connection:
        """Callers share one dial, and a connection from the peer ends their wait too."""
        while (connection := self.pool.usable(peer_id)) is None:
            if (outcome := self._dials.get(peer_id)) is None:
                outcome = asyncio.get_running_loop().create_future()
                self._tasks.spawn(self._dial_known(peer_id, outcome))
                self._dials[peer_id] = outcome
            if error := await asyncio.shield(outcome):
                raise copy.copy(error)
        return connection

    async def dial(self, addresses: Sequence[Address]) -> Connection:
        """Connects to one peer, at the first of its addresses that works."""
        return await dial_first(self._network, addresses, self._new_socket, self._shake_hands)

    async def probe(self, addresses: Sequence[Address]) -> None:
        """Raises unless a new connection to one of a peer's addresses would reach it."""

        async def probe(socket: Socket, address: Address) -> None:
            await self._upgrader.probe(socket, address.peer_id)

        await dial_first(self._network, addresses, self._new_socket, probe)

    async def close(self) -> None:
        """The owner of `tasks` has closed them by now."""
        for listener in self._listeners:
            listener.close()
        for outcome in self._dials.values():
            outcome.set_result(ClosedError("the node was closed during the call"))
        self._dials.clear()
        for connection in self.pool.connections:
            connection.close("this node was closed")
        for socket in list(self._sockets):
            if not socket.is_finishing:
                socket.abort("this node was closed")
        while self._sockets:
            self._no_sockets.clear()
            await self._no_sockets.wait()

    async def _dial_known(self, peer_id: PeerId, outcome: asyncio.Future[Exception | None]) -> None:
        error: Exception = UnreachableError(f"cannot reach {peer_id}: no address of it is known")
        tried: set[Address] = set()
        # A newer address may be added while we are trying the old ones.
        while not outcome.done() and len(tried) < 2 * MAX_ADDRESSES_A_PEER:
            if not (fresh := [each for each in self.addresses_of(peer_id) if each not in tried]):
                break
            tried.update(fresh)
            try:
                await self.dial(fresh)
                error = UnreachableError(f"{peer_id} closed the connection at once")
            except DialError as failure:
                error = failure.for_users()
            except Exception as failure:
                error = failure
        if not outcome.done():
            self._dials.pop(peer_id).set_result(error)
        # Services take a refusal for a peer that has left, and would go on alone in silence.
        if isinstance(error, RefusedError) and self._host.clock() >= self._next_warning_at:
            self._next_warning_at = self._host.clock() + SECONDS_BETWEEN_WARNINGS
            logger.warning("%s", error)

    async def _shake_hands(self, socket: Socket, address: Address | None) -> Connection:
        outbound = address is not None
        expected = address.peer_id if address else None
        started_at = self._host.clock()
        try:
            peer, permit = await self._upgrader.upgrade(
                socket, self._gate.admit, outbound=outbound, expected=expected
            )
        finally:
            self.pool.end_claim(socket)
        try:
            self.pool.check(peer)
        except UnreachableError as error:
            socket.abort(str(error))
            raise
        if address is not None:
            self.add_addresses(peer.peer_id, [address])
        round_trip = (self._host.clock() - started_at) / 3  # The handshake takes three.
        connection = Connection(
            peer.channel, peer.peer_id, self._host, outbound=outbound, round_trip=round_trip
        )
        self.pool.add(connection, peer.instance)
        self._permits.watch(connection, permit)
        connection.start()
        self.pool.retire_duplicates(peer.peer_id)
        if self.pool.usable(peer.peer_id) and (outcome := self._dials.pop(peer.peer_id, None)):
            outcome.set_result(None)
        return connection

    def _remove(self, connection: Connection) -> None:
        self.pool.remove(connection)
        self._permits.forget(connection)

    def _accept(self, socket: Socket) -> None:
        self._track(socket)
        if self._tasks.closed:
            socket.abort("this node was closed")
            return
        pending = self._inbound_handshakes
        pending[socket] = socket.remote_address.host if socket.remote_address else ""
        if len(pending) > MAX_INBOUND_HANDSHAKES:
            # Turning the newcomer away would let idle sockets lock everyone else out.
            counts = Counter(pending.values())
            oldest_of_busiest = max(pending, key=lambda each: counts[pending[each]])
            del pending[oldest_of_busiest]
            oldest_of_busiest.abort("too many handshakes are under way")
        handshake = self._tasks.spawn(self._shake_hands(socket, None))
        handshake.add_done_callback(lambda _: pending.pop(socket, None))

    def _new_socket(self) -> Socket:
        return Socket(on_connected=self._track, on_gone=self._forget_socket)

    def _track(self, socket: Socket) -> None:
        self._sockets[socket] = None

    def _forget_socket(self, socket: Socket) -> None:
        self._sockets.pop(socket, None)
        if not self._sockets:
            self._no_sockets.set()
