"""Peers on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def train_with_amp(learner, opt, until):
    device = next(learner.model.parameters()).device.type
    # Large enough for the first batches to overflow.
    scaler = torch.amp.GradScaler(device, init_scale=2.0**24, enabled=device == "cuda")
    while (step := opt.global_step) < until:
        inputs, scale = torch.randn(4, 8, generator=learner.generator), scaler.get_scale()
        opt.zero_grad()
        with torch.autocast(device, dtype=torch.float16, enabled=device == "cuda"):
            loss = learner.loss(inputs.to(device))
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        learner.batches[step] += [inputs] if scaler.get_scale() >= scale else []


@pytest.mark.parametrize("offload", [False, True])
def test_a_cuda_peer_with_amp_trains_beside_a_cpu_peer(learner, wrap, offload):
    *learners, reference = [learner(seed, optimizer=torch.optim.SGD) for seed in (0, 1, 0)]
    learners[1].model.cuda()
    opts = [wrap(each, target=32, min_peers=2, batch_size=4, offload=offload) for each in learners]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train_with_amp, learners, opts, [20] * 2))
    assert opts[0].state_dict()["history"] == opts[1].state_dict()["history"]
    assert any(learners[1].batches.values())
    learners[1].model.cpu()
    learners[1].assert_equals(learners[0], tolerance=0 if offload else 1e-6)
    learners[0].assert_equals(reference.replay(learners, 20), tolerance=1e-3)


@pytest.mark.parametrize("offload", [False, True])
def test_a_cuda_peer_and_a_cpu_peer_agree_with_every_strategy(learner, wrap, strategy, offload):
    learners = [learner(0), learner(1)]
    learners[1].model.cuda()
    options = {"strategy": strategy, "min_peers": 2, "batch_size": 4, "offload": offload}
    opts = [wrap(each, **options) for each in learners]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train_with_amp, learners, opts, [6] * 2))
    ours, theirs = (opt.state_dict() for opt in opts)
    assert ours["history"] == theirs["history"]
    # Only the inner optimizer's step may round differently, and only with gradients is it shared.
    tolerance = 0 if offload or hasattr(strategy, "inner_steps") else 1e-5
    torch.testing.assert_close(
        ours["weights"], theirs["weights"], rtol=0, atol=tolerance, check_device=False
    )


def test_offloading_keeps_the_optimizers_state_off_the_device(learner, wrap):
    donor, joiner = learner(0, norm=True), learner(1, norm=True)
    donor.model.cuda()
    opt = wrap(donor, batch_size=4, offload=True)
    train_with_amp(donor, opt, 3)
    assert all(each.is_cuda for each in donor.model.parameters())
    assert all(each.is_cpu for moments in opt.state.values() for each in moments.values())
    wrap(joiner)
    donor.model.cpu()
    joiner.assert_equals(donor)
