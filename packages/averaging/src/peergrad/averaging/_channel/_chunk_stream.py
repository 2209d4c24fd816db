"""Chunks travel as raw bytes behind a small header, from a peer that must keep them coming."""

import struct
from dataclasses import dataclass

from peergrad.averaging._stalls import StallCounter
from peergrad.p2p import Stream
from peergrad.utils import ProtocolError

_HEADER = struct.Struct(">II")  # It has the chunk's index in its shard, and its size.
# In place of an index, it says that the reducer is alive, and is waiting for another member.
_STILL_WAITING = 2**32 - 1
# In place of an index after the last mean, it says that the size is the upload's bytes a second.
_RATE = 2**32 - 2


@dataclass(kw_only=True)
class Traffic:
    """Counts the bytes of chunks."""

    bytes_sent: int = 0
    bytes_received: int = 0


class ChunkStream:
    """Reads and writes one stream of a round or of a `TensorChannel`.

    What is malformed raises `ProtocolError`.
    """

    def __init__(self, stream: Stream, traffic: Traffic, *, stall_seconds: float) -> None:
        self._traffic = traffic
        self._header = bytearray(_HEADER.size)
        self.stream = stream
        self.stalls = StallCounter(stream, stall_seconds)
        self.is_owed = False
        """It holds while we are waiting for the peer."""

    async def send(self, index: int, data: memoryview) -> None:
        await self.stream.write(_HEADER.pack(index, len(data)))
        await self.stream.write(data)
        self._traffic.bytes_sent += len(data)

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
        self._traffic.bytes_received += len(into)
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
