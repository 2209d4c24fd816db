"""Sends stored keys to other nodes, without sending any twice or to no purpose."""

import asyncio
import itertools

from peergrad.dht._limits import DHTLimits
from peergrad.dht._requests._requester import Requester, Write, query_for
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import Contact, placement_of
from peergrad.dht._serving._service import MAX_KEYS_PER_REQUEST
from peergrad.dht._serving._storage import Storage, StoredKey
from peergrad.dht._wire_pb2 import Query, Receipt
from peergrad.utils import ExpiringStore, Runtime, TaskOwner, ThreadOwner, wait_at_most

# A smaller key is cheaper to send than to ask about.
ASK_FIRST_BYTES = 2**12
# All holders of a key have the same news for a newcomer. Each waits a random part of the time that
# they would all take at this rate, so that the later ones find the work done.
STAGGER_BYTES_PER_SECOND = 2**21


class ReplicationQueue:
    """Has a queue and a task for each receiver, so that a slow one holds up no other."""

    def __init__(
        self,
        neighbours: Neighbours,
        requester: Requester,
        storage: Storage,
        runtime: Runtime,
        limits: DHTLimits,
    ) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
        self._neighbours = neighbours
        self._requester = requester
        self._storage = storage
        self._random = runtime.random
        self._tasks = TaskOwner("DHT")
        self._queued: dict[Contact, dict[int, None]] = {}
        self._is_empty, self._is_draining = asyncio.Event(), asyncio.Event()
        self._pauses: ExpiringStore[Contact, float] = ExpiringStore(
            max_size=limits.max_failed_sends, clock=runtime.clock
        )
        self._refused: ExpiringStore[tuple[Contact, int], bytes] = ExpiringStore(
            max_size=limits.max_failed_sends, clock=runtime.clock
        )

    def add(self, contact: Contact, position: int) -> None:
        assert self._owner.is_current()
        if contact not in self._queued:
            self._queued[contact] = {}
            self._tasks.spawn(self._send_queued(contact))
        self._queued[contact][position] = None

    async def drain(self) -> None:
        """Returns once nothing is queued. From this call on, no send is delayed."""
        self._is_draining.set()
        while self._queued:
            self._is_empty.clear()
            await self._is_empty.wait()

    async def close(self) -> None:
        await self._tasks.close()

    async def deliver(self, contact: Contact, stored_key: StoredKey) -> bool:
        """Tells whether `contact` now has all of `stored_key`, or something newer."""
        digest = stored_key.digest()
        if self._refused.get((contact, stored_key.position)) == digest:
            return False
        if stored_key.size > ASK_FIRST_BYTES:
            answer = await self._requester.ask(
                contact, query_for(stored_key.position, Query.DIGEST)
            )
            if answer is None or answer.digest == digest:
                return answer is not None
        placement = placement_of(stored_key.replicas)
        writes = [Write(stored_key.key, entry, placement) for entry in stored_key.entries.values()]
        receipts = await asyncio.gather(
            *(self._requester.store(contact, write) for write in writes)
        )
        outcomes = {None if receipt is None else receipt.outcome for receipt in receipts}
        if outcomes <= {Receipt.STORED, Receipt.SUPERSEDED}:
            return True
        if None not in outcomes:
            self._refused.set(
                (contact, stored_key.position), digest, ttl=self._limits.failed_send_seconds
            )
        return False

    async def _send_queued(self, contact: Contact) -> None:
        queued = self._queued[contact]
        try:
            while queued:
                positions = list(itertools.islice(queued, MAX_KEYS_PER_REQUEST))
                await self._wait((self._pauses.get(contact) or 0) + self._stagger(positions))
                if not self._is_member(contact):
                    return
                for position in positions:
                    del queued[position]
                stored_keys = filter(None, map(self._storage.stored_key, positions))
                await asyncio.gather(*(self.deliver(contact, each) for each in stored_keys))
                pause = self._pauses.pop(contact) or self._limits.first_resend_seconds / 2
                if not self._is_member(contact):  # It has failed a request.
                    self._pauses.set(
                        contact,
                        min(2 * pause, self._limits.last_resend_seconds),
                        ttl=self._limits.failed_send_seconds,
                    )
        finally:
            del self._queued[contact]
            if not self._queued:
                self._is_empty.set()

    def _is_member(self, contact: Contact) -> bool:
        return self._neighbours.table.get(contact.position) == contact

    def _stagger(self, positions: list[int]) -> float:
        stored_keys = filter(None, map(self._storage.stored_key, positions))
        size = sum(each.size for each in stored_keys if each.size > ASK_FIRST_BYTES)
        others = max(len(self._neighbours.table.nearest(0, self._neighbours.replicas)) - 1, 0)
        return self._random.uniform(
            0, min(size * others / STAGGER_BYTES_PER_SECOND, self._limits.max_stagger_seconds)
        )

    async def _wait(self, seconds: float) -> None:
        if seconds:
            await wait_at_most(seconds, self._is_draining.wait())
