"""Both sides of the handshake, the payload within it, and the messages that follow it."""

import asyncio
from functools import partial
from random import Random

from peergrad.p2p import BrokenStreamError, PeerId, UnsupportedProtocolError
from peergrad.p2p._base._multistream import opening
from peergrad.p2p._muxer._frames import PROTOCOL as YAMUX
from peergrad.p2p._security._noise import SUITES, Handshake
from peergrad.p2p._security._upgrade import SecuredPeer, Upgrader
from peergrad.utils import ProtocolError
from tools.fuzz._target import Streamed, Whole, run
from tools.fuzz._wire import LIMITS, THEM, US, Wire, sealed, secure_channel, with_length

PREFERRED_SUITE = next(iter(SUITES))
PLAINTEXTS = [b"first", b"", b"second" * 9]


async def upgrade(pieces: list[bytes], *, outbound: bool) -> tuple[PeerId, bytes]:
    wire = Wire()
    secured, _ = await wire.play(start_upgrade(wire, outbound), pieces)
    assert secured.peer_id == THEM.peer_id, "nobody else has signed anything"
    return secured.peer_id, wire.sent


async def start_upgrade(wire: Wire, outbound: bool) -> tuple[SecuredPeer, None]:
    upgrader = Upgrader(US, Random(3), muxers=[YAMUX], seconds=LIMITS.connections.handshake_seconds)
    return await upgrader.upgrade(wire.socket, lambda _: asyncio.sleep(0), outbound=outbound)


async def record_peer(suite: str, *, outbound: bool) -> bytes:
    """What a valid peer says to `upgrade`, whose keys are seeded and so the same each time."""
    wire, said = Wire(), opening(suite)
    peer = Handshake(SUITES[suite], THEM, Random(4), initiator=not outbound, muxers=[YAMUX])
    ours = asyncio.create_task(start_upgrade(wire, outbound))
    await wire.deliver([said])
    heard = len(opening(suite))
    while not peer.done:
        if peer.our_turn:
            said += (message := with_length(peer.write_message()))
            await wire.deliver([message])
        else:
            peer.read_message(wire.sent[heard + 2 :])
            heard = len(wire.sent)
    await ours
    return said


class Forger(Handshake):
    """Encrypts any payload properly, which the fuzzer alone could never do."""

    def __init__(self) -> None:
        super().__init__(SUITES["/noise"], THEM, Random(4), initiator=False, muxers=[YAMUX])
        self.payload = super()._payload()

    def _payload(self) -> bytes:
        return self.payload


def read_payload(payload: bytes) -> PeerId | None:
    ours, forger = (
        Handshake(SUITES["/noise"], US, Random(3), initiator=True, muxers=[YAMUX]),
        Forger(),
    )
    forger.payload = payload
    forger.read_message(ours.write_message())
    ours.read_message(forger.write_message())
    return ours.remote_id


class Sink(bytearray):
    """Takes the shorter messages in place, and the others as copies."""

    def receive(self, data: bytes) -> None:
        self.extend(data)

    def offer_space(self) -> memoryview:
        self._space = memoryview(bytearray(8))
        return self._space

    def filled_space(self, size: int) -> None:
        self.extend(self._space[:size])

    def expects_space(self) -> bool:
        return False


async def receive(pieces: list[bytes]) -> bytes:
    wire, sink = Wire(), Sink()
    channel = secure_channel(wire)

    async def pull_then_push() -> None:
        sink.extend(await channel.read_exactly(2))
        channel.attach(sink, lambda _: None)

    await wire.play(pull_then_push(), pieces)
    assert b"".join(PLAINTEXTS).startswith(sink), "nothing else was ever encrypted"
    return bytes(sink)


PARSERS = [
    Streamed(
        parse=partial(upgrade, outbound=False),
        errors=(ProtocolError, BrokenStreamError),
        seeds=[run(record_peer(suite, outbound=False)) for suite in SUITES],
    ),
    Streamed(
        parse=partial(upgrade, outbound=True),
        errors=(ProtocolError, BrokenStreamError, UnsupportedProtocolError),
        seeds=[run(record_peer(PREFERRED_SUITE, outbound=True))],
    ),
    Whole(
        parse=read_payload,
        check=lambda _, peer_id: peer_id == THEM.peer_id,
        errors=(ProtocolError,),
        seeds=[Forger().payload],
    ),
    Streamed(
        parse=receive,
        errors=(ProtocolError, BrokenStreamError),
        seeds=[b"".join(sealed(PLAINTEXTS))],
    ),
]
