"""Kademlia's routing table: many contacts nearby, and a few at each greater distance."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._keys import position_of
from peergrad.p2p import Address, PeerId
from peergrad.utils import ProtocolError, UsageError

BUCKET_SIZE = 20
MAX_ADDRESSES = 8
MAX_ADDRESS_BYTES = 300


@dataclass(frozen=True, slots=True)
class Contact:
    peer_id: PeerId
    position: int
    encoded_addresses: tuple[bytes, ...]
    """Most contacts are only passed on, so their addresses are parsed only to be dialled."""

    @classmethod
    def of(cls, peer_id: PeerId, encoded_addresses: Iterable[bytes] = ()) -> Self:
        fitting = [data for data in encoded_addresses if len(data) <= MAX_ADDRESS_BYTES]
        return cls(peer_id, position_of(bytes(peer_id)), tuple(fitting[:MAX_ADDRESSES]))

    @classmethod
    def from_wire(cls, message: wire.Contact) -> Self:
        try:
            return cls.of(PeerId(message.peer_id), message.addresses)
        except UsageError:
            raise ProtocolError("a contact has a malformed peer id") from None

    def to_wire(self) -> wire.Contact:
        return wire.Contact(peer_id=bytes(self.peer_id), addresses=self.encoded_addresses)

    def addresses(self) -> list[Address]:
        parsed = []
        for data in self.encoded_addresses:
            with contextlib.suppress(ProtocolError):  # A later version may know other kinds.
                parsed.append(Address.from_bytes(data))
        return parsed


class RoutingTable:
    """A full bucket keeps its members, since a peer that has stayed long is likely to stay on.

    Newcomers wait behind them as spares, and the newest takes the place of one that fails.
    """

    def __init__(self, our_position: int) -> None:
        self._our_position = our_position
        self._members: dict[int, dict[int, Contact]] = {}
        self._spares: dict[int, dict[int, Contact]] = {}

    def add(self, contact: Contact) -> bool:
        """Adds or updates `contact`, and tells whether it is a new member."""
        index = self.bucket_of(contact.position)
        members = self._members.setdefault(index, {})
        is_new = contact.position not in members
        if not is_new or len(members) < BUCKET_SIZE:
            members[contact.position] = contact
            return is_new
        spares = self._spares.setdefault(index, {})
        spares.pop(contact.position, None)
        spares[contact.position] = contact
        if len(spares) > BUCKET_SIZE:
            del spares[next(iter(spares))]
        return False

    def remove(self, contact: Contact) -> None:
        index = self.bucket_of(contact.position)
        members, spares = self._members.get(index, {}), self._spares.get(index, {})
        spares.pop(contact.position, None)
        if members.pop(contact.position, None) and spares:
            position, spare = spares.popitem()
            members[position] = spare

    def nearest(self, target: int, count: int) -> list[Contact]:
        """The members nearest to `target`, nearest first."""
        # A bucket's members share a prefix, so their distances to any target form one run.
        offset = self._our_position ^ target
        found: list[Contact] = []
        for index in sorted(self._members, key=lambda index: (offset >> index ^ 1) << index):
            found += sorted(self._members[index].values(), key=lambda c: c.position ^ target)
            if len(found) >= count:
                break
        return found[:count]

    def bucket_of(self, position: int) -> int:
        """The highest bit in which `position` differs from ours."""
        return (position ^ self._our_position).bit_length() - 1
