"""Opens and accepts the subflows of a node's connections.

A subflow has a Noise handshake of its own, and then names its connection by that one's transcript.
It needs no admission, since it ends with that connection. The side that dialled the connection
dials its subflows too, to the same address, and the other side asks for them.

If the connection was punched, the dialler takes a new port for each subflow and names those ports.
The other side then dials them from its own port, which opens its NAT. That relies on the dialler's
NAT keeping ports. Where it does not, the dials time out and the connection stays as it was.
"""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from peergrad.p2p._base._address import Address
from peergrad.p2p._base._errors import UnreachableError
from peergrad.p2p._base._framing import frame, parse_protobuf, read_frame
from peergrad.p2p._bulk._channel import BulkChannel
from peergrad.p2p._bulk._chunks import PROTOCOL
from peergrad.p2p._bulk._controller import SubflowController
from peergrad.p2p._bulk._limits import BulkLimits
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._limits import ConnectionLimits
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._security._upgrade import SecuredPeer, Upgrader
from peergrad.p2p._transport._network import Network, dial_until_accepted
from peergrad.p2p._transport._socket import Socket
from peergrad.p2p._wire_pb2 import SubflowRequest
from peergrad.utils import ProtocolError, Runtime, TaskOwner, deadline

MAX_MESSAGE_BYTES = 1024
# IANA leaves these to anyone.
_DYNAMIC_PORTS = range(49152, 65536)


class SubflowConnector:
    """Keeps the node's subflows, and those that are being opened, within its budget."""

    def __init__(
        self,
        network: Network,
        upgrader: Upgrader,
        new_socket: Callable[[], Socket],
        runtime: Runtime,
        tasks: TaskOwner,
        limits: BulkLimits,
        connection_limits: ConnectionLimits,
    ) -> None:
        self._network = network
        self._upgrader = upgrader
        self._new_socket = new_socket
        self._random = runtime.random
        self._tasks = tasks
        self._limits, self._connection_limits = limits, connection_limits
        self._controller = SubflowController(runtime.clock, limits)
        self._connections: dict[bytes, Connection] = {}
        self._opening: Counter[Connection] = Counter()

    def open(self) -> None:
        self._tasks.spawn_vital(self._controller.run())

    def add(self, connection: Connection) -> None:
        """A circuit gets none, but the two connections that carry it may."""
        bulk, socket = connection.session.bulk, connection.socket
        is_direct = socket.local_address and socket.remote_address and not socket.relay
        if bulk is not None and is_direct and not connection.is_relay_only:
            self._connections[connection.transcript] = connection
            self._controller.add(bulk, partial(self._want, connection))

    def remove(self, connection: Connection) -> None:
        if self._connections.pop(connection.transcript, None):
            self._controller.remove(_bulk_of(connection))

    async def drain(self) -> None:
        """Lets what was written arrive, which the control connection alone may take long to do."""
        for connection in list(self._connections.values()):
            await _bulk_of(connection).wait_until_acknowledged()

    async def accept(self, peer: SecuredPeer) -> None:
        """Adds a subflow that the peer has dialled to the connection that it names, or raises."""
        connection = self._connections.get(await read_frame(peer.channel, MAX_MESSAGE_BYTES))
        if connection is None or connection.peer_id != peer.peer_id or peer.channel.socket.relay:
            raise ProtocolError("a subflow names no connection of its peer")
        if self._controller.room <= 0 or _bulk_of(connection).subflow_count >= self._max_width:
            raise UnreachableError("this node has all the subflows that it may")
        await peer.channel.write(frame(b""))
        _bulk_of(connection).add_subflow(peer.channel)

    async def answer(self, stream: Stream, connection: Connection) -> None:
        """It is the handler of a peer's requests for subflows."""
        async with deadline(self._limits.open_seconds, "the peer asked for no subflows"):
            message = await stream.read_message(max_bytes=MAX_MESSAGE_BYTES)
        request = parse_protobuf(SubflowRequest, message)
        if connection.transcript not in self._connections:
            raise ProtocolError("the connection can have no subflows")
        if any(port not in _DYNAMIC_PORTS for port in request.ports):
            raise ProtocolError("the peer named a port that no subflow comes from")
        if connection.outbound:
            self._dial_up_to(connection, request.count)
        elif connection.is_punched:
            ours, theirs = _ends_of(connection)
            for port in request.ports[: self._missing(connection, self._max_width)]:
                self._spawn_dial(connection, replace(theirs, port=port), ours)

    @property
    def _max_width(self) -> int:
        return self._limits.widths[-1]

    def _want(self, connection: Connection, count: int) -> None:
        if connection.outbound:
            self._dial_up_to(connection, count)
        else:
            self._tasks.spawn(self._ask(connection, SubflowRequest(count=count)))

    def _missing(self, connection: Connection, count: int) -> int:
        present = _bulk_of(connection).subflow_count + self._opening[connection]
        room = self._controller.room - self._opening.total()
        return max(min(min(count, self._max_width) - present, room), 0)

    def _dial_up_to(self, connection: Connection, count: int) -> None:
        (ours, theirs), missing = _ends_of(connection), self._missing(connection, count)
        if not connection.is_punched:
            for _ in range(missing):
                self._spawn_dial(connection, theirs, None)
        elif ports := self._random.sample(_DYNAMIC_PORTS, missing):
            self._tasks.spawn(self._ask(connection, SubflowRequest(ports=ports)))
            for port in ports:
                self._spawn_dial(connection, theirs, replace(ours, port=port))

    async def _ask(self, connection: Connection, request: SubflowRequest) -> None:
        async with deadline(self._limits.open_seconds, "the peer took no request for subflows"):
            with await connection.open_own_stream(PROTOCOL) as stream:
                await stream.write_message(request.SerializeToString())

    def _spawn_dial(self, connection: Connection, target: Address, source: Address | None) -> None:
        def end(_: object) -> None:
            self._opening -= Counter([connection])

        self._tasks.spawn(self._dial(connection, target, source)).add_done_callback(end)
        self._opening[connection] += 1

    async def _dial(self, connection: Connection, target: Address, source: Address | None) -> None:
        limits = self._connection_limits
        with contextlib.suppress(OSError):  # The controller asks again if it still needs one.
            async with deadline(limits.connect_seconds, "a subflow got no answer"):
                socket = await dial_until_accepted(
                    partial(self._connect, target, source),
                    attempts=limits.punch_retries if source else 1,
                    pause_seconds=limits.punch_retry_seconds,
                )
            is_client = connection.outbound
            await self._upgrader.upgrade(
                socket,
                partial(self._introduce, connection) if is_client else self.accept,
                outbound=is_client,
                expected=connection.peer_id,
                muxers=[PROTOCOL],
            )

    async def _connect(self, target: Address, source: Address | None) -> Socket:
        with self._new_socket().dialling() as socket:
            await self._network.dial(target, socket, source=source)
        return socket

    async def _introduce(self, connection: Connection, peer: SecuredPeer) -> None:
        await peer.channel.write(frame(connection.transcript))
        await read_frame(peer.channel, 0)
        if _bulk_of(connection).is_closed or self._controller.room <= 0:
            raise UnreachableError("the subflow is no longer wanted")
        _bulk_of(connection).add_subflow(peer.channel)


def _bulk_of(connection: Connection) -> BulkChannel:
    assert connection.session.bulk is not None
    return connection.session.bulk


def _ends_of(connection: Connection) -> tuple[Address, Address]:
    ours, theirs = connection.socket.local_address, connection.socket.remote_address
    assert ours is not None
    assert theirs is not None
    return ours, theirs
