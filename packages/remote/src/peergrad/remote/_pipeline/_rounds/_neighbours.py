"""Carries parcels to the replicas of the next and the last stage, on one stream to each.

A stream lasts from step to step, so its window stays as wide as the path needs. Nothing is
acknowledged: a stream that has not failed will deliver, and one that has may have lost anything.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Collection
from typing import NamedTuple, NoReturn
from urllib.parse import quote

from peergrad.averaging import CodecChoice, TensorChannel
from peergrad.p2p import AsyncNode, PeerId, Stream, parse_protobuf
from peergrad.remote._pipeline._limits import MAX_INBOX_BYTES, MAX_MICRO_BATCHES, STALL_SECONDS
from peergrad.remote._pipeline._local._parcel import Parcel
from peergrad.remote._pipeline._wire_pb2 import ParcelHeader
from peergrad.utils import ChangeNotifier, NetworkError, PeerError, ProtocolError, TaskOwner, race

logger = logging.getLogger("peergrad.remote")


class ParcelName(NamedTuple):
    """Within an attempt, any replica makes the same parcel of this name."""

    attempt: bytes
    micro_batch: int
    is_backward: bool


class _Outbox:
    """These parcels wait for one stream."""

    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.parcels = deque[tuple[ParcelName, Parcel]]()
        self.changes = ChangeNotifier()


class NeighbourStreams:
    """A parcel may come before the plan that it belongs to, so the inbox takes any."""

    def __init__(
        self,
        node: AsyncNode,
        run_id: str,
        codec: CodecChoice,
        changes: ChangeNotifier,
        tasks: TaskOwner,
    ) -> None:
        self._node, self._codec, self._changes, self._tasks = node, codec, changes, tasks
        self._protocol = f"/peergrad/parcels/1/{quote(run_id, safe='')}"
        self._outboxes: dict[PeerId, _Outbox] = {}
        self._is_open = False
        self.inbox: dict[ParcelName, Parcel] = {}
        self.failed: set[PeerId] = set()
        """What we have sent to these peers may be lost."""
        self.bytes_sent = self.bytes_received = 0

    def open(self) -> None:
        self._node.add_handler(self._protocol, self._receive)
        self._is_open = True

    async def close(self) -> None:
        if self._is_open:  # If not, the handler is another pipeline's.
            await self._node.remove_handler(self._protocol)
        self.inbox, self._outboxes = {}, {}

    def keep_only(self, attempt: bytes, peers: Collection[PeerId]) -> None:
        self.inbox = {name: each for name, each in self.inbox.items() if name.attempt == attempt}
        for peer, outbox in list(self._outboxes.items()):
            outbox.parcels = deque(each for each in outbox.parcels if each[0].attempt == attempt)
            if peer not in peers:
                self._outboxes.pop(peer).task.cancel()

    def send(self, peer: PeerId, name: ParcelName, parcel: Parcel) -> None:
        if (outbox := self._outboxes.get(peer)) is None:
            outbox = self._outboxes[peer] = _Outbox()
            outbox.task = self._tasks.spawn(self._deliver(peer, outbox))
        outbox.parcels.append((name, parcel))
        outbox.changes.notify()

    async def _deliver(self, peer: PeerId, outbox: _Outbox) -> None:
        try:
            with await self._node.open_stream(peer, self._protocol, lazy=True) as stream:
                stream.take_head_start()
                await race(self._write(stream, outbox), stream.at_end())
        except (NetworkError, PeerError) as error:
            logger.debug("cannot send to %s: %s", peer, error)
        finally:
            if self._outboxes.get(peer) is outbox:
                del self._outboxes[peer]
                self.failed.add(peer)
                self._changes.notify()

    async def _write(self, stream: Stream, outbox: _Outbox) -> NoReturn:
        channel = TensorChannel(stream, stall_seconds=STALL_SECONDS)
        while True:
            await outbox.changes.wait_until(lambda: outbox.parcels)
            await self._write_one(channel, *outbox.parcels.popleft())

    async def _write_one(self, channel: TensorChannel, name: ParcelName, parcel: Parcel) -> None:
        header = ParcelHeader(
            **name._asdict(), differentiable=parcel.differentiable, rows=parcel.rows
        )
        await channel.send(header.SerializeToString(), parcel.trees)
        self.bytes_sent += parcel.nbytes

    async def _receive(self, stream: Stream) -> None:
        channel = TensorChannel(stream, stall_seconds=STALL_SECONDS)
        while not await stream.at_end():
            await self._read_one(channel)
            self._changes.notify()

    async def _read_one(self, channel: TensorChannel) -> None:
        header = parse_protobuf(ParcelHeader, await channel.receive_header())
        held = sum(each.nbytes for each in self.inbox.values())
        if (
            held + channel.announced_bytes > MAX_INBOX_BYTES
            or len(self.inbox) > 4 * MAX_MICRO_BATCHES
        ):
            raise ProtocolError("it sends more micro-batches than a plan can have in flight")
        parcel = Parcel(
            await channel.receive_trees(self._codec), header.differentiable, header.rows
        )
        self.inbox[ParcelName(header.attempt, header.micro_batch, header.is_backward)] = parcel
        self.bytes_received += parcel.nbytes
