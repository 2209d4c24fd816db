"""libp2p's ping protocol: 32 bytes, echoed."""

from peergrad.p2p._muxer._stream import Stream
from peergrad.utils import ProtocolError, Runtime, deadline

PROTOCOL = "/ipfs/ping/1.0.0"
PAYLOAD_BYTES = 32
IDLE_SECONDS = 60.0


async def answer(stream: Stream) -> None:
    while True:
        async with deadline(IDLE_SECONDS, "the ping stream was left idle"):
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
