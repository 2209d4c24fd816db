"""The public `Optimizer`, on real sockets."""

import copy
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from peergrad.dht import DHT
from peergrad.optim import Optimizer, Synchronous
from peergrad.optim._api._lockstep import Lockstep
from peergrad.utils import ClosedError, MismatchError, UsageError


def with_buffer(tensor):
    module = torch.nn.Module()
    module.register_buffer("buffer", tensor)
    return module


def test_three_unequal_peers_match_each_other_and_plain_pytorch(learner, wrap):
    learners = [learner(seed) for seed in range(3)]
    opts = [wrap(each, target=64, min_peers=3) for each in learners]
    sizes = [(1, 9), (16, 3, 5), (7,)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(learner.train, learners, opts, [15] * 3, sizes))
    for each in learners:
        each.assert_equals(learners[0])
    learners[0].assert_equals(learner(0).replay(learners, 15), tolerance=1e-5)
    counts = [sum(map(len, each.batches[14])) for each in learners]
    assert sorted(opts[0].last_round.weights.values()) == sorted(counts)


@pytest.mark.parametrize(
    "inner",
    [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=True)],
)
def test_a_lone_peer_matches_the_bare_optimizer_exactly(learner, wrap, inner):
    alone = learner(optimizer=inner)
    alone.train(wrap(alone, target=7), 10, sizes=(7,))
    alone.assert_equals(learner(optimizer=inner).replay([alone], 10))


def test_a_lone_peer_accumulates_to_its_target(learner, wrap):
    alone = learner()
    opt = wrap(alone, target=10)
    alone.train(opt, 5, sizes=(1, 9))
    assert list(opt.last_round.weights.values()) == [10]
    alone.assert_equals(learner().replay([alone], 5), tolerance=1e-6)


def test_it_is_an_ordinary_optimizer(learner, wrap):
    alone = learner()
    opt = wrap(alone, batch_size=4, scheduler=None)
    assert isinstance(opt, torch.optim.Optimizer)
    opt.step()  # With no gradients there is nothing to count.
    assert (opt.global_step, opt.last_round) == (0, None)
    opt.param_groups[0]["lr"] = 0.0
    before = copy.deepcopy(alone.model.state_dict())
    assert opt.step(lambda: alone.compute_batch(4, 0) or "loss") == "loss"
    assert opt.global_step == 1
    assert len(opt.state) == 4
    torch.testing.assert_close(alone.model.state_dict(), before, rtol=0, atol=0)
    opt.close()
    with pytest.raises(ClosedError):
        opt.step()


def test_unused_frozen_sparse_and_bf16_parameters_step_as_they_would_alone():
    def make():
        torch.manual_seed(0)
        layers = [torch.nn.Linear(3, 1), torch.nn.Linear(3, 1).bfloat16(), torch.nn.Linear(3, 1)]
        layers[0].bias.requires_grad_(False)
        model = torch.nn.ModuleList([torch.nn.Embedding(5, 3, sparse=True), *layers])
        groups = [{"params": model[0].parameters()}]
        groups.append({"params": model[1:].parameters(), "weight_decay": 0.1, "momentum": 0.9})
        return model, torch.optim.SGD(groups, lr=0.1)

    def run(model, opt):
        for step in range(4):
            hidden = model[0](torch.tensor([step]))
            sometimes = model[2](hidden.bfloat16()) if step % 2 else 0
            (model[1](hidden) + sometimes).backward()
            opt.step()
            opt.zero_grad()
        return model.state_dict()

    model, inner = make()
    with DHT() as dht:
        strategy = Synchronous(target_batch_size=1)
        opt = Optimizer(inner, dht, run_id="run", strategy=strategy, batch_size=1)
        torch.testing.assert_close(run(model, opt), run(*make()))


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    "make_scheduler",
    [
        partial(lr_scheduler.MultiStepLR, milestones=[2, 4]),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20),
        lambda inner: lr_scheduler.SequentialLR(
            inner, [lr_scheduler.LinearLR(inner), lr_scheduler.CosineAnnealingLR(inner, 9)], [4]
        ),
    ],
    ids=["MultiStepLR", "OneCycleLR", "SequentialLR"],
)
def test_a_joiner_carries_on_the_schedule_with_buffers_and_frozen_weights(
    learner, wrap, make_scheduler
):
    def make(seed):
        made = learner(seed)
        made.scheduler = make_scheduler(made.inner)
        made.model[0].register_buffer("counts", torch.tensor([seed, 5]))
        made.model[0].register_buffer("mask", torch.tensor([True, bool(seed)]))
        made.model[0].extra = torch.nn.Parameter(torch.randn(2, 3).t(), requires_grad=False)
        return made

    first, second = make(0), make(1)
    with wrap(first) as opt:
        first.train(opt, 3)
        joined = wrap(second)
    second.assert_equals(first)
    assert joined.param_groups is second.inner.param_groups
    second.train(joined, 6)
    second.assert_equals(make(0).replay([first, second], 6))


@pytest.mark.parametrize(
    ("inner", "options"),
    [
        (partial(torch.optim.AdamW, fused=True), {"memory_format": torch.channels_last}),
        (torch.optim.NAdam, {"dtype": torch.bfloat16}),
    ],
    ids=["fused and channels_last", "fp32 state for bf16 weights"],
)
def test_a_joiner_steps_exactly_as_its_donor(inner, options):
    def step(model, opt):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().sin()
        opt.step()

    models = [torch.nn.Conv2d(3, 4, 2).to(**options) for _ in range(2)]
    inners = [inner(model.parameters(), lr=0.01) for model in models]
    run = {"run_id": "run", "strategy": Synchronous(target_batch_size=1), "batch_size": 1}
    with DHT() as first, DHT(first.addresses) as second:
        donor = Optimizer(inners[0], first, **run)
        step(models[0], donor)
        Optimizer(inners[1], second, **run).close()
    for model, opt in zip(models * 7, inners * 7, strict=True):
        step(model, opt)
    torch.testing.assert_close(*(each.state_dict()["state"] for each in inners), rtol=0, atol=0)
    assert torch.equal(models[0].weight, models[1].weight)


def test_parameters_in_another_order_are_refused_and_tied_ones_keep_their_names(learner, wrap):
    def make(order):
        model = torch.nn.ModuleList([torch.nn.Linear(2, 2, bias=False) for _ in range(3)])
        model[2].weight = model[0].weight
        inner = torch.optim.SGD([model[index].weight for index in order])
        return wrap(learner(), optimizer=inner, model=model, scheduler=None)

    assert make([0, 1]).state_dict()["aliases"] == {"2.weight": "0.weight"}
    with pytest.raises(MismatchError, match=r"1\.weight in the place of 0\.weight"):
        make([1, 0])


def test_ordinary_misuse_of_a_running_optimizer_is_named(learner, wrap):
    opt = wrap(learner(), batch_size=4, scheduler=None)
    with pytest.raises(UsageError, match="copied or pickled"):
        copy.deepcopy(opt)
    with pytest.raises(UsageError, match="must be a torch optimizer"):
        wrap(learner(), optimizer=opt, scheduler=None)


def test_threads_may_take_turns_but_only_one_may_be_in_a_call(learner, wrap):
    alone = learner()
    opt = wrap(alone, batch_size=4)
    checkpoint = copy.deepcopy(opt.state_dict())

    def closure():
        calls = opt.step, partial(opt.load_state_dict, checkpoint), opt.agreed_weights().__enter__
        for call in calls:
            with pytest.raises(UsageError, match="another thread is in a call on this Optimizer"):
                pool.submit(call).result()
        pool.submit(opt.publish, loss=1.0).result()
        assert pool.submit(opt.status).result().step == 1
        assert opt.state_dict()["history"]["step"] == 1
        alone.compute_batch(4, 1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(alone.train, opt, 1).result()
        opt.step(closure)
    alone.assert_equals(learner().replay([alone], 2))


def test_after_ctrl_c_the_next_step_finishes_the_round(learner, wrap, monkeypatch):
    learners = [learner(0), learner(1)]
    first, second = (wrap(each, min_peers=2, batch_size=4) for each in learners)

    def press_ctrl_c(*_):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Lockstep, "tell", press_ctrl_c)  # It is called while a step waits.
    with pytest.raises(KeyboardInterrupt):
        learners[0].train(first, 1)
    learners[1].train(second, 1)
    learners[0].backward(torch.randn(4, 8))
    first.step()
    assert first.global_step == 1
    learners[0].assert_equals(learner(0).replay(learners, 1), tolerance=1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"optimizer": torch.optim.AdamW}, "must be a torch optimizer"),
        ({"optimizer": torch.optim.LBFGS([torch.ones(1)]), "scheduler": None}, "LBFGS"),
        ({"optimizer": torch.optim.SparseAdam([torch.ones(1)]), "scheduler": None}, "SparseAdam"),
        ({"model": with_buffer(torch.ones(1).to_sparse())}, "buffer is sparse"),
        ({"model": with_buffer(torch.ones(1).expand(2))}, "buffer is expanded"),
        ({"dht": "127.0.0.1:1"}, "dht must be a DHT"),
        ({"run_id": ""}, "run_id must be"),
        ({"run_id": "r" * 201}, "run_id must be"),
        ({"strategy": Synchronous}, "strategy must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"min_peers": 0}, "min_peers must be"),
        ({"model": "model"}, "model must be"),
        ({"scheduler": lambda inner: None}, "scheduler must be"),
        ({"target": -1}, "target_batch_size must be"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_bad_argument_is_named(learner, wrap, options, cause):
    with pytest.raises(UsageError, match=cause):
        wrap(learner(), **options)


def test_a_step_needs_a_batch_size(learner, wrap):
    with pytest.raises(UsageError, match="batch_size is not known"):
        wrap(learner()).step()
