"""AutoNAT v1: a peer tries to dial us back, and says which address worked."""

from collections.abc import Sequence
from ipaddress import ip_address

from peergrad.p2p._address import Address, direct_only
from peergrad.p2p._connection import Connection
from peergrad.p2p._dialler import Dialler
from peergrad.p2p._errors import BrokenStreamError, UnreachableError
from peergrad.p2p._framing import as_printable
from peergrad.p2p._nat._messages import encode_addresses, receive, send
from peergrad.p2p._nat._wire_pb2 import AutoNat, Peer
from peergrad.p2p._peer_id import PeerId
from peergrad.p2p._stream import Stream
from peergrad.utils import ProtocolError, deadline

PROTOCOL = "/libp2p/autonat/1.0.0"
# Each request holds a socket for every address, for seconds if nothing answers there.
MAX_AT_ONCE = 32
MAX_AT_ONCE_A_PEER = 2
MAX_ADDRESSES = 4
SECONDS = 20.0
OK, DIAL_ERROR, DIAL_REFUSED, BAD_REQUEST = 0, 100, 101, 200


class Witness:
    """The side that dials."""

    def __init__(self, dialler: Dialler) -> None:
        self._dialler = dialler
        self._under_way: list[PeerId] = []

    async def answer(self, stream: Stream) -> None:
        async with deadline(SECONDS, "dialling back took too long"):
            response = await self._respond(stream._connection, await receive(stream, AutoNat))
            await send(stream, AutoNat(type=AutoNat.DIAL_RESPONSE, response=response))

    async def _respond(self, connection: Connection, request: AutoNat) -> AutoNat.Response:
        peer = request.dial.peer
        if request.type != AutoNat.DIAL or peer.id != bytes(connection.peer_id):
            return AutoNat.Response(status=BAD_REQUEST, text="a peer may ask only about itself")
        addresses = _permitted(connection, Address.decode_all(peer.addresses, connection.peer_id))
        if not addresses:
            return AutoNat.Response(status=DIAL_REFUSED, text="it may dial none of the addresses")
        if not (addresses := [each for each in addresses if _may_lead_to(connection, each)]):
            return AutoNat.Response(status=DIAL_ERROR, text="no address leads off this machine")
        askers = self._under_way
        if len(askers) >= MAX_AT_ONCE or askers.count(connection.peer_id) >= MAX_AT_ONCE_A_PEER:
            return AutoNat.Response(status=DIAL_REFUSED, text="it is busy")
        askers.append(connection.peer_id)
        try:
            reached = await self._dialler.probe(addresses[:MAX_ADDRESSES])
        except UnreachableError:
            return AutoNat.Response(status=DIAL_ERROR, text="no address answered")
        finally:
            askers.remove(connection.peer_id)
        return AutoNat.Response(status=OK, address=bytes(reached.with_peer(None)))


async def ask(
    connection: Connection, our_id: PeerId, addresses: Sequence[Address]
) -> Address | None:
    """Returns the address that worked, if any. A refusal to try raises `BrokenStreamError`."""
    peer = Peer(id=bytes(our_id), addresses=encode_addresses(addresses))
    async with deadline(SECONDS, lambda: f"{connection.peer_id} did not dial back"):
        with await connection.open_own_stream(PROTOCOL) as stream:
            await send(stream, AutoNat(type=AutoNat.DIAL, dial=AutoNat.Dial(peer=peer)))
            reply = await receive(stream, AutoNat)
    if reply.type != AutoNat.DIAL_RESPONSE:
        raise ProtocolError(f"{connection.peer_id} did not answer a request to dial back")
    if reply.response.status == OK:
        return next(
            iter(direct_only(Address.decode_all([reply.response.address], our_id))), addresses[0]
        )
    if reply.response.status == DIAL_ERROR:
        return None
    reason = as_printable(reply.response.text)
    raise BrokenStreamError(f"{connection.peer_id} would not dial back: {reason}")


def _permitted(connection: Connection, addresses: Sequence[Address]) -> list[Address]:
    """The specification allows only the asker's own host, so that nobody can aim us at a third.

    A peer of the swarm names hosts for us to dial anyway, and its forwarded port may be on another.
    """
    seen = connection.socket.remote_address
    if seen is None or connection.is_relayed:
        return []
    return [each for each in direct_only(addresses) if connection.is_kin or each.host == seen.host]


def _may_lead_to(connection: Connection, address: Address) -> bool:
    """Our loopback and our link have services that count on being out of a far peer's reach."""
    seen = connection.socket.remote_address
    if seen is not None and (seen.is_loopback or seen.host == address.host):
        return True
    if address.kind.startswith("dns"):
        return not address.is_loopback
    ip = ip_address(address.host)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return not (ip.is_loopback or ip.is_link_local or ip.is_unspecified)
