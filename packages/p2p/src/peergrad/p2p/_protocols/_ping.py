"""Speaks libp2p's ping protocol, in which 32 bytes are echoed."""

from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._protocols._limits import ProtocolLimits
from peergrad.utils import ProtocolError, Runtime, deadline

PROTOCOL = "/ipfs/ping/1.0.0"
PAYLOAD_BYTES = 32


async def answer(stream: Stream, limits: ProtocolLimits) -> None:
    while True:
        async with deadline(limits.ping_idle_seconds, "the ping stream was left idle"):
            if await stream.at_end():
                return
            await stream.write(await stream.read_exactly(PAYLOAD_BYTES))


async def ask(stream: Stream, runtime: Runtime) -> float:
    payload = runtime.random.randbytes(PAYLOAD_BYTES)
    started_at = runtime.clock()
    await stream.write(payload)
    if await stream.read_exactly(PAYLOAD_BYTES) != payload:
        raise ProtocolError(f"{stream.peer_id} echoed a ping wrongly")
    return runtime.clock() - started_at
