"""`on_step` runs once for each global step, and what it does is part of that step."""

import asyncio
import copy
import gc
import weakref

import pytest
import torch

from peergrad.optim import DiLoCo, Helper, Optimizer, Synchronous
from peergrad.utils import MismatchError, UsageError


def edit(peer):
    """It clamps a trained weight, and moves a frozen teacher and a buffer after it."""
    model = peer.model
    model[1].weight.clamp_(-0.1, 0.1)
    model.ballast.lerp_(model[1].weight.mean(), 0.1)
    model.steps += 1
    peer.steps.append(peer.step)


def prepare(peer):
    peer.steps = []
    peer.model.register_buffer("steps", torch.zeros((), dtype=torch.int64))


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.large)])
@pytest.mark.large
async def test_its_edits_are_the_same_on_peers_that_train_replay_join_and_help(
    join, caplog, assert_one_shared_state, strategy, overlap
):
    options = {"strategy": strategy, "overlap": overlap, "norm": True, "ballast": 2**14}
    options |= {"on_step": edit, "prepare": prepare}
    first, paused = [await join(0, **options) for _ in range(2)]
    helper = await join(1, is_helper=True, **options)
    helping = helper.help(10)
    await first.train(4)
    late = await join(2, **options)
    await asyncio.gather(*(peer.train(10) for peer in (first, paused, late)), helping)
    assert_one_shared_state([first, paused, late, helper])
    assert paused.replays
    assert first.steps == paused.steps == list(range(1, 11))
    assert "outside step()" not in caplog.text
    assert not any(each.patches for each in first.applied_rounds)
    weights = late.peer.state_dict()["weights"]
    assert (weights["1.weight"].abs().max(), weights["steps"]) == (pytest.approx(0.1), 10)


@pytest.mark.parametrize("strategy", [None, DiLoCo(inner_steps=2)])
async def test_with_offloading_its_edits_reach_the_master_weights(join, strategy):
    def shrink(peer):
        peer.model[0].weight.mul_(0.5)

    alone = await join(0, dtype=torch.bfloat16, offload=True, on_step=shrink, strategy=strategy)
    await alone.train(6)
    assert alone.model[0].weight.abs().max() < 0.04
    await alone.take_batch()
    assert alone.model[0].weight.abs().max() < 0.05


async def test_under_local_steps_it_sees_the_agreed_weights_and_ours_keep_their_lead(join):
    def look_and_shift(peer):
        seen.append(peer.model[2].bias.item())
        peer.model[2].bias.add_(100)

    seen, strategy = [], DiLoCo(inner_steps=4, mixing=0.5, outer_lr=0.1)
    alone = await join(0, strategy=strategy, on_step=look_and_shift)
    await alone.train(1)
    agreed = alone.peer.state_dict()["weights"]["2.bias"].item()
    assert agreed == pytest.approx(seen[0] + 100)
    assert 1e-4 < abs(alone.model[2].bias.item() - agreed) < 0.1


@pytest.mark.parametrize("loads", [False, True])
async def test_what_it_freezes_stays_frozen_though_an_overlapped_round_is_from_before(join, loads):
    def freeze(peer):
        if peer.step == 2:
            peer.model[0].requires_grad_(False)

    options = {"on_step": freeze, "overlap": True}
    first = await join(0, **options)
    late = None if loads else await join(0, **options)
    await first.train(2)
    await asyncio.sleep(60)  # The round of step 3 commits, with the flags of step 1.
    late = late or await join(0, **options)
    await late.take_batch()
    assert (late.step, late.model[0].weight.requires_grad) == (2, False)


async def test_one_value_that_it_changes_in_a_large_frozen_weight_is_part_of_the_step(join):
    def note(peer):
        peer.model.ballast.data[-1] = peer.step

    first = await join(0, ballast=2**20, on_step=note)
    await first.train(2)
    assert (await join(1, ballast=2**20, on_step=note)).model.ballast[-1] == 2


async def test_a_peer_that_lacks_one_which_edits_is_told_but_one_that_logs_may_differ(join):
    def shrink_later(peer):
        if peer.step > 3:
            peer.model[0].weight.mul_(0.9)

    training = (await join(0, on_step=shrink_later)).train(10)
    helper = await join(1, is_helper=True)
    with pytest.raises(MismatchError, match="change the weights in `on_step`, and this one has"):
        await helper.help(10)
    assert helper.step == 4
    await helper.close()
    await training


async def test_under_local_steps_its_nan_never_reaches_an_anchor(join):
    strategy = DiLoCo(inner_steps=2)
    alone = await join(0, strategy=strategy, on_step=lambda p: p.model[0].bias.fill_(torch.nan))
    with pytest.raises(UsageError, match=r"on_step has put NaNs or infinities in 0\.bias"):
        await alone.train(1)
    assert alone.peer.state_dict()["weights"]["0.bias"].isfinite().all()


async def test_after_its_error_the_peer_can_save_and_gives_way_to_the_others(
    join, assert_one_state
):
    def fail_once(peer):
        if peer is peers[0] and peer.step == 2:
            raise ZeroDivisionError
        peer.model[0].weight.mul_(0.9)

    peers = [await join(0, on_step=fail_once) for _ in range(2)]
    outcomes = await asyncio.gather(*(peer.train(2) for peer in peers), return_exceptions=True)
    assert isinstance(outcomes[0], ZeroDivisionError)
    histories = [peer.peer.state_dict()["history"] for peer in peers]
    assert histories[0]["digest"] != histories[1]["digest"]
    await asyncio.gather(*(peer.train(4) for peer in peers))
    assert_one_state(peers)
    assert [peer.loads for peer in peers] == [1, 0]


def test_it_may_use_the_optimizer_but_not_step_it(learner, wrap):
    def on_step(opt):
        alone.model[0].weight.zero_()
        opt.publish(loss=1)
        with opt.agreed_weights():
            saved.append(copy.deepcopy(opt.state_dict()))
        with pytest.raises(UsageError, match=r"cannot be called in agreed_weights\(\) or on_step"):
            opt.step(batch_size=1)

    alone, saved = learner(), []
    alone.train(opt := wrap(alone, on_step=on_step), 2)
    assert [each["history"]["step"] for each in saved] == [1, 2]
    assert saved[-1]["state_digest"] == opt.state_dict()["state_digest"]
    assert not saved[-1]["weights"]["0.weight"].any()


def test_it_does_not_keep_a_dropped_peer_in_the_run(learner, wrap):
    options = {"run_id": "run", "strategy": Synchronous(target_batch_size=4), "on_step": print}
    gc.disable()
    try:
        reference = weakref.ref(Optimizer(learner().inner, wrap.connect(), **options))
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("on_step", ["clamp", lambda: None, asyncio.sleep])
def test_it_must_be_a_plain_function_of_one_argument(learner, wrap, on_step):
    for options in {}, {"wrapper": Helper}:
        with pytest.raises(UsageError, match="on_step must"):
            wrap(learner(), on_step=on_step, **options)
