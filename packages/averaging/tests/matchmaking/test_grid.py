"""A swarm that is larger than a group mixes over a grid, on the simulated network."""

import asyncio
from dataclasses import replace

import pytest
import torch


def filled(value, size=1000):
    return [torch.full((size,), float(value))]


async def average_all(peers, inputs, **options):
    calls = [peer.average(x, **options) for peer, x in zip(peers, inputs, strict=True)]
    return await asyncio.gather(*calls)


def firsts(inputs):
    return [tensors[0][0].item() for tensors in inputs]


@pytest.mark.large
async def test_the_grid_follows_the_size_of_the_swarm(swarm):
    peers = []
    for size, rounds in [(2, 1), (4, 2), (8, 3)]:
        peers += await swarm.of(size - len(peers), group_size=2)
        inputs = [filled(index) for index in range(size)]
        for _ in range(rounds):
            await average_all(peers, inputs)
        assert firsts(inputs) == [(size - 1) / 2] * size
    for peer in peers[4:]:
        await peer.averager.close()
    await asyncio.sleep(5)
    inputs = [filled(index) for index in range(4)]
    for _ in range(2):
        await average_all(peers[:4], inputs)
    assert firsts(inputs) == [1.5] * 4


@pytest.mark.large_after_first
@pytest.mark.parametrize(("size", "group_size"), [(3, 2), (5, 2), (7, 3), (10, 4)])
async def test_a_swarm_that_fills_no_grid_still_mixes(swarm, size, group_size):
    peers, inputs = await swarm.fixed(size, group_size=group_size), [filled(i) for i in range(size)]

    async def keep_averaging(peer, tensors):
        while max(firsts(inputs)) - min(firsts(inputs)) > 0.01:
            assert len((await peer.average(tensors)).weights) <= group_size

    loops = [asyncio.create_task(keep_averaging(*each)) for each in zip(peers, inputs, strict=True)]
    done, pending = await asyncio.wait(loops, timeout=60, return_when=asyncio.FIRST_COMPLETED)
    for loop in pending:
        loop.cancel()
    assert [loop.result() for loop in done]
    assert firsts(inputs) == pytest.approx([(size - 1) / 2] * size, abs=0.02)


async def test_two_callers_that_share_no_line_still_meet(swarm):
    peers, inputs = await swarm.fixed(4, group_size=2), [filled(1), filled(2)]
    await average_all([peers[0], peers[3]], inputs)
    assert firsts(inputs) == [1.5] * 2


async def test_survivors_do_not_wait_for_line_mates_that_have_left(sim, swarm):
    peers = await swarm.fixed(4, group_size=2)
    for peer in peers[1:3]:
        await peer.averager.close()
    started_at = sim.now
    for _ in range(3):
        await average_all([peers[0], peers[3]], [filled(1), filled(2)])
    assert sim.now - started_at < 1


@pytest.mark.parametrize("flaw", ["other shapes", "no bandwidth"])
async def test_a_peer_whose_line_cannot_work_finds_another(swarm, flaw):
    peers = await swarm.fixed(4, group_size=2)
    for peer in peers[:2] if flaw == "no bandwidth" else ():
        peer.averager._config = replace(peer.averager._config, bandwidth=0)

    async def keep_averaging(peer, size):
        while True:
            await peer.average(filled(1, size))

    sizes = [5 if flaw == "other shapes" else 1000, 1000, 1000]
    loops = list(map(asyncio.create_task, map(keep_averaging, [peers[0], *peers[2:]], sizes)))
    assert len((await peers[1].average(filled(1), timeout=30)).weights) == 2
    for loop in loops:
        loop.cancel()
    await asyncio.gather(*loops, return_exceptions=True)


@pytest.mark.large
async def test_64_peers_finish_as_one_group(swarm):
    peers, inputs = await swarm.fixed(64), [filled(index, 64 * 256) for index in range(64)]
    results = await average_all(peers, inputs)
    assert {(len(result.weights), result.attempts) for result in results} == {(64, 1)}
    assert firsts(inputs) == [31.5] * 64


@pytest.mark.large
async def test_256_peers_in_groups_of_16_reach_the_mean_in_two_rounds(sim, swarm):
    peers, inputs = await swarm.fixed(256, group_size=16), [filled(i, 10) for i in range(256)]
    for _ in range(2):
        await average_all(peers, inputs)
    assert firsts(inputs) == [127.5] * 256

    sim.random.shuffle(peers)
    for peer in peers[230:]:
        peer.host.crash()
    inputs = [filled(index, 10) for index in range(230)]
    for _ in range(4):
        await average_all(peers[:230], inputs)
    assert firsts(inputs) == pytest.approx([114.5] * 230, abs=0.229)  # A thousandth of the spread.
