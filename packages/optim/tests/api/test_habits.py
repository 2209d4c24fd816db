"""What PyTorch users do out of habit: the result is right, or the error names the cause."""

import asyncio
import copy
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from peergrad.averaging import NoContributorsError, NoStateError
from peergrad.optim import Adaptive, DiLoCo, ProgressTracker, Synchronous
from peergrad.optim._inner._mean_gradient import MeanGradient
from peergrad.optim._local._duplicates import _FORMAT, Fingerprinter, _Fingerprint
from peergrad.optim._local._local_state import Batch
from peergrad.optim._replica._ranks import Ranks
from peergrad.utils import UsageError

LOCAL = DiLoCo(inner_steps=4)
both_kinds = pytest.mark.parametrize(
    "strategy", [Synchronous(target_batch_size=16), LOCAL], ids=["synchronous", "local"]
)
NAN = torch.full((4, 8), torch.nan)


def with_one_order(peers):
    for peer in peers:
        peer.generator.manual_seed(7)
    return peers


async def outcomes(*tasks):
    return [type(each) for each in await asyncio.gather(*tasks, return_exceptions=True)]


@pytest.mark.parametrize("overlap", [False, True])
async def test_peers_with_the_same_batches_are_told_at_the_first_step(join, strategy, overlap):
    peers = [await join(seed, strategy=strategy, overlap=overlap) for seed in range(3)]
    twins = with_one_order(peers[:2])
    training = [twins[0].train(1, seconds=0.05), twins[1].train(1, seconds=0.3), peers[2].train(1)]
    assert await outcomes(*training) == [UsageError, UsageError, type(None)]
    assert f"same batches as {twins[1].id}" in str(training[0].exception())
    assert len({peer.history for peer in peers}) == 1


async def test_the_same_batches_are_noticed_in_peers_that_join_later(join):
    await (first := await join(0)).train(2)
    twins = with_one_order([await join(1), await join(2)])
    training = [first.train(3), twins[0].train(3), twins[1].train(3, seconds=0.3)]
    assert await outcomes(*training) == [type(None), UsageError, UsageError]


async def test_later_on_it_takes_three_rounds_in_a_row(join):
    async def step(*, alike):
        training = [peer.train(peer.step + 1) for peer in with_one_order(peers[: 1 + alike])]
        training += [peer.train(peer.step + 1) for peer in peers[1 + alike :]]
        return await outcomes(*training)

    peers = [await join(seed) for seed in range(2)]
    for alike in False, True, True, False, True, True:
        assert await step(alike=alike) == [type(None)] * 2
    assert await step(alike=True) == [UsageError] * 2


async def test_a_first_sample_that_is_shared_by_chance_troubles_nobody(join):
    peers = with_one_order([await join(seed, target_batch_size=8) for seed in range(2)])
    await asyncio.gather(*(peer.take_batch(1) for peer in peers))
    peers[1].generator.manual_seed(8)
    await asyncio.gather(*(peer.train(3, sizes=(1,)) for peer in peers))
    assert len(peers[0].rounds[0].weights) == 2


def test_gradients_that_differ_only_in_where_their_values_are_do_not_match():
    def fingerprint(place, noise=0.0):
        gradients, fingerprinter = torch.zeros(2, 100), Fingerprinter()
        gradients.view(-1)[place] = 1 + noise
        fingerprinter.add(list(gradients), 1.0, index=0)
        [[packed], _] = fingerprinter.take(samples=4)
        return _Fingerprint([_FORMAT.unpack(packed)], True, 4)

    pairs = itertools.combinations(map(fingerprint, range(200)), 2)
    assert not any(one.matches(other) for one, other in pairs)
    assert fingerprint(7).matches(fingerprint(7, noise=1e-6))


async def test_gradients_of_zero_are_not_taken_for_the_same_batches(join):
    peers = [await join(seed) for seed in range(2)]
    for parameter in [each for peer in peers for each in peer.model.parameters()]:
        parameter.register_hook(torch.zeros_like)
    await asyncio.gather(*(peer.train(4) for peer in peers))
    assert [len(each.weights) for each in peers[0].rounds] == [2] * 4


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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_inside_the_inner_step_is_handled_once_the_step_is_whole(learner, wrap, number):
    def save_and_stop(*_):
        saved.append(copy.deepcopy(opt.state_dict()))
        raise KeyboardInterrupt

    alone, saved = learner(), []
    opt = wrap(alone)
    alone.inner.register_step_pre_hook(lambda *_: signal.raise_signal(number))
    earlier = signal.signal(number, save_and_stop)
    try:
        with pytest.raises(KeyboardInterrupt):
            alone.train(opt, 1)
        assert signal.getsignal(number) is save_and_stop
    finally:
        signal.signal(number, earlier)
    alone.assert_equals(learner().replay([alone], 1))
    assert [each["state_digest"] for each in saved] == [opt.state_dict()["state_digest"]]


def test_a_step_that_an_error_cut_short_is_neither_saved_nor_served(learner, wrap):
    def fail(*_):
        with pytest.raises(UsageError, match="part of the way through a step"):
            opt.state_dict()
        hook.remove()
        raise torch.OutOfMemoryError

    alone = learner()
    opt, hook = wrap(alone), alone.inner.register_step_post_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        alone.train(opt, 1)
    with pytest.raises(UsageError, match="cut short by an error"):
        opt.state_dict()
    with pytest.raises(NoStateError), ProgressTracker(wrap.connect(), "run") as tracker:
        tracker.download_checkpoint()
    alone.train(opt, 1)
    assert opt.state_dict()["history"]["step"] == 1


@pytest.mark.parametrize(
    "strategy", [Synchronous(target_batch_size=1), DiLoCo(inner_steps=1)], ids=repr
)
def test_peers_agree_though_only_one_flushes_subnormal_numbers(learner, wrap, strategy):
    def step(index):
        torch.set_flush_denormal(index == 1)
        weights[index].grad = gradients[index]
        opts[index].step(batch_size=1)

    weights = [torch.nn.Parameter(torch.zeros(2)) for _ in range(2)]
    gradients = torch.tensor([[1e-39, 1], [0, 2]])
    options = {"model": None, "scheduler": None, "strategy": strategy, "min_peers": 2}
    opts = [wrap(learner(), optimizer=torch.optim.SGD([each], 1.0), **options) for each in weights]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(step, range(2)))
    ours, theirs = (opt.state_dict() for opt in opts)
    assert ours["state_digest"] == theirs["state_digest"]
    assert weights[1][0] < 0


def test_saved_weights_lack_the_wrappers_prefixes_and_keep_the_users(learner, wrap):
    alone = learner(norm=True)
    plain = torch.nn.ModuleDict({"module": alone.model})
    compiled = torch.nn.ModuleDict({"module": torch.compile(alone.model, backend="eager")})
    opt = wrap(alone, model=torch.nn.DataParallel(compiled))
    alone.train(opt, 2)
    torch.testing.assert_close(opt.state_dict()["weights"], dict(plain.state_dict()))


@both_kinds
@pytest.mark.parametrize("frozen_at_first", [False, True])
def test_parameters_that_train_outside_the_optimizer_are_named(
    learner, wrap, caplog, strategy, frozen_at_first
):
    alone = learner()
    backbone = alone.model[0].requires_grad_(not frozen_at_first)
    probe = torch.optim.SGD(alone.model[2].parameters())
    opt = wrap(alone, optimizer=probe, scheduler=None, strategy=strategy)
    backbone.requires_grad_(True)
    alone.train(opt, 2)
    assert caplog.records == []
    before = backbone.bias.detach().clone()
    torch.optim.SGD([backbone.bias]).step()
    with pytest.raises(UsageError, match=r"would drift apart: 0\.bias; give them"):
        alone.train(opt, 3)
    backbone.bias.data = before
    alone.train(opt, 3)


def test_a_discriminator_that_is_frozen_during_each_step_is_named(learner, wrap):
    alone = learner()
    opt = wrap(alone, optimizer=torch.optim.SGD(alone.model[0].parameters()), scheduler=None)
    alone.compute_batch(4, 0)
    torch.optim.SGD(alone.model[2].parameters()).step()
    alone.model[2].requires_grad_(False).zero_grad()
    with pytest.raises(UsageError, match=r"drift apart: 2\.weight, 2\.bias"):
        opt.step(batch_size=4)


def test_a_probe_may_load_a_backbone_that_requires_gradients(learner, wrap):
    def probe(seed):
        made = learner(seed)
        return made, wrap(
            made, optimizer=torch.optim.SGD(made.model[2].parameters()), scheduler=None
        )

    (_, first), (joiner, second) = probe(0), probe(1)
    first.close()
    joiner.train(second, 2)
    assert torch.equal(joiner.model[0].weight, learner(0).model[0].weight)


@pytest.mark.parametrize("options", [{}, {"offload": True, "dtype": torch.bfloat16}], ids=str)
def test_the_agreed_weights_can_be_evaluated_in_mid_round_at_no_cost(learner, wrap, options):
    watched, plain = (learner(norm=True, dtype=options.get("dtype")) for _ in range(2))
    offload = options.get("offload", False)
    opts = [
        wrap(each, strategy=LOCAL, offload=offload, run_id=str(id(each)))
        for each in (watched, plain)
    ]
    for each, opt in zip((watched, plain), opts, strict=True):
        each.train(opt, 1)
        each.compute_batch(4, 1)
        opt.step(batch_size=4)
    agreed = opts[0].state_dict()["weights"]
    assert not torch.equal(watched.model[1].bias, agreed["1.bias"])
    with torch.inference_mode(), opts[0].agreed_weights():
        with opts[0].agreed_weights():
            pass
        torch.testing.assert_close(dict(watched.model.state_dict()), agreed, rtol=0, atol=0)
        with pytest.raises(UsageError, match=r"in agreed_weights\(\)"):
            opts[0].step(batch_size=4)
    for each, opt in zip((watched, plain), opts, strict=True):
        each.train(opt, 3)
    watched.assert_equals(plain)
