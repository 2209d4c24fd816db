"""Requests share the device in batches and in fair turns, and the queue stays within its bounds."""

import asyncio
from collections import Counter

import pytest
import torch
from torch import nn

from peergrad.p2p import RemoteError
from peergrad.remote._execution._executor import BusyError, Executor, ExecutorLimits


class Recorder(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner, self.batches = inner or nn.Tanh(), []

    def forward(self, x, factor=1):
        self.batches.append(tuple(x.shape))
        if (x == 13).any():
            raise ValueError("unlucky")
        return self.inner(x) * factor


async def all_at_once(simulated, module, requests, **options):
    """They wait together, while the server is busy with one that went before."""
    await simulated.serve({"m": module, "other": nn.Identity()}, seconds=1, **options)
    caller = await simulated.caller()
    blocker = asyncio.create_task(caller.ask("other", torch.ones(1)))
    await asyncio.sleep(0.5)
    results = await asyncio.gather(*(each(caller) for each in requests), return_exceptions=True)
    await blocker
    return results


def asking(x, **keywords):
    async def ask(caller):
        return (await caller.ask("m", x, **keywords))[0]

    return ask


async def test_requests_that_are_alike_share_a_batch_of_bounded_size(simulated):
    inputs = [torch.randn(shape) for shape in [(5, 1), (5, 2), (5, 4), (4, 1), (5, 3), (5, 1)]]
    requests = [*map(asking, inputs[:-1]), asking(inputs[-1], factor=2)]
    options = {"batch_dim": {"m": 1}, "max_batch_size": 7}
    results = await all_at_once(simulated, module := Recorder(), requests, **options)
    assert module.batches == [(5, 1), (5, 6), (4, 1), (5, 3), (5, 1)]
    torch.testing.assert_close(results, [*map(torch.tanh, inputs[:-1]), inputs[-1].tanh() * 2])


async def test_backward_passes_share_a_batch_too(simulated):
    def training(x):
        async def train(caller):
            _, forward = await caller.forward("m", x)
            return await caller.backward(forward, x)

        return train

    inputs = [torch.randn(rows, 3) for rows in (1, 2, 3, 4)]
    results = await all_at_once(simulated, module := Recorder(), map(training, inputs), batch_dim=0)
    assert module.batches[:2] == [(1, 3), (9, 3)]
    assert len(module.batches) <= 4
    torch.testing.assert_close(results, [x * (1 - x.tanh() ** 2) for x in inputs])


async def test_an_error_fails_no_other_request_of_its_batch(simulated):
    inputs = [torch.full([1], value) for value in (1.0, 1.0, 13.0, 2.0)]
    _, first, bad, last = await all_at_once(simulated, Recorder(), map(asking, inputs), batch_dim=0)
    assert (type(bad), bad.kind) == (RemoteError, "ValueError")
    torch.testing.assert_close([first, last], [inputs[0].tanh(), inputs[3].tanh()])


@pytest.mark.parametrize(
    ("inner", "batch_dim"),
    [(nn.BatchNorm1d(3), 0), (nn.Softmax(0), None), (lambda x: x.sum(), 0), (lambda x: x.T[:2], 0)],
    ids=["batch norm", "not allowed", "no rows", "rows by chance"],
)
async def test_requests_whose_rows_would_mix_run_alone(simulated, inner, batch_dim):
    inputs = [torch.randn(2 if isinstance(inner, nn.Module) else 1, 3) for _ in range(3)]
    results = await all_at_once(
        simulated, Recorder(inner), map(asking, inputs), batch_dim=batch_dim
    )
    torch.testing.assert_close(results, list(map(inner, inputs)))


async def test_a_plain_output_is_each_callers_own(simulated, caplog):
    module = nn.Identity()
    module.forward = lambda x: (x, x.max().item())
    requests = [asking(torch.full([1], value)) for value in range(3)]
    results = await all_at_once(simulated, module, requests, batch_dim=0)
    assert [largest for _, largest in results] == [0, 1, 2]
    assert "one by one" in caplog.text


async def test_small_requests_do_not_keep_a_large_one_out(simulated):
    await simulated.serve({"m": nn.Identity()}, seconds=0.1, max_bytes=100_000)
    small, large = await simulated.caller(), await simulated.caller(timeout=5)

    async def keep_asking():
        while not waiting.done():
            await small.ask("m", torch.ones(2000))

    async def ask_later():
        await asyncio.sleep(1)
        return (await large.ask("m", torch.ones(24_000)))[0].sum()

    waiting = asyncio.create_task(ask_later())
    await asyncio.gather(*(keep_asking() for _ in range(3)))
    assert waiting.result() == 24_000


async def test_a_module_that_draws_can_repeat_each_request_that_waited(simulated):
    async def masks(caller):
        outputs, forward = await caller.forward("m", torch.ones(1, 64))
        return outputs, await caller.backward(forward, torch.ones(1, 64))

    results = await all_at_once(simulated, nn.Dropout(), [masks] * 3, batch_dim=0, max_kept_bytes=0)
    assert all(torch.equal(*each) for each in results)
    assert not torch.equal(results[0][0], results[1][0])


async def test_a_request_that_was_given_up_is_not_run(simulated):
    async def impatient(caller):
        await asyncio.wait_for(caller.ask("m", torch.ones(7)), 0.2)

    requests = [impatient, asking(torch.ones(1))]
    await all_at_once(simulated, module := Recorder(), requests)
    assert module.batches == [(1,)]


async def test_a_caller_with_many_requests_gets_no_more_time_than_one_with_few(simulated):
    await simulated.serve({"m": nn.Identity()}, seconds=0.1)
    greedy, modest, served = await simulated.caller(), await simulated.caller(), Counter()

    async def keep_asking(caller, until):
        while simulated.sim.now < until:
            await caller.ask("m", torch.ones(1))
            served[caller] += simulated.sim.now < until

    until = simulated.sim.now + 10
    await asyncio.gather(*(keep_asking(each, until) for each in [greedy] * 30 + [modest] * 2))
    assert min(served.values()) >= 47


async def test_a_flood_is_told_to_wait_and_is_served_within_the_memory_limit(simulated):
    server = await simulated.serve({"m": nn.Flatten(0)}, seconds=0.1, max_bytes=100_000)
    caller, executor, peak = await simulated.caller(patience=0), server._responder.executor, 0
    flood = asyncio.gather(*(caller.ask("m", torch.full([5000], n)) for n in range(40)))
    while not flood.done():
        peak = max(peak, executor._nbytes)
        await asyncio.sleep(0.01)
    assert [outputs[0].item() for outputs, _ in flood.result()] == list(range(40))
    assert 40_000 < peak <= 100_000
    assert executor._nbytes == executor._requests == 0


def executor_for(batches, **limits):
    async def offload(function):
        await asyncio.sleep(1)
        return function()

    def run(jobs):
        batches.append(jobs)
        return jobs

    limits = ExecutorLimits(max_bytes=100, max_batch_rows=1, **limits)
    executor = Executor(run, offload, asyncio.get_running_loop().time, limits)
    return executor, asyncio.create_task(executor.run())


async def test_a_full_queue_still_has_room_for_a_newcomer(sim):
    executor, running = executor_for([])
    with executor.admit("first", 30), executor.admit("first", 20):
        with pytest.raises(BusyError), executor.admit("first", 1):
            pass
        with executor.admit("second", 50), pytest.raises(BusyError), executor.admit("third", 1):
            pass
    running.cancel()


async def test_a_caller_that_takes_no_replies_gets_no_turns_and_is_sent_away(sim):
    executor, running = executor_for(batches := [], max_wait_seconds=10)
    with executor.admit("deaf", 1) as deaf, executor.admit("other", 1) as other:
        with executor.replying(deaf, 1000):
            stuck = asyncio.create_task(executor.submit(deaf, "stuck", key=None, rows=1))
            assert await executor.submit(other, "free", key=None, rows=1) == ("free", 0)
            with pytest.raises(BusyError, match="waited too long"):
                await stuck
        await executor.submit(deaf, "later", key=None, rows=1)
    assert batches == [["free"], ["later"]]
    running.cancel()
