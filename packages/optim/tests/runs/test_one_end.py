"""A run ends at one step with one state, for every peer that is alive or comes later."""

import asyncio
import copy
import logging
import threading

import pytest
import torch

from peergrad.optim import (
    Adaptive,
    DiLoCo,
    Helper,
    LocalSGD,
    RunFinishedError,
    Synchronous,
    load_checkpoint,
    save_checkpoint,
)
from peergrad.utils import MismatchError, UsageError

EVERY_FEW = Synchronous(target_batch_size=16)


@pytest.fixture
def assert_one_end(assert_one_shared_state):
    def assert_one_end(peers):
        assert_one_shared_state(peers)
        for peer in peers:
            assert peer.peer.finished
            assert peer.peer.status().finished
            agreed = peers[0].peer.state_dict()["weights"]
            torch.testing.assert_close(dict(peer.model.state_dict()), agreed, rtol=0, atol=0)

    return assert_one_end


async def train_and_close(peer, **options):
    await peer.train(**options)
    digest = peer.shared_digest
    await peer.close()
    return digest


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.large
async def test_peers_of_unequal_speed_end_at_total_steps(
    join, strategy, overlap, assert_one_end, caplog
):
    options = {"strategy": strategy, "overlap": overlap, "total_steps": 12, "norm": True}
    peers = [await join(seed, **options) for seed in range(3)]
    await asyncio.gather(*(p.train(seconds=0.1 * (1 + i)) for i, p in enumerate(peers)))
    assert_one_end(peers)
    assert {peer.scheduler.last_epoch for peer in peers} == {12}
    assert (peers[0].history.empty_rounds, caplog.records) == (0, [])
    before = peers[0].state()[:2], peers[0].history
    peers[0].model.eval()
    await peers[0].take_batch(size=64)
    torch.testing.assert_close(peers[0].state()[:2], before[0], rtol=0, atol=0)
    assert peers[0].history is before[1]


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_schedule_that_follows_the_progress_ends_when_that_gets_there(
    join, overlap, assert_one_end
):
    target = Adaptive(reference=8, largest=64, follow_progress=True)
    options = {"strategy": Synchronous(target_batch_size=target), "overlap": overlap}
    peers = [await join(seed, total_steps=10, **options) for seed in range(2)]
    counts = []
    peers[0].on_update = lambda peer: counts.append((peer.step, peer.scheduler.last_epoch))
    await asyncio.gather(*(peer.train() for peer in peers))
    assert_one_end(peers)
    assert peers[0].step == next(step for step, count in counts if count >= 10)


@pytest.mark.large_after_first
@pytest.mark.parametrize("overlap", [False, True])
async def test_any_peer_ends_the_run_for_all(join, strategy, overlap, assert_one_end):
    peers = [await join(seed, strategy=strategy, overlap=overlap) for seed in range(3)]
    others = asyncio.gather(*(peer.train() for peer in peers[1:]))
    await peers[0].train(3)
    await peers[0].take_batch()
    await peers[0].peer.finish()
    await others
    assert_one_end(peers)


async def test_the_end_takes_no_further_step_with_gradients(join):
    first, second = [await join(seed, strategy=EVERY_FEW) for seed in range(2)]
    training = second.train()
    await first.train(3)
    weights = first.state()[0]
    await first.take_batch()
    await first.peer.finish()
    await training
    assert second.step == 3
    torch.testing.assert_close(second.state()[0], weights, rtol=0, atol=0)


async def test_with_local_steps_the_end_takes_in_all_work(join):
    peers = [await join(seed, strategy=LocalSGD(inner_steps=100)) for seed in range(2)]
    for peer in peers * 3:
        await peer.take_batch()
    ending = peers[0].host.spawn(peers[0].peer.finish())
    await peers[1].take_batch()
    await ending
    assert peers[1].peer.finished
    assert peers[1].rounds[-1].weights == {peers[0].id: 12, peers[1].id: 16}


@pytest.mark.parametrize("batches", [3, 4], ids=["in mid-round", "just after a round"])
async def test_the_end_takes_in_the_work_on_all_fragments(join, batches, tmp_path):
    strategy = DiLoCo(inner_steps=12, fragments=3, outer_momentum=0)
    alone = await join(0, strategy=strategy, checkpoint_dir=tmp_path)
    for _ in range(batches):
        await alone.take_batch()
    own = alone.state()[0]
    await alone.peer.finish()
    torch.testing.assert_close(alone.state()[0], own)
    assert (alone.peer.finished, alone.history.samples) == (True, 4 * batches)
    assert load_checkpoint(tmp_path)["stage"] == 1


async def test_a_peer_with_no_new_batch_loses_no_work_on_the_fragment_that_is_due(join):
    strategy = DiLoCo(inner_steps=4, fragments=2, outer_momentum=0)
    peers = [await join(seed, strategy=strategy) for seed in range(2)]
    await asyncio.gather(*(peer.train(1) for peer in peers))
    before = peers[0].history.samples
    await asyncio.gather(peers[0].peer.finish(), peers[1].train())
    assert peers[0].rounds[1].weights[peers[0].id] == peers[0].rounds[0].weights[peers[0].id]
    assert peers[0].history.samples == before + 4


@pytest.mark.large_after_first
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("missed", [2, 30])
async def test_those_who_finish_wait_for_a_peer_that_is_evaluating(join, overlap, missed, caplog):
    options = {"strategy": EVERY_FEW, "overlap": overlap, "total_steps": 3 + missed}
    *others, late = [await join(seed, min_peers=2, **options) for seed in range(3)]
    ending = asyncio.gather(*map(train_and_close, others))
    await late.train(3)
    await asyncio.sleep(50)
    assert not ending.done()
    assert f"close() waits up to 60 s for {late.id}, which lacks step {3 + missed}" in caplog.text
    await late.train()
    assert {late.shared_digest} == set(await asyncio.wait_for(ending, 2))


async def test_an_unfinished_peer_waits_too_but_not_if_another_holder_stays(join, caplog):
    first, second, late = [await join(seed, strategy=EVERY_FEW) for seed in range(3)]
    await asyncio.gather(first.train(3), second.train(3))
    await asyncio.wait_for(first.close(), 0.5)
    clock = asyncio.get_running_loop().time
    began = clock()
    await second.close()
    assert 60 <= clock() - began < 62
    assert f"this peer leaves, though {late.id} still lacks step 3" in caplog.text


async def test_a_peer_that_is_downloading_gets_the_final_state(sim, join):
    first = await join(0, strategy=EVERY_FEW, total_steps=4, ballast=200_000)
    await first.train(3)
    host = sim.add_host(bandwidth=50_000)
    joining = asyncio.ensure_future(join(1, strategy=EVERY_FEW, ballast=200_000, host=host))
    await asyncio.sleep(3)
    digest = await train_and_close(first)
    late = await joining
    assert (late.peer.finished, late.shared_digest) == (True, digest)


@pytest.mark.large
async def test_a_latecomer_gets_the_final_state_or_is_told(join, assert_one_end):
    first = await join(0, total_steps=2)
    await first.train()
    assert_one_end([first, second := await join(1, total_steps=2), third := await join(2)])
    for peer in first, second, third:
        await peer.close()
    await asyncio.sleep(3600)
    for options in {"total_steps": 2}, {}, {"begins_run": False}:
        with pytest.raises(RunFinishedError, match="has finished at step 2"):
            await join(3, **options)
    with pytest.raises(RunFinishedError):
        await (await join(3, is_helper=True)).help(1)


@pytest.mark.parametrize("was_cut_off", [False, True])
async def test_a_peer_that_has_missed_the_end_and_its_holders_is_told(sim, join, was_cut_off):
    first, late = [await join(seed, strategy=EVERY_FEW, total_steps=5) for seed in range(2)]
    await asyncio.gather(first.train(2), late.train(2))
    if was_cut_off:
        sim.partition([late.host], [each for each in sim.hosts if each is not late.host])
    await train_and_close(first)
    sim.heal()
    await asyncio.sleep(90 * was_cut_off)
    with pytest.raises(RunFinishedError):
        await late.train()
    assert late.step == 2


@pytest.mark.large_after_first
@pytest.mark.parametrize("strategy", [EVERY_FEW, DiLoCo(inner_steps=4)], ids=["sync", "diloco"])
async def test_after_a_partition_a_finished_history_beats_a_longer_one(
    sim, join, strategy, assert_one_end
):
    alone, *others = peers = [await join(seed, strategy=strategy) for seed in range(3)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    sim.partition([alone.host], [each for each in sim.hosts if each is not alone.host])
    await asyncio.gather(alone.peer.finish(), *(peer.train(9) for peer in others))
    sim.heal()
    await asyncio.wait_for(asyncio.gather(*(peer.train(seconds=2) for peer in others)), 200)
    assert_one_end(peers)
    assert alone.step == 2


@pytest.mark.large
async def test_a_finished_run_is_taken_further_from_its_checkpoint(join, strategy, assert_one_end):
    first = await join(0, strategy=strategy, total_steps=4)
    await first.train()
    checkpoint = copy.deepcopy(first.peer.state_dict())
    same = await join(1, strategy=strategy, total_steps=4)
    further = await join(2, strategy=strategy, total_steps=12)
    await same.peer.load_state_dict(checkpoint)
    await further.peer.load_state_dict(checkpoint)
    assert (same.peer.finished, further.peer.finished) == (True, False)
    await further.take_batch()
    joiner = await join(3, strategy=strategy, total_steps=12)
    await asyncio.gather(further.train(), joiner.train())
    assert_one_end([further, joiner])
    assert joiner.scheduler.last_epoch == 12
    await first.take_batch()
    assert first.history == same.history


async def test_a_higher_total_steps_does_not_begin_a_finished_run_again(join):
    first = await join(0, total_steps=2)
    await train_and_close(first)
    further = await join(1, total_steps=4)
    with pytest.raises(RunFinishedError):
        await further.take_batch()
    await further.peer.load_state_dict(first.peer.state_dict())
    await further.train()
    assert (further.step, further.history.lineage) == (4, first.history.lineage)


async def test_an_earlier_checkpoint_does_not_undo_the_end(join, tmp_path):
    first = await join(0, total_steps=4)
    await first.train(2)
    save_checkpoint(first.peer.state_dict(), tmp_path / "step-2")
    await first.train()
    await first.peer.load_state_dict(load_checkpoint(tmp_path))
    with pytest.raises(RunFinishedError):
        await first.train()
    await first.close()
    with pytest.raises(RunFinishedError):
        await join(2, total_steps=4, checkpoint_dir=tmp_path)


async def test_a_peer_that_is_interrupted_in_its_last_step_still_records_the_end(join):
    def interrupt(peer):
        if peer.peer.finished:
            raise InterruptedError

    first = await join(0, total_steps=2)
    first.on_update = interrupt
    with pytest.raises(InterruptedError):
        await first.train()
    await first.close(timeout=0)
    with pytest.raises(RunFinishedError):
        await join(1, total_steps=2)


async def test_peers_must_not_differ_in_total_steps_but_may_leave_it_out(join, assert_one_end):
    first = await join(0, total_steps=6)
    await first.train(3)
    with pytest.raises(MismatchError, match="total_steps=2, and the run has total_steps=6"):
        await join(1, total_steps=2)
    peers = [first, await join(2)]
    await asyncio.gather(*(peer.train() for peer in peers))
    assert_one_end(peers)


@pytest.mark.large_after_first
@pytest.mark.seeds(4)
@pytest.mark.parametrize("mistaken", [3, 99])
async def test_a_checkpoint_with_a_mistaken_total_steps_leaves_the_run_alone(
    sim, join, tmp_path, mistaken
):
    first = await join(0, total_steps=9)
    second = await join(1, total_steps=9, checkpoint_dir=tmp_path)
    await asyncio.gather(first.train(4), second.train(4))
    await second.close()
    with pytest.raises(MismatchError, match=f"total_steps={mistaken}"):
        await join(2, total_steps=mistaken, checkpoint_dir=tmp_path)
    await first.train()
    assert first.step == 9


@pytest.mark.large_after_first
@pytest.mark.parametrize("resumes", [None, "from its folder", "by hand"])
async def test_a_run_that_begins_again_from_step_0_says_so(join, tmp_path, caplog, resumes):
    first = await join(0, checkpoint_dir=tmp_path)
    await first.train(3)
    await asyncio.sleep(60)  # It renews the run's listing.
    await first.close()
    second = await join(1, checkpoint_dir=tmp_path if resumes == "from its folder" else None)
    if resumes == "by hand":
        await second.peer.load_state_dict(load_checkpoint(tmp_path))
    await second.train(5)
    text = "has begun again from step 0, since no peer in reach holds its step 3"
    assert caplog.text.count(text) == (resumes is None)


def test_finish_may_be_called_in_on_step_and_in_agreed_weights(learner, wrap):
    alone = learner()
    opt = wrap(alone, on_step=lambda opt: opt.global_step == 3 and opt.finish())
    alone.train(opt, 3)
    assert opt.finished
    opt = wrap(alone := learner(), run_id="other")
    alone.train(opt, 1)
    with opt.agreed_weights():
        opt.finish()
        assert not opt.finished
    assert (opt.finished, opt.global_step) == (True, 1)
    opt.finish()


def test_a_helpers_loop_ends_with_the_run(learner, wrap):
    def serve():
        while helper.step():
            pass

    opt = wrap(alone := learner(), total_steps=3, min_peers=2)
    helper = wrap(learner(), wrapper=Helper)
    (thread := threading.Thread(target=serve)).start()
    alone.train(opt, 3)
    thread.join()
    assert (helper.finished, helper.global_step, helper.step(timeout=0.01)) == (True, 3, False)


def test_a_helper_can_end_a_run_whose_trainers_have_gone(learner, wrap):
    helper = wrap(learner(), wrapper=Helper)
    with wrap(learner(1)):
        assert helper.step()
    assert not helper.step(timeout=0.01)
    helper.finish()
    assert helper.step()
    assert helper.finished


def test_a_loop_that_ignores_the_end_is_warned(learner, wrap, caplog):
    opt = wrap(alone := learner(), total_steps=1)
    alone.train(opt, 1)
    for _ in range(10):
        assert not caplog.records
        opt.step(batch_size=1)
    assert "the last 10 calls of step() have changed nothing" in caplog.text


@pytest.mark.parametrize("ending", [ZeroDivisionError, SystemExit, KeyboardInterrupt])
def test_close_waits_after_a_request_to_stop_but_not_after_an_error(learner, wrap, caplog, ending):
    def end():
        try:
            raise ending
        finally:
            first.close(timeout=0.01)

    caplog.set_level(logging.WARNING)
    first = wrap(alone := learner())
    alone.train(first, 1)
    wrap(learner(), wrapper=Helper)  # It never asks for the state.
    while len(first.status().peers) < 2:
        pass
    with pytest.raises(ending):
        end()
    assert ("still lacks step 1" in caplog.text) == (ending is not ZeroDivisionError)


@pytest.mark.parametrize("total_steps", [0, 2.5, "10", True])
def test_a_bad_total_steps_is_named(learner, wrap, total_steps):
    with pytest.raises(UsageError, match="total_steps"):
        wrap(learner(), total_steps=total_steps)
