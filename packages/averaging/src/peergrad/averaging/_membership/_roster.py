"""The other averagers of a name, and the upkeep of the links to them.

An averager announces itself before it lists the others. So of any two, the later one finds the
earlier, and links to it. A stable swarm needs no lookup to start a round.
"""

import asyncio
import contextlib
import logging
from collections.abc import Collection
from typing import Protocol

from peergrad.averaging._membership._directory import Directory, Listing
from peergrad.averaging._membership._links import Links
from peergrad.p2p import Address, AsyncNode, PeerId
from peergrad.utils import NetworkError, PeerError, TaskOwner

logger = logging.getLogger("peergrad.averaging")

# Refreshes come quickly at first, while the DHT itself may still be settling.
FIRST_REFRESH_SECONDS = 1.0
LAST_REFRESH_SECONDS = 30.0
FIRST_RETRY_SECONDS = 0.1
LAST_RETRY_SECONDS = 10.0
# Announcements outlive their peers, so starting must not wait for all to answer.
START_SECONDS = 5.0


class RosterListener(Protocol):
    def listed(self, peers: Collection[PeerId]) -> None: ...

    def link_failed(self, peer: PeerId, *, has_left: bool) -> None: ...


class Roster:
    def __init__(
        self,
        node: AsyncNode,
        directory: Directory,
        mesh: Links,
        listener: RosterListener,
        tasks: TaskOwner,
    ) -> None:
        self._node = node
        self._directory = directory
        self._mesh = mesh
        self._listener = listener
        self._tasks = tasks
        self._listing: Listing = {}
        self._tended: set[PeerId] = set()
        self._is_stale = asyncio.Event()

    async def open(self) -> None:
        announced = self._node.addresses
        await self._directory._announce()
        await self._read_listing()
        for peer, addresses in self._listing.items():  # Here, a refusal still reaches the user.
            self._node.add_addresses(peer, addresses)
        await self._link_to_all()
        self._tasks.spawn(self._keep_fresh())
        self._tasks.spawn(self._follow_addresses(announced))

    async def close(self) -> None:
        await self._directory._withdraw()

    async def refresh(self, *, announce: bool = False) -> None:
        try:
            if announce:
                await self._directory._announce()
            await self._read_listing()
        except (NetworkError, PeerError) as error:
            logger.info("cannot refresh the list of averagers: %s", error)

    def refresh_soon(self) -> None:
        self._is_stale.set()

    def tend(self, peer: PeerId) -> None:
        """Keeps a link to `peer` for as long as it is listed or linked."""
        if peer not in self._tended and not self._tasks.closed:
            self._tended.add(peer)
            self._node.add_addresses(peer, self._listing.get(peer, ()))
            self._tasks.spawn(self._keep_linked(peer))

    async def _link_to_all(self) -> None:
        """A newcomer that missed the others would take itself for the first."""
        links = {peer: self._tasks.spawn(self._mesh.link(peer)) for peer in sorted(self._tended)}
        if links:
            await asyncio.wait(links.values(), timeout=START_SECONDS)
        for peer, link in links.items():
            # A circuit takes many round trips to make, and a relay soon tells of a dead peer.
            if not self._mesh.links or any(each.relay for each in self._listing.get(peer, ())):
                await asyncio.wait([link])

    async def _keep_fresh(self) -> None:
        pause = FIRST_REFRESH_SECONDS
        while True:
            await asyncio.sleep(FIRST_REFRESH_SECONDS * self._node.runtime.random.uniform(0.5, 1))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause - FIRST_REFRESH_SECONDS):
                    await self._is_stale.wait()
            self._is_stale.clear()
            pause = min(2 * pause, LAST_REFRESH_SECONDS)
            await self.refresh(announce=True)

    async def _follow_addresses(self, announced: tuple[Address, ...]) -> None:
        async with contextlib.aclosing(self._node.watch_addresses()) as changes:
            async for addresses in changes:
                if addresses != announced:
                    announced = addresses
                    self.refresh_soon()

    async def _read_listing(self) -> None:
        listing = await self._directory._list()
        self._listing = {peer: each for peer, each in listing.items() if peer != self._node.peer_id}
        self._listener.listed(sorted(self._listing))

    async def _keep_linked(self, peer: PeerId) -> None:
        pause, clock = FIRST_RETRY_SECONDS, self._node.runtime.clock
        try:
            while True:
                try:
                    await self._mesh.link(peer)
                except (NetworkError, PeerError) as error:
                    logger.debug("cannot link to %s: %s", peer, error)
                    if peer not in self._mesh.links:
                        self._listener.link_failed(peer, has_left=isinstance(error, PeerError))
                if link := self._mesh.links.get(peer):
                    linked_at = clock()
                    await link.down.wait()
                    if clock() - linked_at > pause:
                        pause = FIRST_RETRY_SECONDS
                elif peer not in self._listing:
                    self._listener.link_failed(peer, has_left=True)
                    return
                await asyncio.sleep(pause)
                pause = min(2 * pause, LAST_RETRY_SECONDS)
                self._node.add_addresses(peer, self._listing.get(peer, ()))
        finally:
            self._tended.remove(peer)
