"""Each member reduces a shard that suits its link, on the simulated network."""

import asyncio
import math

import pytest
import torch

from peergrad.averaging._matchmaking._shards import water_fill
from peergrad.utils import UsageError


def filled(value, size=1000):
    return [torch.full((size,), float(value))]


async def average_all(peers, inputs, **options):
    calls = [peer.average(x, **options) for peer, x in zip(peers, inputs, strict=True)]
    return await asyncio.gather(*calls)


def firsts(inputs):
    return [tensors[0][0].item() for tensors in inputs]


async def test_a_peer_may_only_contribute_or_only_reduce(swarm):
    size = 1_024_000
    helper, clients = await swarm.add(), [await swarm.add(bandwidth=0) for _ in range(2)]
    inputs = [filled(math.nan, size), filled(1, size), filled(2, size)]
    helping = helper.average(inputs[0], weight=0)
    results = await average_all(clients, inputs[1:])
    assert firsts(inputs[1:]) == [1.5] * 2
    assert [(each.bytes_sent, each.bytes_received) for each in results] == [
        (4 * size, 4 * size)
    ] * 2
    assert ((await helping).bytes_sent, results[0].excluded) == (2 * 4 * size, {})


async def test_a_group_in_which_nobody_reduces_is_told_so(swarm):
    for call in [peer.average(filled(1)) for peer in await swarm.of(2, bandwidth=0)]:
        with pytest.raises(UsageError, match="none can reduce"):
            await call


@pytest.mark.parametrize("declared", [True, False], ids=["declared", "measured"])
async def test_a_slow_peer_gets_no_share(swarm, declared):
    speeds = [1.25e6, 12.5e6, 12.5e6, 12.5e6]
    peers = [
        await swarm.add({"bandwidth": speed}, bandwidth=speed if declared else None)
        for speed in speeds
    ]
    for _ in range(1 if declared else 2):
        [slow, *_] = await average_all(peers, [filled(1, 1_500_000) for _ in peers])
    assert slow.bytes_sent == slow.bytes_received == 6_000_000
    assert sum(slow.seconds.values()) < 1.15 * 6e6 / 1.25e6  # Equal shares would take 1.5 times.


async def test_peers_on_like_links_keep_equal_shares(swarm):
    peers = await swarm.of(4, {"bandwidth": 5e6, "delay": 0.02, "jitter": 0.01})
    for _ in range(3):
        results = await average_all(peers, [filled(1, 1_024_000) for _ in peers])
        assert {result.bytes_sent for result in results} == {1.5 * 4 * 1_024_000}


async def test_a_result_accounts_for_its_time(sim, swarm):
    peers = await swarm.of(2, {"bandwidth": 1e6, "delay": 0.05})
    started_at, call = sim.now, peers[1].average(filled(1, 256_000))
    await asyncio.sleep(3)
    other = peers[0].average(filled(1, 256_000))
    seconds = (await call).seconds
    assert sum(seconds.values()) == pytest.approx(sim.now - started_at)
    assert (seconds["matchmaking"], seconds["commit"]) == pytest.approx((3.1, 0.2), abs=0.15)
    await other


@pytest.mark.large
async def test_the_defaults_work_at_300_ms_and_5_mbit(swarm):
    peers = await swarm.of(8, {"bandwidth": 625_000, "delay": 0.075})
    for _ in range(2):
        results = await average_all(peers, [filled(1, 1_500_000) for _ in peers])
        assert {(len(result.weights), result.attempts) for result in results} == {(8, 1)}


FAST, SLOW = {"bandwidth": 5e6}, {"bandwidth": 5e5}


async def time_round(sim, peers, size):
    began_at = sim.now
    await average_all(peers, [filled(1, size) for _ in peers])
    return sim.now - began_at


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    "links",
    [
        pytest.param([SLOW, *[FAST] * 3], marks=pytest.mark.large),
        [FAST, *[SLOW] * 3],
        pytest.param([FAST, FAST, SLOW, SLOW], marks=pytest.mark.large),
        [FAST | {"delay": 0.1}, *[FAST] * 3],
    ],
    ids=["one slow", "one fast", "two fast", "one distant"],
)
@pytest.mark.large
async def test_measured_shares_come_close_to_the_best_split(sim, swarm, links):
    rates, size = [link["bandwidth"] for link in links], 1_000_000
    best = max(
        (1 + (len(rates) - 2) * share) * 4 * size / rate
        for share, rate in zip(water_fill(rates), rates, strict=True)
    )
    peers = [await swarm.add(link) for link in links]
    allowed = 1.15 * best + 8 * max(link.get("delay", 0) for link in links)
    seconds = [await time_round(sim, peers, size) for _ in range(len(peers) + 5)]
    assert max(seconds[-4:]) < allowed  # After the first round, each peer in turn was probed.


@pytest.mark.large
async def test_a_link_that_slows_after_its_probe_loses_its_share(sim, swarm):
    peers = [await swarm.add(link) for link in (FAST, SLOW, SLOW, SLOW)]
    for _ in range(6):
        await time_round(sim, peers, 1_000_000)
    peers[0].host.bandwidth = SLOW["bandwidth"]
    seconds = [await time_round(sim, peers, 1_000_000) for _ in range(8)]
    assert seconds[0] > 1.5 * 12
    assert seconds[-1] < 1.1 * 12
