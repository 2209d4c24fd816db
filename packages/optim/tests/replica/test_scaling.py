"""Loss scaling and gradient clipping, against plain PyTorch."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from peergrad.averaging import ExactNorm
from peergrad.optim import DiLoCo, Synchronous
from peergrad.optim._local._local_state import Batch
from peergrad.optim._replica._norms import clipping_factor
from peergrad.utils import MismatchError, UsageError


def train_scaled(learner, opt, scaler, until, *, unscale=False):
    """Every third batch overflows. Only the others are kept in `learner.batches`."""
    for index in range(10_000):
        if (step := opt.global_step) >= until:
            return
        inputs = torch.randn(4, 8, generator=learner.generator)
        overflows = scaler.is_enabled() and index % 3 == 0
        learner.batches[step] += [] if overflows else [inputs]
        opt.zero_grad()
        scaler.scale(learner.loss(inputs) * (torch.inf if overflows else 1)).backward()
        if unscale:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update(max(scaler.get_scale() / 2, 4.0) if overflows else None)


@pytest.mark.large
def test_peers_with_different_scales_or_none_match_plain_pytorch(learner, wrap):
    # Not Adam, whose steps hardly depend on the gradients' scale.
    *learners, reference = [learner(seed, optimizer=torch.optim.SGD) for seed in (0, 1, 2, 0)]
    opts = [wrap(each, target=48, min_peers=3, batch_size=4) for each in learners]
    scalers = [
        torch.amp.GradScaler("cpu", init_scale=2.0**16, growth_interval=1),
        torch.amp.GradScaler("cpu", init_scale=1000.0),
        torch.amp.GradScaler("cpu", enabled=False),
    ]
    with ThreadPoolExecutor(3) as pool:
        runs = [
            pool.submit(train_scaled, *peer, until=8, unscale=index == 1)
            for index, peer in enumerate(zip(learners, opts, scalers, strict=True))
        ]
        for run in runs:
            run.result()
    for each in learners:
        each.assert_equals(learners[0])
    learners[0].assert_equals(reference.replay(learners, 8), tolerance=1e-6)


@pytest.mark.large_after_first
@pytest.mark.parametrize("max_grad_norm", [pytest.param(None, marks=pytest.mark.large), 0.5])
def test_scaling_and_overflows_leave_no_trace_with_any_strategy(
    learner, wrap, strategy, max_grad_norm
):
    scaled, plain = (learner(optimizer=partial(torch.optim.Adam, eps=0.1)) for _ in range(2))
    options = {"strategy": strategy, "batch_size": 4, "max_grad_norm": max_grad_norm}
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    train_scaled(scaled, wrap(scaled, run_id="scaled", **options), scaler, until=4)
    opt = wrap(plain, **options)
    for inputs in itertools.chain(*scaled.batches.values()):
        plain.backward(inputs)
        opt.step()
    assert opt.global_step == 4
    scaled.assert_equals(plain, tolerance=1e-7)


def test_a_step_that_raises_leaves_no_scale_behind(learner, wrap):
    alone, scaler = learner(optimizer=torch.optim.SGD), torch.amp.GradScaler("cpu")
    opt = wrap(alone)
    scaler.scale(alone.loss(torch.ones(4, 8))).backward()
    with pytest.raises(UsageError, match="batch_size is not known"):
        scaler.step(opt)
    scaler.step(opt, batch_size=4)
    alone.batches[0].append(torch.ones(4, 8))
    alone.assert_equals(learner(optimizer=torch.optim.SGD).replay([alone], 1), tolerance=1e-7)


async def test_a_dropped_batch_does_not_lower_the_measured_rate(join):
    peer = await join(target_batch_size=1000)
    for index in range(10):
        await peer.take_batch(4, 0.1, has_overflowed=index % 2 == 0)
    status = peer.driver.status()
    assert (status.samples, status.samples_per_second) == (20, pytest.approx(40))


@pytest.mark.parametrize("caller_dies", [False, True])
async def test_a_peer_whose_every_batch_overflows_follows_steps_and_calls_none(join, caller_dies):
    healthy, overflowing = await join(), await join()
    training = healthy.train(1)
    while not overflowing.client.view.callers(overflowing.history):
        await overflowing.take_batch(seconds=0, has_overflowed=True)
        await asyncio.sleep(0.1)
    if caller_dies:
        healthy.host.crash()
    await overflowing.take_batch(seconds=0, has_overflowed=True)
    if caller_dies:
        training.cancel()
        assert overflowing.step == 0
    else:
        await training
        assert overflowing.step == 1
        overflowing.assert_equals(healthy)


def test_the_averaged_gradient_is_clipped_and_not_each_batch(learner, wrap):
    alone, reference = learner(optimizer=torch.optim.SGD), learner(optimizer=torch.optim.SGD)
    opt, norms = wrap(alone, target=12, batch_size=4, max_grad_norm=1), []
    while opt.global_step < 12:
        alone.compute_batch(4, opt.global_step)
        opt.step()
    for step in range(12):
        reference.backward(torch.cat(alone.batches[step]))
        norms.append(torch.nn.utils.clip_grad_norm_(reference.model.parameters(), 1))
        reference.inner.step()
        reference.scheduler.step()
    assert min(norms) < 1 < max(norms)
    alone.assert_equals(reference, tolerance=1e-6)


def test_clipping_gives_the_same_bits_with_any_number_of_threads():
    gradient, threads, factors = torch.randn(3_000_000), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            (norm := ExactNorm()).add(gradient)
            factors.append(clipping_factor(norm.read(), 1))
    finally:
        torch.set_num_threads(threads)
    assert factors[0] == factors[1] == pytest.approx(1 / gradient.double().norm().item())


def test_a_peer_that_clips_differently_is_told(learner, wrap):
    wrap(learner(), max_grad_norm=1)
    with pytest.raises(MismatchError, match=r"max_grad_norm=2\.0, not .* max_grad_norm=1\.0"):
        wrap(learner(), max_grad_norm=2)
    with pytest.raises(UsageError, match="max_grad_norm must be"):
        wrap(learner(), max_grad_norm=0)


@pytest.mark.parametrize("strategy", [Synchronous(target_batch_size=4), DiLoCo(inner_steps=1)])
async def test_a_loss_scale_may_grow_until_one_gradient_would_overflow(join, strategy):
    """Under bf16 a `GradScaler` gets there, since nothing overflows before."""
    peer = await join(strategy=strategy)
    for each in peer.model.parameters():
        each.grad = torch.full_like(each, 2.0**127)
    await peer.drive(peer.driver.step(Batch(4, 2.0**127)))
    assert peer.step == 1
