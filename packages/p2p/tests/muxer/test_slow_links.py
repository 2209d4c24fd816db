"""Streams fill long links, share slow ones, and let pings overtake them."""

import asyncio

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


async def test_a_stream_fills_a_long_fast_link(sim):
    _, server, client = await connected(sim, delay=0.025, bandwidth=12.5e6)
    started_at = sim.now
    await upload(client, server, 50_000_000)
    assert 4.0 < sim.now - started_at < 4.9  # A fixed window of 256 KiB would take 19 s.


async def test_a_ping_overtakes_bulk_data_and_a_slow_peer_is_kept(sim):
    _, server, client = await connected(sim, bandwidth=625_000)
    uploads = asyncio.gather(*(upload(client, server, 4_000_000) for _ in range(4)))
    await asyncio.sleep(10)
    assert await client.ping(server.peer_id) < 1
    await uploads


async def test_bulk_streams_share_a_link_evenly(sim):
    _, server, client = await connected(sim, bandwidth=1e7)

    async def finish_time():
        await upload(client, server, 10_000_000)
        return sim.now

    times = await asyncio.gather(finish_time(), finish_time())
    assert min(times) > 0.9 * max(times)


async def test_idle_streams_leave_window_for_a_long_path(sim):
    _, server, client = await connected(sim, bandwidth=1e8)
    for _ in range(17):
        await (await client.open_stream(server.peer_id, SINK)).write(bytes(24 * 2**20))
    far = await sim.add_host(delay=0.05).start_node(server.addresses)
    started_at = sim.now
    await upload(far, server, 24 * 2**20)
    assert sim.now - started_at < 1.5


async def test_closing_waits_for_a_slow_link(sim):
    _, server, client = await connected(sim, bandwidth=50_000)
    received = asyncio.Future()

    async def keep(stream):
        received.set_result(await stream.read_exactly(250_000))

    server.add_handler("/keep/1", keep)
    with await client.open_stream(server.peer_id, "/keep/1") as stream:
        await stream.write(bytes(250_000))
    await client.close()
    assert await received == bytes(250_000)
