"""One service knows who is there, and tells its readers of every change.

A peer announces itself in the directory before it reads the list. So of any two, the later one
finds the earlier, and links to it. From then on all news comes over the links, and a stable swarm
needs no lookup.

The services above it share the links in two ways. An *attribute* is a value that each peer keeps
all the others told of. A *channel* carries messages to one peer. Both keep their order, also among
each other.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import Any, Protocol
from urllib.parse import quote

from peergrad.averaging._membership._directory import DHTDirectory, Directory, FixedPeers
from peergrad.averaging._membership._limits import MembershipLimits
from peergrad.averaging._membership._links import Links
from peergrad.averaging._membership._table import Attribute, PeerTable
from peergrad.averaging._membership._upkeep import LinkKeeper
from peergrad.averaging._membership._wire_pb2 import Frame, Greeting
from peergrad.dht import AsyncDHT, InvalidRecordError
from peergrad.p2p import Address, AsyncNode, PeerId
from peergrad.utils import (
    AsyncResource,
    ChangeNotifier,
    NetworkError,
    PeerError,
    TaskOwner,
    ThreadOwner,
    UsageError,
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

    _keeper: LinkKeeper
    """It is made on opening, when we have tasks."""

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
            self.node, f"/peergrad/averaging/4/{quote(name, safe='')}", self, limits
        )
        self._ours: dict[str, bytes] = {}
        self._receivers: dict[str, Receiver] = {}
        self._loss_handlers: list[Callable[[PeerId], None]] = []
        self._is_stale = asyncio.Event()
        self._is_open = False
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
        self._is_open = True
        self._keeper = LinkKeeper(
            self.node,
            self._links,
            self.table,
            self.changes,
            tasks,
            self._limits,
            on_left=self._note_left,
        )
        announced = self.node.addresses
        await self._directory.announce()
        await self._read_listing()
        for peer, addresses in self._keeper.listing.items():  # Here, a refusal reaches the user.
            self.node.add_addresses(peer, addresses)
        await self._keeper.wait_for_first_links()
        tasks.spawn_vital(self._keep_fresh())
        tasks.spawn_vital(self._follow_addresses(announced))

    async def close(self) -> None:
        """Call it once the tasks that `open` was given have ended."""
        if self._is_open:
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
        await self._keeper.try_link(peer)

    def keep_linked(self, peers: Iterable[PeerId]) -> None:
        """Keeps a link to each of `peers` for as long as it is listed or linked."""
        assert self._owner.is_current()
        self._keeper.keep(peers)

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
        self._keeper.note_link_up(peer)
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
            self._keeper.note_link_down(peer)
            for handler in self._loss_handlers:
                handler(peer)
        self.changes.notify()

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
        peers = sorted(listing.keys() - {self.node.peer_id})
        self._keeper.listing = {peer: listing[peer] for peer in peers}
        self.table.set_listed(peers)
        if not self._is_partial or len(peers) < self._limits.max_fully_linked_peers:
            self.keep_linked(peers)
        self.changes.notify()

    def _note_left(self, peer: PeerId) -> None:
        if self._is_partial and peer in self.table.listed:
            self.refresh_soon()  # Who links to whom depends on the list.
