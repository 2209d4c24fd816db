"""Answers the lookups and stores of other nodes."""

from collections.abc import Callable

from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._records._entry import Entry
from peergrad.dht._records._keys import PLAIN, decode_key, parse_position, position_of
from peergrad.dht._records._validation import Validators
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import BUCKET_SIZE
from peergrad.dht._serving._storage import MAX_BYTES_PER_KEY, Storage, StoredKey
from peergrad.dht._wire_pb2 import Query, Receipt
from peergrad.p2p import PeerId, Service, rpc
from peergrad.utils import ProtocolError, Runtime

MAX_KEYS_PER_REQUEST = 256
# One full key with its contacts fits, and the whole stays within an RPC message.
MAX_REPLY_BYTES = MAX_BYTES_PER_KEY + 2**19


class DHTService(Service, protocol="/peergrad/dht/1"):
    """Serves the table's two requests, and gives this node's own calls the same storage."""

    def __init__(
        self, neighbours: Neighbours, storage: Storage, validators: Validators, runtime: Runtime
    ) -> None:
        self._neighbours = neighbours
        self._storage = storage
        self._validators = validators
        self._clock, self._wall_clock = runtime.clock, runtime.wall_clock
        self.on_news: Callable[[StoredKey, int], None] = lambda *_: None
        """It hears of each key that a write changes, with the write's `placement`."""

    @rpc
    async def find(self, request: wire.FindRequest) -> wire.FindReply:
        _require_few(len(request.queries))
        reply = wire.FindReply(sender=self._neighbours.introduction)
        indexes: dict[bytes, int] = {}
        now, size = self._clock(), 0
        for query in request.queries:
            entries, contacts = self.select(query), self._nearest(query)
            size += sum(entry.size for entry in entries) + sum(map(len, contacts))
            if size > MAX_REPLY_BYTES:
                break
            with_value = query.want != Query.VERSIONS
            reply.answers.add(
                nearest=[indexes.setdefault(contact, len(indexes)) for contact in contacts],
                entries=[entry.to_wire(now, with_value=with_value) for entry in entries],
                digest=self._digest(query),
            )
        reply.contacts.extend(indexes)
        self._neighbours.heard_from(self.caller, request.sender)
        return reply

    @rpc
    async def store(self, request: wire.StoreRequest) -> wire.StoreReply:
        _require_few(len(request.writes))
        self._neighbours.heard_from(self.caller, request.sender)
        receipts = [self._receive(write) for write in request.writes]
        return wire.StoreReply(sender=self._neighbours.introduction, receipts=receipts)

    def select(self, query: Query) -> list[Entry]:
        """Returns the entries held here that `query` asks for."""
        if query.want not in (Query.VERSIONS, Query.VALUE, Query.SUBKEYS):
            return []
        stored_key = self._storage.stored_key(parse_position(query.position))
        return (
            [each for each in stored_key.entries.values() if is_wanted(query, each)]
            if stored_key
            else []
        )

    def verify(self, key: bytes, entry: Entry) -> None:
        entry.verify(key)
        if not entry.is_plausible(self._wall_clock()):
            raise ProtocolError("a record has an impossibly high version")

    def put(self, key: bytes, entry: Entry, sender: PeerId, placement: int) -> Receipt:
        """Stores an entry that has passed all checks."""
        position = position_of(key)
        stored_key = self._storage.stored_key(position)
        held = stored_key.entries.get(entry.slot) if stored_key else None
        receipt = self._storage.put(key, entry, sender)
        is_news = receipt.outcome == Receipt.STORED and (held is None or held.order != entry.order)
        if is_news and (stored_key := self._storage.stored_key(position)):
            self.on_news(stored_key, placement)
        return receipt

    def _receive(self, write: wire.Write) -> Receipt:
        if not self._neighbours.is_server:
            return Receipt(
                outcome=Receipt.FULL, reason="a node that cannot be dialled holds nothing"
            )
        try:
            decode_key(write.key)
            entry = Entry.from_wire(write.entry, self._clock())
            self.verify(write.key, entry)
        except ProtocolError as error:
            return Receipt(outcome=Receipt.INVALID, reason=str(error))
        if (objection := self._validators.objection_to(write.key, entry)) is not None:
            return Receipt(outcome=Receipt.INVALID, reason=objection)
        return self.put(write.key, entry, self.caller, write.placement)

    def _nearest(self, query: Query) -> list[bytes]:
        if query.want in (Query.DIGEST, Query.NOTHING):
            return []
        nearest = self._neighbours.table.nearest(parse_position(query.position), BUCKET_SIZE)
        return [contact.encoded for contact in nearest]

    def _digest(self, query: Query) -> bytes:
        if query.want != Query.DIGEST:
            return b""
        stored_key = self._storage.stored_key(parse_position(query.position))
        return stored_key.digest() if stored_key else b""


def is_wanted(query: Query, entry: Entry) -> bool:
    return entry.subkey != PLAIN if query.want == Query.SUBKEYS else entry.subkey == query.subkey


def _require_few(count: int) -> None:
    if count > MAX_KEYS_PER_REQUEST:
        raise ProtocolError(
            f"a request has {count:,} keys, and the limit is {MAX_KEYS_PER_REQUEST}"
        )
