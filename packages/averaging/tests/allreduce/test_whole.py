"""Small tensors travel whole, and a stable group sends them before it has formed."""

import asyncio
import math

import numpy as np
import pytest
import torch

from peergrad.averaging._allreduce import _all_reduce
from peergrad.p2p.testing import current_host


async def average(peers, values=None, **options):
    inputs = [[torch.full((1000,), float(each))] for each in values or range(len(peers))]
    calls = [peer.average(each, **options) for peer, each in zip(peers, inputs, strict=True)]
    results = await asyncio.gather(*calls)
    [mean] = {value for [tensor] in inputs for value in tensor.tolist()}
    return mean, results[0]


async def test_a_stable_group_takes_two_round_trips_a_round(sim, swarm):
    peers = await swarm.of(4, {"delay": 0.025})

    async def keep_averaging(peer):
        for _ in range(20):
            await peer.average([torch.ones(1000)])

    await average(peers)
    began_at = sim.now
    await asyncio.gather(*map(keep_averaging, peers))
    assert (sim.now - began_at) / 20 < 2.05 * 0.1


async def test_values_that_were_sent_ahead_count_only_for_their_own_search(swarm):
    peers = await swarm.of(3, min_peers=3)
    await average(peers)
    given_up = peers[0].average([torch.full((1000,), 100.0)])
    await asyncio.sleep(1)
    given_up.cancel()
    await asyncio.sleep(1)
    mean, result = await average(peers, [1, 2, 3], skip_if=lambda _: None)
    assert (mean, result.attempts) == (2, 1)


@pytest.mark.parametrize("newcomers", [1, 7], ids=["still whole", "now sharded"])
async def test_a_group_may_grow_after_values_were_sent_ahead(swarm, newcomers):
    await average(peers := await swarm.of(2))
    peers += await swarm.of(newcomers)
    mean, result = await average(peers)
    assert (mean, result.attempts) == ((len(peers) - 1) / 2, 1)


async def test_values_that_a_link_has_dropped_are_sent_again(sim, swarm):
    await average(peers := await swarm.of(2))
    await asyncio.sleep(1)
    sim.block(peers[0].host, peers[1].host)
    early = peers[0].average(ours := [torch.full((1000,), 1.0)])
    await asyncio.sleep(0.1)
    for endpoint in peers[1].host.access_link.endpoints:
        endpoint._arrived.clear()
    peers[1].host.reset_connections(peers[0].host)
    sim.heal()
    await asyncio.sleep(2)
    result = await peers[1].average([torch.full((1000,), 3.0)], timeout=5)
    await early
    assert (ours[0][0], result.attempts) == (2, 1)


async def test_the_sum_fuses_no_product_with_an_addition(swarm):
    peers, weights = await swarm.of(3), [3, 7, 11]
    values = [torch.randn(1000, generator=torch.Generator().manual_seed(w)) for w in weights]
    inputs = [[each.clone()] for each in values]
    await asyncio.gather(*map(lambda peer, x, w: peer.average(x, weight=w), peers, inputs, weights))
    first, second, third = (x.numpy() * np.float32(w) for x, w in zip(values, weights, strict=True))
    assert np.array_equal(inputs[0][0].numpy(), (first + second + third) / np.float32(21))


@pytest.mark.parametrize(
    ("values", "cause"),
    [([bytes(8)], "too few"), ([np.full(1000, math.nan, "f4").tobytes()], "sent NaN")],
    ids=["too few", "NaN"],
)
async def test_bad_values_are_their_senders_fault(swarm, monkeypatch, values, cause):
    broken, *peers = await swarm.fixed(3)
    read = _all_reduce.read_whole

    async def faulty_read(*arguments):
        return values if current_host() is broken.host else await read(*arguments)

    monkeypatch.setattr(_all_reduce, "read_whole", faulty_read)
    its_call = broken.average([torch.ones(1000)], skip_if=lambda _: None)
    mean, result = await average(peers)
    its_call.cancel()
    assert mean == 0.5
    assert cause in result.excluded[broken.id]
