"""Kademlia's routing table has many contacts nearby, and a few at each greater distance."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from operator import xor
from typing import Self

from google.protobuf.message import DecodeError

from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._records._keys import position_of
from peergrad.p2p import Address, PeerId
from peergrad.utils import ProtocolError, UsageError

BUCKET_SIZE = 20
MAX_ADDRESSES = 8
# It has room for that many addresses with the longest host names, through relays.
MAX_CONTACT_BYTES = 2600


@dataclass(frozen=True, slots=True)
class Contact:
    """Names one run of one peer. After a restart or a new address, it is another contact."""

    peer_id: PeerId = field(compare=False)
    position: int = field(compare=False)
    encoded: bytes

    @classmethod
    def of(cls, peer_id: PeerId, addresses: Iterable[Address] = (), instance: int = 0) -> Self:
        encoded = [bytes(address.with_peer(None)) for address in addresses][:MAX_ADDRESSES]
        message = wire.Contact(peer_id=bytes(peer_id), addresses=encoded, instance=instance)
        return cls(peer_id, position_of(bytes(peer_id)), message.SerializeToString())

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        with contextlib.suppress(DecodeError, UsageError):
            if len(encoded) <= MAX_CONTACT_BYTES:
                peer_id = PeerId(wire.Contact.FromString(encoded).peer_id)
                return cls(peer_id, position_of(bytes(peer_id)), encoded)
        raise ProtocolError("a contact is malformed")

    def with_addresses(self, addresses: Iterable[Address]) -> Self:
        return self.of(self.peer_id, addresses, wire.Contact.FromString(self.encoded).instance)

    def addresses(self) -> tuple[Address, ...]:
        """Most contacts are only passed on, so these are parsed only to be dialled."""
        encoded = wire.Contact.FromString(self.encoded).addresses[:MAX_ADDRESSES]
        return Address.decode_all(encoded, self.peer_id)


def placement_of(replicas: Iterable[Contact]) -> int:
    """Returns a fingerprint of a set of replicas, by which two nodes see whether they agree."""
    return reduce(xor, (contact.position for contact in replicas), 0) % 2**64


class RoutingTable:
    """A full bucket keeps its members, since a peer that has stayed long is likely to stay on.

    Newcomers wait behind them as spares, and the newest takes the place of one that fails.
    """

    def __init__(self, our_position: int) -> None:
        self._our_position = our_position
        self._members: dict[int, dict[int, Contact]] = {}
        self._spares: dict[int, dict[int, Contact]] = {}

    def __bool__(self) -> bool:
        return any(self._members.values())

    def get(self, position: int) -> Contact | None:
        return self._members.get(self.bucket_of(position), {}).get(position)

    def members(self) -> list[Contact]:
        return [contact for bucket in self._members.values() for contact in bucket.values()]

    def bucket_size(self, index: int) -> int:
        return len(self._members.get(index, ()))

    def add(self, contact: Contact) -> bool:
        """Adds `contact`, in place of any other of its peer, and tells whether it is a member."""
        index = self.bucket_of(contact.position)
        members = self._members.setdefault(index, {})
        if contact.position in members or len(members) < BUCKET_SIZE:
            members[contact.position] = contact
            return True
        spares = self._spares.setdefault(index, {})
        spares.pop(contact.position, None)
        spares[contact.position] = contact
        if len(spares) > BUCKET_SIZE:
            del spares[next(iter(spares))]
        return False

    def remove(self, position: int) -> Contact | None:
        """Returns the spare that takes the place, if one does."""
        index = self.bucket_of(position)
        members, spares = self._members.get(index, {}), self._spares.get(index, {})
        spares.pop(position, None)
        if not (members.pop(position, None) and spares):
            return None
        _, spare = spares.popitem()
        members[spare.position] = spare
        assert len(members) <= BUCKET_SIZE
        return spare

    def nearest(self, target: int, count: int) -> list[Contact]:
        """Returns the members nearest to `target`, nearest first."""
        # A bucket's members share a prefix, so their distances to any target form one run.
        offset = self._our_position ^ target
        found: list[Contact] = []
        for index in sorted(self._members, key=lambda index: (offset >> index ^ 1) << index):
            found += sorted(self._members[index].values(), key=lambda c: c.position ^ target)
            if len(found) >= count:
                break
        return found[:count]

    def bucket_of(self, position: int) -> int:
        """Returns the highest bit in which `position` differs from ours."""
        return (position ^ self._our_position).bit_length() - 1
