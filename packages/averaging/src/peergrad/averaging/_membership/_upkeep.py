"""A listed peer whose link is down is tried again, directly and then through other peers."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable

from peergrad.averaging._membership._directory import Listing
from peergrad.averaging._membership._limits import MembershipLimits
from peergrad.averaging._membership._links import Links
from peergrad.averaging._membership._table import PeerTable
from peergrad.p2p import AsyncNode, PeerId, UnreachableError
from peergrad.utils import ChangeNotifier, NetworkError, PeerError, TaskOwner, race, wait_at_most

logger = logging.getLogger("peergrad.averaging")


class LinkKeeper:
    """Keeps a link to each peer that it is given, for as long as that peer is listed or linked."""

    def __init__(
        self,
        node: AsyncNode,
        links: Links,
        table: PeerTable,
        changes: ChangeNotifier,
        tasks: TaskOwner,
        limits: MembershipLimits,
        *,
        on_left: Callable[[PeerId], None],
    ) -> None:
        """`on_left` hears of a peer that refuses a link, or is neither linked nor listed."""
        self._node = node
        self._links = links
        self._table = table
        self._changes = changes
        self._tasks = tasks
        self._limits = limits
        self._on_left = on_left
        self._kept: set[PeerId] = set()
        self._relays: dict[PeerId, PeerId | None] = {}
        """Each link runs through this relay, if through any."""
        self.listing: Listing = {}

    def keep(self, peers: Iterable[PeerId]) -> None:
        for peer in peers:
            if peer not in self._kept and not self._tasks.closed:
                self._kept.add(peer)
                self._node.add_addresses(peer, self.listing.get(peer, ()))
                self._tasks.spawn(self._keep_linked(peer))

    async def try_link(self, peer: PeerId) -> None:
        try:
            await self._links.link(peer)
        except (NetworkError, PeerError) as error:
            logger.debug("cannot link to %s: %s", peer, error)
            if not self._links.is_up(peer):
                self._note_failure(peer, has_left=isinstance(error, PeerError))
            raise

    async def wait_for_first_links(self) -> None:
        """A newcomer that missed the others would take itself for the first."""
        links = {peer: self._tasks.spawn(self._links.link(peer)) for peer in sorted(self._kept)}
        if links:
            await asyncio.wait(links.values(), timeout=self._limits.start_seconds)
        for peer, link in links.items():
            # A circuit takes many round trips to make, and a relay soon tells of a dead peer.
            if not self._table.linked or any(each.relay for each in self.listing.get(peer, ())):
                await asyncio.wait([link])

    def note_link_up(self, peer: PeerId) -> None:
        self._relays[peer] = self._node.relay_to(peer)
        self.keep([peer])

    def note_link_down(self, peer: PeerId) -> None:
        relay = self._relays.pop(peer)
        if relay and not self._node.is_connected(relay) and not self._tasks.closed:
            # Two peers that each went on without the other would part their run in two.
            self._table.relinking.add(peer)
            self._tasks.spawn(self._expect_back(peer))

    async def _expect_back(self, peer: PeerId) -> None:
        is_back = self._changes.wait_until(lambda: peer not in self._table.relinking)
        if not await wait_at_most(self._limits.relink_seconds, is_back):
            self._table.relinking.discard(peer)
            self._changes.notify()

    async def _keep_linked(self, peer: PeerId) -> None:
        pause, clock = self._limits.first_retry_seconds, self._node.runtime.clock
        try:
            while True:
                with contextlib.suppress(NetworkError, PeerError):
                    await self._link_by_any_way(peer)
                if self._links.is_up(peer):
                    linked_at = clock()
                    await self._links.wait_until_down(peer)
                    if clock() - linked_at > pause:
                        pause = self._limits.first_retry_seconds
                elif peer not in self.listing:
                    self._note_failure(peer, has_left=True)
                    return
                await asyncio.sleep(pause)
                least = len(self._table.linked) * self._limits.retry_seconds_per_peer
                pause = min(max(2 * pause, least), self._limits.last_retry_seconds)
                self._node.add_addresses(peer, self.listing.get(peer, ()))
        finally:
            self._kept.remove(peer)

    async def _link_by_any_way(self, peer: PeerId) -> None:
        """The link between two peers may be all that has failed."""
        try:
            if peer in self._table.lost:
                await race(self.try_link(peer), self._add_detour(peer))
            else:  # A first dial may rightly be slow, as when it must punch a hole.
                await self.try_link(peer)
        except UnreachableError:
            await self._node.connect_by_detour(peer)
            await self.try_link(peer)

    async def _add_detour(self, peer: PeerId) -> None:
        """Spares a dial that gets no answer its timeout. It goes on until it is cancelled."""
        await asyncio.sleep(self._limits.detour_after_seconds)
        with contextlib.suppress(UnreachableError):
            await self._node.connect_by_detour(peer)
        await asyncio.Future()

    def _note_failure(self, peer: PeerId, *, has_left: bool) -> None:
        self._table.link_failed(peer, has_left=has_left)
        if has_left:
            self._on_left(peer)
        self._changes.notify()
