"""A schedule that follows batches, and not the run's steps, is named."""

import copy
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from peergrad.optim import DiLoCo, Synchronous
from peergrad.utils import UsageError

LOCAL = DiLoCo(inner_steps=4)
both_kinds = pytest.mark.parametrize(
    "strategy", [Synchronous(target_batch_size=16), LOCAL], ids=["synchronous", "local"]
)


@pytest.mark.large_after_first
@both_kinds
@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        partial(lr_scheduler.StepLR, step_size=1000),
        partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1),
        lambda inner: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(inner, 0.5)]),
    ],
    ids=["StepLR", "CyclicLR", "ChainedScheduler"],
)
def test_a_scheduler_that_the_loop_steps_is_put_back_and_named(
    learner, wrap, strategy, make, is_given
):
    alone = learner()
    scheduler = make(alone.inner)
    opt = wrap(alone, strategy=strategy, scheduler=scheduler if is_given else None)
    alone.train(opt, 2)
    before = copy.deepcopy([scheduler.state_dict(), alone.inner.state_dict()["param_groups"]])
    scheduler.step()
    with pytest.raises(UsageError, match=r"scheduler.step\(\) was called outside"):
        alone.train(opt, 3)
    assert [scheduler.state_dict(), alone.inner.state_dict()["param_groups"]] == before
    alone.train(opt, 3)


@pytest.mark.parametrize("on_wrapper", [True, False])
def test_a_scheduler_that_is_built_after_wrapping_is_named(learner, wrap, on_wrapper):
    alone = learner()
    inner = torch.optim.SGD(alone.model.parameters())
    opt = wrap(alone, optimizer=inner, scheduler=None, target=100)
    scheduler = lr_scheduler.StepLR(opt if on_wrapper else inner, 1)

    def train():
        for _ in range(2):
            alone.compute_batch(4, 0)
            opt.step(batch_size=4)
            inner._opt_called = True  # Or torch would warn that the optimizer has not stepped.
            scheduler.step()

    with pytest.raises(UsageError, match="pass it as `scheduler=`"):
        train()


@pytest.mark.parametrize("target", [8, 400])
def test_a_rate_that_is_set_by_hand_must_follow_the_global_step(learner, wrap, target):
    def train(position):
        for batch in range(1, 30):
            opt.param_groups[0]["lr"] = 1 / (position(batch) + 100)
            alone.compute_batch(4, 0)
            opt.step(batch_size=4)

    alone = learner()
    opt = wrap(alone, target=target, scheduler=None)
    train(lambda _: opt.global_step)
    with pytest.raises(UsageError, match="the learning rate changes from batch to batch"):
        train(lambda batch: batch)


def test_a_warm_up_that_was_not_passed_is_named(learner, wrap):
    alone = learner()
    alone.scheduler = lr_scheduler.LambdaLR(alone.inner, lambda step: step / 10)
    with pytest.raises(UsageError, match="nothing would ever advance it"):
        alone.train(wrap(alone, scheduler=None), 1)


def test_a_rate_that_follows_evaluations_is_left_alone(learner, wrap):
    alone = learner()
    plateau = lr_scheduler.ReduceLROnPlateau(alone.inner, patience=0)
    opt = wrap(alone, scheduler=None)
    for step in 1, 2, 3:
        alone.train(opt, step)
        plateau.step(1.0)
    assert opt.param_groups[0]["lr"] == pytest.approx(0.0001)
