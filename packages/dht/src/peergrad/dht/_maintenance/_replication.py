"""Keeps each record on the nodes nearest to its key, as nodes come and go.

Every holder remembers whom it takes to be a key's replicas. When its table changes so that the set
differs, it sends the key to those that are new in it. That covers hand-over and repair alike.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable

from peergrad.dht._limits import DHTLimits
from peergrad.dht._maintenance._replication_queue import ReplicationQueue
from peergrad.dht._requests._batching import in_batches
from peergrad.dht._requests._requester import Requester
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import Contact, placement_of
from peergrad.dht._serving._storage import Storage, StoredKey
from peergrad.p2p import PeerId
from peergrad.utils import Runtime, TaskOwner, ThreadOwner, wait_at_most

KEYS_PER_TURN = 256


class Replicator:
    """Decides which stored keys other nodes lack, and queues them."""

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
        self._queue = ReplicationQueue(neighbours, requester, storage, runtime, limits)
        self._tasks = TaskOwner("DHT")
        self._changed_positions: set[int] = set()
        self._unplaced: dict[int, None] = {}
        self._has_changes, self._has_unplaced = asyncio.Event(), asyncio.Event()

    def start(self, dependant: TaskOwner) -> None:
        """Call it once joined. With half a table, it would send records to the wrong nodes."""
        dependant.depend_on(self._tasks)
        for loop in self._follow_table, self._forward_writes, self._check_replicas:
            self._tasks.spawn_vital(loop())

    async def close(self, connected: Collection[PeerId]) -> None:
        """Hands our keys on and says that we are leaving, so that nobody has to find that out."""
        await self._tasks.close()
        if self._neighbours.is_server:
            self._neighbours.is_server = False
            self.table_changed(self._neighbours.us)
            near = [each for each in self._neighbours.table.members() if each.peer_id in connected]
            leaving = asyncio.gather(self._requester.ping(near), self._hand_on())
            await wait_at_most(self._limits.hand_over_seconds, leaving)
        await self._queue.close()

    def table_changed(self, contact: Contact) -> None:
        assert self._owner.is_current()
        self._changed_positions.add(contact.position)
        self._has_changes.set()

    def written(self, stored_key: StoredKey, placement: int) -> None:
        assert self._owner.is_current()
        replicas = self._neighbours.replicas_of(stored_key.position)
        if placement != placement_of(replicas):
            self._unplaced[stored_key.position] = None
            self._has_unplaced.set()
        elif not stored_key.replicas:
            stored_key.replicas = replicas

    async def _hand_on(self) -> None:
        await self._place_unplaced()
        for _ in range(2):  # The first may show that a new replica has left too.
            await self._place_changed()
            await self._queue.drain()

    async def _follow_table(self) -> None:
        while True:
            await self._has_changes.wait()
            self._has_changes.clear()
            await self._place_changed()

    async def _forward_writes(self) -> None:
        while True:
            await self._has_unplaced.wait()
            await asyncio.sleep(self._limits.forward_seconds)
            self._has_unplaced.clear()
            await self._place_unplaced()

    async def _check_replicas(self) -> None:
        while True:
            for _ in range(self._limits.checks_per_comparison):
                await asyncio.sleep(
                    self._limits.replica_check_seconds * self._random.uniform(0.8, 1.2)
                )
                partners: dict[Contact, None] = {}
                # Displaced keys count too, since those who displaced us may be long dead.
                async for stored_key in _in_turns(self._storage.stored_keys()):
                    partners |= dict.fromkeys(stored_key.replicas)
                partners.pop(self._neighbours.us, None)
                await self._requester.ping(
                    self._neighbours.silent(partners, self._limits.replica_check_seconds)
                )
            await self._compare()

    async def _compare(self) -> None:
        surplus = []
        async for stored_key in _in_turns(self._storage.stored_keys()):
            self._place(stored_key, informed=())
            if self._neighbours.us not in stored_key.replicas:
                surplus.append(stored_key)
        for batch in in_batches(surplus):
            await asyncio.gather(*map(self._give_up, batch))

    async def _give_up(self, stored_key: StoredKey) -> None:
        """Drops a key that is no longer ours to hold, once all whose it is have it."""
        before = stored_key.replicas, stored_key.digest()
        results = await asyncio.gather(
            *(self._queue.deliver(c, stored_key) for c in stored_key.replicas)
        )
        if results and all(results) and before == (stored_key.replicas, stored_key.digest()):
            self._storage.forget(stored_key)

    async def _place_changed(self) -> None:
        changed, self._changed_positions = self._changed_positions, set()
        async for stored_key in _in_turns(self._storage.stored_keys()):
            if self._concerns(stored_key, changed):
                # One that left and came back may have missed writes in between.
                self._place(
                    stored_key, [c for c in stored_key.replicas if c.position not in changed]
                )

    async def _place_unplaced(self) -> None:
        unplaced, self._unplaced = self._unplaced, {}
        async for stored_key in _in_turns(filter(None, map(self._storage.stored_key, unplaced))):
            stored_key.replicas = ()
            self._place(stored_key, informed=())

    def _concerns(self, stored_key: StoredKey, positions: set[int]) -> bool:
        if len(stored_key.replicas) < self._neighbours.replicas:
            return bool(positions)
        radius = stored_key.replicas[-1].position ^ stored_key.position
        return any(position ^ stored_key.position <= radius for position in positions)

    def _place(self, stored_key: StoredKey, informed: Collection[Contact]) -> None:
        us, before = self._neighbours.us, stored_key.replicas
        stored_key.replicas = self._neighbours.replicas_of(stored_key.position)
        # A node that nearer ones have displaced passes the key on once, and leaves it to them.
        if not before or us in before or us in stored_key.replicas:
            for contact in stored_key.replicas:
                if contact != us and contact not in informed:
                    self._queue.add(contact, stored_key.position)


async def _in_turns(stored_keys: Iterable[StoredKey]) -> AsyncIterator[StoredKey]:
    for count, stored_key in enumerate(stored_keys, 1):
        yield stored_key
        if count % KEYS_PER_TURN == 0:
            await asyncio.sleep(0)
