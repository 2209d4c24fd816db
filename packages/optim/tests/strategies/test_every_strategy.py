"""What must hold whatever the strategy. The tests of chaos, scaling and ranks cover all too."""

import asyncio
import copy
import dataclasses
import io

import pytest
import torch

from peergrad.averaging import ByName, ByRole
from peergrad.optim import DiLoCo, LocalSGD, PowerSGD, Synchronous
from peergrad.utils import MismatchError, UsageError

# The tests of the step cover overlap quickly, though with fewer strategies.
both_ways = pytest.mark.parametrize(
    "overlap", [False, pytest.param(True, marks=pytest.mark.large)], ids=["in turn", "overlapped"]
)


async def train(peers, until):
    await asyncio.gather(*(peer.train(until) for peer in peers))


def through_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@both_ways
@pytest.mark.large
async def test_a_late_joiner_contributes_after_one_slow_download(
    sim, join, strategy, overlap, assert_one_shared_state
):
    options = {"strategy": strategy, "overlap": overlap, "norm": True, "ballast": 2**17}
    early = [await join(seed, **options) for seed in range(2)]
    training = asyncio.create_task(train(early, 16))
    await asyncio.sleep(1)
    late = await join(2, host=sim.add_host(bandwidth=3e5), **options)
    assert len(late.updates) > 2, "it had no rounds to replay"
    await asyncio.gather(training, late.train(16))
    assert_one_shared_state([*early, late])
    assert [peer.loads for peer in [*early, late]] == [0, 0, 0]
    assert late.id in early[0].rounds[-1].weights


@pytest.mark.large_after_first
@both_ways
async def test_a_paused_peer_replays_what_it_missed(
    join, strategy, overlap, assert_one_shared_state
):
    peers = [await join(seed, strategy=strategy, overlap=overlap) for seed in range(3)]
    await train(peers, 2)
    await train(peers[:2], 7)
    await train(peers, 11)
    assert_one_shared_state(peers)
    assert (peers[2].loads, peers[2].replays > 2) == (0, True)
    assert len(peers[0].rounds[-1].weights) == 3


@pytest.mark.large_after_first
async def test_a_helper_carries_the_run_over_to_new_trainers(
    join, strategy, assert_one_shared_state
):
    helper = await join(7, strategy=strategy, is_helper=True)
    helping, first = helper.help(6), await join(0, strategy=strategy)
    await first.train(3)
    await asyncio.sleep(1)
    assert_one_shared_state([helper, first])
    first.host.crash()
    late = await join(1, strategy=strategy)
    assert late.step == 3
    await asyncio.gather(helping, late.train(6))
    assert_one_shared_state([helper, late])


@pytest.mark.large_after_first
@both_ways
async def test_a_checkpoint_from_the_middle_of_a_step_restarts_a_swarm(
    join, strategy, overlap, assert_one_shared_state
):
    options = {"strategy": strategy, "overlap": overlap, "norm": True}
    first = await join(0, **options)
    await first.train(5)
    digest = first.shared_digest
    await first.take_batch()
    checkpoint = through_a_file(first.local.checkpoint())
    first.host.crash()
    *_, restored = peers = [await join(seed, **options) for seed in (1, 2)]
    await restored.drive(restored.driver.load(restored.local.read_checkpoint(checkpoint)))
    assert (restored.history, restored.shared_digest) == (first.history, digest)
    torch.testing.assert_close(restored.state()[1], first.state()[1], rtol=0, atol=0)
    await train(peers, 9)
    assert_one_shared_state(peers)
    assert len(restored.rounds[-1].weights) == 2


@pytest.mark.large_after_first
async def test_a_checkpoint_opens_with_another_strategy(join, strategy):
    for earlier in DiLoCo(inner_steps=2), PowerSGD(target_batch_size=8, rank=2):
        first = await join(0, strategy=earlier)
        await first.train(2)
        checkpoint = through_a_file(first.local.checkpoint())
        await first.close()
        later = await join(1, strategy=strategy)
        await later.drive(later.driver.load(later.local.read_checkpoint(checkpoint)))
        later.assert_equals(first)
        await later.train(4)
        await later.close()


@pytest.mark.large_after_first
@pytest.mark.parametrize("offload", [pytest.param(False, marks=pytest.mark.large), True])
async def test_bf16_models_learn_and_agree(join, strategy, offload, assert_one_shared_state):
    options = {"strategy": strategy, "dtype": torch.bfloat16, "offload": offload}
    first, inputs = await join(0, **options), torch.randn(2000, 8)
    loss_before = first.loss(inputs)
    await first.train(3)
    peers = [first, await join(1, **options)]
    await train(peers, 10)
    assert_one_shared_state(peers)
    assert first.loss(inputs) < loss_before


@pytest.mark.large_after_first
async def test_parameters_can_be_frozen_and_thawed_and_cost_nothing_meanwhile(
    join, strategy, assert_one_shared_state
):
    def freeze(peers, is_frozen):
        for peer in peers:
            peer.model[0].weight.requires_grad_(not is_frozen)

    options = {"strategy": strategy, "width": 256, "dtype": torch.bfloat16}
    peers = [await join(seed, **options) for seed in range(2)]
    await train(peers, 2)
    freeze(peers, True)
    frozen = peers[0].local.checkpoint()["weights"]["0.weight"].clone()
    await train(peers, 4)
    peers.append(await join(2, **options))
    assert_one_shared_state(peers)
    assert all(torch.equal(peer.model[0].weight, frozen) for peer in peers)
    sizes = [each.nbytes for each in peers[0].applied_rounds]
    assert sum(sizes[2:]) < 0.7 * sum(sizes[:2])
    freeze(peers, False)
    await train(peers, 6)
    assert_one_shared_state(peers)
    assert not torch.equal(peers[0].local.checkpoint()["weights"]["0.weight"], frozen)


@pytest.mark.large_after_first
async def test_a_death_in_mid_round_costs_the_others_nothing_but_time(sim, join, strategy, until):
    """Not even error feedback shows the aborted attempt, so the survivor ends as if alone."""

    async def survive(*, with_victim):
        survivor = await join(0, strategy=strategy, host=sim.add_host(delay=0.05))
        await survivor.train(2)
        if with_victim:
            victim = await join(1, strategy=strategy, is_helper=True)
            helping = victim.help(5)
            await until(lambda: victim.step == 2)
        training = survivor.train(5)
        if with_victim:
            await until(lambda: victim.step == 3 and victim.client._averager.in_round)
            victim.host.crash()
            helping.cancel()
        await training
        await survivor.close()
        return survivor

    alone, survivor = await survive(with_victim=False), await survive(with_victim=True)
    assert any(result.attempts > 1 for result in survivor.rounds)
    survivor.assert_equals(alone)


async def test_a_peer_with_other_settings_is_told(join, strategy):
    await join(strategy=strategy)
    name = dataclasses.fields(strategy)[0].name
    with pytest.raises(MismatchError, match=f"the strategy is .*{name}=16"):
        await join(strategy=dataclasses.replace(strategy, **{name: 16}))


async def test_tensors_take_codecs_by_their_names_and_roles(join):
    by_name = ByName({"0.weight*": "int8"})
    for codec, statistics_are_lossy in (ByRole({"parameter": by_name}), False), (by_name, True):
        strategy = LocalSGD(inner_steps=1, statistics=["exp_avg"], codec=codec)
        peer = await join(strategy=strategy)
        await peer.train(1)
        await peer.close()
        lossy = [each.dtype == torch.uint8 for each in peer.applied_rounds[0].means]
        assert lossy == [True, False, False, False, statistics_are_lossy, False, False, False]


@pytest.mark.large
def test_a_wrapped_model_takes_the_same_codecs(learner, wrap):
    strategy = Synchronous(target_batch_size=4, codec=ByName({"0.weight": "int4"}))
    plain, wrapped = learner(), learner()
    model = torch.nn.DataParallel(torch.nn.ModuleDict({"_orig_mod": wrapped.model}))
    plain.train(wrap(plain, strategy=strategy), 2)
    wrapped.train(wrap(wrapped, strategy=strategy, model=model, run_id="other"), 2)
    wrapped.assert_equals(plain)


def test_equal_settings_are_equal_however_they_are_written():
    one = LocalSGD(inner_steps=2, statistics=["b", "a"], codec="int8")
    other = copy.deepcopy(dataclasses.replace(one, statistics=("a", "b", "a")))
    assert (one, repr(one)) == (other, repr(other))


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        (Synchronous, {"target_batch_size": 1, "codec": "zip"}, "unknown codec 'zip'"),
        (Synchronous, {"target_batch_size": 1, "error_feedback": 1}, "error_feedback must be"),
        (PowerSGD, {"target_batch_size": 1, "rank": 0}, "rank must be"),
        (LocalSGD, {"inner_steps": 0}, "inner_steps must be"),
        (LocalSGD, {"inner_steps": 1, "statistics": "exp_avg"}, "statistics must be a list"),
        (DiLoCo, {"inner_steps": 1, "outer_lr": 0}, "outer_lr must be"),
        (DiLoCo, {"inner_steps": 1, "outer_momentum": 1}, "outer_momentum must be under 1"),
        (DiLoCo, {"inner_steps": 1, "mixing": -0.5}, "mixing must be"),
        (DiLoCo, {"inner_steps": 1, "sparse_error_decay": 2}, "at most 1"),
        (DiLoCo, {"inner_steps": 5, "fragments": 2}, "multiple of fragments"),
    ],
)
def test_bad_settings_are_named(kind, settings, cause):
    with pytest.raises(UsageError, match=cause):
        kind(**settings)
