"""Peers learn of each other from a directory, which is a DHT or a fixed list."""

import contextlib
from typing import Protocol, TypeAlias

from peergrad.averaging._group._group import decode_addresses, encode_addresses
from peergrad.averaging._membership._limits import MembershipLimits
from peergrad.dht import AsyncDHT
from peergrad.p2p import Address, Addresses, AsyncNode, Node, PeerId
from peergrad.utils import PeerError, PeergradError, UsageError, wait_at_most

Listing: TypeAlias = dict[PeerId, tuple[Address, ...]]


class Directory(Protocol):
    """It lists the peers of one name, with their addresses."""

    async def announce(self) -> None: ...

    async def read(self) -> Listing: ...

    async def withdraw(self) -> None: ...


class FixedPeers:
    """Takes the place of a DHT, for averagers that know each other's addresses.

    Each address needs its peer id. The list may hold this node's own, so all can share one list.
    """

    def __init__(self, node: Node | AsyncNode, addresses: Addresses) -> None:
        if not isinstance(node, Node | AsyncNode):
            raise UsageError(f"node must be a Node or an AsyncNode, not {type(node).__name__}")
        self.node = node
        self._listing: Listing = {}
        for address in Address.parse_all(addresses):
            if (peer := address.peer_id) is None:
                raise UsageError(f"{address} lacks its /p2p/ part; use one of `node.addresses`")
            self._listing[peer] = (*self._listing.get(peer, ()), address)

    async def announce(self) -> None:
        """The others have us on their lists."""

    async def read(self) -> Listing:
        return self._listing

    async def withdraw(self) -> None:
        """The others see our links go down."""


class DHTDirectory:
    """Each peer keeps one record under the name's key, which only it can write."""

    def __init__(self, dht: AsyncDHT, name: str, limits: MembershipLimits) -> None:
        self._dht = dht
        self._limits = limits
        self._key = ("peergrad/averaging", name)
        self._subkey = bytes(dht.peer_id)

    async def announce(self) -> None:
        addresses = encode_addresses(self._dht.addresses)
        await self._dht.store(
            self._key, addresses, subkey=self._subkey, ttl=self._limits.listing_seconds, owned=True
        )

    async def read(self) -> Listing:
        listing = {}
        for subkey, record in (await self._dht.get_subkeys(self._key)).items():
            if record.owner is None or subkey != bytes(record.owner):
                continue  # A peer speaks only for itself.
            match record.value:
                case list(encoded) if all(type(each) is bytes for each in encoded):
                    with contextlib.suppress(PeerError):
                        listing[record.owner] = decode_addresses(encoded, record.owner)
        return listing

    async def withdraw(self) -> None:
        withdrawal = self._dht.withdraw(self._key, subkey=self._subkey)
        with contextlib.suppress(PeergradError):  # It expires by itself.
            await wait_at_most(self._limits.withdraw_seconds, withdrawal)
