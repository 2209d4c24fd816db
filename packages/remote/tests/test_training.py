"""A server with an optimizer trains as plain PyTorch would, and no request can harm its weights."""

import asyncio
import copy

import pytest
import torch
from torch import nn

from peergrad.p2p import RemoteError
from peergrad.remote import ModuleServer, NoServerError, RemoteModule
from peergrad.utils import InternalError, UsageError


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize("kept", [2**30, 0])
def test_it_trains_on_integer_inputs_as_the_local_module_does(swarm, kept):
    served = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    local, frozen = copy.deepcopy(served), nn.Linear(1, 1)
    before, optimizer = copy.deepcopy(frozen), sgd(local)
    server = swarm.serve({"a": served, "b": frozen}, optimizer=sgd(served), max_kept_bytes=kept)
    remote = nn.Sequential(RemoteModule(swarm.dht, "a"), RemoteModule(swarm.dht, "b"))
    for tokens in torch.randint(9, (3, 6)):
        remote(tokens)  # A forward pass alone changes nothing.
        remote(tokens).square().mean().backward()
        before(local(tokens)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert server.steps == 3
    assert_same(served, local)
    assert_same(frozen, before)


def test_a_backward_pass_uses_the_present_weights(swarm):
    served = nn.Linear(3, 1)
    swarm.serve({"m": served}, optimizer=torch.optim.AdamW(served.parameters(), 0.1, fused=True))
    remote, x = RemoteModule(swarm.dht, "m"), torch.ones(3, requires_grad=True)
    early = remote(x)
    remote(x.detach()).backward()
    present = served.weight[0].detach().clone()
    early.backward()
    assert torch.equal(x.grad, present)


def test_a_caller_in_eval_mode_gets_its_gradient_and_trains_nothing(swarm):
    served = nn.Linear(3, 1)
    served.register_buffer("expanded", torch.arange(2).expand(2, 2))
    server = swarm.serve({"m": served}, optimizer=sgd(served))
    remote, x = RemoteModule(swarm.dht, "m"), torch.ones(3, requires_grad=True)
    remote.eval()(x).backward()
    assert (server.steps, x.grad.tolist()) == (0, served.weight[0].tolist())
    remote.train()(x).backward()
    assert server.steps == 1


def test_the_gradient_of_a_step_is_clipped(swarm):
    served = nn.Linear(3, 1, bias=False)
    before = served.weight.detach().clone()
    swarm.serve({"m": served}, optimizer=sgd(served), max_grad_norm=2)
    RemoteModule(swarm.dht, "m")(torch.full([3], 100.0)).backward()
    assert (served.weight.detach() - before).norm() == pytest.approx(0.2)


async def test_a_repeated_request_counts_once_whenever_it_comes(simulated):
    served, x = nn.Linear(2, 2), torch.ones(1, 2)
    local = copy.deepcopy(served)
    server = await simulated.serve({"m": served}, optimizer=sgd(served), seconds=1, batch_dim=0)
    caller = await simulated.caller()
    _, forward = await caller.forward("m", x)
    await asyncio.gather(*(caller.backward(forward, x, backward_id=bytes(16)) for _ in range(3)))
    assert (await caller.backward(forward, x, backward_id=bytes(16))).shape == x.shape
    local(x).backward(x)
    sgd(local).step()
    assert server.steps == 1
    assert_same(served, local)


@pytest.mark.parametrize(
    "bad",
    [torch.full([1, 2], value) for value in (torch.nan, torch.inf, 1e30)] + [torch.ones(1, 3)],
)
async def test_a_bad_gradient_is_left_out_and_those_of_its_batch_count(simulated, bad, caplog):
    served, x = nn.Linear(2, 2), torch.ones(1, 2)
    local = copy.deepcopy(served)
    server = await simulated.serve({"m": served}, optimizer=sgd(served), seconds=1, batch_dim=0)
    caller = await simulated.caller()
    passes = [(await caller.forward("m", x))[1] for _ in range(2)]
    blocker = asyncio.create_task(caller.ask("m", x))
    await asyncio.sleep(0.5)
    backwards = map(caller.backward, passes, [bad, x])
    outcome, _, _ = await asyncio.gather(*backwards, blocker, return_exceptions=True)
    local(x).backward(x)
    sgd(local).step()
    assert server.steps == 1
    assert_same(served, local)
    if bad.shape == x.shape:
        assert outcome.abs().max().nan_to_num(torch.inf) > 1e20, "a GradScaler must see it"
        assert "it has not trained" in caplog.text
    else:
        assert isinstance(outcome, RemoteError)


def test_nan_inputs_reach_neither_the_weights_nor_the_buffers(swarm):
    served = nn.BatchNorm1d(2)
    before = copy.deepcopy(served)
    swarm.serve({"m": served}, optimizer=sgd(served))
    RemoteModule(swarm.dht, "m")(torch.full([3, 2], torch.nan)).sum().backward()
    assert_same(served, before)


@pytest.mark.logs_errors
def test_an_optimizer_that_raises_stops_the_server_and_nothing_is_saved(swarm, tmp_path):
    served = nn.Linear(1, 1)
    server = swarm.serve(
        {"m": served}, optimizer=(optimizer := sgd(served)), checkpoint_dir=tmp_path
    )
    remote = RemoteModule(swarm.dht, "m", patience=0)
    remote(torch.ones(1)).backward()
    optimizer.register_step_post_hook(lambda *_: 1 / 0)
    with pytest.raises(NoServerError, match="can take over the backward pass"):
        remote(torch.ones(1)).backward()
    with pytest.raises(InternalError, match="its optimizer raised ZeroDivisionError"):
        server.wait_closed()
    server.close()
    assert not list(tmp_path.glob("*.safetensors"))


LINEAR = nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"modules": LINEAR}, "must be a dict"),
        ({"modules": {}}, "the number of modules"),
        ({"modules": {"": LINEAR}}, "a module's name"),
        ({"modules": {"m": len}}, "must be an nn.Module"),
        ({"modules": {"m": nn.Linear(1, 1, device="meta")}}, "no values yet"),
        ({"optimizer": torch.optim.SGD}, "must be a torch optimizer"),
        ({"optimizer": sgd(nn.Linear(1, 1))}, "holds no weight of these modules"),
        ({"optimizer": torch.optim.LBFGS(LINEAR.parameters())}, "needs a closure"),
        ({"batch_dim": {"n": 0}}, "none of the modules"),
        ({"batch_dim": -1}, "at least 0"),
        ({"checkpoint_dir": "folder"}, "needs an optimizer"),
        ({"codecs": "int8"}, "a list of codecs"),
    ],
)
def test_bad_arguments_are_named(swarm, arguments, cause):
    with pytest.raises(UsageError, match=cause):
        ModuleServer(swarm.dht, **{"modules": {"m": LINEAR}} | arguments)
