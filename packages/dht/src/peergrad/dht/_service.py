"""What a node answers when others look up or store."""

from collections.abc import Callable

from peergrad.dht._entry import Entry
from peergrad.dht._keys import PLAIN, parse_position
from peergrad.dht._routing import BUCKET_SIZE, Contact, RoutingTable
from peergrad.dht._storage import Storage
from peergrad.dht._wire_pb2 import FindReply, FindRequest, StoreReply, StoreRequest
from peergrad.p2p import AsyncNode, Service, rpc


class DHTService(Service, protocol="/peergrad/dht/1"):
    def __init__(
        self,
        node: AsyncNode,
        table: RoutingTable,
        storage: Storage,
        on_contact: Callable[[Contact], None],
    ) -> None:
        self._node = node
        self._table = table
        self._storage = storage
        self._on_contact = on_contact

    @property
    def our_addresses(self) -> list[bytes]:
        return [bytes(address.with_peer(None)) for address in self._node.addresses]

    @rpc
    async def find(self, request: FindRequest) -> FindReply:
        nearest = self._table.nearest(parse_position(request.position), BUCKET_SIZE)
        self._on_contact(Contact.of(self.caller, request.sender_addresses))
        now, with_value = self._node.runtime.clock(), request.want != FindRequest.VERSION
        return FindReply(
            sender_addresses=self.our_addresses,
            nearest=[contact.to_wire() for contact in nearest],
            entries=[entry.to_wire(now, with_value=with_value) for entry in self.select(request)],
        )

    @rpc
    async def store(self, request: StoreRequest) -> StoreReply:
        position, now = parse_position(request.position), self._node.runtime.clock()
        entries = [Entry.from_wire(message, now) for message in request.entries]
        return StoreReply(outcomes=[self._storage.put(position, entry) for entry in entries])

    def select(self, request: FindRequest) -> list[Entry]:
        """The entries held here that `request` asks for."""
        held = self._storage.entries(parse_position(request.position))
        return [entry for entry in held.values() if is_wanted(request, entry)]


def is_wanted(request: FindRequest, entry: Entry) -> bool:
    if request.want == FindRequest.SUBKEYS:
        return entry.subkey != PLAIN
    return request.want != FindRequest.CONTACTS and entry.subkey == request.subkey
