import asyncio
import itertools
import logging
import math
from functools import partial

import pytest
import torch
from torch import nn

from peergrad.optim import RunFinishedError, SwarmDataLoader, Synchronous
from peergrad.utils import NetworkError, UsageError


@pytest.mark.parametrize("stages", [(0, 1, 2), (0, 0, 1, 1, 1, 2, 2)])
async def test_every_stage_takes_the_step_of_one_process(sim, run, stages):
    peers = await run.begin(*stages)
    await run.train(steps := run.step + 4)
    assert {each.core.global_step for each in peers} == {steps}
    assert peers[0].history.samples == 8 * steps
    run.audit.check()
    assert torch.equal(peers[0].core.module.embedding.weight, peers[-1].core.module.head.weight)


@pytest.mark.large
async def test_a_faster_replica_takes_more_of_the_micro_batches(sim, run):
    run.options["strategy"] = Synchronous(target_batch_size=40)
    first, fast, slow, _ = await run.begin(0, 1, 1, 2, seconds=0.01)
    fast.seconds, slow.seconds = 0.1, 0.4
    await run.train(run.step + 8)
    route = run.audit.plans[first.history].routes[1]
    assert route.count(fast.dht.peer_id) == 16
    run.audit.check()


@pytest.mark.parametrize(("mark", "attempts"), [(-1, 1), (-2, 2)])
async def test_a_micro_batch_with_nan_counts_in_no_stage(sim, run, mark, attempts, caplog):
    peers = await run.begin(0, 0, 1, 1, 2)
    before, passes = peers[0].history, peers[-1].passes
    run.marks[next(run._numbers) + 3] = mark
    await run.train(run.step + 1)
    assert peers[0].history.samples == before.samples + 6
    assert (peers[-1].passes - passes > 4) == (attempts > 1)
    assert "count in no stage" in caplog.text
    await run.train(run.step + 1)
    run.audit.check()


async def test_a_run_in_which_nothing_is_finite_raises(sim, run):
    run.marks = dict.fromkeys(range(1000), -1)
    first, *others = [await run.add(stage) for stage in range(3)]
    for each in others:
        each.train(1)
    with pytest.raises(UsageError, match="no micro-batch has given a finite gradient"):
        await first.train(1)
    assert first.core.global_step == 0


async def test_a_list_of_batches_ends_in_a_short_step_and_begins_again(sim, run):
    peers = [await run.add(stage) for stage in range(3)]
    peers[0].batches = [run.make_batch(number, mark=0.5) for number in range(6)]
    await run.train(4)
    assert [len(each) for each in run.audit.counted_in(peers[0].history)] == [0, 4, 2, 4, 2]
    run.audit.check()


async def test_an_iterator_that_has_run_out_raises(sim, run):
    first, *others = [await run.add(stage) for stage in range(3)]
    first.batches = iter([run.make_batch(number) for number in range(4)])
    for each in others:
        each.train(2)
    with pytest.raises(UsageError, match="batches has run out"):
        await first.train(2)
    assert first.core.global_step == 1


@pytest.mark.large
async def test_a_joiner_catches_up_while_the_run_goes_on(sim, run):
    await run.begin(0, 1, 2)
    for each in run.peers:
        each.train(60)
    await asyncio.sleep(1)
    joiner = await run.add(1, waits=False)
    joiner.host.bandwidth = 20_000
    joiner.train(60)
    await run.finish_training()
    assert joiner.passes > 0
    assert joiner.history == run.peers[0].history
    run.audit.check()


@pytest.mark.large
async def test_a_joiner_whose_link_is_too_slow_is_told_what_it_must_carry(sim, run):
    run.options |= {"stages": [partial(nn.Linear, 128, 128)] * 2, "tied": []}
    run.options |= {"loss": nn.functional.mse_loss, "strategy": Synchronous(target_batch_size=1)}
    run.new_batches = lambda: itertools.repeat((torch.ones(1, 128), torch.ones(1, 128)))
    for each in await run.begin(0, 1, seconds=1.0):
        each.train(10_000)
    joiner = await run.add(1, waits=False)
    joiner.host.bandwidth = 5_000
    with pytest.raises(NetworkError, match=r"cannot catch up with stage 1.* 0\.1 MB"):
        await joiner.arrival
    assert run.step > 20


async def test_a_peer_that_has_paused_replays_what_it_missed(sim, run, monkeypatch):
    *others, paused = await run.begin(0, 2, 1, 1)
    await asyncio.gather(*(each.train(run.step + 3) for each in others))
    monkeypatch.setattr(paused.core._holder, "load", None)
    passes = paused.passes
    await run.train(run.step + 2)
    assert paused.passes > passes
    run.audit.check()


async def test_a_replica_whose_weights_differ_loads_those_of_the_others(sim, run, caplog):
    run.options["tied"] = []
    peers = [await run.add(stage) for stage in (0, 1, 1, 1, 2)]
    await run.train(1)
    with torch.no_grad():
        peers[1].core.module.layers[1].bias += 1
    await run.train(4)
    assert "differ from those of its other replicas" in caplog.text
    assert all(map(torch.equal, *(each.core.module.parameters() for each in peers[1:3])))


async def test_the_run_ends_together_at_total_steps(sim, run):
    peers = await run.begin(0, 1, 1, 2, total_steps=5)
    await run.train(100)
    assert [(each.core.finished, each.core.global_step) for each in peers] == [(True, 5)] * 4
    for each in peers:
        await each.close()
    with pytest.raises(RunFinishedError, match="finished at step 5"):
        await run.add(0, total_steps=5)


async def test_one_peer_can_end_the_run_for_all(sim, run):
    first, *others = await run.begin(0, 1, 2)
    step, tasks = run.step, [each.train(100) for each in others]
    await asyncio.gather(first.call("finish"), *tasks)
    assert {(each.core.finished, each.core.global_step) for each in run.peers} == {(True, step)}


async def test_evaluation_gives_every_peer_the_loss_of_the_whole_model(sim, run):
    peers = await run.begin(0, 0, 1, 1, 2)
    history, sets = peers[0].history, [[run.make_batch(n) for n in range(size)] for size in (9, 2)]
    model = nn.Sequential(*(each() for each in run.options["stages"])).eval()
    model.load_state_dict(await peers[2].call("gather_state_dict", sequential=True))
    for batches in sets:
        outputs = [(model[2](**model[1](**model[0](*x))), y) for x, y in batches]
        losses = [run.options["loss"](*each) for each in outputs]
        expected = sum(loss * n for loss, n in losses) / sum(n for _, n in losses)
        results = await asyncio.gather(*(each.call("evaluate", batches) for each in peers))
        assert results == [pytest.approx(expected.item(), rel=1e-12)] * len(peers)
    assert {each.history for each in peers} == {history}
    assert all(each.core.module.training for each in peers)
    await run.train(run.step + 1)
    run.audit.check()


async def test_an_evaluation_that_the_first_stage_does_not_ask_for_ends(sim, run, caplog):
    *others, last = await run.begin(0, 1, 2)
    for each in others:
        each.train(run.step + 1)
    assert math.isnan(await last.call("evaluate", None))
    assert "was not evaluated" in caplog.text


async def test_a_plateau_scheduler_takes_the_agreed_metric(sim, run):
    scheduler = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=0, factor=0.5)
    peers = await run.begin(0, 1, 2, scheduler=scheduler)
    for value in 1.0, 2.0:
        peers[1].core.submit_metric(value)
        await run.train(run.step + 1)
    optimizers = [each.core._holder.stage.part._replica.optimizer for each in peers]
    assert [each.param_groups[0]["lr"] for each in optimizers] == [0.15] * 3


async def test_the_weights_can_be_gathered_after_the_others_have_begun_to_close(sim, run):
    run.delay = 0.025
    first, *others = await run.begin(0, 1, 1, 2, total_steps=4)
    await run.train(4)
    closing = [asyncio.ensure_future(each.close(timeout=60)) for each in others]
    await asyncio.sleep(30)
    state = await first.call("gather_state_dict")
    assert state["head.weight"] is state["embedding.weight"]
    assert torch.equal(state["layers.1.bias"], others[0].core.module.layers[1].bias)
    began = sim.now
    await asyncio.gather(first.close(timeout=60), *closing)
    assert sim.now - began < 5


async def test_the_first_stage_can_evaluate_alone_while_the_others_close(sim, run):
    first, *others = await run.begin(0, 1, 1, 2, total_steps=4)
    await run.train(4)
    closing = [asyncio.ensure_future(each.close(timeout=60)) for each in others]
    await asyncio.sleep(5)
    for number in range(2):
        assert await asyncio.wait_for(first.call("evaluate", [run.make_batch(number)]), 10) > 0
    await asyncio.wait_for(asyncio.gather(first.close(timeout=60), *closing), 5)


async def test_closing_does_not_wait_for_a_gathering_that_cannot_end(sim, run):
    first, middle, last = await run.begin(0, 1, 2)
    middle.host.crash()
    first.call("gather_state_dict")
    await asyncio.wait_for(last.close(timeout=5), 10)


async def test_stages_with_the_same_names_cannot_be_gathered_without_a_prefix(sim, run):
    first, middle, last = run.options["stages"]
    peers = await run.begin(0, 1, 2, 3, stages=[first, middle, middle, last])
    with pytest.raises(UsageError, match=r"stages 1 and 2 each have their own 'layers.1.weight'"):
        await peers[0].call("gather_state_dict")


class Rows:
    def __len__(self):
        return 45

    def __getitem__(self, index):
        return index


@pytest.mark.seeds(2)
@pytest.mark.large
async def test_the_swarms_loader_counts_each_sample_once_an_epoch_through_kills(sim, run):
    def collate(indices):
        (tokens, _), targets = run.make_batch(indices[0], rows=len(indices))
        return (tokens, tuple(indices)), targets

    async def add(stage):
        peer = await run.add(stage)
        peer.batches = SwarmDataLoader(
            Rows(), peer.core, batch_size=2, epochs=3, collate_fn=collate
        )
        return peer

    peers = [await add(stage) for stage in (0, 0, 0, 1, 1, 2)]
    for each in peers:
        each.train(1000)
    for victim in peers[0], peers[3]:
        await run.until(lambda: len({each.history for each in run.alive}) == 1 and run.step > 2)
        await asyncio.sleep(sim.random.uniform(0.5, 1.5))
        victim.host.crash()
    (await add(0)).train(1000)
    await run.finish_training()
    counted = run.audit.counted_in(peers[-1].history)
    samples = [index for each in counted for batch in each.values() for index in batch.inputs[1]]
    assert sorted(samples) == sorted([*range(45)] * 3)
    assert all(each.core.finished for each in run.alive)
    run.audit.check()


async def test_a_pipelines_loader_cannot_be_read_by_hand(sim, run):
    loader = SwarmDataLoader(Rows(), (await run.add(0)).core, batch_size=2)
    with pytest.raises(UsageError, match="itself to step"):
        next(iter(loader))


@pytest.mark.parametrize("codec", ["int8", "topk"])
@pytest.mark.large
async def test_replicas_hold_the_same_bytes_under_lossy_codecs(sim, run, codec, caplog):
    def wide(*layers):
        return lambda: nn.Sequential(*(each() for each in layers))

    linear = partial(nn.Linear, 64, 64)
    run.options |= {
        "stages": [wide(linear, partial(nn.BatchNorm1d, 64)), wide(nn.Tanh, linear)],
        "loss": nn.functional.mse_loss,
        "strategy": Synchronous(target_batch_size=64, codec=codec),
        "codec": "int8",
        "tied": [],
    }
    run.new_batches = lambda: ((x, x.flip(1)) for x in iter(lambda: torch.randn(16, 64), None))
    peers = await run.begin(0, 0, 1, 1)
    first = peers[0].core._holder.latest.loss
    await run.train(30)
    for one, other in peers[:2], peers[2:]:
        ours, theirs = one.core.module.state_dict(), other.core.module.state_dict()
        assert all(map(torch.equal, ours.values(), theirs.values()))
    assert peers[0].core.module[1].num_batches_tracked >= 60
    assert peers[0].core._holder.latest.loss < 0.9 * first
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]
