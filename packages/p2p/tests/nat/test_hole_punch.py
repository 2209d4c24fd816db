"""Peers behind NAT replace their circuit with a direct connection, where they can."""

import asyncio
from random import Random

import pytest

from peergrad.p2p import (
    Address,
    BrokenStreamError,
)
from peergrad.p2p._nat import _hole_punch
from peergrad.p2p._nat._messages import receive, send
from peergrad.p2p._nat._wire_pb2 import HolePunch

ECHO = "/echo/1"
DATA = Random(0).randbytes(2 * 2**20)


async def echo(stream):
    while data := await stream.read():
        await stream.write(data)


async def check_echo(node, peer, data=DATA):
    with await node.open_stream(peer.peer_id, ECHO) as stream:
        _, echoed = await asyncio.gather(stream.write(data), stream.read_exactly(len(data)))
    assert echoed == data


async def start(sim, seed=None, link=None, **options):
    host = sim.add_host(**{"delay": 0.01} | (link or {}))
    node = await host.start_node(seed.addresses if seed else (), **options)
    node.host = host
    node.add_handler(ECHO, echo)
    return node


async def hidden(sim, seed=None, *, keeps_ports=False, **options):
    return await start(sim, seed, {"behind_nat": True, "keeps_ports": keeps_ports}, **options)


async def hidden_pair(sim, seed, **options):
    one, other = [await hidden(sim, seed, **options) for _ in range(2)]
    one.add_addresses(other.peer_id, other.addresses)
    return one, other


@pytest.mark.parametrize("sim", range(3), indirect=True)
@pytest.mark.parametrize("delay", [0, 0.01, 0.05])
async def test_a_hole_is_punched_before_the_first_stream_opens(sim, delay):
    seed = await start(sim)
    link = {"behind_nat": True, "delay": delay, "jitter": delay / 2}
    one, other = await start(sim, seed, link), await start(sim, seed, link)
    await one.connect(other.addresses)
    await check_echo(one, other)
    assert not one.is_relayed(other.peer_id)
    assert not other.is_relayed(one.peer_id)
    assert seed.relay_usage.bytes_relayed < 5000
    await asyncio.sleep(1)
    assert seed.relay_usage.circuits == 0


@pytest.mark.parametrize("sim", range(5), indirect=True)
@pytest.mark.parametrize("keeps_ports", [False, True])
async def test_hidden_peers_that_dial_each_other_at_once_end_with_one_connection(sim, keeps_ports):
    one, other = await hidden_pair(sim, await start(sim), keeps_ports=keeps_ports)
    other.add_addresses(one.peer_id, one.addresses)
    one.host.jitter = other.host.jitter = 0.02
    await asyncio.gather(check_echo(one, other, b"x"), check_echo(other, one, b"y"))
    await asyncio.sleep(30)
    for node, peer in (one, other), (other, one):
        [connection] = node._connections.pool._by_peer[peer.peer_id]
        assert connection.is_relayed != keeps_ports


async def test_closing_at_any_point_of_a_hole_punch_logs_no_error(sim):
    seed = await start(sim)
    for step in range(30):
        one, other = await hidden_pair(sim, seed, keeps_ports=True, admission=lambda _: True)
        await one.connect(other.addresses)
        await asyncio.sleep(step * 0.02)
        await one.close()
        await other.close()


async def test_a_peer_gets_one_hole_punch_at_a_time(sim):
    one, other = await hidden_pair(sim, await start(sim))
    await one.ping(other.peer_id)
    await asyncio.sleep(60)
    circuit = other._connections.pool.usable(one.peer_id)
    silent = sim.add_host(behind_nat=True).ip
    for port in range(1, 21):
        with await circuit.open_own_stream(_hole_punch.PROTOCOL) as stream:
            await send(stream, _hole_punch._connect([Address.parse(f"{silent}:{port}")]))
            await receive(stream, HolePunch)
            await send(stream, HolePunch(type=HolePunch.SYNC))
    await asyncio.sleep(0.1)
    assert [target for _, target in sim._internet.dials] == [(silent, 20)]


async def test_a_hidden_peer_dials_back_a_caller_that_can_be_dialled(sim):
    seed = await start(sim)
    caller, callee = await start(sim, seed), await hidden(sim, seed)
    await caller.connect(callee.addresses)
    await check_echo(caller, callee)
    assert seed.relay_usage.bytes_relayed < 5000


async def test_the_relay_is_the_fallback_when_a_direct_connection_dies(sim):
    seed = await start(sim)
    one, other = await hidden_pair(sim, seed, keeps_ports=True)
    await check_echo(one, other, b"x")
    sim.partition([one.host], [other.host])
    with pytest.raises(BrokenStreamError):
        await one.ping(other.peer_id)
    await check_echo(one, other)  # The other has not noticed that the old connection is dead.
    await asyncio.sleep(30)
    assert one.is_relayed(other.peer_id)
    assert other.is_relayed(one.peer_id)
    sim.heal()
    await one.open_stream(other.peer_id, ECHO)  # Or the circuit would end for being idle.
    await asyncio.sleep(620)
    assert one.is_connected(other.peer_id)
    assert not one.is_relayed(other.peer_id)
