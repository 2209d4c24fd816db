"""Keeping each record on the nodes nearest to its key, as nodes come and go.

Every holder remembers whom it takes to be a key's replicas. When its table changes so that the set
differs, it sends the key to those that are new in it. That covers hand-over and repair alike.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Collection, Iterable
from functools import reduce
from operator import xor

from peergrad.dht._batching import MAX_KEYS_A_REQUEST
from peergrad.dht._neighbours import Neighbours
from peergrad.dht._remote import Remote, Write, query_for
from peergrad.dht._routing import Contact
from peergrad.dht._storage import Holding, Storage
from peergrad.dht._wire_pb2 import Query
from peergrad.utils import Runtime, TaskOwner

# A lost replica is noticed within about twice this time.
CHECK_SECONDS = 30.0
# Every so many checks, all replicas are compared, in case one has missed a write.
CHECKS_A_COMPARISON = 20
# A write that missed a replica waits this long, so that a busy key is passed on only once.
FORWARD_SECONDS = 1.0
# A smaller key is cheaper to send than to ask about.
ASK_FIRST_BYTES = 2**12
# All holders of a key have the same news for a newcomer. Each waits a random part of the time that
# they would all take at this rate, so that the later ones find the work done.
STAGGER_BYTES_A_SECOND = 2**21
MAX_STAGGER_SECONDS = 10.0
FLUSH_SECONDS = 2.0
KEYS_A_TURN = 256


def placement_of(replicas: Iterable[Contact]) -> int:
    return reduce(xor, (contact.position for contact in replicas), 0) % 2**64


class Replicator:
    def __init__(
        self, neighbours: Neighbours, remote: Remote, storage: Storage, runtime: Runtime
    ) -> None:
        self._neighbours = neighbours
        self._remote = remote
        self._storage = storage
        self._random = runtime.random
        self._timers, self._senders = TaskOwner("DHT"), TaskOwner("DHT")
        self._changed_positions: set[int] = set()
        self._unplaced: dict[int, None] = {}
        self._has_changes, self._has_unplaced = asyncio.Event(), asyncio.Event()
        self._owed: dict[Contact, dict[int, None]] = {}
        self._nothing_owed, self._closing = asyncio.Event(), asyncio.Event()

    def start(self) -> None:
        """Once joined. With half a table, it would send records to the wrong nodes."""
        for loop in self._follow_table, self._forward_writes, self._check_replicas:
            self._timers.spawn(loop())

    async def close(self) -> None:
        """A newcomer may be about to become the only holder, so it gets what it is owed first."""
        self._closing.set()
        await self._timers.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                await self._place_changed()
                await self._place_unplaced()
                while self._owed:
                    self._nothing_owed.clear()
                    await self._nothing_owed.wait()
        await self._senders.close()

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
                async for holding in _in_turns(self._storage.holdings()):
                    if self._neighbours.us in holding.replicas:
                        partners |= dict.fromkeys(holding.replicas)
                partners.pop(self._neighbours.us, None)
                await self._remote.ping(self._neighbours.silent(partners, CHECK_SECONDS))
            async for holding in _in_turns(self._storage.holdings()):
                self._place(holding, informed=())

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
                    self._owe(contact, holding.position)

    def _owe(self, contact: Contact, position: int) -> None:
        if contact not in self._owed:
            self._owed[contact] = {}
            self._senders.spawn(self._pay(contact))
        self._owed[contact][position] = None

    async def _pay(self, contact: Contact) -> None:
        owed = self._owed[contact]
        try:
            while owed and self._neighbours.table.get(contact.position) == contact:
                positions = list(itertools.islice(owed, MAX_KEYS_A_REQUEST))
                for position in positions:
                    del owed[position]
                holdings = list(filter(None, map(self._storage.holding, positions)))
                await self._stagger(
                    sum(each.size for each in holdings if each.size > ASK_FIRST_BYTES)
                )
                await asyncio.gather(*(self._send(contact, each) for each in holdings))
        finally:
            del self._owed[contact]
            if not self._owed:
                self._nothing_owed.set()

    async def _stagger(self, size: int) -> None:
        # With few nodes there are few other holders, and the newcomer's copy matters the more.
        others = len(self._neighbours.table.nearest(0, self._neighbours.replicas)) - 1
        seconds = min(size * others / STAGGER_BYTES_A_SECOND, MAX_STAGGER_SECONDS)
        if seconds > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._random.uniform(0, seconds)):
                    await self._closing.wait()

    async def _send(self, contact: Contact, holding: Holding) -> None:
        if holding.size > ASK_FIRST_BYTES:
            answer = await self._remote.ask(contact, query_for(holding.position, Query.DIGEST))
            if answer is None or answer.digest == holding.digest():
                return
        placement = placement_of(holding.replicas)
        writes = [Write(holding.key, entry, placement) for entry in holding.entries.values()]
        await asyncio.gather(*(self._remote.store(contact, write) for write in writes))


async def _in_turns(holdings: Iterable[Holding]) -> AsyncIterator[Holding]:
    for count, holding in enumerate(holdings, 1):
        yield holding
        if count % KEYS_A_TURN == 0:
            await asyncio.sleep(0)
