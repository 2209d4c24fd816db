"""Nodes on a simulated network that is slow, split or frozen; and the simulation itself."""

import asyncio

import pytest

from peergrad.p2p import BrokenStreamError, Identity, UnreachableError
from peergrad.p2p.testing import DeadlockError, Simulation
from peergrad.utils import DeadlineError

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


async def test_a_ping_takes_the_round_trip(sim):
    _, server, client = await connected(sim, delay=0.025)
    assert await client.ping(server.peer_id) == pytest.approx(0.1)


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


async def test_a_reset_connection_is_made_again(sim):
    hosts, server, client = await connected(sim)
    hosts[1].reset_connections()
    await asyncio.sleep(1)
    assert client.peers == ()
    assert await client.ping(server.peer_id) > 0


@pytest.mark.parametrize("sim", range(4), indirect=True)
async def test_a_peer_that_restarts_with_its_key_is_usable_at_once(sim):
    identity, old_host = Identity(random=sim.random), sim.add_host()
    old = await old_host.start_node(identity=identity)
    other = await sim.add_host().start_node(old.addresses)
    old_host.freeze()
    new = await sim.add_host().start_node(other.addresses, identity=identity)
    await new.ping(other.peer_id)
    assert (await other.identify(identity.peer_id)).addresses == new.addresses


async def test_a_host_behind_nat_dials_out_but_cannot_be_dialled(sim):
    public = await sim.add_host().start_node()
    hidden = await sim.add_host(behind_nat=True).start_node()
    with pytest.raises(UnreachableError, match="no answer"):
        await public.connect(hidden.addresses)
    await hidden.connect(public.addresses)
    info = await hidden.identify(public.peer_id)
    assert info.observed_address.host != hidden.addresses[0].host


async def test_one_live_seed_among_dead_and_silent_ones_is_enough(sim):
    hosts = [sim.add_host() for _ in range(3)]
    seeds = [await host.start_node() for host in hosts]
    hosts[0].crash()
    hosts[1].freeze()
    node = await sim.add_host().start_node([seed.addresses[0] for seed in seeds])
    assert node.peers == (seeds[2].peer_id,)
    assert sim.now < 1


async def test_a_peer_may_start_before_its_seed(sim):
    seed_host = sim.add_host()
    joining = asyncio.create_task(sim.add_host().start_node(f"{seed_host.ip}:4001"))
    await asyncio.sleep(4)
    seed = await seed_host.start_node(listen="0.0.0.0:4001")
    assert (await joining).peers == (seed.peer_id,)


async def test_with_no_live_seed_each_failure_is_listed(sim):
    closed, frozen = sim.add_host(), sim.add_host()
    await frozen.start_node(listen="0.0.0.0:2")
    frozen.freeze()
    with pytest.raises(UnreachableError) as caught:
        await sim.add_host().start_node([f"{closed.ip}:1", f"{frozen.ip}:2", "10.0.0.9:3"])
    assert str(caught.value).splitlines()[1:] == [
        f"  /ip4/{closed.ip}/tcp/1: connection refused; nothing is listening there",
        f"  /ip4/{frozen.ip}/tcp/2: no handshake within 10 s",
        "  /ip4/10.0.0.9/tcp/3: no answer within 5 s",
    ]


async def test_a_frozen_host_runs_no_timers_until_it_thaws(sim):
    host = sim.add_host()
    sleeper = host.spawn(asyncio.sleep(1))
    await asyncio.sleep(0.5)
    host.freeze()
    await asyncio.sleep(100)
    assert not sleeper.done()
    host.thaw()
    await sleeper
    assert sim.now == 100.5


def test_a_seed_repeats_a_run_exactly():
    def run(seed):
        async def main():
            _, server, client = await connected(sim, jitter=0.01)
            await upload(client, server, 100_000)
            return client.peer_id, sim.now

        sim = Simulation(seed=seed)
        return sim.run(main())

    assert run(1) == run(1) != run(2)


def test_a_deadlock_is_reported_with_the_seed():
    with pytest.raises(DeadlockError, match="seed 7"):
        Simulation(seed=7).run(asyncio.Event().wait(), max_seconds=None)


def test_a_hung_run_is_ended():
    with pytest.raises(DeadlineError, match="still running"):
        Simulation().run(asyncio.Event().wait())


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


async def test_idle_streams_leave_window_for_a_long_path(sim):
    _, server, client = await connected(sim, bandwidth=1e8)
    for _ in range(17):
        await (await client.open_stream(server.peer_id, SINK)).write(bytes(24 * 2**20))
    far = await sim.add_host(delay=0.05).start_node(server.addresses)
    started_at = sim.now
    await upload(far, server, 24 * 2**20)
    assert sim.now - started_at < 1.5


async def test_a_new_address_is_tried_though_a_dial_to_the_old_one_is_under_way(sim):
    server, client = await sim.add_host().start_node(), await sim.add_host().start_node()
    stale = asyncio.create_task(client.connect(f"/ip4/10.0.0.9/tcp/1/p2p/{server.peer_id}"))
    await asyncio.sleep(1)
    assert await client.connect(server.addresses) == await stale == server.peer_id


async def test_a_silent_address_does_not_hold_up_a_live_one_of_the_same_peer(sim):
    identity, frozen = Identity(random=sim.random), sim.add_host()
    silent = await frozen.start_node(identity=identity)
    frozen.freeze()
    live = await sim.add_host().start_node(identity=identity)
    await sim.add_host().start_node(silent.addresses + live.addresses)
    assert sim.now < 1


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
