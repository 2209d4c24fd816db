"""Rounds among peers of which some, or all, cannot be dialled."""

import asyncio

import pytest
import torch

SIZE = 2**18
KEEPS_PORTS = {"behind_nat": True}
RANDOM_PORTS = {"behind_nat": True, "keeps_ports": False}


async def average(peers):
    """Checks the mean, and returns a result."""
    tensors = [[torch.full((SIZE,), float(index))] for index in range(len(peers))]
    results = await asyncio.gather(
        *(peer.average(each) for peer, each in zip(peers, tensors, strict=True))
    )
    for [tensor] in tensors:
        assert torch.equal(tensor, torch.full((SIZE,), (len(peers) - 1) / 2))
    assert len({result.id for result in results}) == 1
    return results[0]


@pytest.mark.large_after_first
@pytest.mark.parametrize("sim", range(4), indirect=True)
async def test_hidden_peers_neither_lead_nor_reduce_beside_those_that_can_be_dialled(swarm):
    hidden, dialable = await swarm.of(3, RANDOM_PORTS), await swarm.of(2)
    peers = [*hidden, *dialable]
    await asyncio.sleep(3)
    like = [torch.empty(SIZE)]
    groups = await asyncio.gather(*(p.host.spawn(p.averager.form_group(like)) for p in peers))
    assert groups[0].members[0] == dialable[0].id
    assert [groups[0].shares[peer.id] for peer in peers] == [0, 0, 0, 0.5, 0.5]
    await average(peers)
    relays = [swarm.seed, *(peer.dht for peer in dialable)]
    assert sum(each.node.relay_usage.bytes_relayed for each in relays) < 50_000


async def test_hidden_peers_reduce_if_those_that_can_be_dialled_will_not(swarm):
    await average([*await swarm.of(2, KEEPS_PORTS), await swarm.add(bandwidth=0)])


@pytest.mark.parametrize(("link", "is_relayed"), [(KEEPS_PORTS, False), (RANDOM_PORTS, True)])
async def test_a_swarm_that_is_all_behind_nat_averages(swarm, link, is_relayed):
    peers = await swarm.of(3, link, min_peers=3)
    await average(peers)
    relayed = swarm.seed.node.relay_usage.bytes_relayed
    assert relayed > 4 * 4 * SIZE if is_relayed else relayed < 50_000
