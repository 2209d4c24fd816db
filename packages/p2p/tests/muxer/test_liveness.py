"""A silent peer is noticed soon, and a slow or stalled one is kept."""

import asyncio

import pytest

from peergrad.p2p import BrokenStreamError

SINK = "/sink/1"


async def sink(stream):
    while await stream.read():
        pass


async def connected(sim, **link):
    hosts = sim.add_host(**link), sim.add_host(**link)
    server = await hosts[0].start_node()
    server.add_handler(SINK, sink)
    return hosts, server, await hosts[1].start_node(server.addresses)


async def upload(client, server, size):
    with await client.open_stream(server.peer_id, SINK) as stream:
        await stream.write(bytes(size))
        stream.close_write()
        await stream.at_end()


@pytest.mark.parametrize("fault", ["freeze", "partition", "block to", "block from", "crash"])
async def test_a_lost_peer_is_noticed_within_seconds(sim, fault):
    (far, near), server, client = await connected(sim)
    stream = await near.spawn(client.open_stream(server.peer_id, SINK))
    await asyncio.sleep(60)
    assert client.peers == (server.peer_id,)
    {
        "freeze": far.freeze,
        "partition": lambda: sim.partition([near], [far]),
        "block to": lambda: sim.block(near, far),
        "block from": lambda: sim.block(far, near),
        "crash": far.crash,
    }[fault]()
    failed_at = sim.now
    with pytest.raises(BrokenStreamError):
        await stream.read()
    assert sim.now - failed_at <= (0.01 if fault == "crash" else 5.6)


async def test_a_short_partition_loses_nothing(sim):
    hosts, server, client = await connected(sim, bandwidth=1e6)
    uploading = asyncio.create_task(upload(client, server, 3_000_000))
    await asyncio.sleep(1)
    sim.partition(hosts[:1], hosts[1:])
    await asyncio.sleep(3)
    assert not uploading.done()
    sim.heal()
    await uploading


async def test_a_node_blames_nobody_for_its_own_stall(sim):
    hosts, server, client = await connected(sim)
    stream = await hosts[1].spawn(client.open_stream(server.peer_id, SINK))
    for host in hosts:
        host.freeze()
    await asyncio.sleep(600)
    for host in hosts:
        host.thaw()
    await asyncio.sleep(10)
    stream.close_write()
    assert await stream.at_end()


async def test_a_frozen_host_is_silent_whoever_opened_its_streams(sim):
    hosts, server, client = await connected(sim)
    await client.open_stream(server.peer_id, SINK)
    hosts[1].freeze()
    sent = hosts[1].bytes_sent
    await asyncio.sleep(60)
    assert (hosts[1].bytes_sent, client.peers) == (sent, (server.peer_id,))


@pytest.mark.parametrize(("delay", "patience"), [(0.001, 5), (0.25, 11), (1.5, 30)])
async def test_a_silence_may_last_longer_once_the_queues_have_filled(sim, delay, patience):
    hosts, server, client = await connected(sim)
    stream = await client.open_stream(server.peer_id, SINK)
    for step in range(1, 11):
        hosts[0].delay = hosts[1].delay = delay * step / 10
        await asyncio.sleep(15)
    hosts[0].freeze()
    with pytest.raises(BrokenStreamError, match=f"silent for {patience} s"):
        await stream.read()
