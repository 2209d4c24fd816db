"""Speaks the server's side of circuit relay v2. What it carries is encrypted from end to end."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Iterator

from peergrad.p2p._base._address import Address
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._pool import ConnectionPool
from peergrad.p2p._muxer._stream import PIECE_BYTES, Stream
from peergrad.p2p._nat._circuits import DETOUR, STOP, RelayStatus
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._nat._messages import encode_addresses, parse_peer_id, receive, send
from peergrad.p2p._nat._relay_limits import RelayLimits, RelayUsage
from peergrad.p2p._nat._wire_pb2 import Hop, Limit, Peer, Reservation, Stop
from peergrad.utils import (
    ExpiringStore,
    NetworkError,
    PeerError,
    PeergradError,
    ProtocolError,
    Runtime,
    ThreadOwner,
    deadline,
)

# Under a limit on bandwidth, circuits take turns of about this long.
TURN_SECONDS = 0.02
MIN_TURN_BYTES = 1024


class Relay:
    """Grants reservations, and splices two peers' streams into a circuit, within its limits."""

    def __init__(
        self,
        our_id: PeerId,
        limits: RelayLimits,
        pool: ConnectionPool,
        runtime: Runtime,
        nat_limits: NatLimits,
    ) -> None:
        self._owner = ThreadOwner()
        self._nat_limits = nat_limits
        self._our_id = our_id
        self._limits = limits
        self._pool = pool
        self._runtime = runtime
        self._circuits: Counter[PeerId] = Counter()  # Each counts at both of its ends.
        self._bytes_relayed = 0
        self._link_free_at = -math.inf
        self._reservations: ExpiringStore[PeerId, bool] = ExpiringStore(clock=runtime.clock)
        pool.protect(self._reservations.__contains__)
        self.addresses: list[Address] = []
        """Peers can dial us there. With none, we are no relay."""

    @property
    def usage(self) -> RelayUsage:
        return RelayUsage(
            reservations=len(self._reservations),
            circuits=self._circuits.total() // 2,
            bytes_relayed=self._bytes_relayed,
        )

    def note_loss(self, connection: Connection) -> None:
        if not self._pool.direct(connection.peer_id):
            self._reservations.pop(connection.peer_id)

    async def release(self, stream: Stream) -> None:
        self._reservations.pop(stream.peer_id)

    async def answer(self, stream: Stream, connection: Connection) -> None:
        assert self._owner.is_current()
        try:
            async with deadline(
                self._nat_limits.relay_request_seconds,
                "the peer asked nothing of the relay in time",
            ):
                request = await receive(stream, Hop)
            target = parse_peer_id(request.peer.id) if request.type == Hop.CONNECT else None
        except ProtocolError:
            await _refuse(stream, RelayStatus.MALFORMED_MESSAGE)
            return
        if not self.addresses or connection.is_relayed:
            await _refuse(stream, RelayStatus.PERMISSION_DENIED)
        elif request.type == Hop.RESERVE:
            await self._reserve(stream)
        elif target is not None:
            await self._connect(stream, target)
        else:
            await _refuse(stream, RelayStatus.UNEXPECTED_MESSAGE)

    async def _reserve(self, stream: Stream) -> None:
        held = self._reservations
        is_full = stream.peer_id not in held and len(held) >= self._limits.reservations
        if is_full or not self._pool.direct(stream.peer_id):
            await _refuse(stream, RelayStatus.RESERVATION_REFUSED)
            return
        seconds = self._nat_limits.reservation_seconds
        held.set(stream.peer_id, True, ttl=seconds)
        assert len(held) <= self._limits.reservations
        reservation = Reservation(
            expires_at=int(self._runtime.wall_clock()) + seconds,
            addresses=encode_addresses(self.addresses, self._our_id),
        )
        reply = Hop(
            type=Hop.STATUS, status=RelayStatus.OK, reservation=reservation, limit=self._limit
        )
        await send(stream, reply)

    async def _connect(self, caller: Stream, target: PeerId) -> None:
        ends, limits = (caller.peer_id, target), self._limits
        if (connection := self._way_to(target, is_detour=caller.protocol == DETOUR)) is None:
            await _refuse(caller, RelayStatus.NO_RESERVATION)
        elif self.usage.circuits >= limits.circuits or any(
            self._circuits[end] >= limits.circuits_per_peer for end in ends
        ):
            await _refuse(caller, RelayStatus.RESOURCE_LIMIT_EXCEEDED)
        else:
            with self._counting(ends):
                try:
                    callee = await self._call(connection, caller.peer_id)
                except (NetworkError, PeerError):
                    await _refuse(caller, RelayStatus.CONNECTION_FAILED)
                    return
                with callee:
                    await send(
                        caller, Hop(type=Hop.STATUS, status=RelayStatus.OK, limit=self._limit)
                    )
                    await self._splice(caller, callee)

    def _way_to(self, target: PeerId, *, is_detour: bool) -> Connection | None:
        if (connection := self._pool.direct(target)) is None:
            return None
        if not is_detour:
            return connection if target in self._reservations else None
        # A circuit that broke off at a limit would abort every round, also for the other members.
        is_of_our_swarm = connection.is_peergrad and not connection.is_relay_only
        return connection if is_of_our_swarm and self._limit is None else None

    async def _call(self, connection: Connection, caller: PeerId) -> Stream:
        async with deadline(
            self._nat_limits.relay_request_seconds, "the peer did not take the circuit in time"
        ):
            stream = await connection.open_own_stream(STOP)
            try:
                peer = Peer(id=bytes(caller))
                await send(stream, Stop(type=Stop.CONNECT, peer=peer, limit=self._limit))
                if (await receive(stream, Stop)).status != RelayStatus.OK:
                    raise NetworkError("the peer refused the circuit")
            except BaseException:
                stream.reset()
                raise
        return stream

    async def _splice(self, one: Stream, other: Stream) -> None:
        try:
            async with (
                deadline(self._limits.circuit_seconds, "the circuit has had its time"),
                asyncio.TaskGroup() as pumps,
            ):
                pumps.create_task(self._pump(one, other))
                pumps.create_task(self._pump(other, one))
        except* PeergradError:
            one.reset()
            other.reset()

    async def _pump(self, source: Stream, sink: Stream) -> None:
        most, bandwidth = self._limits.circuit_bytes or math.inf, self._limits.bandwidth
        size = max(int(bandwidth * TURN_SECONDS), MIN_TURN_BYTES) if bandwidth else PIECE_BYTES
        carried = 0
        while data := await source.read(size):
            if (carried := carried + len(data)) > most:
                raise NetworkError("the circuit has carried all that it may")
            if bandwidth:
                now = self._runtime.clock()
                self._link_free_at = (
                    max(self._link_free_at, now - TURN_SECONDS) + len(data) / bandwidth
                )
                await asyncio.sleep(self._link_free_at - now)
            await sink.write(data)
            self._bytes_relayed += len(data)
        sink.close_write()

    @property
    def _limit(self) -> Limit | None:
        """go-libp2p keeps its services off any circuit that comes with one, even of zeros."""
        seconds, size = self._limits.circuit_seconds, self._limits.circuit_bytes
        return Limit(seconds=seconds, size=size) if seconds or size else None

    @contextlib.contextmanager
    def _counting(self, ends: tuple[PeerId, PeerId]) -> Iterator[None]:
        self._circuits += Counter(ends)
        assert self._circuits.total() <= 2 * self._limits.circuits
        try:
            yield
        finally:
            self._circuits -= Counter(ends)


async def _refuse(stream: Stream, status: RelayStatus) -> None:
    await send(stream, Hop(type=Hop.STATUS, status=status))
