"""Speaks DCUtR: two peers that met through a relay dial each other at once, through both NATs.

Each dials from the local port of its connection to the relay, and is dialled where the relay sees
that port. So the mapping is known and alive, whether or not the node listens.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence

from peergrad.p2p._base._address import Address, direct_only
from peergrad.p2p._base._errors import BrokenStreamError, UnreachableError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._dialler import Dialler
from peergrad.p2p._connections._pool import ConnectionPool
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._nat._messages import MAX_ADDRESSES, encode_addresses, receive, send
from peergrad.p2p._nat._wire_pb2 import HolePunch
from peergrad.p2p._protocols import _identify
from peergrad.utils import (
    Clock,
    NetworkError,
    PeerError,
    ProtocolError,
    TaskOwner,
    ThreadOwner,
    deadline,
)

logger = logging.getLogger("peergrad.p2p")

PROTOCOL = "/libp2p/dcutr"


class HolePuncher:
    """Tries to replace each circuit with a direct connection. The circuit serves if that fails."""

    def __init__(
        self,
        dialler: Dialler,
        pool: ConnectionPool,
        clock: Clock,
        tasks: TaskOwner,
        listening: Callable[[], Sequence[Address]],
        limits: NatLimits,
    ) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
        self._dialler = dialler
        self._pool = pool
        self._clock = clock
        self._tasks = tasks
        self._listening = listening
        self._awaited_until: dict[Connection, float] = {}
        self._punches: dict[PeerId, asyncio.Task[None]] = {}  # Peers have asked for these.

    def note_connection(self, connection: Connection) -> None:
        assert self._owner.is_current()
        if connection.is_relayed and not self._tasks.closed:
            round_trips = self._limits.direct_wait_round_trips * connection.session.round_trip
            seconds = min(
                self._limits.direct_wait_seconds + round_trips, self._limits.max_direct_wait_seconds
            )
            self._awaited_until[connection] = self._clock() + seconds
            self._tasks.spawn(self._replace(connection))

    def note_loss(self, connection: Connection) -> None:
        self._awaited_until.pop(connection, None)

    async def give_time(self, connection: Connection) -> None:
        """Waits a little for a new relayed connection to be replaced by a direct one."""
        if (until := self._awaited_until.get(connection)) and (left := until - self._clock()) > 0:
            await connection.session.wait_until_retired(left)

    async def answer(self, stream: Stream, relayed: Connection) -> None:
        """Runs on the side that dialled the circuit, which is the new connection's client too."""
        assert self._owner.is_current()
        if not relayed.is_relayed or not relayed.outbound or relayed.session.retired:
            raise ProtocolError("hole punching needs a circuit that we dialled and still use")
        async with deadline(
            self._limits.punch_seconds, "the peer did not finish planning the hole punch"
        ):
            source, mapping = await self._our_port(relayed)
            theirs = await _expect(stream, HolePunch.CONNECT)
            await send(stream, _connect(mapping or self._listening()))
            await _expect(stream, HolePunch.SYNC)
        peer_id = relayed.peer_id
        while earlier := self._punches.get(peer_id):  # The peer has given that one up.
            earlier.cancel()
            await asyncio.wait([earlier])
        # Handlers outlast the node's tasks, and no connection may be made once those have ended.
        punch = self._tasks.spawn(self._dialler.punch(theirs, source, as_client=True))
        self._punches[peer_id] = punch
        punch.add_done_callback(lambda _: self._punches.pop(peer_id))

    async def _replace(self, relayed: Connection) -> None:
        if direct := self._pool.direct(relayed.peer_id):
            # Two dials have crossed, or else the peer knows that this one is dead.
            direct.session.check_life()
            if (
                await direct.session.is_alive(self._limits.punch_seconds)
                and not direct.session.retired
            ):
                relayed.session.retire()
        while not relayed.outbound and not relayed.session.retired:
            with contextlib.suppress(NetworkError, PeerError):
                await self._try_both_ways(relayed)
            await relayed.session.wait_until_retired(self._limits.punch_pause_seconds)

    async def _try_both_ways(self, relayed: Connection) -> None:
        info = await _identify.ask(relayed, self._limits.identify_seconds)
        if addresses := direct_only(info.addresses):
            self._tasks.spawn(self._dialler.dial(addresses[:MAX_ADDRESSES]))
            round_trips = self._limits.head_start_round_trips * relayed.session.round_trip
            await relayed.session.wait_until_retired(self._limits.head_start_seconds + round_trips)
        for _ in range(self._limits.punch_attempts):
            if relayed.session.retired:
                return
            try:
                await self._initiate(relayed)
            except (UnreachableError, BrokenStreamError) as error:
                logger.debug("a hole punch failed: %s", error)

    async def _initiate(self, relayed: Connection) -> None:
        async with deadline(
            self._limits.punch_seconds, "the peer did not finish planning the hole punch"
        ):
            source, mapping = await self._our_port(relayed)
            # Behind one NAT, the peer reaches us on the LAN. It is the client, as a listener needs.
            on_the_lan = [each for each in self._listening() if not each.is_loopback]
            with await relayed.open_own_stream(PROTOCOL) as stream:
                sent_at = self._clock()
                await send(stream, _connect([*mapping, *on_the_lan]))
                theirs = await _expect(stream, HolePunch.CONNECT)
                round_trip = self._clock() - sent_at
                await send(stream, HolePunch(type=HolePunch.SYNC))
        await asyncio.sleep(round_trip / 2)
        await self._dialler.punch(theirs, source, as_client=False)

    async def _our_port(self, relayed: Connection) -> tuple[Address | None, list[Address]]:
        """Returns our end of the connection to the relay, and where the relay sees that end."""
        relay = relayed.socket.relay and self._pool.direct(relayed.socket.relay)
        if not relay or not relay.outbound:  # The local end is then a port that we listen on.
            return None, []
        if relay.observed_address is None:
            await _identify.ask(relay, self._limits.identify_seconds)
        seen = relay.observed_address
        return relay.socket.local_address, [seen] if seen else []


def _connect(addresses: Sequence[Address]) -> HolePunch:
    return HolePunch(type=HolePunch.CONNECT, addresses=encode_addresses(addresses))


async def _expect(stream: Stream, kind: HolePunch.Type) -> list[Address]:
    message = await receive(stream, HolePunch)
    if not message.HasField("type") or message.type != kind:
        raise ProtocolError(f"{stream.peer_id} sent the messages of a hole punch out of order")
    return direct_only(Address.decode_all(message.addresses, stream.peer_id))[:MAX_ADDRESSES]
