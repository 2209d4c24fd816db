"""Each bound on connections, handshakes and streams, and that a node past it serves others."""

import asyncio

import pytest

from peergrad.p2p import BrokenStreamError, UnreachableError
from peergrad.p2p._connections._limits import ConnectionLimits
from peergrad.p2p._muxer._limits import MuxerLimits
from peergrad.p2p._node._limits import NodeLimits

HOLD = "/hold/1"
LIMITS = NodeLimits()


class Loiterer(asyncio.BufferedProtocol):
    """Connects, and says nothing."""

    is_open = True

    def get_buffer(self, sizehint):
        return bytearray(100)

    def connection_lost(self, exc):
        self.is_open = False


async def start_server(sim, **bounds):
    limits = NodeLimits(connections=ConnectionLimits(**bounds))
    server = await sim.add_host().start_node(limits=limits)
    server.add_handler(HOLD, lambda stream: stream.at_end())
    return server


async def test_unfinished_handshakes_are_bounded_and_cost_only_their_own_host(sim):
    server, crowded_host = await start_server(sim), sim.add_host(delay=0)
    slow_peer = asyncio.create_task(sim.add_host(delay=0.2).start_node(server.addresses))
    await asyncio.sleep(0.5)
    loiterers = [Loiterer() for _ in range(LIMITS.connections.max_inbound_handshakes)]
    await asyncio.gather(*(crowded_host.dial(server.addresses[0], each) for each in loiterers[:-1]))
    await asyncio.sleep(0.1)
    assert all(each.is_open for each in loiterers)
    await crowded_host.dial(server.addresses[0], loiterers[-1])
    await asyncio.sleep(0.1)
    assert sum(not each.is_open for each in loiterers) == 1
    newcomer = await sim.add_host().start_node(server.addresses)
    assert await newcomer.ping(server.peer_id) > 0
    await asyncio.sleep(2 - sim.now)
    assert len(server.peers) == 2
    await slow_peer
    await asyncio.sleep(LIMITS.connections.handshake_seconds)
    assert not any(each.is_open for each in loiterers)


async def test_a_crowded_node_lets_go_of_its_idlest_connection(sim):
    server = await start_server(sim, high_water_connections=3)
    busy, recent, idle = [await sim.add_host().start_node(server.addresses) for _ in range(3)]
    await busy.open_stream(server.peer_id, HOLD)
    await recent.ping(server.peer_id)
    await asyncio.sleep(1)
    assert len(server.peers) == 3
    newcomer = await sim.add_host().start_node(server.addresses)
    await asyncio.sleep(1)
    assert set(server.peers) == {busy.peer_id, recent.peer_id, newcomer.peer_id}
    assert await idle.ping(server.peer_id) > 0


async def test_a_full_node_says_so_and_serves_those_it_has(sim):
    server = await start_server(sim, max_connections=3)
    clients = [await sim.add_host().start_node(server.addresses) for _ in range(3)]
    for client in clients:
        await client.open_stream(server.peer_id, HOLD)
    late = await sim.add_host().start_node()
    for dialler, listener in (late, server), (server, late):
        with pytest.raises(UnreachableError, match="limit of 3 connections"):
            await dialler.connect(listener.addresses)
    assert await clients[0].ping(server.peer_id) > 0
    await clients[0].close()
    assert await late.connect(server.addresses) == server.peer_id


async def test_simultaneous_handshakes_cannot_overfill_a_node(sim):
    server = await start_server(sim, max_connections=3)
    clients = [await sim.add_host().start_node() for _ in range(6)]
    await asyncio.gather(
        *(each.connect(server.addresses) for each in clients), return_exceptions=True
    )
    await asyncio.sleep(1)
    assert len(server.peers) == 3


async def test_one_peer_cannot_take_all_the_connections(sim):
    server, greedy = await start_server(sim), await sim.add_host().start_node()
    greedy._connections.pool.retire_duplicates = lambda _: None
    greedy._connections.pool.add = greedy._connections.pool.remove = lambda *_: None
    most = LIMITS.connections.max_connections_per_peer
    for count in range(1, most + 3):
        await greedy.connect(server.addresses[0].with_peer(None))
        await asyncio.sleep(0.1)
        assert len(server._connections.pool.connections) == min(count, most)


async def test_a_peer_past_its_streams_is_refused_more_and_harms_nobody(sim):
    limits = NodeLimits(muxer=MuxerLimits(max_outbound_streams=10_000))
    server = await start_server(sim)
    greedy, other = [
        await sim.add_host().start_node(server.addresses, limits=limits) for _ in range(2)
    ]
    streams = [
        await greedy.open_stream(server.peer_id, HOLD)
        for _ in range(LIMITS.muxer.max_inbound_streams + 1)
    ]
    with pytest.raises(BrokenStreamError):
        await streams.pop().read()
    assert await other.ping(server.peer_id) > 0
    streams[-1].close_write()
    assert await streams[-1].at_end()
    assert await greedy.ping(server.peer_id) > 0
