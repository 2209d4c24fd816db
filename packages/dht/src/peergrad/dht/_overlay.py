"""This node's place among the others: whom it knows, whom it asks, and whom it hands records to."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass

from peergrad.dht._entry import Entry
from peergrad.dht._keys import PLAIN, POSITION_BITS, POSITION_BYTES
from peergrad.dht._lookup import look_up
from peergrad.dht._routing import BUCKET_SIZE, Contact, RoutingTable
from peergrad.dht._service import DHTService, is_wanted
from peergrad.dht._storage import Outcome, Storage
from peergrad.dht._wire_pb2 import FindRequest, StoreRequest
from peergrad.p2p import AsyncNode, PeerId, UnreachableError
from peergrad.utils import ExpiringStore, NetworkError, PeerError, TaskOwner

logger = logging.getLogger("peergrad.dht")

# If 30% of the nodes vanish at once, a record is lost with a chance of 0.3^8, or 1 in 15,000.
REPLICAS = 8
# A dead peer is noticed long before this. It is for one that is alive, and slow or stuck.
REQUEST_SECONDS = 60.0
# Others go on suggesting a dead peer for a while, and each try could cost seconds.
BACKOFF_SECONDS = 30.0
MAX_BACKED_OFF_PEERS = 10_000
# A seed's node accepts connections a moment before its DHT does.
JOIN_ATTEMPTS = 20
JOIN_RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class Found:
    replicas: list[Contact]
    """The nearest nodes that answered, perhaps this one among them."""
    entries: dict[bytes, Entry]
    """By subkey, merged over all who were asked."""


class Overlay:
    def __init__(self, node: AsyncNode, tasks: TaskOwner) -> None:
        self._node = node
        self._tasks = tasks
        self._clock = node.runtime.clock
        self._us = Contact.of(node.peer_id)
        self._table = RoutingTable(self._us.position)
        self._storage = Storage(self._clock)
        self._backed_off: ExpiringStore[PeerId, str] = ExpiringStore(
            max_size=MAX_BACKED_OFF_PEERS, clock=self._clock
        )
        self.service = DHTService(node, self._table, self._storage, self._heard_from)

    async def join(self) -> None:
        """Meets the table through the node's peers. With no initial peers, we may be its first."""
        failures: dict[PeerId, str | None] = {}
        for _ in range(JOIN_ATTEMPTS):
            await self.refresh()
            if self._table.nearest(self._us.position, 1) or not self._node.initial_peers:
                return
            failures |= {peer: self._backed_off.pop(peer) for peer in self._node.peers}
            await asyncio.sleep(JOIN_RETRY_SECONDS)
        reasons = "; ".join(filter(None, failures.values())) or "they have gone"
        raise UnreachableError(
            f"none of the initial peers runs a DHT that can be joined: {reasons}"
        )

    async def refresh(self) -> None:
        """Looks up our own position, and then one in each farther bucket.

        That fills our table, and makes us known to the nodes whose tables we belong in.
        """
        neighbours = (await self.find(self._us.position, width=BUCKET_SIZE)).replicas
        if len(neighbours) < BUCKET_SIZE:
            return  # We have met everyone.
        random = self._node.runtime.random
        for index in range(self._table.bucket_of(neighbours[-1].position), POSITION_BITS):
            await self.find(self._us.position ^ (1 << index | random.getrandbits(index)))

    async def find(
        self,
        position: int,
        want: FindRequest.Want = FindRequest.CONTACTS,
        subkey: bytes = PLAIN,
        *,
        width: int = REPLICAS,
    ) -> Found:
        request = FindRequest(
            sender_addresses=self.service.our_addresses,
            position=position.to_bytes(POSITION_BYTES),
            want=want,
            subkey=subkey,
        )
        entries = {entry.subkey: entry for entry in self.service.select(request)}
        seen = {bytes(self._us.peer_id)}

        async def ask(contact: Contact) -> list[Contact] | None:
            if contact.peer_id in self._backed_off:
                return None
            try:
                asked_at = self._clock()  # Counting from here never extends a lifetime.
                reply = await self._stub(contact).find(request)
                found = [Entry.from_wire(message, asked_at) for message in reply.entries]
                unseen = [each for each in reply.nearest[:BUCKET_SIZE] if each.peer_id not in seen]
                suggestions = [Contact.from_wire(message) for message in unseen]
            except (NetworkError, PeerError) as error:
                self._failed(contact, error)
                return None
            seen.update(message.peer_id for message in unseen)
            for entry in found:
                if is_wanted(request, entry):
                    entries[entry.subkey] = entry.merge(entries.get(entry.subkey))
            self._heard_from(Contact.of(contact.peer_id, reply.sender_addresses))
            return suggestions if reply.sender_addresses else None

        # With an empty table, as at the start, any connected peer may lead us to the rest.
        start = self._table.nearest(position, BUCKET_SIZE) or map(Contact.of, self._node.peers)
        replicas = await look_up(position, start, ask, width)
        if self._node.addresses:
            replicas = _nearest([*replicas, self._us], position, width)
        return Found(replicas, entries)

    async def store(self, replicas: list[Contact], position: int, entry: Entry) -> list[Outcome]:
        """Returns the outcomes at the replicas that answered."""
        replies = await asyncio.gather(*(self._send(each, position, [entry]) for each in replicas))
        return [outcomes[0] for outcomes in replies if outcomes]

    async def _send(self, to: Contact, position: int, entries: Iterable[Entry]) -> list[Outcome]:
        if to is self._us:
            return [self._storage.put(position, entry) for entry in entries]
        now = self._clock()
        request = StoreRequest(
            position=position.to_bytes(POSITION_BYTES),
            entries=[entry.to_wire(now) for entry in entries],
        )
        try:
            return list((await self._stub(to).store(request)).outcomes)
        except (NetworkError, PeerError) as error:
            self._failed(to, error)
            return []

    def _stub(self, contact: Contact) -> DHTService:
        if not self._node.is_connected(contact.peer_id):
            self._node.add_addresses(contact.peer_id, contact.addresses())
        return DHTService.stub(self._node, contact.peer_id, timeout=REQUEST_SECONDS)

    def _heard_from(self, contact: Contact) -> None:
        self._backed_off.pop(contact.peer_id)
        if contact.encoded_addresses and self._table.add(contact):
            self._tasks.spawn(self._hand_over(contact))

    def _failed(self, contact: Contact, error: Exception) -> None:
        logger.debug("leaving %s alone for a while: %s", contact.peer_id, error)
        self._table.remove(contact)
        self._backed_off.set(contact.peer_id, str(error), ttl=BACKOFF_SECONDS)

    async def _hand_over(self, newcomer: Contact) -> None:
        """Sends a newcomer the records for which lookups will now end at it."""
        for position in self._storage.positions():
            if newcomer.peer_id in self._backed_off:
                return
            nearest = self._table.nearest(position, REPLICAS)
            if any(contact.peer_id == newcomer.peer_id for contact in nearest):
                await self._send(newcomer, position, self._storage.entries(position).values())


def _nearest(contacts: list[Contact], position: int, count: int) -> list[Contact]:
    return sorted(contacts, key=lambda contact: contact.position ^ position)[:count]
