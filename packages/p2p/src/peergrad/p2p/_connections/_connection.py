"""Joins a session with what the node knows about the peer at its far end."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field

from peergrad.p2p._admission._address_policy import AddressPolicy
from peergrad.p2p._base._address import Address
from peergrad.p2p._base._errors import BrokenStreamError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._session import YamuxSession
from peergrad.p2p._muxer._yamux_stream import YamuxStream
from peergrad.p2p._transport._socket import Socket
from peergrad.p2p._wire_pb2 import Admittance


@dataclass(kw_only=True, eq=False)
class Connection:
    """Holds a session whose handshake has succeeded, and how it came about."""

    session: YamuxSession
    socket: Socket
    peer_id: PeerId
    address_policy: AddressPolicy
    outbound: bool
    transcript: bytes = b""
    """Both sides know it by this hash of its handshake."""
    is_peergrad: bool = True
    """It is False if the peer is another libp2p implementation."""
    is_relay_only: bool = False
    """It is True if the peer is a relay that we use, and do not admit."""
    is_punched: bool = False
    extent: Admittance.Extent = Admittance.UNSTATED
    """The peer has said that its connections go this far."""
    observed_address: Address | None = None
    """The peer sees our end there. It is None until the peer has said so."""
    identifying: asyncio.Lock = field(default_factory=asyncio.Lock)
    pinging: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Other stacks reset a second stream of these two protocols."""
    latest_info: object = None

    @property
    def is_relayed(self) -> bool:
        return self.socket.relay is not None

    def vet(self, addresses: Iterable[Address]) -> tuple[Address, ...]:
        """Returns those of the addresses that this peer has the right to name."""
        return self.address_policy.take_heard(self.socket.remote_address, addresses)

    def require_fit_to_relay(self) -> None:
        """Raises `UnreachableError` if this node must not use circuits through the peer."""
        self.address_policy.check_relay(self.extent)

    async def open_own_stream(self, protocol: str) -> YamuxStream:
        """Opens a stream that concerns this very connection, and so must not wait its turn."""
        if stream := await self.session.open_stream(protocol, urgent=True):
            return stream
        raise BrokenStreamError(f"lost {self.peer_id}")
