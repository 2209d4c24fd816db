"""Speaks the client's side of circuit relay v2: reserving, and both ends of a circuit."""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from peergrad.p2p._base._address import Address, direct_only
from peergrad.p2p._base._errors import BrokenStreamError, UnreachableError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._muxer._yamux_stream import YamuxStream
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._nat._messages import parse_peer_id, receive, send
from peergrad.p2p._nat._stream_transport import StreamTransport
from peergrad.p2p._nat._wire_pb2 import Hop, Limit, Peer, Stop
from peergrad.p2p._transport._socket import Socket
from peergrad.utils import Clock, ProtocolError, deadline

HOP = "/libp2p/circuit/relay/0.2.0/hop"
STOP = "/libp2p/circuit/relay/0.2.0/stop"
# This one is our own: libp2p ends a reservation only with its connection, which may be in use.
RELEASE = "/peergrad/relay-release/1"
# So is this, which is `HOP` for a target that is connected to the relay, and has no reservation.
DETOUR = "/peergrad/relay-detour/1"


class RelayStatus(IntEnum):
    """Names the status codes of the specification."""

    OK = 100
    RESERVATION_REFUSED = 200
    RESOURCE_LIMIT_EXCEEDED = 201
    PERMISSION_DENIED = 202
    CONNECTION_FAILED = 203
    NO_RESERVATION = 204
    MALFORMED_MESSAGE = 400
    UNEXPECTED_MESSAGE = 401


_REASONS: dict[int, str] = {
    RelayStatus.RESERVATION_REFUSED: "it takes no more reservations",
    RelayStatus.RESOURCE_LIMIT_EXCEEDED: "it carries as many circuits as it may",
    RelayStatus.PERMISSION_DENIED: "it does not relay for this node",
    RelayStatus.CONNECTION_FAILED: "the peer did not take the circuit",
    RelayStatus.NO_RESERVATION: "the peer holds no reservation there",
}


class Grant(NamedTuple):
    """Holds what a relay has said of a reservation."""

    addresses: list[Address]
    """These are the relay's own."""
    expires_at: int
    """It is a Unix time by the relay's clock, or 0."""
    is_limited: bool


async def reserve(relay: Connection, limits: NatLimits) -> Grant:
    async with deadline(limits.relay_request_seconds, "the relay did not answer in time"):
        with await relay.open_own_stream(HOP) as stream:
            reply = await _request(stream, Hop(type=Hop.RESERVE))
    stated = relay.vet(Address.decode_all(reply.reservation.addresses, relay.peer_id))
    return Grant(direct_only(stated), reply.reservation.expires_at, bool(_describe(reply.limit)))


async def release(relay: Connection, limits: NatLimits) -> None:
    """Ends a reservation. Opening the stream is the whole request."""
    async with deadline(limits.relay_request_seconds, "the relay did not answer in time"):
        (await relay.open_own_stream(RELEASE)).close()


async def open_circuit(
    relay: Connection, peer_id: PeerId, socket: Socket, limits: NatLimits, *, protocol: str = HOP
) -> None:
    """Connects `socket` to a peer through the relay."""
    async with deadline(limits.relay_request_seconds, "the relay did not answer in time"):
        stream = await relay.open_own_stream(protocol)
        try:
            reply = await _request(stream, Hop(type=Hop.CONNECT, peer=Peer(id=bytes(peer_id))))
            socket.relay_limit = _describe(reply.limit)
            _connect_socket(stream, relay, peer_id, socket)
        except BaseException:
            stream.reset()
            raise


async def accept_circuit(
    stream: YamuxStream, relay: Connection, socket: Socket, limits: NatLimits
) -> None:
    """Connects `socket` to the peer that a relay brings, and returns when the circuit ends."""
    relay.require_fit_to_relay()
    async with deadline(limits.relay_request_seconds, "the relay did not say who is calling"):
        try:
            request = await receive(stream, Stop)
            if request.type != Stop.CONNECT or relay.is_relayed:
                await send(stream, Stop(type=Stop.STATUS, status=RelayStatus.UNEXPECTED_MESSAGE))
                return
            caller = parse_peer_id(request.peer.id)
        except ProtocolError:
            await send(stream, Stop(type=Stop.STATUS, status=RelayStatus.MALFORMED_MESSAGE))
            return
        await send(stream, Stop(type=Stop.STATUS, status=RelayStatus.OK))
    socket.relay_limit = _describe(request.limit)
    await _connect_socket(stream, relay, caller, socket).task


async def retire_when_idle(circuit: Connection, clock: Clock, limits: NatLimits) -> None:
    session, seconds = circuit.session, limits.circuit_idle_seconds
    while not await session.wait_until_retired(seconds / 4):
        if session.is_idle and clock() - session.idle_since >= seconds:
            session.retire()


async def _request(stream: Stream, request: Hop) -> Hop:
    await send(stream, request)
    reply = await receive(stream, Hop)
    if reply.type != Hop.STATUS:
        raise ProtocolError("the relay answered with no status")
    if reply.status != RelayStatus.OK:
        reason = _REASONS.get(reply.status, f"its status is {reply.status}")
        raise UnreachableError(f"the relay refused: {reason}")
    return reply


def _describe(limit: Limit) -> str | None:
    bounds = {f"{limit.size:,} bytes": limit.size, f"{limit.seconds:,} s": limit.seconds}
    return " or ".join(text for text, bound in bounds.items() if bound) or None


def _connect_socket(
    stream: YamuxStream, relay: Connection, peer_id: PeerId, socket: Socket
) -> StreamTransport:
    if (address := relay.socket.remote_address) is None:
        raise BrokenStreamError("the connection to the relay is gone")
    socket.remote_address = replace(address, relay=relay.peer_id, peer_id=peer_id)
    return StreamTransport(stream, socket)
