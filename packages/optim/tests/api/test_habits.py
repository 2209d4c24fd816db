"""What PyTorch users do out of habit: the result is right, or the error names the cause."""

import copy
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from peergrad.averaging import NoStateError
from peergrad.optim import DiLoCo, ProgressTracker, Synchronous
from peergrad.utils import UsageError

LOCAL = DiLoCo(inner_steps=4)
both_kinds = pytest.mark.parametrize(
    "strategy", [Synchronous(target_batch_size=16), LOCAL], ids=["synchronous", "local"]
)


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


def test_autocast_around_the_agreed_weights_uses_no_stale_casts(learner, wrap):
    def evaluate():
        with torch.autocast("cpu"):
            return ours.model(torch.ones(2, 8)).tolist()

    opt = wrap(ours := learner(), strategy=LOCAL)
    agreed = evaluate()
    ours.compute_batch(4, 0)
    opt.step(batch_size=4)
    with torch.autocast("cpu"):
        own = evaluate()
        with opt.agreed_weights():
            assert evaluate() == agreed != own
        assert evaluate() == own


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
