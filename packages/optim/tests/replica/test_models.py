"""Buffers, frozen and unused parameters, narrow dtypes, offloading and other inner optimizers."""

import asyncio
import copy
import gc
from functools import partial

import pytest
import torch

from peergrad.optim import DiLoCo, LocalSGD, PowerSGD
from peergrad.optim._replica._masters import MasterWeights
from peergrad.utils import MismatchError, UsageError


def tensor_bytes():
    """Of all the tensors in this process."""
    gc.collect()
    tensors = [
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
    ]
    storages = [each.untyped_storage() for each in tensors if each.layout == torch.strided]
    return sum(
        {each.data_ptr(): each.nbytes() for each in storages if each.device.type == "cpu"}.values()
    )


async def test_batch_norm_statistics_take_the_weighted_mean_after_every_step(join, learner):
    peers = [await join(seed, norm=True) for seed in range(2)]
    agreed = learner(0, norm=True).model[0]
    for step in range(3):
        await asyncio.gather(
            peers[0].train(step + 1), peers[1].train(step + 1, sizes=(9,), seconds=0.3)
        )
        norms, weights = [copy.deepcopy(agreed) for _ in peers], peers[0].rounds[-1].weights
        for peer, norm in zip(peers, norms, strict=True):
            for batch in peer.batches[step]:
                norm(batch)
        shares = [weights[peer.id] / sum(weights.values()) for peer in peers]
        agreed.running_mean = shares[0] * norms[0].running_mean + shares[1] * norms[1].running_mean
        agreed.running_var = shares[0] * norms[0].running_var + shares[1] * norms[1].running_var
        agreed.num_batches_tracked = max(norm.num_batches_tracked for norm in norms)
        peers[0].assert_equals(peers[1])
        torch.testing.assert_close(
            dict(peers[0].model[0].named_buffers()), dict(agreed.named_buffers())
        )


def test_a_constant_mask_may_hold_infinities_and_does_not_travel(learner, wrap):
    alone = learner(norm=True)
    alone.model.register_buffer("mask", torch.full((9, 9), -torch.inf).triu(1))
    opt = wrap(alone)
    alone.train(opt, 2)
    assert opt.last_round.changed == (1, 2, 3)
    assert alone.model.mask[0, 1] == -torch.inf


def test_a_buffer_that_an_overflow_has_spoiled_is_put_back(learner, wrap, caplog):
    alone = learner(norm=True)
    opt = wrap(alone)
    alone.model[0].running_var.fill_(torch.inf)
    alone.train(opt, 1)
    assert torch.equal(alone.model[0].running_var, torch.ones(8))
    assert "the buffer 0.running_var is not finite" in caplog.text


def test_a_buffer_that_disappears_is_named(learner, wrap):
    alone = learner()
    alone.model.register_buffer("cache", torch.zeros(1))
    opt = wrap(alone)
    alone.model.cache = None
    with pytest.raises(UsageError, match="the model no longer has cache"):
        alone.train(opt, 1)


@pytest.mark.large
async def test_frozen_parameters_cost_no_traffic_and_no_standing_memory(join):
    before, frozen_bytes = tensor_bytes(), 4 * 2**21
    peers = [await join(seed, ballast=2**21) for seed in range(2)]
    sent = peers[0].host.bytes_sent
    await asyncio.gather(*(peer.train(5) for peer in peers))
    assert peers[0].host.bytes_sent - sent < 30_000
    peers[1].updates.clear()
    assert tensor_bytes() - before < 2 * frozen_bytes + 100_000


async def test_a_parameter_that_only_one_peer_used_is_stepped_by_all(join, learner):
    sgd = partial(torch.optim.SGD, weight_decay=0.5)
    *peers, reference = [await join(0, optimizer=sgd), await join(1, optimizer=sgd), learner(0)]
    for peer in peers:
        peer.model[0].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    peers[0].model[2].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    await asyncio.gather(*(peer.train(1) for peer in peers))
    peers[0].assert_equals(peers[1])
    assert torch.equal(peers[0].model[0].bias, reference.model[0].bias)
    reference.backward(torch.cat(peers[1].batches[0]))
    bias, share = (
        reference.model[2].bias,
        peers[0].rounds[0].weights[peers[1].id] / peers[0].history.samples,
    )
    torch.testing.assert_close(
        peers[0].model[2].bias, bias - 0.01 * (share * bias.grad + 0.5 * bias)
    )


async def test_a_layer_that_all_peers_unfreeze_is_trained_from_then_on(join, assert_one_state):
    peers = [await join(0), await join(1)]
    weights = [peers[0].model[0].weight.clone()]
    for step, is_trained in enumerate([False, True], start=1):
        for peer in peers:
            peer.model[0].requires_grad_(is_trained)
        await asyncio.gather(*(peer.train(step) for peer in peers))
        weights.append(peers[0].model[0].weight.clone())
    assert_one_state(peers)
    assert [torch.equal(*weights[:2]), torch.equal(*weights[1:])] == [True, False]


@pytest.mark.parametrize(
    "name",
    ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"],
)
async def test_a_joiner_carries_on_any_inner_optimizer_exactly(join, learner, name):
    options = {"optimizer": getattr(torch.optim, name), "target_batch_size": 4}
    first = await join(0, **options)
    await first.train(3)
    second = await join(1, **options)
    first.host.crash()
    await second.train(6)
    second.assert_equals(learner(0, optimizer=options["optimizer"]).replay([first, second], 6))


def step_with(opt, weight, gradients):
    for gradient in gradients:
        weight.grad = torch.full_like(weight, gradient)
        opt.step(batch_size=1)


def wrap_weight(wrap, learner, weight, optimizer=torch.optim.SGD, lr=1.0, **options):
    inner = optimizer([weight], lr=lr)
    return wrap(learner(), optimizer=inner, model=None, scheduler=None, **options)


def test_bf16_gradients_accumulate_in_fp32(learner, wrap):
    weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    opt = wrap_weight(wrap, learner, weight, target=512)
    step_with(opt, weight, [256] + [1] * 511)  # In bf16, 256 + 1 is 256.
    assert weight.item() == torch.tensor(-767 / 512).bfloat16().item()


def test_offloading_steps_fp32_master_weights_that_a_joiner_gets_too(learner, wrap):
    weights = [torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16)) for _ in range(2)]
    options = {"optimizer": torch.optim.Adam, "lr": 1e-4, "target": 1, "offload": True}
    with wrap_weight(wrap, learner, weights[0], **options) as first:
        step_with(first, weights[0], [1] * 15)
        assert torch.all(weights[0] == 1)  # Each step is too small for bf16.
        second = wrap_weight(wrap, learner, weights[1], **options)
    step_with(second, weights[1], [1] * 15)
    master = torch.nn.Parameter(torch.ones(3))
    reference = torch.optim.Adam([master], lr=1e-4)
    for _ in range(30):
        master.grad = torch.ones(3)
        reference.step()
    assert torch.equal(second.state_dict()["masters"][0], master)
    assert torch.equal(weights[1], master.bfloat16())
    assert weights[1][0] < 1
    assert second.param_groups[0]["params"][0] is weights[1]
    torch.testing.assert_close(second.state[weights[1]], reference.state[master], rtol=0, atol=0)


def test_offloading_matters_to_the_others_only_if_it_adds_precision(learner, wrap):
    plain, offloaded = learner(0), learner(1)
    wrap(plain)
    wrap(offloaded, offload=True)
    offloaded.assert_equals(plain)
    narrow = [learner(), learner()]
    for each in narrow:
        each.model.bfloat16()
    wrap(narrow[0], run_id="narrow")
    with pytest.raises(MismatchError, match=r"master weights \(offload=True\) is float32"):
        wrap(narrow[1], run_id="narrow", offload=True)


def test_loading_makes_no_master_of_a_frozen_weight(learner, wrap):
    states = []
    for seed in range(2):
        peer = learner(seed, optimizer=torch.optim.Adagrad, ballast=5, dtype=torch.bfloat16)
        peer.model.bfloat16()
        opt = wrap(peer, offload=True)
        peer.train(opt, 1)
        states.append(opt.state_dict())
    assert states[0]["masters"].keys() == states[1]["masters"].keys() == {1, 2, 3, 4}
    assert states[0]["state_digest"] == states[1]["state_digest"]


@pytest.mark.parametrize("interrupted", [0, 1])
def test_ctrl_c_among_the_masters_leaves_the_optimizer_whole(monkeypatch, interrupted):
    weights = [torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16)) for _ in range(2)]
    inner = torch.optim.Adagrad(weights)
    masters, replace, calls = (
        MasterWeights(inner, weights, offload=True),
        MasterWeights._replace,
        [],
    )

    def replace_half(self, old, new):
        calls.append(None)
        if len(calls) == interrupted + 1:
            replace(self, old[:1], new[:1])
            raise KeyboardInterrupt
        replace(self, old, new)

    monkeypatch.setattr(MasterWeights, "_replace", replace_half)
    with pytest.raises(KeyboardInterrupt), masters.in_optimizer([0, 1]):
        pass
    assert set(inner.param_groups[0]["params"]) == inner.state.keys() == set(weights)


def test_fp16_gradients_whose_norm_is_beyond_fp16_are_clipped(learner, wrap):
    weight = torch.nn.Parameter(torch.zeros(4, dtype=torch.float16))
    opt = wrap_weight(wrap, learner, weight, strategy=LocalSGD(inner_steps=9), max_grad_norm=100)
    step_with(opt, weight, [60_000])
    assert weight.tolist() == [-50] * 4


def test_the_groups_and_a_tensor_for_a_learning_rate_outlast_a_load(learner, wrap):
    weights, rate = [torch.nn.Parameter(torch.zeros(1)) for _ in range(2)], torch.tensor(1.0)
    saved = wrap_weight(wrap, learner, weights[0], lr=torch.tensor(0.5)).state_dict()
    opt = wrap_weight(wrap, learner, weights[1], lr=rate, run_id="other", target=1)
    [group] = opt.param_groups
    opt.load_state_dict(saved)
    assert (opt.param_groups[0] is group, group["lr"] is rate, rate) == (True, True, 0.5)


@pytest.mark.parametrize(
    "strategy", [PowerSGD(target_batch_size=4, rank=1), DiLoCo(inner_steps=1)], ids=repr
)
def test_a_step_or_a_load_in_inference_mode_spoils_nothing(learner, wrap, strategy):
    alone, reference = learner(), learner()
    opt = wrap(alone, strategy=strategy)
    alone.compute_batch(4, 0)
    with torch.inference_mode():
        opt.step(batch_size=4)
        opt.load_state_dict(opt.state_dict())
    alone.train(opt, 3)
    reference_opt = wrap(reference, strategy=strategy, run_id="other")
    reference.train(reference_opt, 1)
    reference_opt.load_state_dict(reference_opt.state_dict())
    reference.train(reference_opt, 3)
    alone.assert_equals(reference)
