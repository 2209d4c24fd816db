import asyncio
from functools import partial

import pytest
import torch
from torch import nn

from peergrad.optim import DiLoCo, Synchronous
from peergrad.optim.testing import SimulatedPeer
from peergrad.remote import StageError
from peergrad.utils import MismatchError, UsageError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": [nn.Tanh(), nn.Tanh()]}, "stage 0 must be a function that builds it"),
        ({"stages": [nn.Tanh]}, "2 to 64 stages, not 1"),
        ({"stage": 3}, "stage must be at most 2"),
        ({"strategy": DiLoCo()}, "must be Synchronous"),
        ({"optimizer": None}, "optimizer must be a function"),
        ({"tied": [("a", "b")]}, "names by stage"),
        ({"tied": [{2: "a", -1: "b"}]}, "one name in each of two stages"),
        ({"tied": [{0: "wte.weight", 2: "head.weight"}]}, "stage 0 .* no weight 'wte.weight'"),
        ({"optimizer": torch.optim.AdamW}, "gets a module and not its parameters"),
        ({"codec": "zip"}, "unknown codec"),
    ],
)
async def test_a_bad_argument_is_named(sim, run, options, message):
    with pytest.raises(UsageError, match=message):
        await run.add(**options)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (torch.zeros(2, 3), r"a pair \(inputs, targets\), not a Tensor"),
        ((["text"], 1), "must have a row for each sample"),
    ],
)
async def test_a_bad_batch_is_named(sim, run, batch, message):
    with pytest.raises(UsageError, match=message):
        await (await run.add(0)).call("step", [batch])


async def test_a_peer_with_another_list_of_stages_is_told_which_differs(sim, run):
    await run.begin(0, 1, 2)
    first, middle, last = run.options["stages"]

    def make_other():
        return middle()

    with pytest.raises(MismatchError, match=r"stage 1 is make_other, not build\(\)"):
        await run.add(0, stages=[first, make_other, last])
    with pytest.raises(MismatchError, match="the number of stages is 4, not 3"):
        await run.add(0, stages=[first, middle, middle, last])
    with pytest.raises(MismatchError, match=r"stage 1 of the run 'run': head.weight is"):
        await run.add(1, stages=[first, last, last])
    for each in run.peers[3:]:
        await each.core.close()
    await run.train(run.step + 1)


async def test_a_tied_weight_must_be_trained_alike_in_its_stages(sim, run):
    def optimizer(module):
        return torch.optim.AdamW(module.parameters(), weight_decay=float(hasattr(module, "head")))

    first = await run.add(0, optimizer=optimizer)
    await run.add(2, optimizer=optimizer, waits=False)
    with pytest.raises(MismatchError, match=r"tied\[0\] would not stay equal.*'weight_decay': 1.0"):
        await first.train(1)


async def test_a_stage_that_raises_before_the_first_step_is_named_on_every_peer(sim, run):
    peers = [await run.add(stage) for stage in range(3)]
    peers[1].core.module.register_forward_hook(lambda *_: 1 / 0)
    errors = await asyncio.gather(*(each.train(1) for each in peers), return_exceptions=True)
    assert [type(each) for each in errors] == [StageError] * 3
    assert all("stage 1 failed in its forward pass: ZeroDivisionError" in str(e) for e in errors)
    assert isinstance(errors[1].__cause__, ZeroDivisionError)


async def test_a_replica_that_raises_later_takes_nobody_with_it(sim, run, caplog):
    first, middle, _, failing = await run.begin(0, 1, 2, 1)
    step = run.step
    for each in failing, middle:
        each.core.module.register_forward_hook(lambda *_: 1 / 0)
        tasks = [peer.train(run.step + 1) for peer in run.alive]
        with pytest.raises(StageError):
            await each.task
        await each.close()
        await asyncio.wait(tasks, timeout=60)
    assert (run.step, first.task.done()) == (step + 1, False)
    assert "stage 1 ('stage 1 failed in its forward pass: ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logits, _: logits, "a tensor of one value"),
        (lambda logits, _: (logits.mean(), -1), "must be a number"),
        (lambda logits, _: logits.mean().detach(), "depends on no weight"),
    ],
)
async def test_a_bad_loss_is_named(sim, run, loss, message):
    peers = [await run.add(stage, loss=loss) for stage in range(3)]
    errors = await asyncio.gather(*(each.train(1) for each in peers), return_exceptions=True)
    assert all(message in str(each) for each in errors)


async def test_a_bad_batch_before_the_first_step_is_named_on_every_peer(sim, run):
    peers = [await run.add(stage) for stage in range(3)]
    peers[0].batches = [{"tokens": torch.zeros(2)}]
    errors = await asyncio.gather(*(each.train(1) for each in peers), return_exceptions=True)
    assert all("a batch must be a pair" in str(each) for each in errors)


async def test_a_stage_that_gets_no_gradient_says_so(sim, run, caplog):
    peers = [await run.add(stage, tied=[]) for stage in range(3)]
    peers[1].core.module.register_forward_hook(
        lambda *a: a[2] | {"hidden": a[2]["hidden"].detach()}
    )
    await run.train(2)
    assert [caplog.text.count(f"stage {each} has had no gradient") for each in range(3)] == [
        1,
        1,
        0,
    ]


async def test_a_loader_that_is_begun_again_for_each_step_gets_a_warning(sim, run, caplog):
    first, *others = [await run.add(stage) for stage in range(3)]
    batches = [run.make_batch(number) for number in range(10)]
    for each in others:
        each.train(4)
    for source, warnings in (batches, 0), (batches, 0), (iter(batches), 1), (iter(batches), 1):
        await first.call("step", source)
        assert caplog.text.count("give it the same loader") == warnings


async def test_a_run_of_optimizers_cannot_be_joined(sim, run):
    host, model = sim.add_host(), nn.Linear(1, 1)
    make = partial(
        SimulatedPeer, host=host, run_id="run", strategy=Synchronous(target_batch_size=1)
    )
    await make(torch.optim.SGD(model.parameters()), await run.join(host)).start()
    with pytest.raises(MismatchError, match="is no pipeline"):
        await run.add(0)
