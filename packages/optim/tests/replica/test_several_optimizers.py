"""Muon takes the matrices and AdamW the rest, each with a scheduler of its own."""

import asyncio
import copy
import io

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, StepLR

from peergrad.optim import DiLoCo, LocalSGD, Synchronous, load_checkpoint, save_checkpoint
from peergrad.utils import MismatchError, UsageError

pytestmark = pytest.mark.torch_from("2.9")


def split(learner, second=torch.optim.AdamW):
    named = dict(learner.model.named_parameters())
    # Only one of them has names, which a single torch optimizer would refuse.
    muon = torch.optim.Muon([each for each in named.items() if each[1].dim() == 2], lr=0.02)
    adamw = second([each for each in named.values() if each.dim() != 2], lr=0.01)
    learner.inner = [muon, adamw]
    learner.scheduler = [StepLR(muon, 2, 0.5), LambdaLR(adamw, lambda step: 0.97**step)]
    return learner


def plain_step(learner, inputs):
    learner.backward(inputs)
    for each in learner.inner + learner.scheduler:
        each.step()


def assert_equal(one, other, tolerance=0):
    """Each optimizer's own `state_dict` must still work, and hold only its own."""

    def state(learner):
        own = [(each.state_dict()["state"], each.param_groups[0]["lr"]) for each in learner.inner]
        return [learner.model.state_dict(), own, [s.last_epoch for s in learner.scheduler]]

    torch.testing.assert_close(state(one), state(other), rtol=0, atol=tolerance)


def retraced(learner, batches):
    plain = split(learner())
    for step in sorted(batches):
        for inputs in batches[step]:
            plain_step(plain, inputs)
    return plain


@pytest.mark.parametrize(
    ("strategy", "tolerance"),
    [(Synchronous(target_batch_size=4), 0), (LocalSGD(inner_steps=6), 1e-7)],
    ids=["synchronous", "local steps"],
)
def test_one_peer_alone_matches_plain_pytorch(learner, wrap, strategy, tolerance):
    alone = split(learner())
    opt = wrap(alone, strategy=strategy)
    alone.train(opt, 1 if tolerance else 6)
    assert_equal(alone, retraced(learner, alone.batches), tolerance)
    assert [id(each) for each in opt.param_groups] == [id(o.param_groups[0]) for o in alone.inner]
    assert "betas" not in opt.param_groups[0]
    assert opt.state[alone.model[0].bias] is alone.inner[1].state[alone.model[0].bias]
    assert len(opt.state) == 4


def test_a_scaler_unscales_for_both_and_an_overflow_steps_neither(learner, wrap):
    alone, scaler = split(learner()), torch.amp.GradScaler("cpu", init_scale=1024.0)
    opt, plain = wrap(alone), split(learner())
    for number, inputs in enumerate(torch.randn(5, 4, 8)):
        opt.zero_grad()
        scaler.scale(alone.loss(inputs)).backward()
        if number == 2:
            alone.model[0].bias.grad[0] = torch.inf
        else:
            plain_step(plain, inputs)
        scaler.step(opt, batch_size=4)
        scaler.update()
    assert (opt.global_step, scaler.get_scale()) == (4, 512)
    assert_equal(alone, plain)


@pytest.mark.large_after_first
@pytest.mark.parametrize("offload", [False, True])
async def test_a_joiner_gets_both_under_every_strategy(
    join, strategy, offload, assert_one_shared_state
):
    options = {"strategy": strategy, "prepare": split, "offload": offload}
    options["dtype"] = torch.bfloat16 if offload else None
    peers = [await join(seed, **options) for seed in range(2)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    peers.append(await join(2, **options))
    await asyncio.gather(*(peer.train(5) for peer in peers))
    assert_one_shared_state(peers)
    assert len(peers[0].rounds[-1].weights) == 3
    muon, adamw = peers[2].inner
    assert [list(each) for each in muon.state.values()] == [["momentum_buffer"]] * 2
    assert [each["exp_avg"].dtype for each in adamw.state.values()] == [torch.float32] * 2
    assert len({each.last_epoch for peer in peers for each in peer.scheduler}) == 1


async def test_a_statistic_is_averaged_for_the_optimizer_that_keeps_it(join):
    strategy = LocalSGD(inner_steps=2, statistics=["exp_avg"])
    peers = [await join(seed, strategy=strategy, prepare=split) for seed in range(2)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    first, second = (peer.inner[1].state[peer.model[0].bias] for peer in peers)
    assert torch.equal(first["exp_avg"], second["exp_avg"])
    assert not torch.equal(first["exp_avg_sq"], second["exp_avg_sq"])


class Counting(torch.optim.SGD):
    """It keeps state that belongs to no parameter, in both places where optimizers do."""

    calls = 0

    def step(self, closure=None):
        self.state["total"] = self.state.get("total", 0) + 1
        self.calls += 1
        with torch.no_grad():
            for each in self.param_groups[0]["params"]:
                each.sub_(each.grad, alpha=0.1 / (self.calls + self.state["total"]))

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.calls = state["calls"]


@pytest.mark.large_after_first
@pytest.mark.parametrize("second", [torch.optim.AdamW, Counting])
@pytest.mark.parametrize("strategy", [Synchronous(target_batch_size=4), DiLoCo(inner_steps=2)])
def test_a_resumed_run_goes_on_as_one_that_never_stopped(learner, wrap, tmp_path, strategy, second):
    first, resumed = split(learner(), second), split(learner(1), second)
    opt, later = wrap(first, strategy=strategy), wrap(resumed, strategy=strategy, run_id="later")
    first.train(opt, 3)
    save_checkpoint(opt.state_dict(), tmp_path / "saved")
    torch.save(load_checkpoint(tmp_path / "saved"), file := io.BytesIO())
    later.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    resumed.generator.set_state(first.generator.get_state())
    first.train(opt, 6)
    resumed.train(later, 6)
    assert_equal(resumed, first)


def test_a_list_of_one_is_that_optimizer(learner, wrap):
    plain, listed = learner(), learner(1)
    plain.train(opt := wrap(plain), 2)
    wrap(listed, optimizer=[listed.inner], scheduler=(listed.scheduler,))
    listed.assert_equals(plain)
    assert opt.global_step == 2


async def test_an_added_group_goes_to_the_last_and_reaches_a_joiner(join, assert_one_shared_state):
    def prepare(peer):
        split(peer).model.extra = torch.nn.Parameter(torch.ones(3))

    first = await join(prepare=prepare)
    await first.train(1)
    first.local.add_group({"params": [first.model.extra], "lr": 0.5})
    await first.train(2)
    second = await join(1, prepare=prepare)
    assert_one_shared_state([first, second])
    assert [len(each.param_groups) for each in second.inner] == [1, 2]
    assert second.inner[1].param_groups[1]["lr"] == 0.5 * 0.97**2


@pytest.mark.parametrize("is_direct", [False, True])
def test_an_added_group_shows_at_once_to_a_scaler_and_to_zero_grad(learner, wrap, is_direct):
    alone = split(learner())
    alone.model.extra = extra = torch.nn.Parameter(torch.ones(3))
    opt, scaler = wrap(alone), torch.amp.GradScaler("cpu")
    (alone.inner[1] if is_direct else opt).add_param_group({"params": [extra]})
    scaler.scale(extra.sum()).backward()
    scaler.unscale_(opt)
    assert extra.grad.tolist() == [1, 1, 1]
    opt.zero_grad()
    assert extra.grad is None


def test_a_group_for_an_earlier_optimizer_is_refused(learner, wrap):
    alone = split(learner())
    alone.model.extra = torch.nn.Parameter(torch.ones(3, 3))
    opt = wrap(alone)
    alone.inner[0].add_param_group({"params": [("extra", alone.model.extra)]})
    with pytest.raises(UsageError, match="only the last can be given more groups"):
        alone.train(opt, 1)


def test_bad_lists_are_refused(learner, wrap):
    alone = split(learner())
    muon, adamw = alone.inner
    everything = torch.optim.SGD(alone.model.parameters())
    for options, cause in [
        ({"optimizer": [muon, adamw, everything]}, "0.weight is in optimizer 1, Muon, and in op"),
        ({"optimizer": [muon, adamw, adamw]}, "0.bias is in optimizer 2, AdamW, and in opt"),
        ({"optimizer": []}, "or a list of them.* not list"),
        ({"optimizer": [muon, None]}, "or a list of them.* not NoneType"),
        ({"optimizer": [muon]}, "built on the inner optimizer"),
        ({"scheduler": alone.scheduler * 2}, "listed twice"),
    ]:
        with pytest.raises(UsageError, match=cause):
            wrap(alone, **options)


def test_a_peer_or_a_checkpoint_with_other_optimizers_is_told_what_differs(learner, wrap):
    first, second, third = split(learner()), split(learner(), torch.optim.Adam), split(learner())
    first.train(opt := wrap(first), 1)
    with pytest.raises(MismatchError, match="optimizer is Muon and Adam, not Muon and AdamW"):
        wrap(second)
    other = wrap(third, scheduler=[None, third.scheduler[1]], run_id="other")
    with pytest.raises(MismatchError, match="is none and LambdaLR, not StepLR and LambdaLR"):
        other.load_state_dict(opt.state_dict())
    edited = copy.deepcopy(opt.state_dict())
    edited["optimizer"]["state"][0]["momentum_buffer"] = torch.zeros(3)
    with pytest.raises(MismatchError, match=r"momentum_buffer of 0\.weight"):
        wrap(split(learner()), run_id="edited").load_state_dict(edited)


def test_a_warm_up_that_was_left_out_of_the_list_is_noticed(learner, wrap):
    alone = split(learner())
    forgotten = OneCycleLR(alone.inner[1], 0.1, total_steps=10)
    opt = wrap(alone, scheduler=alone.scheduler[:1])
    with pytest.raises(UsageError, match="nothing would ever advance it"):
        alone.train(opt, 1)
    assert forgotten.last_epoch == 0
