"""Bulk data fills a lossy path over subflows, which come and go without harm to any stream."""

import asyncio
from dataclasses import replace
from random import Random

import pytest

from peergrad.p2p import BrokenStreamError
from peergrad.p2p._bulk._channel import MAX_CONTROL_BACKLOG_BYTES
from peergrad.p2p._bulk._chunks import HEADER, MAX_CHUNK_BYTES
from peergrad.p2p._bulk._limits import BulkLimits
from peergrad.p2p._bulk._subflow import NumberedChunk
from peergrad.p2p._muxer._frames import FrameType, Header
from peergrad.p2p._node._limits import NodeLimits
from peergrad.p2p._wire_pb2 import SubflowRequest

RATE = 2.5e6
CLEAN = {"delay": 0.025, "bandwidth": RATE}
# One connection carries a tenth of the link's rate.
LOSSY = CLEAN | {"loss": 0.0025}
KEEP = "/keep/1"


class Pair:
    """The client has dialled the server. Each keeps what the other sends it."""

    def __init__(self, client, server):
        self.client, self.server, self.kept = client, server, asyncio.Queue()
        for node in client, server:
            if KEEP not in node.protocols:
                node.add_handler(KEEP, self._keep)

    @classmethod
    async def of(cls, sim, link, **options):
        server = await sim.add_host(**link).start_node(**options)
        return cls(await sim.add_host(**link).start_node(server.addresses), server)

    async def _keep(self, stream):
        pieces = []
        while piece := await stream.read():
            pieces.append(piece)
        self.kept.put_nowait(b"".join(pieces))

    @property
    def connection(self):
        return self.client._connections.pool.usable(self.server.peer_id)

    @property
    def subflows(self):
        return self.connection.session.bulk._subflows

    async def send(self, size, *, backwards=False):
        """Returns the seconds that it took. Large and small writes take turns."""
        source, target = (self.server, self.client) if backwards else (self.client, self.server)
        data, loop = memoryview(Random(size).randbytes(size)), asyncio.get_running_loop()
        began_at = loop.time()
        with await source.open_stream(target.peer_id, KEEP) as stream:
            for start in range(0, size, 300_000):
                await stream.write(data[start : start + 8])
                await stream.write(data[start + 8 : start + 300_000])
        assert await self.kept.get() == data
        return loop.time() - began_at

    async def widen(self, **options):
        await self.send(12_000_000, **options)
        assert len(self.subflows) >= 16


@pytest.mark.parametrize("backwards", [False, True], ids=["by the dialler", "by the listener"])
async def test_subflows_fill_a_lossy_path(sim, backwards):
    pair = await Pair.of(sim, LOSSY)
    assert await pair.send(500_000, backwards=backwards) > 5 * 500_000 / RATE
    await pair.widen(backwards=backwards)
    assert await pair.send(10_000_000, backwards=backwards) < 1.3 * 10_000_000 / RATE


async def test_they_fill_it_through_a_hole_punch(sim):
    relay = await sim.add_host().start_node()
    hosts = [sim.add_host(behind_nat=True, **LOSSY) for _ in range(2)]
    pair = Pair(*[await host.start_node(relay.addresses) for host in hosts])
    await asyncio.sleep(10)
    await pair.client.ping(await pair.client.connect(pair.server.addresses))
    await pair.widen(backwards=True)
    assert pair.connection.is_punched
    assert await pair.send(10_000_000, backwards=True) < 1.3 * 10_000_000 / RATE
    assert relay.relay_usage.bytes_relayed < 50_000


async def test_a_clean_path_keeps_none_and_a_short_one_tries_none(sim):
    clean, short = await Pair.of(sim, CLEAN), await Pair.of(sim, {"bandwidth": RATE})
    await asyncio.gather(clean.send(25_000_000), short.send(15_000_000))
    assert (len(clean.subflows), clean.connection.session.bulk.width) == (4, 0)
    assert not short.subflows
    await asyncio.sleep(BulkLimits().idle_seconds + 1)
    assert not clean.subflows


async def test_a_path_that_begins_to_lose_packets_gets_them_soon(sim):
    pair = await Pair.of(sim, CLEAN)
    await pair.send(15_000_000)
    for host in sim.hosts:
        host.loss = LOSSY["loss"]
    assert await pair.send(15_000_000) < 35
    assert len(pair.subflows) >= 16


async def test_a_path_that_stops_losing_packets_gives_them_up(sim):
    limits = BulkLimits(narrow_after_seconds=0, max_pause_seconds=2)
    server = await sim.add_host(**LOSSY).start_node()
    client = await sim.add_host(**LOSSY).start_node(
        server.addresses, limits=NodeLimits(bulk=limits)
    )
    await (pair := Pair(client, server)).widen()
    for host in sim.hosts:
        host.loss = 0
    await pair.send(50_000_000)
    assert pair.connection.session.bulk.width <= 4  # It may be in the middle of a trial.


async def test_those_that_were_closed_for_being_idle_come_back_at_once(sim):
    await (pair := await Pair.of(sim, LOSSY)).widen()
    await asyncio.sleep(BulkLimits().idle_seconds + 1)
    assert not pair.subflows
    assert await pair.send(10_000_000) < 3 + 10_000_000 / RATE


@pytest.mark.parametrize("lost", [1, 5, 32])
@pytest.mark.parametrize("how", ["reset", "silent"])
async def test_a_lost_subflow_costs_only_its_chunks(sim, how, lost):
    await (pair := await Pair.of(sim, LOSSY)).widen()
    sent, sending = sim.hosts[1].bytes_sent, asyncio.create_task(pair.send(5_000_000))
    await asyncio.sleep(1)
    victims = pair.subflows[:lost]
    at_stake = sum(len(chunk.data) for each in victims for chunk in each.unacknowledged)
    assert at_stake
    for each in victims:
        endpoint = each._socket._transport
        if how == "reset":
            endpoint.reset(ConnectionResetError())
        else:
            endpoint.is_stranded = endpoint.other.is_stranded = True
    await sending
    # A silent one goes on taking chunks until the stream's window is full.
    allowed = at_stake + 100_000 if how == "reset" else 5_000_000
    assert sim.hosts[1].bytes_sent - sent < 5_000_000 + allowed


async def test_a_ping_does_not_wait_behind_bulk_data(sim):
    await (pair := await Pair.of(sim, LOSSY)).widen()
    sending = asyncio.create_task(pair.send(10_000_000))
    await asyncio.sleep(1)
    pings = [await pair.client.ping(pair.server.peer_id) for _ in range(5)]
    assert not sending.done()
    assert max(pings) < 0.6  # The link itself queues a segment of each subflow.
    await sending


@pytest.mark.parametrize("is_one_silent", [False, True])
async def test_what_was_written_before_a_node_closes_arrives(sim, is_one_silent):
    await (pair := await Pair.of(sim, LOSSY)).widen()
    with await pair.client.open_stream(pair.server.peer_id, KEEP) as stream:
        await stream.write(data := Random(0).randbytes(1_000_000))
    busy = next(each for each in pair.subflows if each.unacknowledged)
    busy._socket._transport.other.is_stranded = is_one_silent
    began_at = sim.now
    await pair.client.close()
    assert sim.now - began_at < (7 if is_one_silent else 1.5)
    assert await pair.kept.get() == data


async def test_a_reset_that_follows_a_streams_end_leaves_it_whole(sim):
    await (pair := await Pair.of(sim, LOSSY)).widen()
    stream = await pair.client.open_stream(pair.server.peer_id, KEEP)
    await stream.write(data := Random(0).randbytes(1_000_000))
    stream.close_write()
    stream.reset()
    assert await pair.kept.get() == data


async def test_chunks_that_go_back_to_the_control_connection_do_not_flood_it(sim):
    await (pair := await Pair.of(sim, LOSSY)).widen()
    bulk, socket, chunk = pair.connection.session.bulk, pair.connection.socket, bytes(2**18)
    pair.subflows[0].unacknowledged += [NumberedChunk(0, chunk)] * 40
    for each in reversed(list(pair.subflows)):
        each.abort("a test")
    assert MAX_CONTROL_BACKLOG_BYTES <= socket.backlog < MAX_CONTROL_BACKLOG_BYTES + 2 * len(chunk)
    await asyncio.sleep(60)
    assert not bulk._to_resend
    assert pair.connection.socket is socket


async def test_a_connection_that_ends_in_the_controllers_tick_does_not_stop_the_node(sim):
    await (pair := await Pair.of(sim, LOSSY)).widen()
    session = pair.connection.session
    session.bulk.tick = lambda: session.abort("a test")
    await asyncio.sleep(1)
    assert pair.connection is None
    await pair.send(100_000)


@pytest.mark.parametrize(
    ("kind", "length", "payload"),
    [
        (FrameType.ANNOUNCEMENT, 0, b""),
        (FrameType.ANNOUNCEMENT, MAX_CHUNK_BYTES + 1, b""),
        (FrameType.CHUNK, HEADER.size + 1, HEADER.pack(0, 1) + b"x"),
    ],
    ids=["an empty announcement", "a huge one", "a chunk with none"],
)
async def test_a_frame_that_no_sound_peer_sends_ends_the_connection(sim, kind, length, payload):
    pair = await Pair.of(sim, CLEAN)
    session = pair.connection.session
    session._writer.send(Header(kind, 0, 99, length), memoryview(payload))
    stream = await session.open_stream("/any/1", lazy=True)
    with pytest.raises(BrokenStreamError, match="says that this node broke yamux's rules"):
        await stream.read()
    assert session.was_cut


async def test_a_reset_follows_the_chunks_and_harms_no_other_stream(sim):
    await (pair := await Pair.of(sim, LOSSY)).widen()
    outcome = asyncio.Future()

    async def read_until_reset(stream):
        data = await stream.read_exactly(1_000_000)
        with pytest.raises(BrokenStreamError):
            await stream.read()
        outcome.set_result(data)

    pair.server.add_handler("/reset/1", read_until_reset)
    sending = asyncio.create_task(pair.send(3_000_000))
    stream = await pair.client.open_stream(pair.server.peer_id, "/reset/1")
    await stream.write(data := Random(0).randbytes(1_000_000))
    stream.reset()
    assert await outcome == data
    await sending


async def test_they_end_with_their_connection(sim):
    await (pair := await Pair.of(sim, LOSSY)).widen()
    pair.connection.session.abort("a test")
    await asyncio.sleep(1)
    assert not any(host.access_link.endpoints for host in sim.hosts)


async def test_a_node_keeps_to_its_budget(sim):
    limits = NodeLimits(bulk=BulkLimits(max_subflows=10))
    server = await sim.add_host(delay=0.025).start_node(limits=limits)
    pairs = [Pair(await sim.add_host(**LOSSY).start_node(server.addresses), server) for _ in "ab"]
    pairs[1].kept = pairs[0].kept
    await asyncio.gather(*(pair.send(8_000_000) for pair in pairs))
    assert sum(len(pair.subflows) for pair in pairs) == 10


async def test_a_peer_cannot_add_a_subflow_to_anothers_connection(sim):
    pair = await Pair.of(sim, CLEAN)
    other = Pair(await sim.add_host().start_node(pair.server.addresses), pair.server)
    stolen = replace(other.connection, transcript=pair.connection.transcript)
    other.client._connections.subflows._want(stolen, 1)
    pair.client._connections.subflows._want(pair.connection, 1)
    await asyncio.sleep(2)
    theirs = pair.server._connections.pool.usable(pair.client.peer_id).session.bulk
    assert (len(other.subflows), theirs.subflow_count) == (0, 1)


async def test_a_request_that_names_a_services_port_is_refused(sim):
    pair = await Pair.of(sim, CLEAN)
    with await pair.client.open_stream(pair.server.peer_id, "/peergrad/bulk/2") as stream:
        await stream.write_message(SubflowRequest(ports=[22]).SerializeToString())
        with pytest.raises(BrokenStreamError):
            await stream.read()


def test_subflows_carry_data_on_real_sockets_too(world):
    async def main():
        pair = Pair(*reversed(await world.pair()))
        bulk = pair.connection.session.bulk
        pair.client._connections.subflows._want(pair.connection, 4)
        while bulk.subflow_count < 4:
            await pair.client.ping(pair.server.peer_id)
        bulk.width = 4
        sending = asyncio.create_task(pair.send(20_000_000))
        while bulk._acknowledged_bytes < 1_000_000:
            await pair.client.ping(pair.server.peer_id)
        pair.subflows[0].abort("a test")
        await sending
        assert bulk._acknowledged_bytes > 15_000_000

    world.run(main())
