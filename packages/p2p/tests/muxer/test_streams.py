"""The conformance suite: what holds on the simulated network must hold on real sockets."""

import asyncio
from random import Random

import pytest

from peergrad.p2p import BrokenStreamError, Identity, UnreachableError, UnsupportedProtocolError
from peergrad.p2p._security import _noise
from peergrad.utils import ClosedError, ProtocolError, UsageError

PROTOCOL = "/test/1"


async def echo(stream):
    while data := await stream.read():
        await stream.write(data)


async def open_both_ends(server, client):
    accepted = asyncio.Queue()

    async def hold(stream):
        accepted.put_nowait(stream)
        await asyncio.Future()

    server.add_handler(PROTOCOL, hold)
    return await client.open_stream(server.peer_id, PROTOCOL), await accepted.get()


async def check_echo(node, peer_id, data):
    with await node.open_stream(peer_id, PROTOCOL) as stream:
        received = bytearray(len(data))
        await asyncio.gather(stream.write(data), stream.read_into(received))
        stream.close_write()
        assert await stream.at_end()
    assert received == data


async def test_peers_ping_and_identify_each_other(world):
    server, client = await world.pair()
    assert 0 < await client.ping(server.peer_id) < 10
    info = await server.identify(client.peer_id)
    assert (info.peer_id, info.addresses) == (client.peer_id, client.addresses)
    assert info.observed_address.with_peer(server.peer_id) == server.addresses[0]
    assert info.agent.startswith("peergrad/")
    assert "/ipfs/ping/1.0.0" in info.protocols


@pytest.mark.parametrize("size", [0, 1, 8193, 65_519, 65_520, 3_000_001])
async def test_bytes_arrive_whole(world, size):
    server, client = await world.pair()
    server.add_handler(PROTOCOL, echo)
    await check_echo(client, server.peer_id, Random(size).randbytes(size))


async def test_the_standard_cipher_and_muxer_negotiation_work_too(world, monkeypatch):
    monkeypatch.setattr(_noise, "SUITES", {"/noise": _noise.SUITES["/noise"]})
    monkeypatch.setattr(_noise, "NoiseExtensions", lambda **_: None)
    server, client = await world.pair()
    server.add_handler(PROTOCOL, echo)
    await check_echo(client, server.peer_id, Random(0).randbytes(500_000))


async def test_more_streams_than_the_limit_wait_their_turn(world):
    server, client = await world.pair()
    server.add_handler(PROTOCOL, echo)
    messages = [Random(index).randbytes(index * 40) for index in range(600)]
    await asyncio.gather(*(check_echo(client, server.peer_id, data) for data in messages))


async def test_a_stream_that_is_not_read_holds_up_its_writer_and_nobody_else(world):
    server, client = await world.pair()
    ours, theirs = await open_both_ends(server, client)
    writing = asyncio.create_task(ours.write(bytes(2**20)))
    for _ in range(20):
        await client.ping(server.peer_id)
    assert not writing.done()
    assert await theirs.read_exactly(2**20) == bytes(2**20)
    await writing


async def test_what_was_sent_before_a_reset_can_be_read(world):
    ours, theirs = await open_both_ends(*await world.pair())
    await ours.write(b"last words")
    ours.reset()
    assert await theirs.read_exactly(10) == b"last words"
    with pytest.raises(BrokenStreamError, match="reset"):
        await theirs.read()
    with pytest.raises(ClosedError):
        await ours.write(b"more")


async def test_a_short_stream_is_not_taken_for_a_whole_one(world):
    ours, theirs = await open_both_ends(*await world.pair())
    await ours.write(b"half")
    ours.close()
    with pytest.raises(ProtocolError, match="too early"):
        await theirs.read_exactly(8)


async def test_closing_with_bytes_unread_frees_the_writer(world):
    ours, theirs = await open_both_ends(*await world.pair())
    writing = asyncio.create_task(ours.write(bytes(2**22)))
    await theirs.read(1)
    theirs.close()
    with pytest.raises(BrokenStreamError):
        await writing


async def test_a_message_over_the_limit_is_refused(world):
    ours, theirs = await open_both_ends(*await world.pair())
    for size in (0, 200, 201):
        await ours.write_message(bytes(size))
    assert await theirs.read_message(max_bytes=200) == b""
    assert await theirs.read_message(max_bytes=200) == bytes(200)
    with pytest.raises(ProtocolError, match="201 bytes"):
        await theirs.read_message(max_bytes=200)


async def test_a_cancelled_read_loses_nothing_or_resets_the_stream(world):
    server, client = await world.pair()
    ours, theirs = await open_both_ends(server, client)

    async def cancel_a_read():
        reading = asyncio.create_task(theirs.read_message())
        await client.ping(server.peer_id)
        reading.cancel()
        await asyncio.wait([reading])

    await cancel_a_read()
    await ours.write_message(b"whole")
    assert await theirs.read_message() == b"whole"
    await ours.write(b"\x05")
    await cancel_a_read()
    with pytest.raises(BrokenStreamError):
        await ours.read()


async def test_an_unserved_protocol_is_named_also_after_it_was_served(world):
    server, client = await world.pair()
    with pytest.raises(UnsupportedProtocolError, match=PROTOCOL):
        await client.open_stream(server.peer_id, PROTOCOL)
    server.add_handler(PROTOCOL, echo)
    await check_echo(client, server.peer_id, b"served")
    await server.remove_handler(PROTOCOL)
    with pytest.raises(UnsupportedProtocolError, match=PROTOCOL):
        await check_echo(client, server.peer_id, bytes(2**20))


async def test_closing_a_node_delivers_what_was_written(world):
    server, client = await world.pair()
    ours, theirs = await open_both_ends(server, client)
    await ours.write(bytes(200_000))
    await client.close()
    assert await theirs.read_exactly(200_000) == bytes(200_000)
    with pytest.raises(BrokenStreamError, match="lost"):
        await theirs.read()
    assert server.peers == ()


async def test_peers_that_dial_each_other_at_once_end_with_one_connection(world):
    one, other = await world.node(), await world.node()
    for node, peer in (one, other), (other, one):
        node.add_handler(PROTOCOL, echo)
        node.add_addresses(peer.peer_id, peer.addresses)
    data = bytes(500_000)
    await asyncio.gather(
        *(check_echo(one, other.peer_id, data) for _ in range(3)),
        *(check_echo(other, one.peer_id, data) for _ in range(3)),
    )
    async with asyncio.timeout(10):
        for connections in one._connections, other._connections:
            while len(connections.pool.connections) > 1:
                connections._socket_gone.clear()
                await connections._socket_gone.wait()
    ours, theirs = (node._connections.pool.connections[0].socket for node in (one, other))
    assert ours.local_address == theirs.remote_address


async def test_an_address_needs_no_peer_id_but_a_wrong_one_is_refused(world):
    server, client = await world.node(), await world.node()
    [address] = server.addresses
    with pytest.raises(UnreachableError, match=f"the peer there is now {server.peer_id}"):
        await client.connect(address.with_peer(Identity().peer_id))
    assert await client.connect(address.with_peer(None)) == server.peer_id


async def test_a_dead_address_is_explained_and_a_live_one_beside_it_is_used(world):
    identity = Identity()
    dead, client = await world.node(identity=identity), await world.node()
    server = await world.node(identity=identity)
    await dead.close()
    with pytest.raises(UnreachableError, match="connection refused"):
        await client.connect(dead.addresses)
    assert await client.connect(dead.addresses + server.addresses) == identity.peer_id


async def test_a_node_that_does_not_listen_is_reached_over_its_own_connection(world):
    server = await world.node()
    client = await world.node(server.addresses, listen=())
    await client.ping(server.peer_id)
    assert client.addresses == ()
    assert (await server.identify(client.peer_id)).peer_id == client.peer_id


async def test_misuse_is_named(world):
    server, client = await world.pair()
    with pytest.raises(UsageError, match="itself"):
        await client.ping(client.peer_id)
    with pytest.raises(UsageError, match=r"PeerId\.parse"):
        await client.ping(str(server.peer_id))
    with pytest.raises(UsageError, match="protocol id"):
        await client.open_stream(server.peer_id, "no-slash")
    with pytest.raises(UsageError, match="already serves"):
        client.add_handler("/ipfs/ping/1.0.0", echo)
    with pytest.raises(UnreachableError, match="no address"):
        await client.ping(Identity().peer_id)
    with pytest.raises(UsageError, match="cannot listen"):
        await world.node(listen=server.addresses)


async def test_no_message_is_lost_when_streams_are_closed_at_once(world):
    server, client = await world.pair()
    received = asyncio.Queue()

    async def keep(stream):
        received.put_nowait(await stream.read_message())

    server.add_handler(PROTOCOL, keep)
    messages = [str(index).encode() for index in range(1000)]
    for message in messages:
        with await client.open_stream(server.peer_id, PROTOCOL) as stream:
            await stream.write_message(message)
    await client.close()
    assert sorted([await received.get() for _ in messages]) == sorted(messages)


async def test_nothing_can_be_read_after_our_own_reset(world):
    ours, theirs = await open_both_ends(*await world.pair())
    await ours.write(b"AAAABBBB")
    ours.close_write()
    await theirs.read_exactly(4)
    theirs.reset()
    with pytest.raises(ClosedError):
        await theirs.read()


@pytest.mark.parametrize("limit", [2**20, 2**22])
async def test_a_limit_on_the_window_bounds_what_waits_unread(sim, limit):
    server = await sim.add_host(delay=0.05).start_node()
    client = await sim.add_host().start_node(server.addresses)
    ours, theirs = await open_both_ends(server, client)
    theirs.limit_window(limit)
    writing = asyncio.create_task(ours.write(bytes(2**26)))
    await theirs.read_into(bytearray(2**25))
    await asyncio.sleep(10)
    assert limit // 2 < theirs.bytes_received - 2**25 <= limit
    writing.cancel()
