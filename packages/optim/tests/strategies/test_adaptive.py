"""A batch size and a learning rate that the swarm chooses."""

import asyncio
import copy
import math
import statistics

import pytest
import torch

from peergrad.optim import Adaptive, PowerSGD, Synchronous
from peergrad.optim._local._local_state import Batch
from peergrad.optim._strategies._adaptive import BatchSizeController
from peergrad.utils import MismatchError, UsageError

NOISE_SCALE = 64


def adaptive(codec="none", **options):
    target = Adaptive(**{"reference": 16, "largest": 1024} | options)
    return Synchronous(target_batch_size=target, codec=codec)


def give_known_noise(peer, spread=1.0):
    """Half of the first layer's gradient is noise, with this spread, and half is the true one."""
    weight = peer.model[0].weight

    def compute_batch(size, step):
        noise = torch.randn(512, generator=peer.generator) * spread / math.sqrt(8 * size)
        weight.grad = torch.cat([noise, torch.full([512], 512**-0.5)]).view_as(weight)
        peer.batches[step].append(torch.empty(size))

    peer.compute_batch = compute_batch
    return peer


@pytest.fixture
def noisy(join):
    async def noisy(*args, optimizer=torch.optim.SGD, spread=1.0, **options):
        options = {"strategy": adaptive(), "width": 128} | options
        return give_known_noise(await join(*args, optimizer=optimizer, **options), spread)

    return noisy


async def train(peers, until, **options):
    await asyncio.gather(*(peer.train(until, **options) for peer in peers))


@pytest.mark.parametrize(
    "strategy",
    [
        adaptive(),
        pytest.param(adaptive("int4"), marks=pytest.mark.large),
        pytest.param(
            PowerSGD(target_batch_size=Adaptive(reference=16, largest=1024), rank=1),
            marks=pytest.mark.large,
        ),
    ],
    ids=["lossless", "int4", "powersgd"],
)
@pytest.mark.large
async def test_unequal_peers_find_a_known_noise_scale_and_agree(noisy, strategy, assert_one_state):
    peers = [await noisy(seed, strategy=strategy) for seed in range(3)]
    sizes = [(1, 3), (8,), (2, 14)]
    await asyncio.gather(*map(lambda peer, each: peer.train(20, each, 0.04), peers, sizes))
    assert_one_state(peers)
    [(noise_scale, efficiency, target)] = {
        (each.noise_scale, each.efficiency, each.target_samples)
        for each in (peer.driver.status() for peer in peers)
    }
    assert noise_scale == pytest.approx(NOISE_SCALE, rel=0.12)
    assert target > 16
    assert efficiency == pytest.approx((noise_scale + 16) / (noise_scale + target))


@pytest.mark.parametrize(
    ("count", "size"), [(1, 4), (1, 16), (2, 16)], ids=["alone", "alone in one batch", "one each"]
)
@pytest.mark.large
async def test_the_noise_is_found_however_few_the_batches(noisy, count, size):
    peers = [await noisy(seed) for seed in range(count)]
    await train(peers, 60, sizes=(size,), seconds=1)
    assert peers[0].driver.status().noise_scale == pytest.approx(NOISE_SCALE, rel=0.2)


async def test_adam_is_measured_by_the_noise_in_its_steps_and_not_in_the_gradient(noisy):
    """Adam makes the two halves of a batch's gradient equal, so the noise scale is that batch."""
    peer = await noisy(optimizer=torch.optim.Adam, spread=0.2)
    await peer.train(60)
    assert peer.driver.status().noise_scale == pytest.approx(16, rel=0.2)  # And not 2.56.


async def test_adams_estimate_has_no_trace_of_the_gradients_size(noisy):
    estimates = []
    for factor in 1, 1024:
        peer = await noisy(optimizer=torch.optim.Adam, spread=0.2)
        for _ in range(48):
            peer.compute_batch(4, 0)
            await peer.drive(peer.driver.step(Batch(4, 1 / factor)))
        estimates.append(peer.driver.status().noise_scale)
        await peer.close()
    assert estimates[0] == pytest.approx(estimates[1], rel=0.01)


async def test_the_scale_of_the_loss_does_not_matter(noisy):
    estimates = []
    for scales in [1.0, 1.0], [2.0**10, 2.0**-3]:
        peer = await noisy()
        for scale in scales * 8:
            peer.compute_batch(4, 0)
            peer.model[0].weight.grad *= scale
            await peer.drive(peer.driver.step(Batch(4, scale)))
        estimates.append(peer.driver.status().noise_scale)
        await peer.close()
    assert estimates[0] == estimates[1] > 0


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    ("rule", "optimizer", "factor"),
    [
        (None, torch.optim.SGD, lambda gain, scale: gain),
        (None, torch.optim.AdamW, lambda gain, scale: math.sqrt(gain)),
        ("linear", torch.optim.AdamW, lambda gain, scale: scale),
    ],
    ids=["adascale", "adamscale", "linear"],
)
async def test_each_step_is_plain_pytorch_with_the_scaled_rate(
    sim, join, learner, rule, optimizer, factor
):
    options = {"strategy": adaptive(rule=rule), "optimizer": optimizer, "min_peers": 2}
    peers = [await join(host=sim.add_host(delay=0.05), **options) for _ in range(2)]
    progress = [0]
    peers[0].on_update = lambda peer: progress.append(peer.driver.status().progress)
    await train(peers, 12, seconds=0.02)
    reference = learner(optimizer=optimizer)
    for step in range(12):
        reference.backward(batch := torch.cat([b for each in peers for b in each.batches[step]]))
        [group] = reference.inner.param_groups
        scheduled, gain = group["lr"], progress[step + 1] - progress[step]
        group["lr"] *= factor(gain, len(batch) / 16)
        reference.inner.step()
        group["lr"] = scheduled
        reference.scheduler.step()
    assert gain > 1.2
    peers[0].assert_equals(reference, tolerance=1e-5)


async def test_a_schedule_can_follow_progress(sim, noisy, assert_one_state):
    options = {"strategy": adaptive(follow_progress=True)}
    peers = [await noisy(seed, host=sim.add_host(delay=0.05), **options) for seed in range(2)]
    await train(peers, 15, seconds=0.02)
    assert_one_state(peers)
    assert peers[0].scheduler.last_epoch == int(peers[0].driver.status().progress) > 25


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.large
async def test_the_target_is_the_best_for_the_swarms_speed(sim, noisy, overlap):
    peers = [await noisy(n, host=sim.add_host(delay=0.05), overlap=overlap) for n in range(2)]
    await train(peers, 20, seconds=0.02)
    forgone = 400 * statistics.median(sum(each.seconds.values()) for each in peers[0].rounds)
    best = forgone if overlap else math.sqrt(NOISE_SCALE * forgone)
    assert peers[0].driver.status().target_samples == pytest.approx(best, rel=0.25)


async def test_with_overlap_long_batches_do_not_pass_for_long_rounds(noisy):
    peers = [await noisy(seed, overlap=True) for seed in range(2)]
    await train(peers, 15, sizes=(64,), seconds=1)
    assert peers[0].driver.status().target_samples == 16


@pytest.mark.large
async def test_the_target_follows_a_swarm_that_doubles_and_halves_with_no_jump_in_the_loss(
    sim, join, assert_one_state
):
    def start(seed):
        return join(seed, strategy=adaptive(), host=sim.add_host(delay=0.05))

    peers, losses, targets = [await start(seed) for seed in range(2)], [], []
    held_out = torch.randn(1024, 8, generator=torch.Generator().manual_seed(99))

    def record(peer):
        losses.append(peer.loss(held_out).item())
        status = peer.driver.status()
        # The noise changes too as the model learns, and the best batch goes with its root.
        targets.append(status.target_samples / math.sqrt(status.noise_scale or 1))

    peers[0].on_update = record
    await train(peers, 20, sizes=(8,), seconds=0.05)
    peers += [await start(seed) for seed in (2, 3)]
    await train(peers, 35, sizes=(8,), seconds=0.05)
    assert_one_state(peers)
    for peer in peers[2:]:
        peer.host.crash()
    await train(peers[:2], 50, sizes=(8,), seconds=0.05)
    assert_one_state(peers[:2])
    assert targets[34] > 1.25 * max(targets[19], targets[49])
    assert all(losses[step] < 1.03 * losses[step - 1] for step in range(19, 50))
    assert losses[49] < losses[19]


async def test_a_joiner_and_a_checkpoint_carry_the_estimates(sim, noisy):
    def figures(peer):
        status = peer.driver.status()
        return status.noise_scale, status.target_samples, status.progress

    peers = [await noisy(seed, host=sim.add_host(delay=0.05)) for seed in range(2)]
    assert figures(peers[0]) == (None, 16, 0)
    await train(peers, 10, seconds=0.02)
    expected, checkpoint = figures(peers[0]), copy.deepcopy(peers[0].local.checkpoint())
    peers.append(await noisy(2))
    assert figures(peers[2]) == expected
    assert expected[1] > 32
    for peer in peers:
        await peer.close()
    restored = await noisy(3)
    await restored.drive(restored.driver.load(restored.local.read_checkpoint(checkpoint)))
    assert figures(restored) == expected
    checkpoint["strategy"]["goodput"]["context"]["weight"] = "heavy"
    with pytest.raises(MismatchError, match="the strategy's state"):
        restored.local.read_checkpoint(checkpoint)


HUGE = {"batch_size": 8, "pieces": 2, "weighted_square_norms": 1e308, "mean_square_norm": 1e308}


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    "report",
    [
        pytest.param(None, marks=pytest.mark.large),
        [7, "a", [1]],
        [HUGE | {"pieces": -1}, math.nan, [-1.0, 1.0, True]],
        pytest.param([HUGE, 1e308, None], marks=pytest.mark.large),
    ],
    ids=["none", "wrong types", "out of range", "huge"],
)
async def test_a_peer_with_broken_reports_spoils_nothing(
    noisy, monkeypatch, assert_one_state, report
):
    peers, sound = [await noisy(seed) for seed in range(3)], BatchSizeController.report
    broken = peers[0].local._strategy._algorithm
    monkeypatch.setattr(
        BatchSizeController, "report", lambda s, t: report if s is broken else sound(s, t)
    )
    await train(peers, 12, sizes=(2,))
    assert_one_state(peers)
    assert peers[0].model[0].weight.isfinite().all()
    assert (peers[0].driver.status().noise_scale or 64) == pytest.approx(64, rel=0.3)


@pytest.mark.parametrize(
    "options",
    [
        {"reference": 0},
        {"largest": 8},
        {"rule": "adam"},
        {"warmup_steps": 1},
        {"follow_progress": 1},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        adaptive(**options)
