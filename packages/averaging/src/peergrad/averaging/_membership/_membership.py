"""One service knows who is there, and tells its readers of every change.

A peer announces itself in the directory before it reads the list. So of any two, the later one
finds the earlier, and links to it. From then on all news comes over the links, and a stable swarm
needs no lookup. A listed peer whose link is down is tried again, for as long as it is listed,
directly and then through other peers.

The services above it share the links in two ways. An *attribute* is a value that each peer keeps
all the others told of. A *channel* carries messages to one peer. Both keep their order, also among
each other.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol
from urllib.parse import quote

from peergrad.averaging._membership._directory import DHTDirectory, Directory, FixedPeers, Listing
from peergrad.averaging._membership._limits import MembershipLimits
from peergrad.averaging._membership._links import Links
from peergrad.averaging._membership._table import Attribute, PeerTable
from peergrad.averaging._membership._wire_pb2 import Frame, Greeting
from peergrad.dht import AsyncDHT, InvalidRecordError
from peergrad.p2p import Address, AsyncNode, PeerId, UnreachableError
from peergrad.utils import (
    AsyncResource,
    ChangeNotifier,
    NetworkError,
    PeerError,
    TaskOwner,
    ThreadOwner,
    UsageError,
    race,
    wait_at_most,
)

logger = logging.getLogger("peergrad.averaging")


class Receiver(Protocol):
    """It takes a channel's messages, and may raise `ProtocolError` to take the link down."""

    def __call__(self, sender: PeerId, message: bytes, /) -> None: ...


class Membership:
    """Keeps track of the peers that call themselves `name`.

    Add the attributes and channels first, and then `open` it. A membership that `is_partial` links
    to all its peers only while they are few, and otherwise to those that it is asked for.
    """

    def __init__(
        self,
        dht: AsyncDHT | FixedPeers,
        name: str,
        *,
        is_partial: bool = False,
        limits: MembershipLimits | None = None,
    ) -> None:
        limits = limits or MembershipLimits()
        self.parent: AsyncResource
        """Its owner must close before this resource does."""
        self.node: AsyncNode
        self._directory: Directory
        if isinstance(dht, AsyncDHT):
            self.parent, self.node, self._directory = dht, dht.node, DHTDirectory(dht, name, limits)
        elif isinstance(dht, FixedPeers):
            self.node = dht.node if isinstance(dht.node, AsyncNode) else dht.node.core
            self.parent, self._directory = self.node, dht
        else:
            raise UsageError(f"dht must be an AsyncDHT or FixedPeers, not {type(dht).__name__}")
        self.table = PeerTable(limits)
        self.changes = ChangeNotifier()
        """It is notified after each change to the table, and each value of our own.

        Among many peers, values that come close together share one notice. A channel's receiver
        notifies it itself, if readers must hear of a message.
        """
        self._is_pausing = self._has_unreported_values = False
        self._is_partial = is_partial
        self._limits = limits
        self._links = Links(
            self.node, f"/peergrad/averaging/3/{quote(name, safe='')}", self, limits
        )
        self._ours: dict[str, bytes] = {}
        self._receivers: dict[str, Receiver] = {}
        self._loss_handlers: list[Callable[[PeerId], None]] = []
        self._listing: Listing = {}
        self._kept_linked: set[PeerId] = set()
        self._relays: dict[PeerId, PeerId | None] = {}
        """Each link runs through this relay, if through any."""
        self._is_stale = asyncio.Event()
        self._tasks: TaskOwner | None = None
        self._owner = ThreadOwner()

    @property
    def unheard(self) -> set[PeerId]:
        """These are listed or in the middle of greeting us, and have yet to say anything."""
        return {*self.table.listed, *self._links.still_greeting} - self.table.linked.keys()

    def add_attribute(self, attribute: Attribute[Any], ours: bytes) -> None:
        """Reads the attribute from every peer, and greets each with `ours`."""
        self.table.add(attribute)
        self._ours[attribute.name] = ours

    def add_channel(
        self, name: str, receiver: Receiver, on_loss: Callable[[PeerId], None] | None = None
    ) -> None:
        """`on_loss` hears of each link that goes down, and so may have dropped a message."""
        assert name, "a frame with no channel carries only attributes"
        assert name not in self._receivers
        self._receivers[name] = receiver
        if on_loss is not None:
            self._loss_handlers.append(on_loss)

    async def open(self, tasks: TaskOwner) -> None:
        """Returns once the listed peers that answer soon are linked. `tasks` keep it current."""
        assert self._owner.is_current()
        self._links.open()
        self._tasks = tasks
        announced = self.node.addresses
        await self._directory.announce()
        await self._read_listing()
        for peer, addresses in self._listing.items():  # Here, a refusal still reaches the user.
            self.node.add_addresses(peer, addresses)
        await self._link_to_all(tasks)
        tasks.spawn_vital(self._keep_fresh())
        tasks.spawn_vital(self._follow_addresses(announced))

    async def close(self) -> None:
        """Call it once the tasks that `open` was given have ended."""
        if self._tasks is not None:
            await self._links.close()
            await self._directory.withdraw()

    def publish(self, attribute: Attribute[Any], ours: bytes) -> None:
        """Tells every peer, now and whenever one links to us later."""
        assert self._owner.is_current()
        if ours != self._ours[attribute.name]:
            self._ours[attribute.name] = ours
            self._links.publish(attribute.name, ours)
            self.changes.notify()

    def send(self, peer: PeerId, channel: str, message: bytes) -> None:
        """Queues `message`, or drops it if there is no link."""
        assert self._owner.is_current()
        self._links.send(peer, channel, message)

    async def flush(self, peer: PeerId) -> None:
        """Returns once what is queued for `peer` is ahead of anything that is written later."""
        await self._links.flush(peer)

    async def link(self, peer: PeerId) -> None:
        """Returns once there is a link to `peer`, or raises `NetworkError` or `PeerError`."""
        self.keep_linked([peer])
        await self._try_link(peer)

    def keep_linked(self, peers: Iterable[PeerId]) -> None:
        """Keeps a link to each of `peers` for as long as it is listed or linked."""
        assert self._owner.is_current()
        assert self._tasks is not None
        for peer in peers:
            if peer not in self._kept_linked and not self._tasks.closed:
                self._kept_linked.add(peer)
                self.node.add_addresses(peer, self._listing.get(peer, ()))
                self._tasks.spawn(self._keep_linked(peer))

    async def refresh(self, *, announce: bool = False, read: bool = True) -> None:
        """Renews our listing, reads the list again, or both. If that fails, the old list stays."""
        try:
            if announce:
                await self._announce_again()
            if read:
                await self._read_listing()
        except (NetworkError, PeerError) as error:
            logger.info("cannot refresh the list of averagers: %s", error)

    def refresh_soon(self) -> None:
        self._is_stale.set()

    async def wait_for_change(self, until: float | None = None) -> None:
        """Returns at the next change, or when the node's clock reaches `until`."""
        # It waits at least a millisecond, which is all that some loops can tell apart.
        delay = None if until is None else max(until - self.node.runtime.clock(), 0.001)
        await wait_at_most(delay, self.changes.wait())

    # These four make it a `LinkListener`.

    def greeting(self) -> Greeting:
        return Greeting(attributes=self._ours)

    def link_up(self, peer: PeerId, greeting: Greeting) -> None:
        self.table.link_up(peer)
        self._relays[peer] = self.node.relay_to(peer)
        self.keep_linked([peer])
        for name, value in sorted(greeting.attributes.items()):
            self.table.update(peer, name, value)
        self.changes.notify()

    def receive(self, sender: PeerId, frame: Frame) -> None:
        assert self._owner.is_current()
        if name := frame.attribute:
            self.table.update(sender, name, frame.data)
            self._note_values()
        elif receiver := self._receivers.get(frame.channel):
            receiver(sender, frame.data)

    def link_down(self, peer: PeerId, *, was_up: bool) -> None:
        if was_up:
            self.table.link_down(peer)
            if (relay := self._relays.pop(peer)) and not self.node.is_connected(relay):
                self._expect_back(peer)
            for handler in self._loss_handlers:
                handler(peer)
        self.changes.notify()

    def _expect_back(self, peer: PeerId) -> None:
        """Two peers that each went on without the other would part their run in two."""

        async def expect() -> None:
            is_back = self.changes.wait_until(lambda: peer not in self.table.relinking)
            if not await wait_at_most(self._limits.relink_seconds, is_back):
                self.table.relinking.discard(peer)
                self.changes.notify()

        if self._tasks is not None and not self._tasks.closed:
            self.table.relinking.add(peer)
            self._tasks.spawn(expect())

    def _note_values(self) -> None:
        """Readers go over the whole table, so a notice for each value would cost its square."""
        self._has_unreported_values = self._is_pausing
        if not self._is_pausing:
            self.changes.notify()
            if (extra := len(self.table.linked) - self._limits.max_unpaced_peers) > 0:
                self._is_pausing = True
                pause = extra * self._limits.notice_seconds_per_peer
                asyncio.get_running_loop().call_later(pause, self._end_pause)

    def _end_pause(self) -> None:
        self._is_pausing = False
        if self._has_unreported_values:
            self._note_values()

    async def _link_to_all(self, tasks: TaskOwner) -> None:
        """A newcomer that missed the others would take itself for the first."""
        links = {peer: tasks.spawn(self._links.link(peer)) for peer in sorted(self._kept_linked)}
        if links:
            await asyncio.wait(links.values(), timeout=self._limits.start_seconds)
        for peer, link in links.items():
            # A circuit takes many round trips to make, and a relay soon tells of a dead peer.
            if not self.table.linked or any(each.relay for each in self._listing.get(peer, ())):
                await asyncio.wait([link])

    async def _keep_fresh(self) -> None:
        pause = first = self._limits.first_refresh_seconds
        while True:
            await asyncio.sleep(first * self.node.runtime.random.uniform(0.5, 1))
            await wait_at_most(pause - first, self._is_stale.wait())
            should_read = self._is_stale.is_set() or self._is_our_turn_to_read()
            self._is_stale.clear()
            pause = min(2 * pause, self._limits.last_refresh_seconds)
            await self.refresh(announce=True, read=should_read)

    def _is_our_turn_to_read(self) -> bool:
        """If all read the list, its replicas would send the square of the swarm's size.

        While our links agree with it, a few readers are enough. They link to whatever they find,
        and a link from a peer that is not on one's list is a reason to read that.
        """
        peers, readers = self.table.listed, self._limits.readers_per_refresh
        if peers != self.table.linked.keys() or len(peers) <= readers:
            return True
        return self.node.runtime.random.randrange(len(peers)) < readers

    async def _follow_addresses(self, announced: tuple[Address, ...]) -> None:
        async with contextlib.aclosing(self.node.watch_addresses()) as changes:
            async for addresses in changes:
                if addresses != announced:
                    announced = addresses
                    self.refresh_soon()

    async def _announce_again(self) -> None:
        """Any replica can refuse a record, and that must not end those who are linked."""
        try:
            await self._directory.announce()
        except InvalidRecordError as error:
            logger.warning("newcomers may not find this peer, since %s", error)

    async def _read_listing(self) -> None:
        listing = await self._directory.read()
        self._listing = {peer: each for peer, each in listing.items() if peer != self.node.peer_id}
        peers: Collection[PeerId] = sorted(self._listing)
        self.table.set_listed(peers)
        if not self._is_partial or len(peers) < self._limits.max_fully_linked_peers:
            self.keep_linked(peers)
        self.changes.notify()

    async def _keep_linked(self, peer: PeerId) -> None:
        pause, clock = self._limits.first_retry_seconds, self.node.runtime.clock
        try:
            while True:
                with contextlib.suppress(NetworkError, PeerError):
                    await self._link_by_any_way(peer)
                if self._links.is_up(peer):
                    linked_at = clock()
                    await self._links.wait_until_down(peer)
                    if clock() - linked_at > pause:
                        pause = self._limits.first_retry_seconds
                elif peer not in self._listing:
                    self._note_failure(peer, has_left=True)
                    return
                await asyncio.sleep(pause)
                least = len(self.table.linked) * self._limits.retry_seconds_per_peer
                pause = min(max(2 * pause, least), self._limits.last_retry_seconds)
                self.node.add_addresses(peer, self._listing.get(peer, ()))
        finally:
            self._kept_linked.remove(peer)

    async def _link_by_any_way(self, peer: PeerId) -> None:
        """The link between two peers may be all that has failed."""
        try:
            if peer in self.table.lost:
                await race(self._try_link(peer), self._add_detour(peer))
            else:  # A first dial may rightly be slow, as when it must punch a hole.
                await self._try_link(peer)
        except UnreachableError:
            await self.node.connect_by_detour(peer)
            await self._try_link(peer)

    async def _add_detour(self, peer: PeerId) -> None:
        """Spares a dial that gets no answer its timeout. It goes on until it is cancelled."""
        await asyncio.sleep(self._limits.detour_after_seconds)
        with contextlib.suppress(UnreachableError):
            await self.node.connect_by_detour(peer)
        await asyncio.Future()

    async def _try_link(self, peer: PeerId) -> None:
        try:
            await self._links.link(peer)
        except (NetworkError, PeerError) as error:
            logger.debug("cannot link to %s: %s", peer, error)
            if not self._links.is_up(peer):
                self._note_failure(peer, has_left=isinstance(error, PeerError))
            raise

    def _note_failure(self, peer: PeerId, *, has_left: bool) -> None:
        self.table.link_failed(peer, has_left=has_left)
        if has_left and self._is_partial and peer in self.table.listed:
            self.refresh_soon()  # Who links to whom depends on the list.
        self.changes.notify()
