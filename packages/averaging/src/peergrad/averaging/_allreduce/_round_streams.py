"""A round watches all its streams together, since a member's two take turns."""

import asyncio

from peergrad.averaging._allreduce._costs import CostMeter
from peergrad.averaging._channel._chunk_stream import ChunkStream
from peergrad.averaging._errors import AllReduceError
from peergrad.averaging._stalls import TICK_SECONDS
from peergrad.p2p import PeerId, Stream

# Any more than this in one tick is data, and not just headers.
_HEADERS_ONLY_BYTES = 1024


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
