"""Keeps the routing table in step with what every request and reply shows."""

import logging
import math
from collections.abc import Callable, Iterable
from functools import lru_cache

from peergrad.dht._limits import DHTLimits
from peergrad.dht._routing._backoff import BackoffTable
from peergrad.dht._routing._table import Contact, RoutingTable
from peergrad.p2p import AsyncNode, PeerId, Reachability
from peergrad.utils import DeadlineError, NetworkError, ProtocolError, ThreadOwner

logger = logging.getLogger("peergrad.dht")

MAX_DECODED_CONTACTS = 2048


class Neighbours:
    """Only a peer that we have heard from ourselves gets into the table."""

    def __init__(self, node: AsyncNode, replicas: int, limits: DHTLimits) -> None:
        self._owner = ThreadOwner()
        self._node = node
        self._clock = node.runtime.clock
        self._heard_at: dict[int, float] = {}
        self._instance = node.runtime.random.getrandbits(64)
        self.replicas = replicas
        self.us = Contact.of(node.peer_id)
        self.is_server = False
        """It tells whether this node holds records, and lets others put it in their tables."""
        self.table = RoutingTable(self.us.position)
        self.backoffs = BackoffTable(self._clock, limits)
        self.decode = lru_cache(MAX_DECODED_CONTACTS)(Contact.decode)
        self._addresses_of = lru_cache(MAX_DECODED_CONTACTS)(Contact.addresses)
        self.on_change: Callable[[Contact], None] = lambda _: None
        """It hears of each contact that enters or leaves the table."""

    @property
    def introduction(self) -> bytes:
        """This is the `sender` of our requests and replies."""
        return self.us.encoded if self.is_server else b""

    @property
    def is_alone(self) -> bool:
        return not self.table

    def follow_node(self) -> bool:
        """Holds records while the node can be dialled. Returns whether our introduction changed."""
        assert self._owner.is_current()
        node, before = self._node, self.introduction
        self.is_server = node.reachability == Reachability.DIRECT
        self.us = Contact.of(node.peer_id, node.addresses, self._instance)
        if before and before != self.introduction:
            self.on_change(self.us)
        return before != self.introduction

    def heard_from(
        self, peer_id: PeerId, introduction: bytes, *, is_reply: bool = False
    ) -> Contact | None:
        """Returns the peer's contact, unless it is only a client."""
        assert self._owner.is_current()
        if not introduction:
            if member := self.table.get(Contact.of(peer_id).position):
                self.failed(member, NetworkError(f"{peer_id} holds no records any more"))
            return None
        contact = self.decode(introduction)
        if contact.peer_id != peer_id:
            raise ProtocolError(f"{peer_id} introduced itself as another peer")
        contact = self.vet(peer_id, contact)
        if self.table.get(contact.position) != contact:
            backoff = self.backoffs.get(contact)
            if backoff and isinstance(backoff.error, DeadlineError) and not is_reply:
                return contact  # It was alive before too, and left us waiting.
            self.backoffs.remove(contact)
            if not self.table.add(contact):
                return contact
            self.on_change(contact)
        self._heard_at[contact.position] = self._clock()
        return contact

    def vet(self, source: PeerId, contact: Contact) -> Contact:
        """Drops the addresses that `source` has no right to name.

        Peers on our own network take our word, so we must not pass on a stranger's as ours.
        """
        if not self._node.is_open:
            return contact
        addresses = self._addresses_of(contact)
        kept = self._node.vet_addresses(source, addresses)
        return contact if len(kept) == len(addresses) else contact.with_addresses(kept)

    def failed(self, contact: Contact, error: Exception) -> None:
        assert self._owner.is_current()
        logger.debug("leaving %s alone for a while: %s", contact.peer_id, error)
        member = self.table.get(contact.position)
        self.backoffs.add(contact, error, was_member=member == contact)
        if member in (None, contact):  # An outdated contact says nothing about the current one.
            self._remove(contact.position)

    def silent(self, contacts: Iterable[Contact], seconds: float) -> list[Contact]:
        """Returns those of the table's `contacts` that we have not heard from for that long."""
        since = self._clock() - seconds
        return [each for each in contacts if self._heard_at.get(each.position, -math.inf) < since]

    def replicas_of(self, position: int) -> tuple[Contact, ...]:
        """Returns who should hold a key, as far as the table tells, nearest first."""
        nearest = self.table.nearest(position, self.replicas) + [self.us] * self.is_server
        return tuple(sorted(nearest, key=lambda each: each.position ^ position)[: self.replicas])

    def _remove(self, position: int) -> None:
        member, spare = self.table.get(position), self.table.remove(position)
        self._heard_at.pop(position, None)
        for contact in filter(None, [member, spare]):
            self.on_change(contact)
