"""Whole rounds on the simulated network."""

import asyncio
import math

import pytest
import torch

from peergrad.averaging import AsyncAverager, NoContributorsError, RoundTimeoutError
from peergrad.utils import ClosedError, MismatchError, UsageError


def filled(value, size=1000):
    return [torch.full((size,), float(value))]


def awkward_tensors(seed):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(dtype)

    with torch.inference_mode():
        inference_tensor = random(3)
    return [
        random(300_001),
        random(),
        random(0, 3),
        random(50, 70).t(),
        random(40)[::2],
        random(3, 5)[1:2, 2],
        random(33, 7, dtype=torch.float16),
        random(1000, dtype=torch.bfloat16),
        random(77, dtype=torch.float64),
        random(9).requires_grad_(),
        inference_tensor,
    ]


@pytest.mark.parametrize("weights", [[1, 1], [8, 18, 0.5], [0, 3, 0, 1, 2]], ids=str)
async def test_everyone_gets_the_same_bytes_of_the_weighted_mean(swarm, weights):
    peers = await swarm.of(len(weights))
    inputs = [awkward_tensors(seed) for seed in range(len(peers))]
    expected = [
        sum(
            weight * tensor.detach().double()
            for weight, tensor in zip(weights, column, strict=True)
        )
        / sum(weights)
        for column in zip(*inputs, strict=True)
    ]
    results = await asyncio.gather(
        *(
            peer.average(tensors, weight=weight, metadata=("peer", weight))
            for peer, tensors, weight in zip(peers, inputs, weights, strict=True)
        )
    )
    assert all(result == results[0] for result in results)
    assert results[0].weights == {peer.id: w for peer, w in zip(peers, weights, strict=True)}
    assert results[0].metadata == {id_: ("peer", w) for id_, w in results[0].weights.items()}
    assert results[0].excluded == {}
    for index, mean in enumerate(expected):
        torch.testing.assert_close(inputs[0][index], mean.to(inputs[0][index].dtype))
        assert all(torch.equal(tensors[index], inputs[0][index]) for tensors in inputs)


async def test_a_stable_group_takes_a_few_round_trips_a_round(sim, swarm):
    peers = await swarm.of(4, {"delay": 0.025})
    ids = set()
    for size in [10, 10, 5000, 10]:
        started_at, inputs = sim.now, [filled(index, size) for index in range(4)]
        results = await asyncio.gather(*map(lambda peer, x: peer.average(x), peers, inputs))
        ids |= {result.id for result in results}
        assert all(torch.equal(tensor, filled(1.5, size)[0]) for [tensor] in inputs)
    assert len(ids) == 4
    assert sim.now - started_at <= 4 * 0.1


async def test_a_round_comes_close_to_the_wire_time(sim, swarm):
    peers = await swarm.of(4, {"bandwidth": 12.5e6})
    started_at, sent = sim.now, peers[0].host.bytes_sent
    await asyncio.gather(*(peer.average(filled(1, 3_000_000)) for peer in peers))
    wire_bytes = 2 * 3 / 4 * 12_000_000
    assert peers[0].host.bytes_sent - sent == pytest.approx(wire_bytes, rel=0.01)
    assert sim.now - started_at < 1.15 * wire_bytes / 12.5e6


async def test_a_lone_peer_keeps_its_values_exactly(swarm):
    [peer] = await swarm.of(1, min_peers=1)
    tensors = awkward_tensors(0)
    assert (await peer.average(tensors, weight=3)).weights == {peer.id: 3}
    assert all(map(torch.equal, tensors, awkward_tensors(0)))


async def test_a_late_peer_is_waited_for_and_an_idle_one_only_so_long(sim, swarm):
    first, second, late, idle = await swarm.of(4)
    started_at = sim.now
    calls = [first.average(filled(1)), second.average(filled(2))]
    await asyncio.sleep(4)
    [result, *_] = await asyncio.gather(*calls, late.average(filled(3)))
    assert set(result.weights) == {first.id, second.id, late.id}
    assert result.excluded == {idle.id: "it was not ready in time"}
    assert sim.now - started_at == pytest.approx(5, abs=0.1)


async def test_only_the_peers_worth_waiting_for_are_waited_for(sim, swarm):
    *active, _idle = await swarm.of(3)
    started_at, ids = sim.now, [peer.id for peer in active]
    await asyncio.gather(*(peer.average(filled(1), wait_for=ids) for peer in active))
    assert sim.now - started_at < 0.1


async def test_topics_and_names_keep_rounds_apart(swarm):
    peers = await swarm.of(4)
    others = [await AsyncAverager(peer.dht, "other/name").start() for peer in peers]
    inputs, other_inputs = [filled(i) for i in range(4)], [filled(10 * i, 7) for i in range(4)]
    await asyncio.gather(
        *(peer.average(inputs[i], topic=f"step {i % 2}") for i, peer in enumerate(peers)),
        *map(AsyncAverager.average, others, other_inputs),
    )
    assert [tensor[0].item() for [tensor] in inputs] == [1, 2, 1, 2]
    assert [tensor[0].item() for [tensor] in other_inputs] == [15] * 4


async def test_groups_keep_to_their_size(sim, swarm):
    peers = await swarm.of(6, group_size=2)
    started_at = sim.now
    results = await asyncio.gather(*(peer.average(filled(1)) for peer in peers))
    assert [len(result.weights) for result in results] == [2] * 6
    assert len({result.id for result in results}) == 3
    assert sim.now - started_at < 1


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
async def test_a_peer_with_values_that_are_not_finite_is_left_out_and_gets_the_mean(swarm, poison):
    peers = await swarm.of(3)
    inputs = [filled(1) + filled(index) for index in range(3)]
    inputs[0][1][999] = poison
    results = await asyncio.gather(*map(lambda peer, x: peer.average(x), peers, inputs))
    assert results[0].excluded == {peers[0].id: "its tensor 1 holds NaN or infinity"}
    assert results[0].weights == {peers[1].id: 1, peers[2].id: 1}
    assert all(torch.equal(tensors[1], filled(1.5)[0]) for tensors in inputs)


async def test_with_no_weight_at_all_everyone_is_told(swarm):
    peers, inputs = await swarm.of(2), [filled(1), filled(2)]
    for call in [peer.average(x, weight=0) for peer, x in zip(peers, inputs, strict=True)]:
        with pytest.raises(NoContributorsError, match="weight is zero"):
            await call
    assert [tensor[0].item() for [tensor] in inputs] == [1, 2]


@pytest.mark.parametrize("odd_one", range(3))
async def test_a_peer_with_other_tensors_is_told_which_and_the_rest_go_on(swarm, odd_one):
    peers = await swarm.of(3)
    odd = peers.pop(odd_one)
    odd_call = odd.average(filled(1) + filled(1, 5))
    results = await asyncio.gather(*(peer.average(filled(1) + filled(1, 4)) for peer in peers))
    with pytest.raises(MismatchError, match=r"tensor 1 is float32 \[5\], not float32 \[4\]"):
        await odd_call
    assert list(results[0].excluded) == [odd.id]


async def test_two_peers_that_differ_are_both_told(swarm):
    one, other = await swarm.of(2)
    calls = one.average(filled(1)), other.average([torch.ones(1000, dtype=torch.float16)])
    for call, cause in zip(
        calls, ["float32 .*, not float16", "float16 .*, not float32"], strict=True
    ):
        with pytest.raises(MismatchError, match=cause):
            await call


async def test_a_timeout_says_what_was_missing_and_the_next_round_works(sim, swarm):
    [first] = await swarm.of(1)
    tensors, started_at = filled(1), sim.now
    with pytest.raises(RoundTimeoutError, match="nobody else is here") as caught:
        await first.average(tensors, timeout=3)
    assert (sim.now - started_at, caught.value.round_id) == (pytest.approx(3), None)
    second = await swarm.add()
    with pytest.raises(RoundTimeoutError, match="here but not ready"):
        await first.average(tensors, timeout=3)
    await asyncio.gather(first.average(tensors), second.average(filled(3)))
    assert tensors[0][0] == 2


@pytest.mark.parametrize("fault", ["crash", "freeze", "cancel", "close"])
@pytest.mark.parametrize("victim", range(3))
@pytest.mark.large_after_first
async def test_the_survivors_of_a_fault_in_mid_transfer_average_without_it(swarm, fault, victim):
    peers = await swarm.of(3, {"bandwidth": 1e6})
    inputs = [filled(3**index, 200_000) for index in range(3)]
    calls = [peer.average(x) for peer, x in zip(peers, inputs, strict=True)]
    await asyncio.sleep(0.7)
    lost, lost_call, [lost_tensor] = peers.pop(victim), calls.pop(victim), inputs.pop(victim)
    if fault == "close":
        await lost.averager.close()
        with pytest.raises(ClosedError):
            await lost_call
    else:
        {"crash": lost.host.crash, "freeze": lost.host.freeze, "cancel": lost_call.cancel}[fault]()
    results = await asyncio.gather(*calls)
    lost_call.cancel()
    assert results[0] == results[1]
    assert list(results[0].excluded) == [lost.id]
    assert all(torch.equal(x, filled((13 - 3**victim) / 2, 200_000)[0]) for [x] in inputs)
    assert torch.equal(lost_tensor, filled(3**victim, 200_000)[0])


async def test_a_closed_averager_withdraws_its_announcement(swarm):
    staying, leaving = await swarm.of(2)
    await leaving.dht.node.close()
    assert list(await staying.dht.get_subkeys(("peergrad/averaging", "test"))) == [
        bytes(staying.id)
    ]
    assert staying.averager.peers == ()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tensors": torch.ones(3)}, "a list of tensors, not a Tensor"),
        ({"tensors": None}, "a list of tensors"),
        ({"tensors": []}, "empty"),
        ({"tensors": [torch.ones(1), [1.0]]}, "tensor 1 is a list"),
        ({"tensors": [torch.ones(1, dtype=torch.int64)]}, "tensor 0 is torch.int64"),
        ({"tensors": [torch.ones(1, dtype=torch.complex64)]}, "tensor 0 is torch.complex64"),
        ({"tensors": [torch.ones(1).to_sparse()]}, "sparse"),
        ({"tensors": [torch.ones(1, device="meta")]}, "meta device"),
        ({"tensors": [torch.ones(1).expand(3)]}, "expanded"),
        ({"weight": -1}, "weight must be"),
        ({"weight": math.nan}, "weight must be"),
        ({"weight": "1"}, "weight must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"metadata": object()}, "bad metadata"),
        ({"metadata": bytes(40_000)}, "bad metadata"),
        ({"topic": 5}, "topic must be"),
        ({"wait_for": ["12D3KooW"]}, "wait_for must be"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
async def test_a_bad_call_is_refused_before_anything_is_sent(swarm, arguments, cause):
    peer, _ = await swarm.of(2)
    sent = peer.host.bytes_sent
    with pytest.raises(UsageError, match=cause):
        await peer.averager.average(**{"tensors": filled(1)} | arguments)
    assert peer.host.bytes_sent == sent


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": ""}, "name must be"),
        ({"name": "test"}, "already serves"),
        ({"codec": "zip"}, "unknown codec"),
        ({"bandwidth": -1}, "bandwidth must be"),
        ({"bandwidth": math.inf}, "bandwidth must be"),
        ({"clip": 0.5}, "at least 1"),
        ({"min_peers": 0}, "min_peers must be"),
        ({"min_peers": 3, "group_size": 2}, "group_size must be an integer of at least 3"),
        ({"group_size": 257}, "at most 256"),
    ],
)
async def test_a_bad_averager_is_refused_and_disturbs_no_other(swarm, options, cause):
    peers = await swarm.of(2)
    with pytest.raises(UsageError, match=cause):
        await AsyncAverager(peers[0].dht, **{"name": "new"} | options).start()
    await asyncio.gather(*(peer.average(filled(1)) for peer in peers))
