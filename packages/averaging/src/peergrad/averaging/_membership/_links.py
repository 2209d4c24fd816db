"""Links between averagers: one long-lived stream a pair, for control messages.

Between `link_up` and `link_down`, messages arrive in order and none is lost. The open stream also
keeps the connection's watchdog running, so a link goes down within seconds of its peer.

Only the lower id opens a link. The higher one knocks, by opening a stream that the lower closes
once it has opened the link over the same connection.
"""

import asyncio
import logging
from collections.abc import Mapping
from typing import Protocol

from google.protobuf.message import DecodeError

from peergrad.averaging._wire_pb2 import Control
from peergrad.p2p import AsyncNode, PeerId, Stream
from peergrad.utils import NetworkError, PeergradError, ProtocolError, TaskOwner, deadline

logger = logging.getLogger("peergrad.averaging")

# An invitation holds the metadata of the largest group.
MAX_MESSAGE_BYTES = 8 * 2**20
MAX_QUEUED_MESSAGES = 1024
LINK_SECONDS = 20.0
FLUSH_SECONDS = 1.0


class LinkListener(Protocol):
    def link_up(self, peer: PeerId) -> None: ...

    def link_down(self, peer: PeerId) -> None: ...

    def receive(self, sender: PeerId, message: Control) -> None:
        """May raise `ProtocolError`, which takes the link down."""


class Link:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.outbox: asyncio.Queue[bytes] = asyncio.Queue(MAX_QUEUED_MESSAGES)
        self.down = asyncio.Event()


class Links:
    def __init__(self, node: AsyncNode, protocol: str, listener: LinkListener) -> None:
        self._node = node
        self._protocol = protocol
        self._listener = listener
        self._tasks = TaskOwner("Averager")
        self._links: dict[PeerId, Link] = {}
        self._attempts: dict[PeerId, asyncio.Task[None]] = {}

    @property
    def links(self) -> Mapping[PeerId, Link]:
        return self._links

    def open(self) -> None:
        self._node.add_handler(self._protocol, self._accept)

    async def close(self) -> None:
        flushes = [self._tasks.spawn(link.outbox.join()) for link in self._links.values()]
        if flushes:
            await asyncio.wait(flushes, timeout=FLUSH_SECONDS)
        await self._node.remove_handler(self._protocol)
        await self._tasks.close()

    async def link(self, peer: PeerId) -> None:
        """Returns once there is a link to `peer`, or raises `NetworkError` or `PeerError`."""
        if peer in self._links:
            return
        if peer not in self._attempts:
            self._attempts[peer] = self._tasks.spawn(self._attempt(peer))
        await asyncio.shield(self._attempts[peer])

    def send(self, peer: PeerId, message: Control) -> None:
        """Queues `message`, or drops it if there is no link."""
        if link := self._links.get(peer):
            if link.outbox.full():
                link.stream.reset()
            else:
                link.outbox.put_nowait(message.SerializeToString())

    async def _attempt(self, peer: PeerId) -> None:
        try:
            async with deadline(LINK_SECONDS, lambda: f"{peer} did not accept a link in time"):
                stream = await self._node.open_stream(peer, self._protocol)
                try:
                    await stream.at_end()  # The other side's greeting, or the end of our knock.
                except BaseException:
                    stream.reset()
                    raise
            if self._node.peer_id < peer:
                self._tasks.spawn(self._run(self._add(stream)))
            else:
                stream.close()
            if peer not in self._links:
                raise NetworkError(f"{peer} did not keep its link to us")
        finally:
            del self._attempts[peer]

    async def _accept(self, stream: Stream) -> None:
        if self._node.peer_id < stream.peer_id:
            await self.link(stream.peer_id)
        else:
            await self._run(self._add(stream))

    def _add(self, stream: Stream) -> Link:
        if stale := self._links.get(stream.peer_id):
            self._remove(stale)
        link = self._links[stream.peer_id] = Link(stream)
        self.send(stream.peer_id, Control())  # The greeting.
        self._listener.link_up(stream.peer_id)
        return link

    def _remove(self, link: Link) -> None:
        if not link.down.is_set():
            link.down.set()
            link.stream.reset()
            del self._links[link.stream.peer_id]
            self._listener.link_down(link.stream.peer_id)

    async def _run(self, link: Link) -> None:
        writing = asyncio.create_task(self._write(link))
        try:
            while not await link.stream.at_end():
                data = await link.stream.read_message(max_bytes=MAX_MESSAGE_BYTES)
                if link.down.is_set():
                    return
                self._listener.receive(link.stream.peer_id, Control.FromString(data))
        except (ProtocolError, DecodeError) as error:
            logger.warning("dropping the link to %s: %s", link.stream.peer_id, error)
        finally:
            writing.cancel()
            self._remove(link)

    async def _write(self, link: Link) -> None:
        try:
            while True:
                await link.stream.write_message(await link.outbox.get())
                link.outbox.task_done()
        except PeergradError:
            pass  # The reader sees it too, after what had already arrived.
