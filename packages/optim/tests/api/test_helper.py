"""Peers that do not train."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from peergrad.optim import Helper
from peergrad.utils import ClosedError, MismatchError, UsageError


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.large
async def test_a_run_outlives_all_of_its_trainers(join, learner, assert_one_state, overlap):
    helper = await join(7, is_helper=True, norm=True, overlap=overlap)
    helping = helper.help(10)
    early = [await join(seed, norm=True, overlap=overlap) for seed in range(2)]
    await asyncio.gather(*(peer.train(4) for peer in early))
    await asyncio.sleep(1)
    for peer in early:
        peer.host.crash()
    await asyncio.sleep(200)
    late = await join(2, norm=True, overlap=overlap)
    assert late.step == helper.step == 4 + overlap
    await asyncio.gather(helping, late.train(10))
    assert_one_state([helper, late])
    if not overlap:  # With it, the first gradients after the gap are not stale.
        reference = learner(0, norm=True).retrace(late.history, [*early, late])
        late.assert_equals(reference, tolerance=1e-5, buffers=False)


async def test_a_helper_reduces_a_share_and_adds_no_samples_and_no_wait(sim, join, caplog):
    trainers = [await join(0, width=4000) for _ in range(2)]
    helper = await join(1, width=4000, is_helper=True)
    helping = helper.help(5)
    await asyncio.sleep(2)
    began_at = sim.now
    await asyncio.gather(helping, *(peer.train(5) for peer in trainers))
    assert sim.now - began_at < 5 * 1.0
    for result in helper.rounds:
        assert result.weights.keys() == {peer.id for peer in trainers}
        assert result.bytes_sent == pytest.approx(2 * 160_000 / 3, rel=0.1)
    assert caplog.records == []


async def test_rounds_with_a_helper_leave_unused_parameters_alone_and_can_be_replayed(join):
    active, paused, helper = [await join(is_helper=index == 2) for index in range(3)]
    bias, before = active.model[0].bias, active.model[0].bias.clone()
    bias.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    await asyncio.gather(active.train(3), helper.help(3))
    await paused.train(1)
    assert (paused.loads, paused.replays) == (0, 3)
    assert torch.equal(paused.model[0].bias, before)


async def test_helpers_alone_take_no_step(join):
    trainer = await join(min_peers=4)
    helpers = [await join(is_helper=True) for _ in range(2)]
    tasks = [trainer.train(1), *(helper.help(1) for helper in helpers)]
    await asyncio.sleep(10)
    trainer.host.crash()
    await asyncio.sleep(60)
    assert [(each.step, each.history) for each in helpers] == [(0, trainer.history)] * 2
    assert not any(task.done() for task in tasks)
    for task in tasks:
        task.cancel()


def test_a_helper_waits_for_a_trainer_and_then_follows_it(learner, wrap):
    kept, trained = learner(1), learner(0)
    helper = wrap(kept, wrapper=Helper)
    assert helper.step(timeout=0.01) is False
    with pytest.raises(UsageError, match="yet to get the state"):
        helper.state_dict()
    opt = wrap(trained, min_peers=2)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(trained.train, opt, 3)
        while helper.global_step < 3:
            assert helper.step()
        training.result()
    kept.assert_equals(learner(0).replay([trained], 3))
    assert helper.state_dict()["history"] == opt.state_dict()["history"]
    assert helper.status().last_round == opt.last_round
    helper.close()
    with pytest.raises(ClosedError):
        helper.step()


def test_a_helper_restarts_a_run_from_a_checkpoint(learner, wrap):
    first, late = learner(0), learner(2)
    with wrap(first, run_id="old") as opt:
        first.train(opt, 2)
    helper = wrap(learner(1), wrapper=Helper)
    helper.step(timeout=0.01)
    helper.load_state_dict(opt.state_dict())
    assert wrap(late).global_step == 2
    late.assert_equals(first)


def test_a_helper_with_another_model_is_told(learner, wrap):
    wrap(learner())
    with pytest.raises(MismatchError, match=r"0\.weight is float32 \[3, 8\]"):
        wrap(learner(width=3), wrapper=Helper).step()


async def test_it_does_not_spin_while_a_trainer_waits_for_more_peers(join, monkeypatch):
    trainer = await join(min_peers=3, target_batch_size=4)
    helper, rounds = await join(is_helper=True, target_batch_size=4), []
    average = helper.client._averager.average

    def count(*args, **options):
        rounds.append(None)
        assert len(rounds) < 100
        return average(*args, **options)

    monkeypatch.setattr(helper.client._averager, "average", count)
    tasks = [helper.help(1), trainer.train(1)]
    await asyncio.sleep(5)
    await asyncio.gather(*tasks, (await join(target_batch_size=4)).train(1))
    assert helper.history == trainer.history


@pytest.mark.parametrize("name", ["Helper", "Optimizer"])
async def test_a_call_that_closing_cuts_short_names_what_the_user_holds(join, name):
    peer = await join(is_helper=name == "Helper", min_peers=2)
    waiting = peer.help(1) if name == "Helper" else peer.train(1)
    await asyncio.sleep(10)
    await peer.close()
    with pytest.raises(ClosedError, match=f"the {name} was closed during the call"):
        await waiting
