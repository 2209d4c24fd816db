"""The simulator keeps time, repeats its runs, and models frozen hosts and NAT."""

import asyncio

import pytest

from peergrad.p2p import UnreachableError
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


async def test_a_host_behind_nat_dials_out_but_cannot_be_dialled(sim):
    public = await sim.add_host().start_node()
    hidden = await sim.add_host(behind_nat=True).start_node()
    with pytest.raises(UnreachableError, match="no answer"):
        await public.connect(hidden.addresses)
    await hidden.connect(public.addresses)
    info = await hidden.identify(public.peer_id)
    assert info.observed_address.host != hidden.addresses[0].host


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


async def test_a_host_that_has_dialled_from_every_port_begins_again(sim):
    listener, host = await sim.add_host().start_node(), sim.add_host()
    node = await host.start_node()
    assert max(host._free_port() for _ in range(2**16)) == 2**16 - 1
    assert await node.connect(listener.addresses) == listener.peer_id
