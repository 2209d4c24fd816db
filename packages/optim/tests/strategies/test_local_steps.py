"""What `LocalSGD` and `DiLoCo` have in common: when rounds come, schedules, and bad steps."""

import asyncio
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from peergrad.optim import DiLoCo, LocalSGD
from peergrad.optim._recovery._downloads import Downloads
from peergrad.utils import UsageError


@pytest.mark.large
async def test_a_round_comes_at_the_mean_of_the_steps_so_fast_peers_take_more(sim, join):
    peers = [await join(strategy=DiLoCo(inner_steps=50)) for _ in range(3)]
    paces, sizes, began_at = [0.05, 0.1, 0.4], [1, 16, 4], sim.now
    await asyncio.gather(*map(lambda p, t, n: p.train(6, (n,), seconds=t), peers, paces, sizes))
    for step, result in enumerate(peers[0].rounds):
        steps = [len(peer.batches[step]) for peer in peers]
        assert sum(steps) == pytest.approx(150, rel=0.05)
        assert steps[0] > 6 * steps[2]
        assert result.weights == {p.id: n * s for p, n, s in zip(peers, steps, sizes, strict=True)}
    for peer, pace in zip(peers, paces, strict=True):
        assert sum(map(len, peer.batches.values())) * pace > 0.9 * (sim.now - began_at)
    assert [peer.scheduler.last_epoch for peer in peers] == [300] * 3
    status = peers[0].driver.status()
    assert status.target_samples == pytest.approx(50 * sum(sizes), rel=0.05)


@pytest.mark.large_after_first
@pytest.mark.parametrize(("overlap", "busy"), [(False, (0, 0.7)), (True, (0.98, 1.001))])
async def test_peers_compute_through_slow_rounds(sim, join, overlap, busy):
    options = {"overlap": overlap, "strategy": DiLoCo(inner_steps=20), "width": 4000}
    peers = [await join(host=sim.add_host(bandwidth=150_000), **options) for _ in range(2)]
    began_at = sim.now
    await asyncio.gather(*(peer.train(5) for peer in peers))
    batches = max(sum(map(len, peer.batches.values())) for peer in peers)
    assert busy[0] < batches * 0.1 / (sim.now - began_at) < busy[1]


async def test_fragments_share_the_traffic_evenly(join, learner):
    peer = await join(strategy=DiLoCo(inner_steps=2, fragments=2), width=1, norm=True)
    await peer.train(4)
    assert [sum(t.numel() for t in each.means) for each in peer.applied_rounds] == [16, 11] * 2


def sequence(inner):
    parts = [lr_scheduler.LinearLR(inner, total_iters=7), lr_scheduler.ExponentialLR(inner, 0.9)]
    return lr_scheduler.SequentialLR(inner, parts, [7])


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    "make",
    [
        sequence,
        partial(lr_scheduler.MultiStepLR, milestones=[3, 12]),
        partial(lr_scheduler.CosineAnnealingLR, T_max=20),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20),
    ],
)
@pytest.mark.filterwarnings("ignore:The epoch parameter")  # torch 2.6 sets it off by itself.
def test_a_lone_peer_of_local_sgd_is_plain_pytorch_with_any_scheduler(learner, wrap, make):
    alone, reference = learner(), learner()
    for each in alone, reference:
        each.inner = torch.optim.AdamW(each.model.parameters(), lr=0.01)
        each.scheduler = make(each.inner)
    alone.train(wrap(alone, strategy=LocalSGD(inner_steps=5)), 4)
    reference.batches.update(enumerate([b] for step in range(4) for b in alone.batches[step]))
    alone.assert_equals(reference.replay([reference], 20), tolerance=1e-6)


@pytest.mark.parametrize("strategy", [DiLoCo(inner_steps=3), LocalSGD(inner_steps=3)], ids=repr)
@pytest.mark.large
def test_a_run_that_is_resumed_at_a_round_goes_on_as_if_unbroken(learner, wrap, strategy):
    unbroken, resumed = learner(0, dtype=torch.bfloat16), learner(1, dtype=torch.bfloat16)
    first, second = wrap(unbroken, strategy=strategy), wrap(resumed, strategy=strategy, run_id="2")
    unbroken.train(first, 2)
    second.load_state_dict(first.state_dict())
    resumed.generator.set_state(unbroken.generator.get_state())
    unbroken.train(first, 5)
    resumed.train(second, 5)
    resumed.assert_equals(unbroken)
    assert second.state_dict()["state_digest"] == first.state_dict()["state_digest"]


def test_loading_its_own_state_gives_the_model_the_agreed_weights(learner, wrap):
    alone = learner()
    opt = wrap(alone, strategy=DiLoCo(inner_steps=4, fragments=2), overlap=True)
    alone.train(opt, 3)
    agreed = opt.state_dict()["weights"]
    assert not torch.equal(alone.model[0].bias, agreed["0.bias"])
    opt.load_state_dict(opt.state_dict())
    torch.testing.assert_close(alone.model.state_dict(), agreed, rtol=0, atol=0)


async def test_a_bf16_model_that_does_not_move_leaves_its_anchors_alone(join):
    peer = await join(
        strategy=DiLoCo(inner_steps=2, outer_lr=0.7, outer_momentum=0), dtype=torch.bfloat16
    )
    await peer.train(1)
    before = peer.local.checkpoint()["masters"]
    assert not torch.equal(before[0], before[0].bfloat16().float())
    peer.inner.param_groups[0]["lr"], peer.scheduler.base_lrs = 0, [0]
    await peer.train(2)
    torch.testing.assert_close(peer.local.checkpoint()["masters"], before, rtol=0, atol=0)


@pytest.mark.parametrize("overlap", [False, True])
async def test_most_peers_settings_win(join, caplog, assert_one_shared_state, overlap):
    peers = [await join(strategy=DiLoCo(inner_steps=4), overlap=overlap) for _ in range(3)]
    for peer, decay in zip(peers, [0.5, 0.5, 0.25], strict=True):
        peer.inner.param_groups[0]["weight_decay"] = decay
    await asyncio.gather(*(peer.train(2) for peer in peers))
    assert_one_shared_state(peers)
    assert [peer.inner.param_groups[0]["weight_decay"] for peer in peers] == [0.5] * 3
    assert caplog.text.count("weight_decay is 0.5, not 0.25") == 1


async def test_a_setting_that_is_changed_during_a_round_is_kept(join):
    peer = await join(strategy=DiLoCo(inner_steps=2), overlap=True)
    for _ in range(2):
        await peer.take_batch()
    peer.inner.param_groups[0]["weight_decay"] = 0.5
    await peer.train(1)
    assert peer.inner.param_groups[0]["weight_decay"] == 0.5
    assert peer.local.checkpoint()["optimizer"]["param_groups"][0]["weight_decay"] == 0.01


def test_a_batch_whose_gradients_are_not_finite_is_left_out(learner, wrap, caplog):
    alone = learner()
    opt = wrap(alone, strategy=DiLoCo(inner_steps=2))
    alone.backward(torch.full((4, 8), torch.nan))
    opt.step(batch_size=4)
    alone.assert_equals(learner())
    assert opt.status().samples == 0
    assert "a batch is left out, since the gradients are not finite" in caplog.text


async def test_a_peer_whose_weights_blow_up_is_left_out_and_recovers(
    join, caplog, assert_one_state
):
    sgd = torch.optim.SGD
    sound, broken = peers = [
        await join(strategy=DiLoCo(inner_steps=4), optimizer=sgd) for _ in "ab"
    ]
    await broken.take_batch()
    broken.model[0].weight.data[0, 0] = torch.inf
    await asyncio.gather(*(peer.train(2) for peer in peers))
    assert [result.weights.keys() for result in sound.rounds] == [{sound.id}, {sound.id, broken.id}]
    assert "step 1 is taken without our samples" in caplog.text
    assert_one_state(peers)


def test_a_statistic_that_the_optimizer_lacks_is_named_at_the_first_step(learner, wrap):
    alone = learner()
    opt = wrap(alone, strategy=LocalSGD(inner_steps=100, statistics=["momentum"]))
    alone.compute_batch(4, 0)
    with pytest.raises(UsageError, match=r"no statistic 'momentum'.* 'exp_avg', 'exp_avg_sq'"):
        opt.step(batch_size=4)


def test_more_fragments_than_tensors_are_refused(learner, wrap):
    with pytest.raises(UsageError, match="fragments is 5, but the model trains only 4 tensors"):
        wrap(learner(), strategy=DiLoCo(inner_steps=5, fragments=5))


@pytest.mark.large
def test_a_joiner_keeps_the_state_that_its_optimizer_was_built_with(learner, wrap):
    first, late = (learner(seed, optimizer=torch.optim.Adagrad) for seed in range(2))
    with wrap(first, strategy=DiLoCo(inner_steps=2)) as founder:
        first.train(founder, 2)
        opt = wrap(late, strategy=DiLoCo(inner_steps=2))
    late.train(opt, 3)
    assert late.inner.state[late.model[0].bias]["step"] == len(late.batches[2])


def test_an_overlapped_run_may_go_to_the_very_end_of_one_cycle(learner, wrap):
    alone = learner()
    alone.scheduler = lr_scheduler.OneCycleLR(alone.inner, max_lr=0.1, total_steps=10)
    alone.train(wrap(alone, strategy=DiLoCo(inner_steps=5), overlap=True), 3)
    assert alone.scheduler.last_epoch == 10


async def test_two_peers_own_moments_do_not_pass_for_one_shared_state(join):
    peers = [await join(seed, strategy=DiLoCo(inner_steps=2)) for seed in range(2)]
    await asyncio.gather(*(peer.train(1) for peer in peers))
    saved = [peer.local.checkpoint() for peer in peers]
    assert {peers[0].local.read_checkpoint(each).history for each in saved} == {peers[0].history}
    for peer in peers:
        await peer.close()
    synchronous = await join()
    assert len({synchronous.local.read_checkpoint(each).history for each in saved}) == 2


async def cut_off(sim, join, count, **options):
    """The last peer is cut off after a round in common."""
    options |= {"strategy": DiLoCo(inner_steps=100)}
    peers = [await join(seed, **options) for seed in range(count)]
    await asyncio.gather(*(peer.train(1) for peer in peers))
    sim.partition([peers[-1].host], [host for host in sim.hosts if host is not peers[-1].host])
    return peers


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.large
async def test_a_round_alone_loses_to_more_work_that_no_round_has_counted_yet(
    sim, join, until, assert_one_shared_state, overlap
):
    *majority, loner = peers = await cut_off(sim, join, 4, overlap=overlap)
    training = [*(peer.train(3, seconds=2) for peer in majority), loner.train(3, seconds=1)]
    await until(lambda: loner.step == 2, every=1)
    lone_round, taken = loner.history, [len(peer.batches[1]) for peer in majority]
    assert [peer.step for peer in majority] == [1] * 3
    sim.heal()
    await until(lambda: loner.id in majority[0].driver.status().peers, every=1)
    await asyncio.sleep(15)
    assert [peer.history for peer in peers] == [majority[0].applied_rounds[0].history] * 4
    await asyncio.gather(*training)
    assert_one_shared_state(peers)
    assert [(peer.loads, peer.replays) for peer in majority] == [(0, 0)] * 3
    assert lone_round not in [each.history for each in majority[0].applied_rounds]
    weights = majority[0].rounds[1].weights
    assert all(weights[peer.id] > 4 * count for peer, count in zip(majority, taken, strict=True))


@pytest.mark.large
async def test_a_round_alone_wins_if_it_is_more_work(sim, join, until, assert_one_shared_state):
    *majority, loner = peers = await cut_off(sim, join, 3)
    training = [*(peer.train(3, seconds=5) for peer in majority), loner.train(3, seconds=1)]
    await until(lambda: loner.step == 2, every=1)
    sim.heal()
    await asyncio.gather(*training)
    assert_one_shared_state(peers)
    assert [peer.rounds[1].weights.keys() for peer in peers] == [{loner.id}] * 3


@pytest.mark.large
@pytest.mark.usefixtures("no_detours")
async def test_several_peers_give_up_a_round_for_more_work(sim, join, until):
    peers = [await join(seed, strategy=DiLoCo(inner_steps=100)) for seed in range(4)]
    small, large = peers[:2], peers[2:]
    sim.partition([peer.host for peer in small], [peer.host for peer in large])
    training = [peer.train(2, sizes=(1,), seconds=0.5) for peer in small]
    training += [peer.train(2, sizes=(50,), seconds=2) for peer in large]
    await until(lambda: small[0].step == 1, every=1)
    sim.heal()
    await asyncio.gather(*training)
    assert [peer.loads for peer in peers] == [1, 1, 0, 0]
    assert len(large[0].rounds[0].weights) == 4


@pytest.mark.large_after_first
@pytest.mark.parametrize("overlap", [False, True])
async def test_a_side_with_more_work_wins_while_it_waits_for_min_peers(sim, join, overlap):
    options = {"strategy": DiLoCo(inner_steps=10), "min_peers": 2, "overlap": overlap}
    large, stays, leaves = [await join(seed, **options) for seed in range(3)]
    sim.partition([large.host], [host for host in sim.hosts if host is not large.host])
    training = [large.train(3, sizes=(64,), seconds=1), stays.train(3, seconds=1)]
    await leaves.train(1, seconds=1)
    await leaves.close()
    await asyncio.sleep(30)
    sim.heal()
    async with asyncio.timeout(300):
        await asyncio.gather(*training)
    assert (large.loads + large.replays, stays.loads, stays.history) == (0, 1, large.history)


@pytest.mark.large
async def test_the_loser_downloads_once_though_that_outlasts_many_batches(
    sim, join, until, monkeypatch
):
    async def slowly(*arguments, download=Downloads.snapshot, **options):
        snapshots.append(await download(*arguments, **options))
        await asyncio.sleep(9)
        return snapshots[-1]

    *majority, loner = await cut_off(sim, join, 4)
    snapshots = []
    monkeypatch.setattr(Downloads, "snapshot", slowly)
    training = [peer.train(2, seconds=2) for peer in majority]
    await loner.train(2, seconds=1)
    sim.heal()
    await until(loner.is_behind, every=1)
    await loner.take_batch()
    await asyncio.gather(*training, loner.train(2, seconds=1))
    assert (len(snapshots), loner.loads, len(majority[0].rounds[1].weights)) == (1, 1, 4)


async def test_a_peer_that_pauses_with_more_work_does_not_stop_the_run(join):
    paused, slow = [await join(seed, strategy=DiLoCo(inner_steps=10)) for seed in range(2)]
    for _ in range(5):
        await paused.take_batch(size=500)
    await slow.train(1)
    await asyncio.sleep(1)
    await paused.take_batch(size=500)
    await asyncio.sleep(1)
    async with asyncio.timeout(300):
        await slow.train(5)
    assert (slow.loads, paused.step) == (1, 0)


@pytest.mark.parametrize("lead", [0, 0.5, 30])
@pytest.mark.large
async def test_two_sides_that_are_level_settle_on_one_history(
    sim, join, lead, assert_one_shared_state
):
    peers = await cut_off(sim, join, 2)
    training = [peers[0].train(4, seconds=1)]
    await asyncio.sleep(lead)
    training.append(peers[1].train(4, seconds=1))
    await asyncio.sleep(105)
    sim.heal()
    await asyncio.gather(*training)
    assert_one_shared_state(peers)
    assert len(peers[0].rounds[-1].weights) == 2
