"""Holds a node's listeners and sockets, and makes connections of them by handshakes."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial

from peergrad.p2p._admission._address_policy import AddressPolicy
from peergrad.p2p._admission._enforcer import AdmissionEnforcer, AdmissionState
from peergrad.p2p._admission._gater import ConnectionGater
from peergrad.p2p._admission._secret import Secret
from peergrad.p2p._base._address import Address
from peergrad.p2p._base._errors import UnreachableError
from peergrad.p2p._base._identity import Identity
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._bulk import _chunks
from peergrad.p2p._bulk._limits import BulkLimits
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._limits import ConnectionLimits
from peergrad.p2p._connections._pool import ConnectionPool
from peergrad.p2p._connections._subflows import SubflowConnector
from peergrad.p2p._muxer import _frames
from peergrad.p2p._muxer._limits import MuxerLimits
from peergrad.p2p._muxer._receive_buffer import WindowBudget
from peergrad.p2p._muxer._session import SessionContext, StreamWatcher, YamuxSession
from peergrad.p2p._muxer._yamux_stream import YamuxStream
from peergrad.p2p._security._upgrade import SecuredPeer, Upgrader
from peergrad.p2p._transport._network import Listener, Network, explain
from peergrad.p2p._transport._socket import Socket, SocketLimits
from peergrad.utils import Runtime, TaskOwner, ThreadOwner, UsageError, wait_at_most


class ConnectionManager:
    """Owns every socket while it lasts, and reports each connection that is made or lost."""

    def __init__(
        self,
        identity: Identity,
        network: Network,
        runtime: Runtime,
        tasks: TaskOwner,
        *,
        secret: Secret | None,
        enforcer: AdmissionEnforcer,
        address_policy: AddressPolicy,
        on_stream: Callable[[Connection, YamuxStream], None],
        limits: ConnectionLimits,
        muxer_limits: MuxerLimits,
        socket_limits: SocketLimits,
        bulk_limits: BulkLimits,
    ) -> None:
        self._owner = ThreadOwner()
        self.pool = ConnectionPool(identity.peer_id, limits)
        self.address_policy = address_policy
        self._network = network
        muxers = _frames.PROTOCOL, _chunks.PROTOCOL
        self._upgrader = Upgrader(
            identity, runtime.random, muxers=muxers, seconds=limits.handshake_seconds
        )
        self.subflows = SubflowConnector(
            network, self._upgrader, self.new_socket, runtime, tasks, bulk_limits, limits
        )
        self._bulk_limits = bulk_limits
        self._gater = ConnectionGater(secret, enforcer, address_policy, self.pool.make_room)
        self._enforcer = enforcer
        self._on_stream = on_stream
        self._limits = limits
        self._socket_limits = socket_limits
        self._sessions = SessionContext(
            clock=runtime.clock,
            limits=muxer_limits,
            budget=WindowBudget(size := muxer_limits.window_budget_bytes, reserve=size // 2),
            new_stream=network.new_stream if isinstance(network, StreamWatcher) else YamuxStream,
        )
        self._tasks = tasks
        self._listeners: list[Listener] = []
        self._sockets: dict[Socket, None] = {}
        self._socket_gone = asyncio.Event()
        self._inbound_handshakes: dict[Socket, str] = {}  # It maps each to its host, oldest first.
        self.on_connection: list[Callable[[Connection], None]] = []
        self.on_loss: list[Callable[[Connection], None]] = []

    async def listen(self, address: Address) -> tuple[Address, ...]:
        assert self._owner.is_current()
        try:
            listener = await self._network.listen(address, self.new_inbound_socket)
        except OSError as error:
            raise UsageError(
                f"cannot listen on {address}: {explain(error)}; choose a free port, "
                "or 0 for any, on an address of this machine"
            ) from None
        self._listeners.append(listener)
        return listener.addresses

    def new_socket(self) -> Socket:
        return Socket(
            on_connected=self._track, on_gone=self._forget_socket, limits=self._socket_limits
        )

    def new_inbound_socket(self) -> Socket:
        """Its handshake begins by itself, once it is connected."""
        return Socket(
            on_connected=self._accept, on_gone=self._forget_socket, limits=self._socket_limits
        )

    async def probe(self, socket: Socket, expected: PeerId | None) -> None:
        await self._upgrader.probe(socket, expected)

    async def shake_hands(
        self,
        socket: Socket,
        *,
        outbound: bool,
        expected: PeerId | None = None,
        as_relay: bool = False,
        is_punched: bool = False,
    ) -> Connection:
        """Returns the connection, which is in the pool by then, or closes the socket and raises."""
        assert self._owner.is_current()
        started_at = self._sessions.clock()
        admit = partial(self._gater.admit, as_relay=as_relay)
        try:
            peer, admission = await self._upgrader.upgrade(
                socket, admit, outbound=outbound, expected=expected
            )
        finally:
            self.pool.end_claim(socket)
        return self._add(peer, admission, started_at, is_punched=is_punched)

    async def close_circuits(self) -> None:
        """They go first, since their last words need the relay's connection and its handlers."""
        await self._close_sockets(lambda socket: socket.relay is not None)

    async def close(self) -> None:
        """The owner of `tasks` has closed them by now."""
        assert self._owner.is_current()
        for listener in self._listeners:
            listener.close()
        await wait_at_most(self._bulk_limits.drain_seconds, self.subflows.drain())
        await self._close_sockets(lambda _: True)

    async def _close_sockets(self, is_meant: Callable[[Socket], bool]) -> None:
        reason = str(self._tasks.failure or "this node was closed")
        for connection in self.pool.connections:
            if is_meant(connection.socket):
                connection.session.close(reason)
        for socket in list(filter(is_meant, self._sockets)):
            if not socket.is_finishing:
                socket.abort(reason)
        while any(map(is_meant, self._sockets)):
            self._socket_gone.clear()
            await self._socket_gone.wait()

    async def _answer(self, socket: Socket) -> None:
        """Shakes hands with a caller, which may bring a connection or only a subflow."""

        async def admit(peer: SecuredPeer) -> AdmissionState | None:
            if peer.muxers != (_chunks.PROTOCOL,):
                return await self._gater.admit(peer)
            await self.subflows.accept(peer)
            return None

        started_at = self._sessions.clock()
        try:
            peer, admission = await self._upgrader.upgrade(socket, admit, outbound=False)
        finally:
            self.pool.end_claim(socket)
        if admission is not None:
            self._add(peer, admission, started_at, is_punched=False)

    def _add(
        self, peer: SecuredPeer, admission: AdmissionState, started_at: float, *, is_punched: bool
    ) -> Connection:
        socket = peer.channel.socket
        try:
            self.pool.check(peer)
        except UnreachableError as error:
            socket.abort(str(error))
            raise
        round_trip = (self._sessions.clock() - started_at) / 3  # The handshake takes three.
        session = YamuxSession(
            peer.channel,
            peer.peer_id,
            self._sessions,
            outbound=peer.outbound,
            round_trip=round_trip,
            bulk_limits=self._bulk_limits if _chunks.PROTOCOL in peer.muxers else None,
        )
        connection = Connection(
            session=session,
            socket=socket,
            peer_id=peer.peer_id,
            address_policy=self.address_policy,
            outbound=peer.outbound,
            transcript=peer.transcript,
            is_peergrad=bool(peer.instance),
            is_relay_only=admission.is_relay_only,
            is_punched=is_punched,
            extent=admission.extent,
        )
        self.pool.add(connection, peer.instance)
        self.subflows.add(connection)
        self._enforcer.watch(session, admission)
        session.start(partial(self._on_stream, connection), partial(self._remove, connection))
        self.pool.retire_duplicates(peer.peer_id)
        if not connection.session.retired:
            for observer in self.on_connection:
                observer(connection)
        return connection

    def _remove(self, connection: Connection) -> None:
        self.pool.remove(connection)
        self.subflows.remove(connection)
        self._enforcer.forget(connection.session)
        for observer in self.on_loss:
            observer(connection)

    def _accept(self, socket: Socket) -> None:
        self._track(socket)
        if self._tasks.closed:
            socket.abort("this node was closed")
            return
        if not self.address_policy.accepts(socket.remote_address):
            socket.abort("this node accepts connections only from loopback")
            return
        pending = self._inbound_handshakes
        pending[socket] = socket.remote_address.host if socket.remote_address else ""
        if len(pending) > self._limits.max_inbound_handshakes:
            # Turning the newcomer away would let idle sockets lock everyone else out.
            counts = Counter(pending.values())
            oldest_of_busiest = max(pending, key=lambda each: counts[pending[each]])
            del pending[oldest_of_busiest]
            oldest_of_busiest.abort("too many handshakes are under way")
        handshake = self._tasks.spawn(self._answer(socket))
        handshake.add_done_callback(lambda _: pending.pop(socket, None))

    def _track(self, socket: Socket) -> None:
        self._sockets[socket] = None

    def _forget_socket(self, socket: Socket) -> None:
        self._sockets.pop(socket, None)
        self._socket_gone.set()
