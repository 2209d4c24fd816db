"""Speaks AutoNAT v1: a peer tries to dial us back, and says which address worked."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from peergrad.p2p._admission._address_policy import AddressPolicy, OpenSwarmPolicy
from peergrad.p2p._base._address import Address, direct_only
from peergrad.p2p._base._errors import BrokenStreamError, UnreachableError
from peergrad.p2p._base._framing import as_printable
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._base._scope import Scope, scope_of
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._connections._dialler import Dialler
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._nat._messages import encode_addresses, receive, send
from peergrad.p2p._nat._wire_pb2 import AutoNat, Peer
from peergrad.utils import ProtocolError, deadline

PROTOCOL = "/libp2p/autonat/1.0.0"
OK, DIAL_ERROR, DIAL_REFUSED, BAD_REQUEST = 0, 100, 101, 200


class AutoNatServer:
    """Dials back the peers that ask, at the addresses that they may ask about."""

    def __init__(self, dialler: Dialler, address_policy: AddressPolicy, limits: NatLimits) -> None:
        self._limits = limits
        self._address_policy = address_policy
        self._dialler = dialler
        self._under_way: list[PeerId] = []

    async def answer(self, stream: Stream, connection: Connection) -> None:
        async with deadline(self._limits.dial_back_seconds, "dialling back took too long"):
            response = await self._respond(connection, await receive(stream, AutoNat))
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
        is_full = len(askers) >= self._limits.max_dial_backs
        if is_full or askers.count(connection.peer_id) >= self._limits.max_dial_backs_per_peer:
            return AutoNat.Response(status=DIAL_REFUSED, text="it is busy")
        askers.append(connection.peer_id)
        try:
            if not (targets := await self._targets(connection, addresses)):
                return AutoNat.Response(status=DIAL_ERROR, text="no address is the asker's own")
            reached = targets[await self._dialler.probe(list(targets))]
        except UnreachableError:
            return AutoNat.Response(status=DIAL_ERROR, text="no address answered")
        finally:
            askers.remove(connection.peer_id)
        return AutoNat.Response(status=OK, address=bytes(reached.with_peer(None)))

    async def _targets(
        self, connection: Connection, addresses: Sequence[Address]
    ) -> dict[Address, Address]:
        """Maps what to dial to what was asked. In an open swarm, that is the asker's host alone."""
        if not isinstance(self._address_policy, OpenSwarmPolicy):
            return {each: each for each in addresses[: self._limits.max_dial_back_addresses]}
        seen, targets = connection.socket.remote_address, dict[Address, Address]()
        assert seen is not None
        likely = [each for each in addresses if each.host == seen.host or scope_of(each) is None]
        for address in likely[: self._limits.max_dial_back_addresses]:
            with contextlib.suppress(OSError):
                if any(
                    each.host == seen.host for each in await self._address_policy.resolve(address)
                ):
                    target = replace(seen, port=address.port, peer_id=connection.peer_id)
                    targets.setdefault(target, address)
        return targets


async def ask(
    connection: Connection, our_id: PeerId, addresses: Sequence[Address], limits: NatLimits
) -> Address | None:
    """Returns the address that worked, if any. A refusal to try raises `BrokenStreamError`."""
    peer = Peer(id=bytes(our_id), addresses=encode_addresses(addresses))
    async with deadline(
        limits.dial_back_seconds, lambda: f"{connection.peer_id} did not dial back"
    ):
        with await connection.open_own_stream(PROTOCOL) as stream:
            await send(stream, AutoNat(type=AutoNat.DIAL, dial=AutoNat.Dial(peer=peer)))
            reply = await receive(stream, AutoNat)
    if reply.type != AutoNat.DIAL_RESPONSE:
        raise ProtocolError(f"{connection.peer_id} did not answer a request to dial back")
    if reply.response.status == OK:
        named = direct_only(connection.vet(Address.decode_all([reply.response.address], our_id)))
        return next(iter(named), addresses[0])
    if reply.response.status == DIAL_ERROR:
        return None
    reason = as_printable(reply.response.text)
    raise BrokenStreamError(f"{connection.peer_id} would not dial back: {reason}")


def _permitted(connection: Connection, addresses: Sequence[Address]) -> list[Address]:
    """The specification allows only the asker's own host, so that nobody can aim us at a third.

    A peer that we trust names hosts for us to dial anyway, and its forwarded port may be elsewhere.
    In an open swarm `_targets` narrows that again, but with a failure and not a refusal.
    """
    seen = connection.socket.remote_address
    if seen is None or connection.is_relayed:
        return []
    return [
        each for each in direct_only(addresses) if connection.is_peergrad or each.host == seen.host
    ]


def _may_lead_to(connection: Connection, address: Address) -> bool:
    """Our loopback and our link have services that count on being out of a far peer's reach."""
    seen = connection.socket.remote_address
    if seen is not None and (seen.is_loopback or seen.host == address.host):
        return True
    scope = scope_of(address)
    return not address.is_loopback if scope is None else scope >= Scope.PRIVATE
