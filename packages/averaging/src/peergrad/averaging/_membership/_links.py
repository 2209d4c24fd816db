"""A link is the one long-lived stream between a pair of peers, and it carries frames.

The opener begins with a greeting, and the other side answers with its own. A link is up once the
other's greeting has come, so a peer is never known without its attributes.
Between `link_up` and `link_down`, frames arrive in order and none is lost. The open stream also
keeps the connection's watchdog running, so a link goes down within seconds of its peer.

Only the lower id opens a link. The higher one asks for it, by opening a stream that the lower
closes once it has opened the link over the same connection.
"""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Protocol

from google.protobuf.message import DecodeError

from peergrad.averaging._membership._compression import Deflate, FrameCompressor, new_deflate
from peergrad.averaging._membership._limits import MembershipLimits
from peergrad.averaging._membership._wire_pb2 import Frame, Greeting
from peergrad.p2p import AsyncNode, PeerId, Stream
from peergrad.utils import NetworkError, PeergradError, ProtocolError, TaskOwner, deadline, race

logger = logging.getLogger("peergrad.averaging")


class LinkListener(Protocol):
    """It supplies the greeting of each new link, and hears what happens on it."""

    def greeting(self) -> Greeting: ...

    def link_up(self, peer: PeerId, greeting: Greeting) -> None:
        """It may raise `ProtocolError`, which takes the link down."""

    def receive(self, sender: PeerId, frame: Frame) -> None:
        """It may raise `ProtocolError`, which takes the link down."""

    def link_down(self, peer: PeerId, *, was_up: bool) -> None: ...


@dataclass
class _QueuedFrame:
    """It waits in an outbox, and names an attribute or a channel. A greeting names neither."""

    data: bytes
    attribute: str = ""
    channel: str = ""


class _Link:
    """It is greeting, then up, and then down. A failure may leave the second out."""

    def __init__(self, stream: Stream, deflate: Deflate, max_queued_frames: int) -> None:
        self.stream = stream
        self.compressor = FrameCompressor(deflate)
        self.outbox: asyncio.Queue[_QueuedFrame] = asyncio.Queue(max_queued_frames)
        self.is_up = False
        self.down = asyncio.Event()
        self._last = _QueuedFrame(b"")

    def queue(self, frame: _QueuedFrame) -> None:
        """A slow reader skips to an attribute's latest value, where that keeps the order."""
        if frame.attribute and frame.attribute == self._last.attribute and not self.outbox.empty():
            self._last.data = frame.data
        elif self.outbox.full():
            self.stream.reset()
        else:
            self._last = frame
            self.outbox.put_nowait(frame)

    async def write_next(self) -> None:
        frame = await self.outbox.get()
        data, attribute, channel = frame.data, frame.attribute, frame.channel
        if attribute or channel:
            data = self.compressor.encode(data, attribute=attribute, channel=channel)
        await self.stream.write_message(data)
        self.outbox.task_done()


class Links:
    """Makes and accepts the links of one protocol."""

    def __init__(
        self, node: AsyncNode, protocol: str, listener: LinkListener, limits: MembershipLimits
    ) -> None:
        self._node = node
        self._protocol = protocol
        self._listener = listener
        self._limits = limits
        self._tasks = TaskOwner("Membership")
        self._deflate = new_deflate()
        self._links: dict[PeerId, _Link] = {}
        self._attempts: dict[PeerId, asyncio.Task[None]] = {}

    @property
    def still_greeting(self) -> Collection[PeerId]:
        """These peers may have our greeting already, and theirs has yet to come."""
        return [peer for peer, link in self._links.items() if not link.is_up]

    def open(self) -> None:
        self._node.add_handler(self._protocol, self._accept)

    async def close(self) -> None:
        flushes = [self._tasks.spawn(link.outbox.join()) for link in self._links.values()]
        if flushes:
            await asyncio.wait(flushes, timeout=self._limits.flush_seconds)
        await self._node.remove_handler(self._protocol)
        await self._tasks.close()

    def is_up(self, peer: PeerId) -> bool:
        return peer in self._links and self._links[peer].is_up

    async def link(self, peer: PeerId) -> None:
        """Returns once there is a link to `peer`, or raises `NetworkError` or `PeerError`."""
        if self.is_up(peer):
            return
        if peer not in self._attempts:
            self._attempts[peer] = self._tasks.spawn(self._attempt(peer))
        await asyncio.shield(self._attempts[peer])

    async def wait_until_down(self, peer: PeerId) -> None:
        await self._links[peer].down.wait()

    def send(self, peer: PeerId, channel: str, message: bytes) -> None:
        """Queues `message`, or drops it if there is no link."""
        if link := self._links.get(peer):
            link.queue(_QueuedFrame(message, channel=channel))

    async def flush(self, peer: PeerId) -> None:
        if (link := self._links.get(peer)) and not link.outbox.empty():
            await race(link.outbox.join(), link.down.wait())

    def publish(self, attribute: str, value: bytes) -> None:
        for link in self._links.values():
            link.queue(_QueuedFrame(value, attribute))

    async def _attempt(self, peer: PeerId) -> None:
        try:
            async with deadline(
                self._limits.link_seconds, lambda: f"{peer} did not accept a link in time"
            ):
                stream = await self._node.open_stream(peer, self._protocol)
                try:
                    if self._node.peer_id < peer:
                        self._tasks.spawn(self._run(await self._greet(stream)))
                    else:
                        await stream.at_end()
                        stream.close()
                except BaseException:
                    stream.reset()
                    raise
            if not self.is_up(peer):
                raise NetworkError(f"{peer} did not keep its link to us")
        finally:
            del self._attempts[peer]

    async def _greet(self, stream: Stream) -> _Link:
        link = self._add(stream)
        with self._removing_on_error(link):
            # What is published from now on waits in the outbox, so it follows the greeting.
            await stream.write_message(self._listener.greeting().SerializeToString())
            self._take_greeting(link, await self._read_greeting(stream))
        return link

    async def _accept(self, stream: Stream) -> None:
        if self._node.peer_id < stream.peer_id:
            await self.link(stream.peer_id)
            return
        with _naming_faults_of(stream.peer_id):
            async with deadline(self._limits.link_seconds, "a peer opened a link and said nothing"):
                greeting = await self._read_greeting(stream)
        link = self._add(stream)
        with self._removing_on_error(link):
            link.queue(_QueuedFrame(self._listener.greeting().SerializeToString()))
            self._take_greeting(link, greeting)
        await self._run(link)

    def _add(self, stream: Stream) -> _Link:
        if stale := self._links.get(stream.peer_id):
            self._remove(stale)
        link = self._links[stream.peer_id] = _Link(
            stream, self._deflate, self._limits.max_queued_frames
        )
        return link

    async def _read_greeting(self, stream: Stream) -> Greeting:
        if await stream.at_end():
            raise NetworkError(f"{stream.peer_id} did not keep its link to us")
        data = await stream.read_message(max_bytes=self._limits.max_frame_bytes)
        return Greeting.FromString(data)

    def _take_greeting(self, link: _Link, greeting: Greeting) -> None:
        link.is_up = True
        self._listener.link_up(link.stream.peer_id, greeting)

    async def _run(self, link: _Link) -> None:
        writing = asyncio.create_task(self._write(link))
        try:
            with _naming_faults_of(link.stream.peer_id):
                while not await link.stream.at_end():
                    data = await link.stream.read_message(max_bytes=self._limits.max_frame_bytes)
                    if link.down.is_set():
                        return
                    self._listener.receive(link.stream.peer_id, link.compressor.decode(data))
        finally:
            writing.cancel()
            self._remove(link)

    async def _write(self, link: _Link) -> None:
        try:
            while True:
                await link.write_next()
        except PeergradError:
            pass  # The reader sees it too, after what had already arrived.
        except BaseException:
            link.stream.reset()  # A link that sends nothing must not stay up.
            raise

    @contextlib.contextmanager
    def _removing_on_error(self, link: _Link) -> Iterator[None]:
        try:
            with _naming_faults_of(link.stream.peer_id):
                yield
        except BaseException:
            self._remove(link)
            raise

    def _remove(self, link: _Link) -> None:
        if not link.down.is_set():
            link.down.set()
            link.stream.reset()
            del self._links[link.stream.peer_id]
            self._listener.link_down(link.stream.peer_id, was_up=link.is_up)


@contextlib.contextmanager
def _naming_faults_of(peer: PeerId) -> Iterator[None]:
    try:
        yield
    except (ProtocolError, DecodeError) as error:
        logger.warning("dropping the link to %s: %s", peer, error)
        raise ProtocolError(str(error)) from None
