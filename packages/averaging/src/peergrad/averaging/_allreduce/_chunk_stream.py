"""Chunks travel as raw bytes behind a small header, from a peer that must keep them coming."""

import asyncio
import struct

from peergrad.averaging._allreduce._costs import CostMeter
from peergrad.averaging._errors import AllReduceError
from peergrad.averaging._stalls import TICK_SECONDS, StallCounter
from peergrad.p2p import PeerId, Stream
from peergrad.utils import ProtocolError

_HEADER = struct.Struct(">II")  # It has the chunk's index in its shard, and its size.
# In place of an index, it says that the reducer is alive, and is waiting for another member.
_STILL_WAITING = 2**32 - 1
# In place of an index after the last mean, it says that the size is the upload's bytes a second.
_RATE = 2**32 - 2
# Any more than this in one tick is data, and not just headers.
_HEADERS_ONLY_BYTES = 1024


class ChunkStream:
    """Reads and writes one stream of a round. What is malformed raises `ProtocolError`."""

    def __init__(self, stream: Stream, costs: CostMeter, *, stall_seconds: float) -> None:
        self._costs = costs
        self._header = bytearray(_HEADER.size)
        self.stream = stream
        self.stalls = StallCounter(stream, stall_seconds)
        self.is_owed = False
        """It holds while we are waiting for the peer."""

    async def send(self, index: int, data: memoryview) -> None:
        await self.stream.write(_HEADER.pack(index, len(data)))
        await self.stream.write(data)
        self._costs.bytes_sent += len(data)

    async def send_still_waiting(self) -> None:
        await self.stream.write(_HEADER.pack(_STILL_WAITING, 0))

    async def receive(self, index: int, into: memoryview, *, may_wait: bool) -> None:
        self.is_owed = True
        while True:
            await self.stream.read_into(self._header)
            header = _HEADER.unpack(self._header)
            if not (may_wait and header == (_STILL_WAITING, 0)):
                break
        if header != (index, len(into)):
            raise ProtocolError(
                f"it sent chunk {header[0]} with {header[1]:,} bytes, "
                f"in place of chunk {index} with {len(into):,}"
            )
        await self.stream.read_into(into)
        self._costs.bytes_received += len(into)
        self.is_owed = False

    async def send_rate(self, rate: float) -> None:
        await self.stream.write(_HEADER.pack(_RATE, int(rate)))

    async def receive_rate(self) -> float:
        self.is_owed = True
        await self.stream.read_into(self._header)
        index, rate = _HEADER.unpack(self._header)
        if index != _RATE:
            raise ProtocolError("it sent more than its chunks")
        return float(rate)

    async def receive_end(self) -> None:
        self.is_owed = True
        if not await self.stream.at_end():
            raise ProtocolError("it sent more than its chunks")
        self.is_owed = False


class RoundStreams:
    """Holds a round's streams, at most two for each other member, and blames one that stalls."""

    def __init__(self, costs: CostMeter, *, stall_seconds: float) -> None:
        self._costs = costs
        self._stall_seconds = stall_seconds
        self.inbound: dict[PeerId, ChunkStream] = {}
        """Each brings a member's values for our shard, and takes our means back."""
        self.outbound: dict[PeerId, ChunkStream] = {}
        """Each takes our values for a member's shard, and brings its means back."""

    def add_inbound(self, stream: Stream) -> None:
        self._add(self.inbound, stream, self._stall_seconds)

    def add_outbound(self, stream: Stream) -> ChunkStream:
        # Means are late whenever values for their reducer are, so they get longer.
        return self._add(self.outbound, stream, 2 * self._stall_seconds)

    def describe(self) -> str:
        """Says how much has travelled, and who owes us data."""
        streams = (*self.inbound.values(), *self.outbound.values())
        owing = ", ".join(sorted({str(each.stream.peer_id) for each in streams if each.is_owed}))
        sent, received = self._costs.bytes_sent, self._costs.bytes_received
        progress = f"has sent {sent:,} bytes and received {received:,}"
        return f"{progress}, and more is due from {owing}" if owing else progress

    async def watch_for_stalls(self) -> None:
        """Raises `AllReduceError` for the first member that stalls. Streams may still be added."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            streams = [*self.inbound.values(), *self.outbound.values()]
            progress = {each: each.stalls.take_progress() for each in streams}
            # A member's two streams take turns, so data on either counts for both.
            sending = {
                each.stream.peer_id for each in streams if progress[each] > _HEADERS_ONLY_BYTES
            }
            for each in streams:
                member, stalls = each.stream.peer_id, each.stalls
                stalls.tick(is_silent=each.is_owed and not progress[each] and member not in sending)
                if stalls.has_stalled:
                    reason = f"{member} sent no data for {stalls.limit_seconds:g} s"
                    raise AllReduceError(reason, member)

    def _add(self, table: dict[PeerId, ChunkStream], stream: Stream, seconds: float) -> ChunkStream:
        assert stream.peer_id not in table
        table[stream.peer_id] = added = ChunkStream(stream, self._costs, stall_seconds=seconds)
        return added
