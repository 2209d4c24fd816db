"""Small tensors travel whole, and a stable group sends them before it has formed."""

import asyncio
import math

import numpy as np
import pytest
import torch

from peergrad.averaging import Group, RoundTimeoutError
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


@pytest.mark.parametrize("first", [0, 1])
async def test_a_member_that_missed_the_veto_of_a_given_group_hears_it_again(sim, swarm, first):
    peers = await swarm.of(2)
    group = Group(id="step 7", members=[peer.id for peer in peers])
    early = peers[first].average([torch.ones(1000)], group=group)
    await asyncio.sleep(1)
    peers[0].host.reset_connections(peers[1].host)
    await asyncio.sleep(3)
    result = await peers[1 - first].average([torch.ones(1000)], group=group, timeout=1)
    assert result == await early


async def test_a_member_in_doubt_does_not_replace_values_that_another_has_yet_to_read(sim, swarm):
    leader, late, hasty = peers = await swarm.of(3)
    await average(peers)
    calls = [peer.average([torch.ones(1000)]) for peer in (leader, late)]
    await asyncio.sleep(0.2)
    sim.block(leader.host, late.host)
    with pytest.raises(RoundTimeoutError):
        await hasty.average([torch.ones(1000)], timeout=0.5)
    again = hasty.average([torch.ones(1000)])
    await asyncio.sleep(0.1)
    sim.heal()
    assert [(len(each.weights), each.attempts) for each in await asyncio.gather(*calls)] == [
        (3, 1)
    ] * 2
    again.cancel()


async def test_a_large_attachment_does_not_go_ahead_of_the_offer(swarm):
    peers, slow = await swarm.of(2), await swarm.add({"bandwidth": 250_000})
    await asyncio.sleep(2)
    for _ in range(2):
        its_call = slow.average([torch.ones(100)], attachment=bytes(2**20))
        await asyncio.gather(*(peer.average([torch.ones(100)]) for peer in peers))
        assert len((await asyncio.wait_for(its_call, 1)).weights) == 3


async def test_a_peer_that_leaves_leaves_no_header_behind(swarm):
    await average(peers := await swarm.of(2))
    given_up = peers[1].average([torch.ones(1000)])
    await asyncio.sleep(1)
    held = peers[0].averager._session._headers._received
    assert held[peers[1].id]
    given_up.cancel()
    await peers[1].averager.close()
    await asyncio.sleep(1)
    assert not held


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
