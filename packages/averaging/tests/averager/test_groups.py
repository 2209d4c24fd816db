"""Groups may be formed ahead or by hand, on the simulated network."""

import asyncio

import pytest
import torch

from peergrad.averaging import (
    AsyncAverager,
    ErrorFeedback,
    FixedPeers,
    Group,
    RoundFailedError,
    RoundTimeoutError,
)
from peergrad.averaging._allreduce._limits import AllReduceLimits, ChunkSizes
from peergrad.averaging._averager._limits import AveragerLimits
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
        with pytest.raises(RoundFailedError, match="other members, shares or chunks"):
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


async def test_members_with_other_chunk_sizes_are_told_and_nobody_is_blamed(swarm):
    small = AllReduceLimits(chunk_sizes=ChunkSizes(min_bytes=2**12, max_bytes=2**12))
    peers = [await swarm.add(), await swarm.add(limits=AveragerLimits(all_reduce=small))]
    for call in [peer.average(filled(1, 10_000), retry=False) for peer in peers]:
        with pytest.raises(RoundFailedError, match="other members, shares or chunks"):
            await call


async def test_a_call_gives_up_after_its_last_attempt(swarm):
    small = AllReduceLimits(chunk_sizes=ChunkSizes(max_bytes=2**12))
    ours = await swarm.add(limits=AveragerLimits(max_attempts=5, all_reduce=small))
    theirs = (await swarm.add()).average(filled(1, 10_000))
    with pytest.raises(RoundFailedError, match="5 rounds in a row"):
        await ours.average(filled(1, 10_000))
    theirs.cancel()


@pytest.mark.parametrize("codec", ["none", "int8", "topk"])
async def test_a_member_may_leave_its_values_out_once_it_has_seen_the_group(swarm, codec):
    peers, inputs = await swarm.of(3, min_peers=3), [filled(value, 1) for value in (1, 3, 100)]

    def call(peer, tensors, colour):
        def skip_if(group):
            return "it is outvoted" if list(group.metadata.values()).count(colour) < 2 else None

        options = {"metadata": colour, "attachment": colour.encode(), "skip_if": skip_if}
        return peer.average(tensors, codec=codec, error_feedback=ErrorFeedback(), **options)

    results = await asyncio.gather(*map(call, peers, inputs, ["red", "red", "blue"]))

    assert firsts(inputs) == pytest.approx([2] * 3, rel=0.02)
    assert results == [results[0]] * 3
    assert results[0].excluded == {peers[2].id: "it is outvoted"}
    assert results[0].attachments == {peers[0].id: b"red", peers[1].id: b"red"}


async def test_an_attachment_may_be_as_large_as_its_limit(swarm):
    peers, largest = await swarm.of(2), bytes(2 * 2**20)
    with pytest.raises(UsageError, match="attachment has 2,097,153 bytes"):
        await peers[0].average(filled(1), attachment=largest + b"1")
    results = await average_all(peers, [filled(1), filled(2)], attachment=largest)
    assert list(results[1].attachments.values()) == [largest] * 2
