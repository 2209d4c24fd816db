"""Rounds that run during the next batches."""

import asyncio
import copy
import itertools

import pytest
import torch

from peergrad.optim import DiLoCo, Synchronous
from peergrad.utils import MismatchError


@pytest.mark.seeds(2)
async def test_every_gradient_is_exactly_one_step_stale(sim, join, learner, assert_one_state):
    peers = [await join(seed, overlap=True) for seed in range(3)]
    await asyncio.gather(
        peers[0].train(10, sizes=(1, 9), seconds=0.05),
        peers[1].train(10, sizes=(16, 3, 5), seconds=0.2),
        peers[2].train(10, sizes=(7,), seconds=0.13),
    )
    assert_one_state(peers)
    history = peers[0].history
    peers[0].assert_equals(learner(0).retrace(history, peers, overlap=True), tolerance=1e-5)


@pytest.mark.seeds(2)
@pytest.mark.parametrize("is_cut_off", [False, True])
async def test_a_joiners_first_gradients_are_fresh_only_if_it_is_cut_off(
    sim, join, learner, until, is_cut_off
):
    first, second = [await join(seed, overlap=True, min_peers=2) for seed in range(2)]
    await asyncio.gather(first.train(2), second.train(2))
    await until(lambda: first.client.position.head.step == 3)
    await second.close()
    # The first applies step 3 and then waits for company, so a joiner finds no later round.
    training = first.train(6)
    await until(lambda: first.step == 3)
    joiner = await join(2, overlap=True)
    assert joiner.step == joiner.client.position.head.step == 3
    if is_cut_off:
        sim.partition([joiner.host], [host for host in sim.hosts if host is not joiner.host])
    await joiner.train(6)
    training.cancel()
    assert (joiner.id in joiner.rounds[0].weights) == is_cut_off
    reference = learner(0).retrace(
        joiner.history, [first, second, joiner], overlap=True, may_begin_fresh=is_cut_off
    )
    joiner.assert_equals(reference, tolerance=1e-5)


@pytest.mark.large_after_first
@pytest.mark.parametrize(("overlap", "busy"), [(False, (0, 0.75)), (True, (0.99, 1.001))])
async def test_peers_compute_through_slow_rounds(sim, join, overlap, busy):
    options = {"overlap": overlap, "target_batch_size": 160}
    peers = [await join(host=sim.add_host(delay=0.1), **options) for _ in range(2)]
    began_at = sim.now
    await asyncio.gather(*(peer.train(8) for peer in peers))
    batches = max(sum(map(len, peer.batches.values())) for peer in peers)
    assert busy[0] < batches * 0.1 / (sim.now - began_at) < busy[1]


async def test_buffers_agree_after_each_step(join, assert_one_state):
    peers = [await join(seed, overlap=True, norm=True) for seed in range(2)]
    await asyncio.gather(*(peer.train(4) for peer in peers))
    assert_one_state(peers)
    assert peers[0].model[0].running_mean.any()


def with_more_buffers(peer):
    """Adds a flag, a maximum and a value that each batch replaces."""
    layer = peer.model[1]
    for name, value in {"largest": 0, "latest": 0.0, "has_run": False}.items():
        layer.register_buffer(name, torch.tensor(value))

    def update(module, inputs):
        module.largest = torch.maximum(module.largest, (100 * inputs[0][0, 0]).long())
        module.latest = inputs[0][0, 0].detach().clone()
        module.has_run.fill_(True)

    layer.register_forward_pre_hook(update)
    return peer


@pytest.mark.large_after_first
@pytest.mark.parametrize("batches", [1, 5])
@pytest.mark.parametrize("local", [False, True])
def test_a_lone_peers_buffers_are_those_of_one_process(learner, wrap, batches, local):
    alone, plain = (with_more_buffers(learner(norm=True)) for _ in range(2))
    alone.model[0].requires_grad_(False)  # So that the buffers depend on the batches alone.
    strategy = DiLoCo(inner_steps=batches) if local else Synchronous(target_batch_size=4 * batches)
    opt = wrap(alone, strategy=strategy, overlap=True)
    alone.train(opt, 6)
    for inputs in list(itertools.chain(*alone.batches.values()))[: 6 * batches]:
        plain.loss(inputs)
    expected, saved = plain.shared_buffers(), opt.state_dict()["weights"]
    assert expected["0.num_batches_tracked"] == 6 * batches
    torch.testing.assert_close({name: saved[name] for name in expected}, expected)
    opt.close()
    if not local:
        torch.testing.assert_close(alone.shared_buffers(), expected)


def test_closing_leaves_a_model_that_the_script_has_loaded_alone(learner, wrap):
    alone, best = learner(norm=True), learner(1, norm=True)
    with wrap(alone, overlap=True) as opt:
        alone.train(opt, 3)
        alone.model.load_state_dict(best.model.state_dict())
    torch.testing.assert_close(alone.model.state_dict(), best.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("batches", [1, 40])
@pytest.mark.large
async def test_the_statistics_of_unlike_peers_move_as_fast_as_without_overlap(join, batches):
    async def statistics(overlap):
        # With a target of 8, a peer might take a second batch before it has heard of the other's.
        target = 8 * batches if batches > 1 else 1
        options = {"norm": True, "overlap": overlap, "target_batch_size": target}
        peers = [await join(seed, min_peers=2, **options) for seed in range(2)]
        for peer, shift in zip(peers, [2, 10], strict=True):
            peer.model[0].register_forward_pre_hook(lambda _, x, by=shift: x[0] * by / 2 + by)
        await asyncio.gather(*(peer.train(8) for peer in peers))
        assert all(peer.model[0].running_var.min() > 0 for peer in peers)
        for peer in peers:
            await peer.close()
        return [each.float().mean().item() for each in peers[0].shared_buffers().values()]

    (*overlapped, count), (*in_turn, _) = await statistics(True), await statistics(False)
    assert overlapped == pytest.approx(in_turn, rel=0.15)
    assert count == pytest.approx(8 * batches, rel=0.15)


@pytest.mark.large
async def test_buffers_that_never_forget_do_not_drift_apart(join):
    peers = [await join(seed, overlap=True, norm=True, target_batch_size=16) for seed in range(2)]
    for peer, pace in zip(peers, [1, -1], strict=True):

        def move(module, _, by=pace):
            module.running_mean += by

        peer.model[0].momentum = 0
        peer.model[0].register_forward_pre_hook(move)
    await asyncio.gather(*(peer.train(30) for peer in peers))
    assert all(peer.model[0].running_mean.abs().max() < 10 for peer in peers)


async def test_the_latest_step_is_served_with_no_further_call(join, learner):
    first = await join(0, overlap=True, target_batch_size=4)
    await first.train(3)
    joiner = await join(1, overlap=True, target_batch_size=4)
    assert (first.step, joiner.step, joiner.client.position.head.step) == (3, 3, 4)


def test_a_lone_peer_matches_plain_pytorch_with_delayed_gradients(learner, wrap):
    alone, reference = learner(), learner()
    opt = wrap(alone, overlap=True)
    alone.train(opt, 6)
    delayed = None
    for inputs in [batch for step in range(6) for batch in alone.batches[step]]:
        reference.backward(inputs)
        fresh = copy.deepcopy([each.grad for each in reference.model.parameters()])
        if delayed is not None:
            for parameter, gradient in zip(reference.model.parameters(), delayed, strict=True):
                parameter.grad = gradient
            reference.inner.step()
            reference.scheduler.step()
        delayed = fresh
    alone.assert_equals(reference)


def test_a_setting_that_is_changed_during_a_round_takes_effect_with_the_next(learner, wrap):
    alone = learner(optimizer=torch.optim.SGD)
    opt = wrap(alone, overlap=True, scheduler=None)
    alone.train(opt, 1)
    opt.param_groups[0]["lr"] = 0.0
    weights = [alone.model[0].weight.clone()]
    for step in 2, 3:
        alone.train(opt, step)
        weights.append(alone.model[0].weight.clone())
    assert [torch.equal(weights[0], weights[1]), torch.equal(*weights[1:])] == [False, True]


def test_all_peers_must_overlap_or_none(learner, wrap):
    wrap(learner())
    with pytest.raises(MismatchError, match="with overlap=True, not"):
        wrap(learner(), overlap=True)


def freeze_at_step_3(peer, until, *, is_helper=False):
    async def train():
        while peer.step < until:
            if peer.step == 3:
                peer.model[0].weight.requires_grad_(False)
            await (peer.drive(peer.driver.help()) if is_helper else peer.take_batch())

    return peer.host.spawn(train())


async def test_a_helper_freezes_in_the_same_round_as_the_trainers(join):
    options = {"overlap": True, "min_peers": 2, "target_batch_size": 16}
    trainer, helper = await join(**options), await join(is_helper=True, **options)
    async with asyncio.timeout(60):
        await asyncio.gather(
            freeze_at_step_3(trainer, 6), freeze_at_step_3(helper, 7, is_helper=True)
        )
    assert [each.trainable[0] for each in helper.applied_rounds] == [1] * 4 + [0] * 3


@pytest.mark.parametrize("back_at", [3, 4])
async def test_a_peer_that_replays_a_freeze_agrees_on_the_next_round(join, back_at):
    stays, leaves, pauses = peers = [
        await join(overlap=True, min_peers=2, target_batch_size=32) for _ in range(3)
    ]
    await asyncio.gather(*(freeze_at_step_3(peer, 1) for peer in peers))
    await asyncio.gather(*(freeze_at_step_3(peer, back_at) for peer in (stays, leaves)))
    await asyncio.sleep(20)
    await leaves.close()
    async with asyncio.timeout(60):
        await asyncio.gather(*(freeze_at_step_3(peer, 7) for peer in (stays, pauses)))
    assert [each.trainable[0] for each in pauses.applied_rounds] == [1] * 4 + [0] * 3


@pytest.mark.large_after_first
@pytest.mark.parametrize("overlap", [False, True])
async def test_errors_that_a_missed_round_may_have_counted_are_not_sent_again(join, overlap):
    options = {"overlap": overlap, "strategy": Synchronous(target_batch_size=32, codec="int4")}
    peers, had_errors = [await join(**options) for _ in range(3)], {}
    paused, contribute = peers[2], peers[2].local.contribute

    def spy():
        carried = paused.local._contributor._carry_over._errors.values()
        had_errors[paused.client.position.head.step + 1] = any(each.tensors for each in carried)
        return contribute()

    paused.local.contribute = spy
    await asyncio.gather(*(peer.train(2) for peer in peers))
    await asyncio.gather(*(peer.train(3) for peer in peers[:2]))
    await asyncio.sleep(10)
    await asyncio.gather(*(peer.train(6) for peer in peers))
    [missed] = [each.history.step for each in paused.applied_rounds if each.is_replayed]
    assert [had_errors[missed + n] for n in (-1, 1, 2)] == [True, False, True]


async def test_a_round_may_follow_every_local_step(join):
    peers = [await join(strategy=DiLoCo(inner_steps=1), overlap=True) for _ in range(2)]
    await asyncio.gather(*(peer.train(6, seconds=1) for peer in peers))
    assert [each.samples for each in peers[0].applied_rounds] == [8] * 6
