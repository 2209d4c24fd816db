"""Trainers that are all behind NAT, on the simulated network."""

import asyncio

import pytest


@pytest.fixture
def hidden_host(sim):
    def hidden_host(keeps_ports, delay=0.01):
        return sim.add_host(delay=delay, jitter=0.005, behind_nat=True, keeps_ports=keeps_ports)

    return hidden_host


@pytest.mark.large_after_first
@pytest.mark.seeds(2)
@pytest.mark.parametrize("keeps_ports", [True, False])
async def test_they_start_together_and_a_late_joiner_gets_their_state(
    sim, join, hidden_host, keeps_ports, assert_one_state
):
    peers = await asyncio.gather(*(join(seed, host=hidden_host(keeps_ports)) for seed in range(3)))
    await asyncio.gather(*(peer.train(3) for peer in peers))
    assert_one_state(peers)
    assert [peer.loads for peer in peers] == [0] * 3
    peers.append(await join(3, host=hidden_host(keeps_ports, delay=0.15)))
    assert peers[-1].step == 3
    await asyncio.gather(*(peer.train(8) for peer in peers))
    assert_one_state(peers)
    assert peers[0].rounds[-1].weights.keys() == {peer.id for peer in peers}


@pytest.mark.parametrize("fault", ["a relay crashes", "a relay hangs", "an address changes"])
@pytest.mark.large
async def test_they_go_on_as_one_swarm(
    sim, join, connect, hidden_host, until, fault, assert_one_state
):
    await connect(sim.add_host())
    relays = {host: host._nodes[0] for host in sim.hosts}  # That one, and the seed.
    peers = [await join(seed, host=hidden_host(False), min_peers=2) for seed in range(3)]
    training = asyncio.gather(*(peer.train(40) for peer in peers))
    await until(lambda: peers[0].step >= 3)
    busiest = max(relays, key=lambda host: relays[host].relay_usage.circuits)
    assert relays[busiest].relay_usage.circuits >= 2
    if fault == "an address changes":
        sim.change_address(peers[0].host)
    elif fault == "a relay crashes":
        busiest.crash()
    else:
        busiest.freeze()
    await training
    assert_one_state(peers)
    assert peers[0].rounds[-1].weights.keys() == {peer.id for peer in peers}
