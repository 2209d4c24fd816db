"""Joins the table, and keeps this node in it through churn and partitions."""

import asyncio
from collections.abc import Sequence

from peergrad.dht._limits import DHTLimits
from peergrad.dht._maintenance._seeds import Seed, Seeds
from peergrad.dht._records._keys import POSITION_BITS
from peergrad.dht._requests._network_lookup import NetworkLookup
from peergrad.dht._requests._requester import Requester, query_for
from peergrad.dht._routing._neighbours import Neighbours
from peergrad.dht._routing._table import BUCKET_SIZE, Contact
from peergrad.dht._wire_pb2 import Query
from peergrad.p2p import AsyncNode, IdentityInUseError, UnreachableError
from peergrad.utils import TaskOwner, wait_at_most

# Filling a far bucket to the brim would take a connection for each member. Traffic adds the rest.
ENOUGH_PER_BUCKET = 4


class TableMaintenance:
    """Refreshes the routing table ever more rarely, and tries lost peers and seeds again."""

    def __init__(
        self,
        node: AsyncNode,
        neighbours: Neighbours,
        requester: Requester,
        tasks: TaskOwner,
        limits: DHTLimits,
    ) -> None:
        self._limits = limits
        self._node = node
        self._neighbours = neighbours
        self._requester = requester
        self._tasks = tasks
        self._random = node.runtime.random
        self._is_stale = asyncio.Event()

    async def join(self) -> None:
        """Meets the table through the node's peers. With no initial peers, we may be its first."""
        is_first = not self._node.initial_peers
        self._neighbours.follow_node()
        reasons: dict[Contact, str] = {}
        for _ in range(self._limits.join_attempts):
            self._is_stale.clear()
            peers = list(map(Contact.of, self._node.peers))
            await self._refresh(via=peers)
            if refusal := self._neighbours.backoffs.refusal(IdentityInUseError):
                raise refusal
            if is_first or not self._neighbours.is_alone:
                break
            for backoff in filter(None, map(self._neighbours.backoffs.get, peers)):
                reasons[backoff.contact] = str(backoff.error)
            await asyncio.sleep(self._limits.join_retry_seconds)
        else:
            why = "; ".join(reasons.values()) or "they have gone, or none of them can be dialled"
            raise UnreachableError(
                f"none of the initial peers runs a DHT that can be joined: {why}"
            )
        self._seeds = Seeds(self._node, self._neighbours, self._limits)
        self._tasks.spawn_vital(self._keep_fresh())
        self._tasks.spawn_vital(self._keep_reconnecting())

    def follow_node(self) -> None:
        if self._neighbours.follow_node():
            self._is_stale.set()  # The refresh tells our neighbours.

    async def _keep_fresh(self) -> None:
        pause = self._limits.first_refresh_seconds
        while True:
            await wait_at_most(pause * self._random.uniform(0.5, 1), self._is_stale.wait())
            pause = self._limits.first_refresh_seconds if self._is_stale.is_set() else pause
            pause = min(8 * pause, self._limits.last_refresh_seconds)
            self._is_stale.clear()
            for seed in self._seeds.all():
                self._tasks.spawn(self._meet_seed(seed))
            await self._refresh()
            members = self._neighbours.table.members()
            await self._requester.ping(
                self._neighbours.silent(members, self._limits.last_refresh_seconds)
            )

    async def _keep_reconnecting(self) -> None:
        backoffs = self._neighbours.backoffs
        while True:
            await asyncio.sleep(self._limits.reconnect_seconds * self._random.uniform(0.5, 1.5))
            for seed in self._seeds.take_due():
                self._tasks.spawn(self._meet_seed(seed))
            if due := [each for each in backoffs.lost_members() if backoffs.is_due(each)]:
                # The newly lost are the likeliest to come back, but every one must get its turn.
                backoff = self._random.choices(due, [1 / each.pause for each in due])[0]
                backoffs.postpone(backoff)
                self._tasks.spawn(self._meet(backoff.contact))

    async def _meet_seed(self, seed: Seed) -> None:
        if contact := await self._seeds.reach(seed):
            await self._meet(contact)

    async def _meet(self, contact: Contact) -> None:
        """Looks for our neighbours as `contact` knows them. It may be in another swarm."""
        table, position = self._neighbours.table, self._neighbours.us.position
        known = set(table.members())
        if not known.issuperset(await self._search(position, ENOUGH_PER_BUCKET, via=[contact])):
            self._neighbours.backoffs.make_all_due()
            self._is_stale.set()

    async def _refresh(self, via: Sequence[Contact] | None = None) -> None:
        """Looks up our own position, and then one in each farther bucket that is short.

        That fills our table, and makes us known to the nodes whose tables we belong in.
        """
        table, position = self._neighbours.table, self._neighbours.us.position
        nearest = await self._search(position, BUCKET_SIZE, via)
        if len(nearest) < BUCKET_SIZE:
            return  # We have met everyone.
        await asyncio.gather(
            *(
                self._search(
                    position ^ (1 << index | self._random.getrandbits(index)), ENOUGH_PER_BUCKET
                )
                for index in range(table.bucket_of(nearest[-1].position), POSITION_BITS)
                if table.bucket_size(index) < ENOUGH_PER_BUCKET
            )
        )

    async def _search(
        self, position: int, width: int, via: Sequence[Contact] | None = None
    ) -> list[Contact]:
        query = query_for(position, Query.CONTACTS)
        lookup = NetworkLookup(self._neighbours, self._requester, query, width, self._limits)
        return await lookup.run(via=via)
