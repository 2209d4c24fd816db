"""Chunks on a stream: raw bytes behind a small header, from a peer that must keep them coming."""

import struct

from google.protobuf.message import DecodeError

from peergrad.averaging._allreduce._wire_pb2 import Confirmation
from peergrad.averaging._averager._call import Costs
from peergrad.p2p import Stream
from peergrad.utils import ProtocolError

_HEADER = struct.Struct(">II")  # The chunk's index in its share, and its size.
# In place of an index: the reducer is alive, and is itself waiting for another member.
_STILL_WAITING = 2**32 - 1
# In place of an index, after the last mean: the size is the rate of the upload, in bytes a second.
_RATE = 2**32 - 2
# Room for one sentence.
MAX_CONFIRMATION_BYTES = 512


class ChunkStream:
    def __init__(self, stream: Stream, costs: Costs) -> None:
        self._costs = costs
        self.stream = stream
        self.owed = False
        """Whether we are waiting for the peer now."""
        self._bytes_seen = 0
        self._header = bytearray(_HEADER.size)

    def take_progress(self) -> int:
        """The bytes that have arrived since the last call."""
        seen, self._bytes_seen = self._bytes_seen, self.stream.bytes_received
        return self._bytes_seen - seen

    async def send_confirmation(self, excuse: str) -> None:
        await self.stream.write_message(Confirmation(excuse=excuse).SerializeToString())

    async def receive_confirmation(self) -> str:
        """Returns the sender's excuse, which is empty if it contributes."""
        message = await self.stream.read_message(max_bytes=MAX_CONFIRMATION_BYTES)
        try:
            return Confirmation.FromString(message).excuse
        except DecodeError:
            raise ProtocolError("its confirmation is malformed") from None

    async def send(self, index: int, data: memoryview) -> None:
        await self.stream.write(_HEADER.pack(index, len(data)))
        await self.stream.write(data)
        self._costs.bytes_sent += len(data)

    async def send_still_waiting(self) -> None:
        await self.stream.write(_HEADER.pack(_STILL_WAITING, 0))

    async def receive(self, index: int, into: memoryview, *, may_wait: bool) -> None:
        self.owed = True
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
        self.owed = False

    async def send_rate(self, rate: float) -> None:
        await self.stream.write(_HEADER.pack(_RATE, int(rate)))

    async def receive_rate(self) -> float:
        self.owed = True
        await self.stream.read_into(self._header)
        index, rate = _HEADER.unpack(self._header)
        if index != _RATE:
            raise ProtocolError("it sent more than its chunks")
        return float(rate)

    async def receive_end(self) -> None:
        self.owed = True
        if not await self.stream.at_end():
            raise ProtocolError("it sent more than its chunks")
        self.owed = False
