"""Batches that add nothing are left out, and the user hears of it if that goes on."""

from functools import partial

import pytest
import torch

from peergrad.averaging import NoContributorsError
from peergrad.optim import Adaptive, DiLoCo, Synchronous
from peergrad.optim._inner._mean_gradient import MeanGradient
from peergrad.optim._local._duplicates import Fingerprinter
from peergrad.optim._local._local_state import Batch
from peergrad.optim._replica._ranks import Ranks
from peergrad.utils import UsageError

LOCAL = DiLoCo(inner_steps=4)
both_kinds = pytest.mark.parametrize(
    "strategy", [Synchronous(target_batch_size=16), LOCAL], ids=["synchronous", "local"]
)
NAN = torch.full((4, 8), torch.nan)


@pytest.mark.large_after_first
@pytest.mark.parametrize("target", [4, 12, Adaptive(reference=12, largest=12)], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_only_the_batch_that_is_not_finite_is_dropped(learner, wrap, caplog, target, bad):
    alone = learner(optimizer=partial(torch.optim.SGD, weight_decay=0.5))
    opt = wrap(alone, target=target, batch_size=4)
    while opt.global_step < 4:
        alone.backward(torch.randn(4, 8))
        alone.model[2].bias.grad[0] = bad
        opt.step()
        alone.compute_batch(4, opt.global_step)
        opt.step()
    samples = getattr(target, "reference", target)
    assert (opt.status().total_samples, "left out" in caplog.text) == (4 * samples, True)
    reference = learner(optimizer=partial(torch.optim.SGD, weight_decay=0.5))
    alone.assert_equals(reference.replay([alone], 4), tolerance=1e-6)


def test_a_parameter_that_only_a_dropped_batch_used_is_not_stepped(learner, wrap):
    alone = learner()
    opt, before = wrap(alone, target=8, batch_size=4), alone.model[0].bias.clone()
    for inputs in NAN, torch.randn(4, 8), torch.randn(4, 8):
        alone.backward(inputs)
        if inputs is not NAN:
            alone.model[0].bias.grad = None
        opt.step()
    assert (opt.global_step, torch.equal(alone.model[0].bias, before)) == (1, True)


async def test_the_others_weigh_a_peer_by_its_finite_batches(join, learner, assert_one_state):
    healthy, flaky = peers = [await join(seed) for seed in range(2)]
    training = healthy.train(3)
    while flaky.step < 3:
        await flaky.take_batch()
        flaky.backward(NAN)
        await flaky.drive(flaky.driver.step(Batch(4)))
    await training
    assert_one_state(peers)
    assert all(flaky.id in each.weights for each in healthy.rounds)
    healthy.assert_equals(learner(0).retrace(healthy.history, peers), tolerance=1e-5)


def test_adding_a_batch_reads_nothing_back_from_the_device():
    """A tensor on the meta device has no values, so any reading of one raises."""
    parameters = [torch.empty(30, device="meta", dtype=each) for each in (torch.half, torch.float)]
    mean, fingerprinter = MeanGradient(parameters, Ranks()), Fingerprinter()
    for index, gradients in enumerate([dict(enumerate(parameters)), {1: parameters[1]}]):
        fingerprinter.add(gradients.values(), 2.0, index=index)
        mean.add(gradients, 4, 2.0)
    with pytest.raises(NotImplementedError, match="meta"):
        mean.check()


def test_the_host_checks_its_batches_only_when_the_step_is_due(learner, wrap):
    alone = learner()
    opt, counted = wrap(alone, target=12, batch_size=4), []
    for inputs in NAN, torch.randn(4, 8), torch.randn(4, 8):
        alone.backward(inputs)
        opt.step()
        counted.append(opt.status().samples)
    assert (counted, opt.global_step) == ([4, 8, 8], 0)


@both_kinds
def test_a_run_that_has_diverged_raises_and_can_go_on(learner, wrap, strategy):
    alone = learner()
    opt = wrap(alone, strategy=strategy, batch_size=4)
    alone.backward(NAN)
    for _ in range(99):
        opt.step()
    with pytest.raises(NoContributorsError, match=r"the last 100 calls.*NaN"):
        opt.step()
    alone.assert_equals(learner())
    alone.train(opt, 2)


def test_a_loss_scale_that_never_settles_raises(learner, wrap):
    alone, scaler = learner(), torch.amp.GradScaler("cpu")
    opt = wrap(alone, batch_size=4)

    def train():
        for _ in range(100):
            scaler.scale(alone.loss(NAN)).backward()
            scaler.step(opt)
            scaler.update()

    with pytest.raises(NoContributorsError, match="overflowed at every loss scale"):
        train()


@both_kinds
def test_steps_with_no_gradients_raise_if_they_go_on(learner, wrap, strategy):
    alone = learner()
    opt = wrap(alone, strategy=strategy, batch_size=4)
    for step in 1, 2:
        alone.train(opt, step)
        opt.zero_grad()
        for _ in range(99):
            opt.step()
    with pytest.raises(UsageError, match="found no gradients; call backward"):
        opt.step()
