"""Asks one other node. A failure is noted against it, and reaches the caller as None."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._limits import DHTLimits
from peergrad.dht._records._entry import Entry
from peergrad.dht._records._keys import PLAIN, POSITION_BYTES
from peergrad.dht._requests._batching import Batcher
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import BUCKET_SIZE, Contact
from peergrad.dht._serving._service import DHTService
from peergrad.dht._wire_pb2 import Query, Receipt
from peergrad.p2p import AsyncNode, BrokenStreamError, UnreachableError
from peergrad.utils import NetworkError, PeerError, ProtocolError, TaskOwner

T = TypeVar("T")

MAX_STUBS = 64


@dataclass(frozen=True, slots=True)
class QueryResult:
    """Holds one node's decoded answer to one query."""

    sender: Contact | None
    """It is None if the peer holds no records."""
    nearest: list[Contact]
    entries: list[Entry]
    """They have not been verified yet."""
    digest: bytes


class Write(NamedTuple):
    """Asks a replica to store an entry, and says which replicas the sender has in mind."""

    key: bytes
    entry: Entry
    placement: int


def query_for(position: int, want: Query.Want, subkey: bytes = PLAIN) -> Query:
    return Query(want=want, position=position.to_bytes(POSITION_BYTES), subkey=subkey)


class Requester:
    """Sends queries and writes in batches, and dials the contact first if need be."""

    def __init__(
        self, node: AsyncNode, neighbours: Neighbours, tasks: TaskOwner, limits: DHTLimits
    ) -> None:
        self._limits = limits
        self._node = node
        self._neighbours = neighbours
        self._clock = node.runtime.clock
        self._stub_for = lru_cache(MAX_STUBS)(
            partial(DHTService.stub, node, timeout=limits.request_seconds)
        )
        self._queries: Batcher[Query, QueryResult] = Batcher(self._find, tasks)
        self._writes: Batcher[Write, Receipt] = Batcher(
            self._store, tasks, lambda write: len(write.key) + write.entry.size
        )

    def ask(self, contact: Contact, query: Query) -> asyncio.Future[QueryResult | None]:
        return self._queries.submit(contact, query)

    def store(self, contact: Contact, write: Write) -> asyncio.Future[Receipt | None]:
        return self._writes.submit(contact, write)

    async def ping(self, contacts: Sequence[Contact]) -> None:
        await asyncio.gather(*(self.ask(each, Query(want=Query.NOTHING)) for each in contacts))

    async def _find(self, contact: Contact, queries: list[Query]) -> Sequence[QueryResult]:
        async def find(stub: DHTService) -> list[QueryResult]:
            asked_at = self._clock()  # Counting from here never extends a lifetime.
            request = wire.FindRequest(sender=self._neighbours.introduction, queries=queries)
            reply = await stub.find(request)
            if not 0 < len(reply.answers) <= len(queries):
                raise ProtocolError("a reply has the wrong number of answers")
            named = map(self._neighbours.decode, reply.contacts[: BUCKET_SIZE * len(queries)])
            contacts = [self._neighbours.vet(contact.peer_id, each) for each in named]
            try:
                parts = [
                    (
                        [contacts[index] for index in answer.nearest[:BUCKET_SIZE]],
                        [Entry.from_wire(entry, asked_at) for entry in answer.entries],
                        answer.digest,
                    )
                    for answer in reply.answers
                ]
            except IndexError:
                raise ProtocolError("an answer names a contact that the reply lacks") from None
            sender = self._neighbours.heard_from(contact.peer_id, reply.sender, is_reply=True)
            return [QueryResult(sender, *part) for part in parts]

        return await self._call(contact, find)

    async def _store(self, contact: Contact, writes: list[Write]) -> Sequence[Receipt]:
        async def store(stub: DHTService) -> list[Receipt]:
            now = self._clock()
            request = wire.StoreRequest(sender=self._neighbours.introduction)
            for key, entry, placement in writes:
                request.writes.add(key=key, entry=entry.to_wire(now), placement=placement)
            reply = await stub.store(request)
            if len(reply.receipts) != len(writes):
                raise ProtocolError("a reply has the wrong number of receipts")
            self._neighbours.heard_from(contact.peer_id, reply.sender, is_reply=True)
            return list(reply.receipts)

        return await self._call(contact, store)

    async def _call(
        self, contact: Contact, call: Callable[[DHTService], Awaitable[list[T]]]
    ) -> list[T]:
        started_at = self._clock()
        try:
            try:
                results = await call(await self._stub(contact))
            except BrokenStreamError:
                if self._clock() - started_at > self._limits.quick_break_seconds:
                    raise
                results = await call(await self._stub(contact))  # Every request is idempotent.
        except (NetworkError, PeerError) as error:
            self._neighbours.failed(contact, error)
            return []
        self._neighbours.backoffs.remove(contact)
        return results

    async def _stub(self, contact: Contact) -> DHTService:
        # Left to the stub, a failed dial would start a lookup of its own.
        if not self._node.is_connected(contact.peer_id):
            if not (addresses := contact.addresses()):
                raise UnreachableError(f"{contact.peer_id} has no address that we can dial")
            await self._node.connect(addresses)
        return self._stub_for(contact.peer_id)
