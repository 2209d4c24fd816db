"""Groups formed ahead or by hand, shares, the grid and clipping, on the simulated network."""

import asyncio
import math
from dataclasses import replace

import pytest
import torch

from peergrad.averaging import AsyncAverager, FixedPeers, Group, RoundFailedError, RoundTimeoutError
from peergrad.utils import MismatchError, UsageError


def filled(value, size=1000):
    return [torch.full((size,), float(value))]


async def average_all(peers, inputs, **options):
    calls = [peer.average(x, **options) for peer, x in zip(peers, inputs, strict=True)]
    return await asyncio.gather(*calls)


def firsts(inputs):
    return [tensors[0][0].item() for tensors in inputs]


async def test_a_fixed_list_of_peers_needs_no_dht(swarm):
    peers, inputs = await swarm.fixed(3, min_peers=3), [filled(value) for value in (1, 2, 6)]
    await average_all(peers, inputs)
    assert firsts(inputs) == [3] * 3


async def test_a_group_made_by_hand_needs_no_matchmaking(swarm):
    *members, _outsider = await swarm.fixed(4)
    ids, inputs = [peer.id for peer in reversed(members)], [filled(value) for value in (1, 2, 6)]
    group = Group(id="one", members=ids, weights=dict(zip(ids, [1, 0, 4], strict=True)))
    early = members[0].average(inputs[0], group=group)
    await asyncio.sleep(20)
    results = await average_all(members[1:], inputs[1:], group=group)
    assert [result.id for result in [await early, *results]] == ["one"] * 3
    assert firsts(inputs) == [2] * 3
    with pytest.raises(UsageError, match="needs a new id"):
        await members[0].average(inputs[0], group=group)
    with pytest.raises(UsageError, match="lacks this peer"):
        await _outsider.average(filled(0), group=group)


async def test_members_that_disagree_about_a_group_are_told_how(swarm):
    one, other = await swarm.fixed(2)
    group = Group(id="shapes", members=[one.id, other.id])
    for call in [
        peer.average(filled(1, size), group=group, retry=False)
        for peer, size in [(one, 4), (other, 5)]
    ]:
        with pytest.raises(RoundFailedError, match=r"tensor 0 is float32 \[\d\], not"):
            await call
    groups = [Group(id="order", members=[a.id, b.id]) for a, b in [(one, other), (other, one)]]
    calls = [
        p.average(filled(1), group=g, retry=False)
        for p, g in zip([one, other], groups, strict=True)
    ]
    for call in calls:
        with pytest.raises(RoundFailedError, match="other members or shares"):
            await call


async def test_fixed_peers_need_their_ids(sim):
    node = await sim.add_host().start_node()
    with pytest.raises(UsageError, match="lacks its /p2p/ part"):
        AsyncAverager(FixedPeers(node, "10.0.0.1:1"), "test")


async def form_ahead(peers):
    forming = [peer.averager.form_group(filled(0), metadata=peer.host.ip) for peer in peers]
    return await asyncio.gather(*forming)


async def test_a_group_formed_ahead_takes_its_values_and_weights_at_the_last_moment(sim, swarm):
    peers = await swarm.of(3, {"delay": 0.05})
    groups = await form_ahead(peers)
    assert groups[0] == groups[1] == groups[2]
    assert groups[0].metadata == {peer.id: peer.host.ip for peer in peers}
    await asyncio.sleep(60)
    inputs = [filled(value) for value in (1, 2, 6)]
    results = await asyncio.gather(
        *(peers[i].average(inputs[i], weight=[4, 0, 1][i], group=groups[i]) for i in range(3))
    )
    assert {(result.id, result.attempts) for result in results} == {(groups[0].id, 1)}
    assert results[0].seconds["matchmaking"] == 0
    assert firsts(inputs) == [2] * 3


@pytest.mark.parametrize("fault", ["crashes", "never comes"])
async def test_the_rest_of_a_group_formed_ahead_go_on_without_a_member_that(sim, swarm, fault):
    absent, *present = peers = await swarm.of(3)
    [group, *_], inputs = await form_ahead(peers), [filled(1), filled(2)]
    if fault == "crashes":
        absent.host.crash()
    [result, _] = await average_all(present, inputs, group=group)
    assert (firsts(inputs), list(result.excluded), result.attempts) == ([1.5] * 2, [absent.id], 2)
    assert sim.now < 40


async def test_a_retry_keeps_to_the_topic_of_a_group_formed_ahead(swarm):
    *members, outsider = await swarm.fixed(4)
    [group, *_] = await asyncio.gather(
        *(p.averager.form_group(filled(0), topic="a") for p in members)
    )
    members.pop().host.crash()
    waiting, inputs = outsider.average(filled(100)), [filled(1), filled(2)]
    [result, _] = await average_all(members, inputs, group=group)
    waiting.cancel()
    assert (firsts(inputs), result.excluded[outsider.id]) == ([1.5] * 2, "it has another topic")


async def test_the_retries_of_groups_made_by_hand_stay_apart(swarm):
    peers, inputs = await swarm.fixed(6), [filled(value) for value in (1, 2, 100, 200)]
    groups = [Group(id=f"{i}", members=[peer.id for peer in peers[i : i + 3]]) for i in (0, 3)]
    await asyncio.gather(
        average_all(peers[0:2], inputs[:2], group=groups[0]),
        average_all(peers[3:5], inputs[2:], group=groups[1]),
    )
    assert firsts(inputs) == [1.5, 1.5, 150, 150]


async def test_a_member_that_comes_last_with_other_shapes_gets_nobody_else_blamed(swarm):
    odd, *healthy = peers = await swarm.fixed(3)
    group, inputs = Group(id="id", members=[peer.id for peer in peers]), [filled(1), filled(2)]
    calls = asyncio.ensure_future(average_all(healthy, inputs, group=group))
    await asyncio.sleep(1)
    with pytest.raises(MismatchError):
        await odd.average(filled(1, 5), group=group)
    await calls
    assert firsts(inputs) == [1.5] * 2


async def test_a_bad_group_is_named(swarm):
    [peer] = await swarm.fixed(1)
    with pytest.raises(UsageError, match="weights must be a dict"):
        Group(id="id", members=[peer.id], weights=[1])
    with pytest.raises(UsageError, match="topic must be text or None, not 7"):
        Group(id="id", members=[peer.id], topic=7)
    with pytest.raises(UsageError, match="metadata is part of a group"):
        await peer.average(filled(1), group=Group(id="id", members=[peer.id]), metadata="late")


async def test_form_group_refuses_the_options_that_it_would_ignore(swarm):
    [peer] = await swarm.fixed(1, min_peers=1)
    with pytest.raises(TypeError, match="unexpected keyword argument 'retry'"):
        await peer.averager.form_group(filled(1), retry=False)


async def test_a_mismatch_is_named_even_while_an_idle_peer_is_awaited(swarm):
    one, other, _idle = await swarm.fixed(3)
    waiting = other.average(filled(1, 5))
    with pytest.raises(RoundTimeoutError, match=r"tensor 0 is float32 \[1000\], not"):
        await one.average(filled(1), timeout=20)
    waiting.cancel()


async def test_a_group_that_is_never_used_does_not_block_others_for_ever(swarm):
    await form_ahead(holders := await swarm.of(2))
    await average_all([await swarm.add(), await swarm.add()], [filled(1), filled(2)])
    assert not any(peer.averager.in_round for peer in holders)


async def test_busy_peers_are_those_in_a_round_now(swarm):
    *members, onlooker = await swarm.fixed(3)
    ids, inputs = {peer.id for peer in members}, [filled(1), filled(2)]
    searching = members[0].average(filled(0))
    await asyncio.sleep(1)
    assert onlooker.averager.busy_peers == ()
    searching.cancel()

    group, _ = await form_ahead(members)
    await asyncio.sleep(0.1)
    assert set(onlooker.averager.busy_peers) == ids
    assert members[0].averager.busy_peers == (members[1].id,)
    await average_all(members, inputs, group=group)
    await asyncio.sleep(0.1)
    assert [peer.averager.busy_peers for peer in [*members, onlooker]] == [()] * 3


async def test_a_peer_that_dies_in_a_round_is_no_longer_busy(swarm):
    *members, onlooker = await swarm.fixed(3)
    await form_ahead(members)
    await asyncio.sleep(0.1)
    assert len(onlooker.averager.busy_peers) == 2
    for peer in members:
        peer.host.crash()
    await asyncio.sleep(10)
    assert onlooker.averager.busy_peers == ()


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


async def test_the_defaults_work_at_300_ms_and_5_mbit(swarm):
    peers = await swarm.of(8, {"bandwidth": 625_000, "delay": 0.075})
    for _ in range(2):
        results = await average_all(peers, [filled(1, 1_500_000) for _ in peers])
        assert {(len(result.weights), result.attempts) for result in results} == {(8, 1)}


@pytest.mark.parametrize("factor", [1e6, 1e30])
async def test_clipping_bounds_the_effect_of_a_huge_contribution(swarm, factor):
    peers = await swarm.of(4, clip=2)
    inputs = [filled(value) for value in (1, 2, 3, 4 * factor)]
    results = await average_all(peers, inputs)
    assert results[0].clipped == {peers[3].id: pytest.approx(1 / factor)}
    assert firsts(inputs) == [pytest.approx((1 + 2 + 3 + 2 * 2) / 4)] * 4


async def test_clipping_leaves_ordinary_contributions_alone_and_all_must_ask_for_it(swarm):
    peers, inputs = await swarm.of(2, clip=3), [filled(1), filled(3)]
    odd = (await swarm.add()).average(filled(1))
    assert (await average_all(peers, inputs))[0].clipped == {}
    assert firsts(inputs) == [2, 2]
    with pytest.raises(MismatchError, match=r"clip is None, not 3\.0"):
        await odd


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
        peer.averager._settings = replace(peer.averager._settings, bandwidth=0)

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
