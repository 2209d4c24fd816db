"""Runs `Pipeline` itself on loopback, with a thread for each peer."""

import copy
import gc
import signal
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue

import pytest
import torch
from torch import nn
from torch.nn import functional

from peergrad.dht import DHT
from peergrad.optim import ModelPart, ProgressTracker, SwarmDataLoader, Synchronous
from peergrad.remote import Pipeline
from peergrad.remote._pipeline._local._gradients import GradientSums
from peergrad.utils import ClosedError

BATCHES = [(x, x.sum(1, keepdim=True)) for x in torch.linspace(-1, 1, 96).view(3, 4, 8)]


def make_model():
    torch.manual_seed(0)
    layers = nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    return nn.Sequential(*layers)


@pytest.fixture
def start():
    """Returns a pipeline for each stage of the model, and what runs a function on all of them."""
    with ExitStack() as stack:
        seed = stack.enter_context(DHT())
        threads = stack.enter_context(ThreadPoolExecutor(3))

        def start(model, **options):
            defaults = {
                "run_id": "run",
                "stages": [partial(copy.deepcopy, e) for e in (model[:1], model[1:3], model[3:])],
                "loss": functional.mse_loss,
                "optimizer": lambda module: torch.optim.SGD(module.parameters(), lr=0.05),
                "strategy": Synchronous(target_batch_size=12),
            }
            dhts = [stack.enter_context(DHT(seed.addresses)) for _ in range(3)]
            pipelines = [Pipeline(dht, **defaults | options) for dht in dhts]
            return pipelines, lambda function: list(threads.map(function, pipelines))

        start.seed = seed
        yield start


def train_alone(model, steps, device="cpu", batches=BATCHES):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(steps):
        losses = [functional.mse_loss(model(x.to(device)), y.to(device)) for x, y in batches]
        (loss := sum(losses) / len(losses)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def train(pipeline):
    with pipeline:
        while not pipeline.finished:
            loss = pipeline.step(BATCHES)
        return loss, pipeline.gather_state_dict() if pipeline.stage == 0 else None


@pytest.mark.parametrize("frozen", [slice(0), slice(0, 1), slice(1, 3)])
@pytest.mark.large_after_first
def test_the_gathered_weights_are_those_of_plain_training(start, frozen):
    model = make_model()
    model[frozen].requires_grad_(False)
    pipelines, on_all = start(model, total_steps=4)
    assert [each.stage for each in pipelines] == [0, 1, 2]
    losses, (state, *_) = zip(*on_all(train), strict=True)
    assert losses == (pytest.approx(train_alone(model, 4)),) * 3
    torch.testing.assert_close(state, model.state_dict())


class Shards:
    """It is a stream of the rows of `BATCHES`."""

    num_shards = len(BATCHES)

    def shard(self, num_shards, index):
        return list(zip(*BATCHES[index], strict=True))


@pytest.mark.large
@pytest.mark.usefixtures("unforked_workers")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_trains_a_list_of_optimizers_as_it_would_one(start, workers):
    def train_on_the_stream(pipeline):
        batches = SwarmDataLoader(Shards(), pipeline, batch_size=4, epochs=3, num_workers=workers)
        while not pipeline.finished:
            pipeline.step(batches)
        return pipeline.gather_state_dict()

    def one_for_each_weight(module):
        return [torch.optim.SGD([each], lr=0.05) for each in module.parameters()]

    model, steps = make_model(), defaultdict(list)
    (first, *_), on_all = start(model, optimizer=one_for_each_weight)
    first.module.register_forward_pre_hook(lambda _, x: steps[first.global_step].extend(x))
    state, inputs = on_all(train_on_the_stream)[0], list(map(torch.cat, steps.values()))
    rows = torch.cat([x for x, _ in BATCHES]).tolist()
    assert sorted(torch.cat(inputs).tolist()) == sorted(rows * 3)
    for x in inputs:
        train_alone(model, 1, batches=[(x, x.sum(1, keepdim=True))])
    torch.testing.assert_close(state, model.state_dict())


@pytest.mark.large
def test_a_users_value_reaches_a_monitor_beside_the_loss(start):
    pipelines, on_all = start(make_model())
    loss = on_all(lambda pipeline: pipeline.step(BATCHES))[1]
    pipelines[1].publish(validation=torch.tensor(0.25))
    bulletins = SimpleQueue()
    with ProgressTracker(start.seed, "run", on_bulletin=bulletins.put):
        while "validation" not in (values := bulletins.get(timeout=30).values):
            pass
    assert values == pytest.approx({"validation": 0.25, "loss": loss})


def replace_grad(weight):
    weight.grad = weight.grad.clone()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_are_summed_in_float32_even_if_a_hook_replaces_them(dtype):
    module = nn.Linear(1, 1, bias=False).to(dtype)
    module.weight.register_post_accumulate_grad_hook(replace_grad)
    part = ModelPart(module, torch.optim.SGD(module.parameters()), None)
    gradients = GradientSums(part, Synchronous(target_batch_size=1))
    for value in 1024, 1, 1:
        module(torch.full([1], value, dtype=dtype)).backward()
        assert gradients.collect()
    assert gradients.sums[0].item() == 1026


@pytest.mark.devices
def test_stages_on_a_device_take_the_same_steps(start, device):
    model = make_model().to(device)
    _, on_all = start(model, total_steps=3, max_grad_norm=1e9)
    torch.accelerator.synchronize()  # The threads have streams of their own.
    state = on_all(train)[0][1]
    train_alone(model, 3, device)
    torch.testing.assert_close(state, {k: each.cpu() for k, each in model.state_dict().items()})


def test_an_autocast_around_the_whole_loop_sees_each_steps_weights(start):
    def train_in_autocast(pipeline):
        pipeline.module[-1].register_forward_hook(lambda _, __, out: dtypes.add(out.dtype))
        with torch.autocast("cpu", torch.bfloat16):
            return train(pipeline)[0]

    model, dtypes = make_model(), set()
    loss = start(model, total_steps=8)[1](train_in_autocast)[0]
    assert dtypes == {torch.bfloat16}
    assert loss == pytest.approx(train_alone(model, 8), rel=0.1)


def test_ctrl_c_in_a_pass_loses_no_batch_and_no_step(start):
    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    def train_through_it(pipeline):
        if pipeline.stage == 1:
            with pytest.raises(KeyboardInterrupt):
                pipeline.step(BATCHES)
        return train(pipeline)

    model = make_model()
    pipelines, on_all = start(model, total_steps=2)
    hook = pipelines[1].module[1].weight.register_post_accumulate_grad_hook(interrupt)
    state = on_all(train_through_it)[0][1]
    train_alone(model, 2)
    torch.testing.assert_close(state, model.state_dict())


def test_a_signals_handler_can_close_a_peer_in_a_call_and_it_saves(start, tmp_path):
    pipelines, on_all = start(make_model(), checkpoint_dir=tmp_path)
    for _ in range(2):
        on_all(lambda pipeline: pipeline.step(BATCHES))
    first = pipelines[0]
    previous = signal.signal(signal.SIGTERM, lambda *_: first.close())

    def signal_when_read():
        signal.raise_signal(signal.SIGTERM)
        yield from BATCHES

    try:
        with pytest.raises(ClosedError):
            first.step(signal_when_read())
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert list(tmp_path.glob("stage-0-step-000002-*"))


def test_no_activation_or_gradient_waits_for_the_cycle_collector(start):
    pipelines, on_all = start(make_model())
    seen = []
    for each in pipelines:
        each.module.register_forward_hook(lambda _, __, out: seen.append(weakref.ref(out)))
        note = lambda weight: seen.append(weakref.ref(weight.grad))  # noqa: E731
        each.module[-1].weight.register_post_accumulate_grad_hook(note)
    gc.disable()
    try:
        on_all(lambda pipeline: pipeline.step(BATCHES))
        first_step = list(seen)
        on_all(lambda pipeline: pipeline.step(BATCHES))
        assert len(first_step) == 18
        assert not [each for each in first_step if each() is not None]
    finally:
        gc.enable()
