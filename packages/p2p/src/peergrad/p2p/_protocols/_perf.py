"""Speaks libp2p's perf protocol: the peer takes all that we send, then sends what we ask for."""

import asyncio
from dataclasses import dataclass

from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._protocols._limits import ProtocolLimits
from peergrad.utils import Clock, ProtocolError, deadline

PROTOCOL = "/perf/1.0.0"
# Neither side sends more in one measurement.
MAX_BYTES = 64 * 2**20
_COUNT_BYTES = 8
_BLOCK = bytes(2**15)


@dataclass(frozen=True, kw_only=True)
class Bandwidth:
    """Holds the measured rates, in bytes a second."""

    up: float
    down: float


class PerfServer:
    """Answers a few measurements at a time."""

    def __init__(self, limits: ProtocolLimits) -> None:
        self._limits = limits
        self._slots = asyncio.Semaphore(limits.max_perfs_at_once)

    async def answer(self, stream: Stream) -> None:
        async with (
            deadline(self._limits.perf_seconds, "the measurement took too long"),
            self._slots,
        ):
            wanted = int.from_bytes(await stream.read_exactly(_COUNT_BYTES))
            while await stream.read():
                if stream.bytes_received > 2 * MAX_BYTES:
                    raise ProtocolError("the peer sent too much for a measurement")
            if wanted > MAX_BYTES:
                raise ProtocolError("the peer asked for too much for a measurement")
            for start in range(0, wanted, len(_BLOCK)):
                await stream.write(_BLOCK[: wanted - start])


async def measure_upload(stream: Stream, clock: Clock, seconds: float) -> float:
    started_at, sent = clock(), 0
    await stream.write(bytes(_COUNT_BYTES))
    while sent < MAX_BYTES and clock() - started_at < seconds:
        await stream.write(_BLOCK)
        sent += len(_BLOCK)
    stream.close_write()
    await stream.at_end()  # The peer has it all.
    return _rate(sent, clock() - started_at)


async def measure_download(stream: Stream, clock: Clock, seconds: float) -> float:
    await stream.write(MAX_BYTES.to_bytes(_COUNT_BYTES))
    stream.close_write()
    started_at, received = clock(), 0
    while clock() - started_at < seconds and (data := await stream.read()):
        received += len(data)
    stream.reset()
    return _rate(received, clock() - started_at)


def _rate(size: int, seconds: float) -> float:
    return size / max(seconds, 1e-6)
