"""Keeping each record on the nodes nearest to its key, as nodes come and go.

Every holder remembers whom it takes to be a key's replicas. When its table changes so that the set
differs, it sends the key to those that are new in it. That covers hand-over and repair alike.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Iterable

from peergrad.dht._maintenance._replication_queue import Couriers, placement_of
from peergrad.dht._requests._fan_out import in_waves
from peergrad.dht._requests._requester import Remote
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import Contact
from peergrad.dht._serving._storage import Holding, Storage
from peergrad.p2p import PeerId
from peergrad.utils import Runtime, TaskOwner

# A lost replica is noticed within about twice this time.
CHECK_SECONDS = 30.0
# Every so many checks, all replicas are compared, in case one has missed a write.
CHECKS_A_COMPARISON = 20
# A write that missed a replica waits this long, so that a busy key is passed on only once.
FORWARD_SECONDS = 1.0
FAREWELL_SECONDS = 2.0
KEYS_A_TURN = 256


class Replicator:
    def __init__(
        self, neighbours: Neighbours, remote: Remote, storage: Storage, runtime: Runtime
    ) -> None:
        self._neighbours = neighbours
        self._remote = remote
        self._storage = storage
        self._random = runtime.random
        self._couriers = Couriers(neighbours, remote, storage, runtime)
        self._tasks = TaskOwner("DHT")
        self._changed_positions: set[int] = set()
        self._unplaced: dict[int, None] = {}
        self._has_changes, self._has_unplaced = asyncio.Event(), asyncio.Event()

    def start(self) -> None:
        """Once joined. With half a table, it would send records to the wrong nodes."""
        for loop in self._follow_table, self._forward_writes, self._check_replicas:
            self._tasks.spawn(loop())

    async def close(self, connected: Collection[PeerId]) -> None:
        """Hands our keys on and says that we are leaving, so that nobody has to find that out."""
        await self._tasks.close()
        if self._neighbours.is_server:
            self._neighbours.is_server = False
            self.table_changed(self._neighbours.us)
            near = [each for each in self._neighbours.table.members() if each.peer_id in connected]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FAREWELL_SECONDS):
                    await asyncio.gather(self._remote.ping(near), self._hand_on())
        await self._couriers.close()

    def table_changed(self, contact: Contact) -> None:
        self._changed_positions.add(contact.position)
        self._has_changes.set()

    def written(self, holding: Holding, placement: int) -> None:
        replicas = self._neighbours.replicas_of(holding.position)
        if placement != placement_of(replicas):
            self._unplaced[holding.position] = None
            self._has_unplaced.set()
        elif not holding.replicas:
            holding.replicas = replicas

    async def _hand_on(self) -> None:
        await self._place_unplaced()
        for _ in range(2):  # The first may show that an heir has left too.
            await self._place_changed()
            await self._couriers.hurry()

    async def _follow_table(self) -> None:
        while True:
            await self._has_changes.wait()
            self._has_changes.clear()
            await self._place_changed()

    async def _forward_writes(self) -> None:
        while True:
            await self._has_unplaced.wait()
            await asyncio.sleep(FORWARD_SECONDS)
            self._has_unplaced.clear()
            await self._place_unplaced()

    async def _check_replicas(self) -> None:
        while True:
            for _ in range(CHECKS_A_COMPARISON):
                await asyncio.sleep(CHECK_SECONDS * self._random.uniform(0.8, 1.2))
                partners: dict[Contact, None] = {}
                # Of displaced keys too, since those who displaced us may be long dead.
                async for holding in _in_turns(self._storage.holdings()):
                    partners |= dict.fromkeys(holding.replicas)
                partners.pop(self._neighbours.us, None)
                await self._remote.ping(self._neighbours.silent(partners, CHECK_SECONDS))
            await self._compare()

    async def _compare(self) -> None:
        surplus = []
        async for holding in _in_turns(self._storage.holdings()):
            self._place(holding, informed=())
            if self._neighbours.us not in holding.replicas:
                surplus.append(holding)
        for wave in in_waves(surplus):
            await asyncio.gather(*map(self._give_up, wave))

    async def _give_up(self, holding: Holding) -> None:
        """Drops a key that is no longer ours to hold, once all whose it is have it."""
        before = holding.replicas, holding.digest()
        results = await asyncio.gather(
            *(self._couriers.deliver(c, holding) for c in holding.replicas)
        )
        if results and all(results) and before == (holding.replicas, holding.digest()):
            self._storage.forget(holding)

    async def _place_changed(self) -> None:
        changed, self._changed_positions = self._changed_positions, set()
        async for holding in _in_turns(self._storage.holdings()):
            if self._concerns(holding, changed):
                # One that left and came back may have missed writes in between.
                self._place(holding, [c for c in holding.replicas if c.position not in changed])

    async def _place_unplaced(self) -> None:
        unplaced, self._unplaced = self._unplaced, {}
        async for holding in _in_turns(filter(None, map(self._storage.holding, unplaced))):
            holding.replicas = ()
            self._place(holding, informed=())

    def _concerns(self, holding: Holding, positions: set[int]) -> bool:
        if len(holding.replicas) < self._neighbours.replicas:
            return bool(positions)
        radius = holding.replicas[-1].position ^ holding.position
        return any(position ^ holding.position <= radius for position in positions)

    def _place(self, holding: Holding, informed: Collection[Contact]) -> None:
        us, before = self._neighbours.us, holding.replicas
        holding.replicas = self._neighbours.replicas_of(holding.position)
        # A node that nearer ones have displaced passes the key on once, and leaves it to them.
        if not before or us in before or us in holding.replicas:
            for contact in holding.replicas:
                if contact != us and contact not in informed:
                    self._couriers.owe(contact, holding.position)


async def _in_turns(holdings: Iterable[Holding]) -> AsyncIterator[Holding]:
    for count, holding in enumerate(holdings, 1):
        yield holding
        if count % KEYS_A_TURN == 0:
            await asyncio.sleep(0)
