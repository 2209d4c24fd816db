"""Bytes from a peer, into the real stack: how they are split never matters, and damage is safe.

Each `async def` that takes `pieces` delivers them to one parser, and returns what came of it.
"""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from random import Random
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
from google.protobuf.wrappers_pb2 import StringValue
from hypothesis import given, settings
from hypothesis import strategies as st

from peergrad.p2p import (
    BrokenStreamError,
    Identity,
    RefusedError,
    RemoteError,
    Service,
    UnreachableError,
    UnsupportedProtocolError,
    rpc,
)
from peergrad.p2p._admission._address_policy import AddressPolicy
from peergrad.p2p._admission._enforcer import AdmissionEnforcer
from peergrad.p2p._admission._gater import ConnectionGater
from peergrad.p2p._base._framing import frame, split_varint
from peergrad.p2p._base._multistream import accept, opening, propose
from peergrad.p2p._connections._router import Router
from peergrad.p2p._muxer._frames import ACK, FIN, SYN, FrameType, Header
from peergrad.p2p._muxer._frames import PROTOCOL as YAMUX
from peergrad.p2p._muxer._receive_buffer import WindowBudget
from peergrad.p2p._muxer._session import SessionContext, YamuxSession
from peergrad.p2p._node._limits import NodeLimits
from peergrad.p2p._rpc._client import RemoteMethod
from peergrad.p2p._rpc._method import FAILURE, REPLY
from peergrad.p2p._rpc._service import handler_for
from peergrad.p2p._security._noise import SUITES, Cipher
from peergrad.p2p._security._secure_channel import SecureChannel
from peergrad.p2p._security._upgrade import SecuredPeer, Upgrader
from peergrad.p2p._transport._network import TcpNetwork
from peergrad.p2p._transport._socket import Socket
from peergrad.p2p._wire_pb2 import Admittance, Call, Failure
from peergrad.p2p.testing import Simulation
from peergrad.utils import ProtocolError, Runtime, TaskOwner

LISTENER, DIALLER = Identity(random=Random(0)), Identity(random=Random(1))
LIMITS = NodeLimits()
PROTOCOL = "/echo/1"
OPENING = opening(PROTOCOL)
cipher = partial(Cipher, SUITES["/noise"], bytes(32))


def ignore(*_, **__):
    pass


async def settle():
    await asyncio.sleep(1e-6)  # Virtual time moves only once every task is waiting.


class Wire(asyncio.Transport):
    """An in-memory transport under a real socket."""

    set_write_buffer_limits = pause_reading = resume_reading = write_eof = ignore

    def __init__(self):
        super().__init__()
        self.sent, self.closed = b"", False
        self.socket = Socket(on_connected=ignore, on_gone=ignore, limits=LIMITS.socket)
        self.socket.connection_made(self)
        self.channel = SecureChannel(self.socket, cipher(), cipher())

    def write(self, data):
        self.sent += data

    def abort(self):
        self.closed = True
        asyncio.get_running_loop().call_soon(self.socket.connection_lost, None)

    def is_closing(self):
        return self.closed

    def get_write_buffer_size(self):
        return 0

    def connect(self, on_stream, *, outbound):
        budget = WindowBudget(LIMITS.muxer.window_budget_bytes)
        clock, peer_id = asyncio.get_running_loop().time, DIALLER.peer_id
        context = SessionContext(clock=clock, limits=LIMITS.muxer, budget=budget)
        session = YamuxSession(self.channel, peer_id, context, outbound=outbound, round_trip=0)
        session.start(on_stream, ignore)
        return session

    def serve(self, protocol, handler):
        router = Router(LIMITS.connections)
        router.add(protocol, handler)
        self.connect(partial(router.route, SimpleNamespace(is_relay_only=False)), outbound=False)

    async def deliver(self, pieces):
        await settle()
        for piece in pieces:
            if piece and not self.closed:
                self.socket.get_buffer(-1)[: len(piece)] = piece
                self.socket.buffer_updated(len(piece))
                await settle()

    async def play(self, pieces, reader=None):
        """Delivers `pieces` and hangs up, which must end `reader` and every other task."""
        others = asyncio.all_tasks()
        task = asyncio.create_task(reader or settle())
        await self.deliver(pieces)
        self.socket.eof_received()
        await settle()
        assert asyncio.all_tasks() == others, "the parser hangs"
        return task.result()

    def sent_frames(self):
        decrypt, rest, plain = cipher().decrypt, self.sent, b""
        while rest:
            end = 2 + int.from_bytes(rest[:2])
            plain, rest = plain + decrypt(rest[2:end]), rest[end:]
        while plain:
            kind, length = plain[1], int.from_bytes(plain[8:12])
            end = 12 + (length if kind == FrameType.DATA else 0)
            yield kind, length, plain[12:end]
            plain = plain[end:]

    def sent_on_streams(self):
        return b"".join(payload for _, _, payload in self.sent_frames())


def sealed(pieces):
    return [len(message).to_bytes(2) + message for message in map(cipher().encrypt, pieces)]


def data_frame(payload, flags=0, stream_id=1):
    return Header(FrameType.DATA, flags, stream_id, len(payload)).encode() + payload


def as_stream(pieces, first_flags):
    first, *others = pieces
    return sealed([data_frame(first, first_flags), *map(data_frame, others), data_frame(b"", FIN)])


async def listen(pieces):
    wire = Wire()
    return await wire.play(pieces, accept(wire.socket, [PROTOCOL])), wire.sent


async def dial(pieces):
    wire = Wire()
    return await wire.play(pieces, propose(wire.socket, ["/other", PROTOCOL])), wire.sent


async def upgrade(wire, outbound):
    """The keys are seeded, so what the other side said once can be played again."""
    upgrader = Upgrader(
        DIALLER if outbound else LISTENER, Random(outbound), muxers=[YAMUX], seconds=10
    )
    secured, _ = await upgrader.upgrade(wire.socket, lambda _: settle(), outbound=outbound)
    return secured.peer_id


async def record_handshake():
    dialler, listener = Wire(), Wire()
    both = asyncio.gather(upgrade(dialler, True), upgrade(listener, False))
    while not both.done():
        await listener.deliver([dialler.sent[listener.socket.bytes_received :]])
        await dialler.deliver([listener.sent[dialler.socket.bytes_received :]])
    return dialler.sent, listener.sent


async def shake_hands(pieces, *, outbound):
    wire = Wire()
    return await wire.play(pieces, upgrade(wire, outbound))


async def decrypt(pieces):
    """Pulls the first bytes, as the handshake does, and has the others pushed to a stream."""
    wire, streams = Wire(), []

    async def pull_then_push():
        pulled = await wire.channel.read_exactly(6)
        wire.connect(streams.append, outbound=False)
        return pulled

    pulled = await wire.play(pieces, pull_then_push())
    return pulled, [await stream.read_exactly(stream.bytes_received) for stream in streams]


async def enter(pieces, *, outbound):
    wire = Wire()
    enforcer = AdmissionEnforcer(None, Runtime(), TaskOwner(), LIMITS.admission)
    policy = AddressPolicy(TcpNetwork(), Runtime())
    gater = ConnectionGater(None, enforcer, policy, make_room=lambda _: asyncio.sleep(0))
    peer = SecuredPeer(wire.channel, DIALLER.peer_id, b"instance", bytes(32), outbound)
    return (await wire.play(sealed(pieces), gater.admit(peer))).credentials


async def demultiplex(pieces):
    wire, tasks, received = Wire(), TaskOwner(), {}

    async def read(stream):
        buffer = bytearray(5)  # A waiting buffer is decrypted into, if a piece fits it.
        await stream.read_into(buffer)
        received[stream._id] = bytes(buffer), await stream.at_end()

    wire.connect(lambda stream: tasks.spawn(read(stream)), outbound=False)
    await wire.play(sealed(pieces))
    return received, [value for kind, value, _ in wire.sent_frames() if kind == FrameType.PING]


async def route(pieces, protocol=PROTOCOL):
    async def echo(stream):
        while data := await stream.read():
            await stream.write(data)

    wire = Wire()
    wire.serve(protocol, echo)
    await wire.play(as_stream(pieces, SYN))
    return wire.sent_on_streams()


class Shout(Service, protocol=PROTOCOL):
    @rpc
    async def once(self, request: StringValue) -> StringValue:
        return StringValue(value=request.value.upper())

    @rpc
    async def each(self, requests: AsyncIterator[StringValue]) -> AsyncIterator[StringValue]:
        async for request in requests:
            yield await self.once(request)


async def serve(pieces):
    wire, replies = Wire(), []
    wire.serve(PROTOCOL, handler_for(Shout(), LIMITS.rpc))
    await wire.play(as_stream([OPENING, *pieces], SYN))
    rest = wire.sent_on_streams().removeprefix(OPENING)
    while rest:
        size, rest = split_varint(rest)
        if rest.startswith(FAILURE):
            # The server turns any exception into a reply, so a bug would show only here.
            failure = Failure.FromString(rest[1:size])
            assert failure.kind in ("ProtocolError", "DeadlineError"), failure
            raise RemoteError(failure.message)
        replies.append(StringValue.FromString(rest[1:size]).value)
        rest = rest[size:]
    return replies


async def call(pieces, *, name):
    wire, method = Wire(), Shout._rpc_methods[name]
    connection = wire.connect(ignore, outbound=True)
    node = SimpleNamespace(open_stream=lambda *_: connection.open_stream(PROTOCOL))
    node.runtime = Runtime()
    function = RemoteMethod(node, LISTENER.peer_id, PROTOCOL, method, None).as_function()

    async def requests():
        yield StringValue()

    async def replies():
        if method.streams_replies:
            return [reply.value async for reply in function(requests())]
        return [(await function(StringValue())).value]

    return await wire.play(as_stream(pieces, ACK), replies())


def framed(*messages, kind=b""):
    return b"".join(frame(kind + message.SerializeToString()) for message in messages)


class Case(NamedTuple):
    parse: Any
    valid: bytes
    expected: Any
    errors: tuple = ()


FROM_DIALLER, FROM_LISTENER = Simulation().run(record_handshake())
TWO_PROPOSALS, NO_THEN_YES = (opening(first) + frame(b"/echo/1\n") for first in ("/other", "na"))
LONG_PROTOCOL = "/long" * 26  # Its length takes two bytes, which the router's fast path skips.
WORDS = StringValue(value="a"), StringValue(value="b" * 130)  # Likewise.
ADMITTED = Admittance(verdict=Admittance.ADMITTED, credentials=b"papers")
FRAMES = [
    data_frame(b"he", SYN),
    Header(FrameType.WINDOW_UPDATE, SYN, 3, 1000).encode(),
    Header(FrameType.PING, SYN, 0, 7).encode(),
    data_frame(b"world", FIN, stream_id=3),
    data_frame(b"llo!"),
]
BAD_OR_CUT = (ProtocolError, BrokenStreamError)
UNSUPPORTED = (*BAD_OR_CUT, UnsupportedProtocolError)
REFUSED = (*BAD_OR_CUT, RefusedError, UnreachableError)
FAILED = (ProtocolError, RemoteError, UnsupportedProtocolError)

CASES = {
    "multistream listener": Case(listen, TWO_PROPOSALS, (PROTOCOL, NO_THEN_YES), BAD_OR_CUT),
    "multistream dialler": Case(dial, NO_THEN_YES, (PROTOCOL, TWO_PROPOSALS), UNSUPPORTED),
    "router": Case(route, OPENING + b"data", OPENING + b"data"),
    "router, second proposal": Case(route, TWO_PROPOSALS + b"data", NO_THEN_YES + b"data"),
    "router, long protocol": Case(
        partial(route, protocol=LONG_PROTOCOL), opening(LONG_PROTOCOL), opening(LONG_PROTOCOL)
    ),
    "noise listener": Case(
        partial(shake_hands, outbound=False), FROM_DIALLER, DIALLER.peer_id, BAD_OR_CUT
    ),
    "noise dialler": Case(
        partial(shake_hands, outbound=True), FROM_LISTENER, LISTENER.peer_id, UNSUPPORTED
    ),
    "noise transport": Case(
        decrypt,
        b"".join(sealed([b"pul", b"led" + data_frame(b"pu", SYN), b"", data_frame(b"shed")])),
        (b"pulled", [b"pushed"]),
        BAD_OR_CUT,
    ),
    "entrance listener": Case(
        partial(enter, outbound=False), framed(ADMITTED, ADMITTED), b"papers", REFUSED
    ),
    "entrance dialler": Case(partial(enter, outbound=True), framed(ADMITTED), b"papers", REFUSED),
    "yamux": Case(
        demultiplex, b"".join(FRAMES), ({1: (b"hello", False), 3: (b"world", True)}, [7])
    ),
    "rpc request": Case(
        serve, framed(Call(method="once", timeout=5), WORDS[0]), ["A"], (RemoteError,)
    ),
    "rpc requests": Case(
        serve, framed(Call(method="each"), *WORDS), ["A", "B" * 130], (RemoteError,)
    ),
    "rpc reply": Case(
        partial(call, name="once"), OPENING + framed(WORDS[0], kind=REPLY), ["a"], FAILED
    ),
    "rpc replies": Case(
        partial(call, name="each"), OPENING + framed(*WORDS, kind=REPLY), ["a", "b" * 130], FAILED
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))] or [b""]


async def outcome(case, pieces):
    try:
        return await case.parse(pieces)
    except case.errors as error:
        return type(error)


@each_case
@pytest.mark.large_after_first
async def test_valid_input_gives_the_same_result_however_it_is_split(sim, case):
    data = case.valid
    assert await case.parse([data]) == await case.parse(bytewise(data)) == case.expected
    for at in range(1, len(data)):
        assert await case.parse([data[:at], data[at:]]) == case.expected, at


@each_case
@pytest.mark.large_after_first
async def test_input_cut_short_at_any_byte_never_passes_for_the_whole(sim, case):
    for size in range(len(case.valid)):
        assert await outcome(case, [case.valid[:size]]) != case.expected, size


# Where to edit, how many bytes to take out, and what to put in.
edits = st.tuples(st.integers(0, 300), st.integers(0, 3), st.binary(max_size=3))


@each_case
@settings(max_examples=40)
@given(st.lists(edits, min_size=1, max_size=3), st.integers(0, 300), st.binary(max_size=30))
@pytest.mark.large_after_first
def test_damaged_or_arbitrary_input_gives_a_result_or_a_documented_error(case, edits, at, junk):
    data = case.valid
    for position, size, insertion in edits:
        start = position % (len(data) + 1)
        data = data[:start] + insertion + data[start + size :]
    at %= len(data) + 1

    async def deliver():
        await outcome(case, [data[:at], data[at:]])
        await outcome(case, [case.valid[:at], junk])

    Simulation().run(deliver())


async def test_a_failure_that_is_not_utf8_still_gives_its_kind_as_text(sim):
    failure = Failure(kind="Error?").SerializeToString().replace(b"?", b"\xff")
    with pytest.raises(RemoteError) as caught:
        await call([OPENING + frame(FAILURE + failure)], name="once")
    assert caught.value.kind == "Error\ufffd"


@pytest.mark.parametrize("ending", ["none", "eof", "lost"])
async def test_bulk_data_waits_a_turn_for_its_reader_but_never_outlasts_the_socket(sim, ending):
    wire, streams, body = Wire(), [], Random(0).randbytes(50_000)
    wire.connect(streams.append, outbound=False)
    start, *rest = sealed([data_frame(b"", SYN), data_frame(b"head" + body)[:16], body])
    await wire.deliver([start])
    (stream,) = streams

    async def read():
        return await stream.read_exactly(4), await stream.read_exactly(len(body))

    reading = asyncio.create_task(read())
    await settle()
    unsent = b"".join(rest)
    while unsent:
        space = wire.socket.get_buffer(-1)[: len(unsent)]
        space[:], unsent = unsent[: len(space)], unsent[len(space) :]
        wire.socket.buffer_updated(len(space))
    assert stream.bytes_received == len(b"head")
    if ending == "eof":
        wire.socket.eof_received()
    elif ending == "lost":
        wire.socket.connection_lost(ConnectionResetError())
    assert await reading == (b"head", body)


async def test_bytes_that_a_transport_still_holds_are_not_overwritten(sim):
    slow, quick, held = Wire(), Wire(), []
    slow.write, slow.get_write_buffer_size = held.append, lambda: sum(map(len, held))
    for wire, byte in (quick, b"q"), (slow, b"s"), (quick, b"r"):
        wire.channel.send(data_frame(byte * 50_000)[:12], memoryview(byte * 50_000))
    slow.sent = b"".join(held)
    assert slow.sent_on_streams() == b"s" * 50_000
    assert quick.sent_on_streams() == b"q" * 50_000 + b"r" * 50_000
