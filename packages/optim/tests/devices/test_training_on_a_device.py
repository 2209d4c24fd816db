"""A peer whose model is on an accelerator, beside one whose model is not."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from peergrad.optim import Adaptive, DiLoCo, Helper, PowerSGD, Synchronous
from peergrad.optim._local._local_state import Batch
from peergrad.utils import UsageError
from tools.devices import BusMeter

pytestmark = pytest.mark.devices

INT4 = {
    "synchronous": Synchronous(target_batch_size=16, codec="int4"),
    "diloco": DiLoCo(inner_steps=2, codec="int4"),
}


def assert_one_run(ours, theirs, strategy, device, *, offload=False):
    """Only the inner optimizer may round in another way, and only with gradients is it shared."""
    is_exact = offload or hasattr(strategy, "inner_steps") or device.type == "standin"
    assert ours["history"] == theirs["history"]
    torch.testing.assert_close(
        ours["weights"], theirs["weights"], rtol=0, atol=0 if is_exact else 1e-5, check_device=False
    )


async def train_beside_the_cpu(join, strategy, device, **options):
    options |= {"strategy": strategy, "min_peers": 2, "norm": True, "max_grad_norm": 0.5}
    peers = [await join(0, device=device, **options), await join(1, **options)]
    trainings = [peer.train(5) for peer in peers]
    await asyncio.wait(trainings, return_when=asyncio.FIRST_COMPLETED)
    if not options.get("overlap"):
        await asyncio.gather(*trainings)
    elif any(peer.step < 5 for peer in peers):
        await asyncio.wait(trainings, timeout=60)
    states = [peer.peer.state_dict() for peer in peers]
    assert_one_run(*states, strategy, device, offload=options.get("offload"))
    assert all(len(each.weights) == 2 for each in peers[0].rounds)
    return peers


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"offload": True}], ids=str)
async def test_every_strategy_leaves_both_with_one_state(join, strategy, device, options, caplog):
    await train_beside_the_cpu(join, strategy, device, **options)
    assert not [each for each in caplog.messages if "CPU" in each or "differ" in each]


async def test_no_strategy_needs_float64(join, strategy, device, standin):
    with standin.having(has_float64=False):
        await train_beside_the_cpu(join, strategy, device)


async def test_a_device_that_decodes_in_another_way_still_agrees(join, device, standin):
    with standin.having(divides_exactly=False):
        await train_beside_the_cpu(join, INT4["diloco"], device)


@pytest.mark.parametrize("strategy", INT4.values(), ids=INT4)
async def test_bfloat16_weights_agree(join, strategy, device):
    offload = device.type != "standin" and not hasattr(strategy, "inner_steps")
    await train_beside_the_cpu(join, strategy, device, dtype=torch.bfloat16, offload=offload)


def train_with_a_scaler(learner, opt, until):
    """The first batches overflow."""
    scaler = torch.amp.GradScaler(learner.device.type, init_scale=2.0**127, backoff_factor=2**-40)
    while opt.global_step < until:
        opt.zero_grad()
        scaler.scale(learner.loss(torch.randn(4, 8, generator=learner.generator)) * 100).backward()
        scaler.step(opt)
        scaler.update()
    return scaler.get_scale()


def serve(helper, until):
    while helper.global_step < until:
        helper.step()


@pytest.mark.parametrize("is_single_threaded", [False, True])
def test_real_threads_keep_in_order_with_the_training_stream(
    learner, wrap, strategy, device, is_single_threaded, request
):
    if is_single_threaded:
        having = request.getfixturevalue("standin").having(only_thread=threading.current_thread())
        having.__enter__()
        request.addfinalizer(partial(having.__exit__, None, None, None))
    ours, theirs = learner(0, width=64, device=device), learner(1, width=64)
    opt = wrap(ours, strategy=strategy, min_peers=2, batch_size=4)
    helper = wrap(theirs, strategy=strategy, wrapper=Helper)
    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(serve, helper, 4)
        assert train_with_a_scaler(ours, opt, 4) < 2.0**127
        serving.result()
    assert_one_run(opt.state_dict(), helper.state_dict(), strategy, device)


@contextmanager
def capturing(device):
    """Only CUDA really captures, and any other device just says that it does."""
    if device.type == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.ones(1, device=device)  # torch warns of an empty graph.
            yield
    else:
        with pytest.MonkeyPatch.context() as patch:
            module = torch.get_device_module(device)
            patch.setattr(module, "is_current_stream_capturing", lambda: True, raising=False)
            yield


def test_a_step_is_refused_while_a_graph_is_captured(learner, wrap, device):
    ours = learner(device=device)
    opt = wrap(ours, target=8, batch_size=4)
    ours.compute_batch(4, 0)
    with capturing(device), pytest.raises(UsageError, match="cannot be captured"):
        opt.step()
    opt.step()
    assert opt.global_step == 0
    ours.train(opt, 1)
    ours.assert_equals(learner(device=device).replay([ours], 1), tolerance=1e-5)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"offload": True}], ids=str)
@pytest.mark.parametrize("strategy", INT4.values(), ids=INT4)
async def test_weights_and_gradients_stay_where_a_graph_found_them(join, device, strategy, options):
    def tensors_of(peer):
        tensors = [*peer.model.state_dict().values(), *(p.grad for p in peer.model.parameters())]
        return [getattr(each, "held", each).detach() for each in tensors]

    def capture(peer):
        peer.backward(torch.randn(4, 8))
        peer.model.zero_grad = partial(peer.model.zero_grad, set_to_none=False)
        peer.captured = tensors_of(peer)

    options = options | {"strategy": strategy, "norm": True, "max_grad_norm": 0.5}
    await (other := await join(0, **options)).train(1)
    peer = await join(1, device=device, prepare=capture, **options)
    await other.close()
    await peer.train(4)
    assert [x.data_ptr() for x in tensors_of(peer)] == [x.data_ptr() for x in peer.captured]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("strategy", INT4.values(), ids=INT4)
async def test_an_int4_step_moves_a_fifth_of_the_weights_at_most(join, strategy, device, overlap):
    def add_a_table(peer):
        peer.model.register_buffer("table", torch.ones(10**6).to(peer.device))

    options = {"strategy": strategy, "min_peers": 2, "overlap": overlap, "max_grad_norm": 1.0}
    options |= {"width": 20_000, "ballast": 10**6, "prepare": add_a_table}
    peers = [await join(0, **options), await join(1, device=device, **options)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    for peer in peers:  # The weights are compared at each step.
        object.__setattr__(peer.local, "_limits", type(peer.local._limits)(steps_per_comparison=1))
    with BusMeter() as meter:
        await asyncio.gather(*(peer.train(6) for peer in peers))
    trained = sum(each.nbytes for each in peers[1].model.parameters() if each.requires_grad)
    for crossed in meter.to_host, meter.to_device:
        assert 0.09 < crossed / 4 / trained <= 0.2


async def test_power_sgd_moves_only_its_factors(join, device):
    def widen(peer):
        peer.model.insert(2, torch.nn.Linear(512, 512).to(peer.device))
        peer.optimize_with(torch.optim.AdamW)

    options = {"strategy": PowerSGD(target_batch_size=16), "width": 512, "prepare": widen}
    peers = [await join(0, **options), await join(1, device=device, **options)]
    with BusMeter() as meter:
        await asyncio.gather(*(peer.train(3) for peer in peers))
    assert 0 < max(meter.to_host, meter.to_device) / 3 < 0.15 * 512 * 512 * 4


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize(
    ("strategy", "waits"),
    [
        (Synchronous(target_batch_size=10**6, codec="int4"), 0),
        (Synchronous(target_batch_size=Adaptive(reference=10**6, largest=10**7)), 0),
        (PowerSGD(target_batch_size=10**6), 0),
        (DiLoCo(inner_steps=100), 1),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
async def test_a_batch_waits_for_the_device_once_or_never(join, device, strategy, waits, is_scaled):
    from tools.devices import standin

    peer = await join(strategy=strategy, device=device, max_grad_norm=1.0, norm=True)
    numbers = torch.full((), 2.0, device=device), torch.zeros((), device=device)
    batch = Batch(4, *numbers) if is_scaled else Batch(4)
    for _ in range(3):
        peer.compute_batch(4, 0)
        before = standin.waits()
        with BusMeter() as meter:
            await peer.drive(peer.driver.step(batch))
        assert (meter.to_host, meter.to_device) == (4 * waits + 8 * is_scaled, 0)
        if device.type == standin.NAME:
            assert standin.waits() - before == max(waits, is_scaled)


@pytest.mark.parametrize("strategy", INT4.values(), ids=INT4)
async def test_a_global_step_waits_no_more_for_more_tensors(join, device, standin, strategy):
    waits = []
    for layers in 1, 20:

        def deepen(peer, layers=layers):
            for _ in range(layers):
                peer.model.insert(2, torch.nn.Linear(16, 16).to(device))
            peer.optimize_with(torch.optim.AdamW)

        peer = await join(strategy=strategy, device=device, prepare=deepen, max_grad_norm=1.0)
        await peer.train(2)
        before = standin.waits()
        await peer.train(3)
        waits.append(standin.waits() - before)
        await peer.close()
    assert waits[0] == waits[1]


async def test_a_batch_that_is_not_finite_is_left_out(join, learner, device):
    peer = await join(target_batch_size=12, device=device, optimizer=torch.optim.SGD)
    await peer.take_batch()
    peer.backward(torch.full((4, 8), torch.inf))
    await peer.drive(peer.driver.step(Batch(4)))
    await peer.train(1)
    assert peer.applied_rounds[0].samples == 12
    peer.assert_equals(learner(optimizer=torch.optim.SGD).replay([peer], 1), tolerance=1e-6)


async def test_on_step_needs_no_copy_of_weights_that_are_the_agreed_ones(join, device):
    def clamp(peer):
        peer.model[0].weight.clamp_(-0.1, 0.1)

    peer = await join(strategy=INT4["diloco"], device=device, width=20_000, on_step=clamp)
    await peer.train(2)
    with BusMeter() as meter:
        await peer.train(3)
    assert peer.model[0].weight.abs().max().item() == pytest.approx(0.1)
    assert max(meter.to_host, meter.to_device) < 0.2 * 10 * 20_000 * 4


@pytest.mark.parametrize("capturable", [False, True])
async def test_offloading_keeps_the_optimizers_state_off_the_device(join, device, capturable):
    optimizer = partial(torch.optim.AdamW, capturable=capturable)
    donor = await join(0, device=device, offload=True, norm=True, optimizer=optimizer)
    await donor.train(3)
    assert all(each.device == device for each in donor.model.parameters())
    assert all(each.is_cpu for moments in donor.inner.state.values() for each in moments.values())
    assert donor.inner.param_groups[0]["capturable"] == capturable
    (await join(1, norm=True)).assert_equals(donor)
