"""Where the DHT and averagers dial, in an open swarm and with no secret."""

import asyncio

import pytest
import torch

from peergrad.averaging import AsyncAverager, FixedPeers
from peergrad.dht import AsyncDHT
from peergrad.p2p import UnreachableError
from peergrad.p2p.testing import Simulation
from peergrad.utils import UsageError


@pytest.fixture
def sim():
    return Simulation(needs_admission=True)


async def join(host, seeds=(), **options):
    node = await host.start_node(seeds, listen="0.0.0.0:4001", admission="open", **options)
    return await AsyncDHT(node=node).start()


@pytest.mark.parametrize("network", ["1.2.3", "10.1.1"], ids=["public", "private"])
async def test_an_open_swarm_averages_on_the_internet_and_on_a_lan(sim, network):
    seed = await join(sim.add_host(ip=f"{network}.1"))
    hosts = [sim.add_host(ip=f"{network}.{last}", behind_nat=last > 3) for last in range(2, 6)]
    dhts = [await join(host, seed.addresses) for host in hosts]
    averagers = [await AsyncAverager(dht, "test", min_peers=4).start() for dht in dhts]
    tensors = [torch.full((8,), float(value)) for value in range(4)]
    await asyncio.gather(*(a.average([t]) for a, t in zip(averagers, tensors, strict=True)))
    assert [tensor[0] for tensor in tensors] == [1.5] * 4


async def test_a_strangers_word_is_not_made_good_by_a_neighbour_that_passes_it_on(sim):
    sim.names["printer.test"] = "10.9.9.9"
    seed = await join(sim.add_host(ip="10.1.1.1"), act_as_relay=False)
    inner = ["10.9.9.9:80", "127.0.0.1:80", "printer.test:80"]
    # As the first node of its own swarm, it takes itself for reachable there.
    liar = await join(far := sim.add_host(ip="1.2.3.4"), announce=inner)
    await liar.node.connect(seed.addresses)
    await liar._maintenance.join()
    listed = await AsyncAverager(liar, "test").start()
    host, ports = sim.add_host(ip="10.1.1.2"), set()
    dial = host.dial

    async def record(address, protocol, *, source=None):
        ports.add(address.port)
        await dial(address, protocol, source=source)

    host.dial = record
    sim.block(far, host)  # Or it would connect first, and leave nothing to dial.
    victim = await join(host, seed.addresses)
    assert await victim.find_peer(liar.peer_id)
    assert bytes(liar.peer_id) in await victim.get_subkeys(("peergrad/averaging", "test"))
    async with listed, AsyncAverager(victim, "test"):
        await asyncio.sleep(60)
        with pytest.raises(UnreachableError, match="it is not public"):
            await victim.node.ping(liar.peer_id)
    assert ports == {4001}


async def test_fixed_peers_on_other_machines_need_a_secret(sim):
    far, node = await join(sim.add_host()), await sim.add_host().start_node()
    with pytest.raises(UsageError, match="beyond loopback"):
        await AsyncAverager(FixedPeers(node, far.addresses), "test").start()
