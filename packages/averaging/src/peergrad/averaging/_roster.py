"""Finding the other averagers of a name in the DHT, and keeping a link to each.

An averager announces itself before it lists the others. So of any two, the later one finds the
earlier, and links to it. A stable swarm needs no lookup to start a round.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from peergrad.averaging._group import encode_addresses, parse_addresses
from peergrad.averaging._mesh import Mesh
from peergrad.dht import AsyncDHT
from peergrad.p2p import PeerId
from peergrad.utils import NetworkError, PeerError, PeergradError, TaskOwner, UsageError

logger = logging.getLogger("peergrad.averaging")

ANNOUNCEMENT_SECONDS = 90.0
# Refreshes come quickly at first, while the DHT itself may still be settling.
FIRST_REFRESH_SECONDS = 1.0
LAST_REFRESH_SECONDS = 30.0
FIRST_RETRY_SECONDS = 0.1
LAST_RETRY_SECONDS = 10.0
# Announcements outlive their peers, so starting and closing must not wait for all to answer.
START_SECONDS = 5.0
WITHDRAW_SECONDS = 1.0


class Roster:
    def __init__(
        self, dht: AsyncDHT, name: str, mesh: Mesh, set_unreachable: Callable[[PeerId, bool], None]
    ) -> None:
        self._dht = dht
        self._key = ("peergrad/averaging", name)
        self._mesh = mesh
        self._set_unreachable = set_unreachable
        self._tasks = TaskOwner("Averager")
        self._announced: set[PeerId] = set()
        self._tended: set[PeerId] = set()

    async def open(self) -> None:
        await self._refresh()
        if links := [self._tasks.spawn(self._mesh.link(peer)) for peer in sorted(self._announced)]:
            await asyncio.wait(links, timeout=START_SECONDS)
        self._tasks.spawn(self._keep_fresh())

    async def close(self) -> None:
        await self._tasks.close()
        with contextlib.suppress(PeergradError, TimeoutError):  # It expires by itself.
            async with asyncio.timeout(WITHDRAW_SECONDS):
                await self._dht.withdraw(self._key, subkey=bytes(self._dht.peer_id))

    def tend(self, peer: PeerId) -> None:
        """Keeps a link to `peer` for as long as it is announced or linked."""
        if peer not in self._tended and not self._tasks.closed:
            self._tended.add(peer)
            self._tasks.spawn(self._keep_linked(peer))

    async def _keep_fresh(self) -> None:
        pause = FIRST_REFRESH_SECONDS
        while True:
            await asyncio.sleep(pause * self._dht.node.runtime.random.uniform(0.5, 1))
            pause = min(2 * pause, LAST_REFRESH_SECONDS)
            try:
                await self._refresh()
            except (NetworkError, PeerError) as error:
                logger.info("cannot refresh the list of averagers: %s", error)

    async def _refresh(self) -> None:
        us, addresses = self._dht.peer_id, encode_addresses(self._dht.addresses)
        await self._dht.store(self._key, addresses, subkey=bytes(us), ttl=ANNOUNCEMENT_SECONDS)
        announced = set()
        for subkey, record in (await self._dht.get_subkeys(self._key)).items():
            match subkey, record.value:
                case bytes(peer_id), list(encoded) if all(type(each) is bytes for each in encoded):
                    with contextlib.suppress(UsageError, PeerError):
                        self._dht.node.add_addresses(PeerId(peer_id), parse_addresses(encoded))
                        announced.add(PeerId(peer_id))
        self._announced = announced - {us}
        for peer in sorted(self._announced):
            self.tend(peer)

    async def _keep_linked(self, peer: PeerId) -> None:
        pause, clock = FIRST_RETRY_SECONDS, self._dht.node.runtime.clock
        try:
            while peer in self._announced or peer in self._mesh.links:
                try:
                    await self._mesh.link(peer)
                except (NetworkError, PeerError) as error:
                    logger.debug("cannot link to %s: %s", peer, error)
                    gone = isinstance(error, PeerError) or peer in self._mesh.links
                    self._set_unreachable(peer, not gone)
                if link := self._mesh.links.get(peer):
                    linked_at = clock()
                    await link.down.wait()
                    self._announced.add(peer)  # It may be newer than our last listing.
                    if clock() - linked_at > pause:
                        pause = FIRST_RETRY_SECONDS
                await asyncio.sleep(pause)
                pause = min(2 * pause, LAST_RETRY_SECONDS)
            self._set_unreachable(peer, False)
        finally:
            self._tended.remove(peer)
