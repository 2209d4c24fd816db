"""A `RemoteModule` behaves as the module that it stands for."""

import copy
import gc
import pickle
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from peergrad.averaging import Int8
from peergrad.p2p import RemoteError
from peergrad.remote import ModuleServer, NoServerError, RemoteMixtureOfExperts, RemoteModule
from peergrad.utils import ClosedError, UsageError

KEPT_OR_REPEATED = pytest.mark.parametrize("kept", [2**30, 0], ids=["kept", "repeated"])


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, others, *, scale, mask=None):
        hidden = self.linear(x.relu_()) * scale + others["bias"][0]
        return {"pair": (hidden.masked_fill(mask, 0), hidden.argmax(1)), "unused": x * 2, "n": 3}


@KEPT_OR_REPEATED
def test_nested_outputs_and_gradients_are_those_of_the_local_module(swarm, kept):
    swarm.serve({"block": (local := Nested())}, max_kept_bytes=kept)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(3, 4), (4,), (2,)]]
    mask, results = torch.rand(3, 4) < 0.5, []
    for module in RemoteModule(swarm.dht, "block"), local:
        assert local.linear.weight.grad is None
        outputs = module(leaves[0] * 1, {"bias": leaves[1:]}, scale=0.5, mask=mask)
        loss = outputs["pair"][0].mul_(2).square().sum()
        results.append([outputs, torch.autograd.grad(loss, leaves, allow_unused=True)])
        assert not outputs["pair"][1].requires_grad
    assert_same(*results)


def test_a_server_on_the_callers_own_node_is_called_too(swarm):
    x, remote = torch.randn(2, 4, requires_grad=True), RemoteModule(swarm.dht, "own", patience=0)
    with ModuleServer(swarm.dht, {"own": nn.Tanh()}):
        remote(x).sum().backward()
    torch.testing.assert_close(x.grad, 1 - x.tanh() ** 2)
    with pytest.raises(NoServerError):
        remote(x)


@KEPT_OR_REPEATED
def test_the_backward_pass_has_the_dropout_of_its_forward_pass(swarm, kept):
    swarm.serve({"drop": nn.Dropout()}, max_kept_bytes=kept, batch_dim=0)
    remote, x = RemoteModule(swarm.dht, "drop"), torch.ones(2, 500, requires_grad=True)
    first, second = remote(x), remote(x)
    assert not torch.equal(first, second)
    for outputs in first, second, checkpoint(lambda x: remote(x) * x, x, use_reentrant=False) * 1:
        [gradient] = torch.autograd.grad(outputs.sum(), x)
        assert_same(gradient != 0, outputs != 0)
        assert 400 < outputs.count_nonzero() < 600
    assert_same(remote.eval()(x), x)


def test_torchs_seed_decides_the_dropout_and_a_module_without_any_leaves_it_alone(swarm):
    swarm.serve({"drop": nn.Dropout(), "tanh": nn.Tanh()})
    remote, x, results = RemoteModule(swarm.dht, "drop"), torch.ones(100), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        results.append(remote(x).tolist())
    assert results[0] == results[1] != results[2]
    state = torch.get_rng_state()
    RemoteModule(swarm.dht, "tanh")(x)
    assert_same(torch.get_rng_state(), state)


@KEPT_OR_REPEATED
def test_a_frozen_module_keeps_its_weights_its_buffers_and_its_mode(swarm, kept):
    served = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    local, before = copy.deepcopy(served), copy.deepcopy(served.state_dict())
    swarm.serve({"norm": served}, max_kept_bytes=kept)
    remote, x = RemoteModule(swarm.dht, "norm"), torch.randn(8, 4, requires_grad=True)
    assert_same(remote.eval()(x), local.eval()(x))
    gradients = [torch.autograd.grad(each.train()(x)[0, 0], x) for each in (remote, local)]
    assert_same(*gradients)
    assert_same(served.state_dict(), before)
    assert all(each.training for each in served.modules())
    assert not remote(x.detach()).requires_grad


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", None)
        self.register_buffer("table", torch.ones(1), persistent=False)
        self.length = 1

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.mask, self.table = len(x), torch.ones(1), torch.arange(len(x))
        return x * self.table * self.mask


@KEPT_OR_REPEATED
def test_a_frozen_module_may_fill_its_caches(swarm, kept):
    swarm.serve({"m": Caching()}, max_kept_bytes=kept)
    RemoteModule(swarm.dht, "m", patience=0)(
        x := torch.ones(3, requires_grad=True)
    ).sum().backward()
    assert x.grad.tolist() == [0, 1, 2]


def test_a_pass_that_cannot_be_repeated_raises(swarm):
    def disturbed(x):
        torch.rand(extra_draws.pop() if extra_draws else 0)
        return nn.functional.dropout(x)

    extra_draws = [7, 7]
    swarm.serve({"m": Function(disturbed)}, max_kept_bytes=0)
    outputs = RemoteModule(swarm.dht, "m")(torch.ones(9, requires_grad=True))
    with pytest.raises(RemoteError, match="cannot be repeated"):
        outputs.sum().backward()


def test_what_is_kept_counts_all_the_memory_under_a_view(swarm):
    server = swarm.serve({"m": Function(lambda x: x.repeat(100_000)[:1])}, max_kept_bytes=10**6)
    for _ in range(5):
        RemoteModule(swarm.dht, "m")(torch.ones(1, requires_grad=True))
    assert len(server._core._responder.kept._passes) == 2


@pytest.mark.large
def test_a_compiled_model_may_hold_remote_modules(swarm):
    swarm.serve({"m.0": nn.Tanh()})
    mixture = RemoteMixtureOfExperts(swarm.dht, "m", in_features=4, grid_size=[1], k=1)
    model = nn.Sequential(nn.Linear(4, 4), RemoteModule(swarm.dht, "m.0"), mixture)
    compiled = torch.compile(model, backend="eager")
    with warnings.catch_warnings(action="ignore"):  # The compiler reads the `grad` of each input.
        for rows in 2, 3, 4:
            x = torch.randn(rows, 4, requires_grad=True)
            assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (compiled, model)))


def test_the_callers_autocast_holds_on_the_server(swarm):
    swarm.serve({"linear": (local := nn.Linear(8, 8))})
    x, results = torch.randn(2, 8, requires_grad=True), []
    for module in RemoteModule(swarm.dht, "linear"), local:
        with torch.autocast("cpu", torch.bfloat16):
            outputs = module(x)
        results.append([outputs, torch.autograd.grad(outputs.sum(), x)])
    assert_same(*results)


def test_a_large_tensor_can_be_changed_in_place_and_differentiated_twice(swarm):
    swarm.serve({"tanh": nn.Tanh()})
    x = torch.randn(2**20, requires_grad=True)
    loss = RemoteModule(swarm.dht, "tanh")(x).mul_(2).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 4 * (1 - x.tanh() ** 2))


def test_a_codec_holds_both_ways_and_the_server_must_know_one_that_has_no_name(swarm):
    own, x = Int8(block_size=64), torch.randn(4096, requires_grad=True)
    swarm.serve({"knows": Function(lambda x: x * x)}, codecs=[own])
    swarm.serve({"does not": Function(lambda x: x * x)})
    for name, given, codec in ("knows", own, own), ("does not", "int8", Int8()):

        def rounded(values, codec=codec):
            return codec.decode(codec.encode(values), [4096], torch.float32)

        outputs = RemoteModule(swarm.dht, name, codec=given)(x)
        assert_same(outputs, rounded(rounded(x) ** 2))
        assert_same(torch.autograd.grad(outputs, x, x)[0], rounded(2 * rounded(x) ** 2))
    with pytest.raises(UsageError, match=r"lacks the codec 'Int8.*`codecs`"):
        RemoteModule(swarm.dht, "does not", codec=own)(x)


class Unprintable(Exception):  # noqa: N818
    def __str__(self):
        raise self


def mumble(x):
    raise Unprintable


def leave(x):
    raise SystemExit("no\nmore")


@pytest.mark.parametrize(
    ("module", "kind", "text"),
    [
        (nn.Linear(3, 3), "RuntimeError", "shapes cannot be multiplied"),
        (Function(mumble), "Unprintable", "failed"),
        (Function(leave), "SystemExit", "no\nmore"),
        (Function(lambda x: {x}), "UsageError", "its outputs cannot be sent: there is a set"),
        (Function(lambda x: x.exp().mul_(2)), "RuntimeError", "modified by an inplace operation"),
    ],
)
def test_an_error_in_the_module_comes_with_its_type_and_text(swarm, module, kind, text):
    swarm.serve({"bad": module, "good": nn.Identity()})
    x = torch.ones(2, 2, requires_grad=True)
    with pytest.raises(RemoteError, match=f"'bad' on .* raised {kind}: .*{text}") as caught:
        RemoteModule(swarm.dht, "bad")(x).sum().backward()
    assert caught.value.kind == kind
    assert_same(RemoteModule(swarm.dht, "good")(x), x)


def test_mistakes_are_named(swarm):
    swarm.serve({"block": nn.Tanh(), "head": nn.Tanh()}, max_bytes=10_000)
    remote, x = RemoteModule(swarm.dht, "block"), torch.ones(2, requires_grad=True)
    with pytest.raises(NoServerError, match=r"nobody serves 'haed'.* serves 'head', 'block'$"):
        RemoteModule(swarm.dht, "haed", patience=0)(x)
    with pytest.raises(UsageError, match=r"takes 16,777,2\d\d bytes, and its max_bytes is 10,000"):
        remote(torch.ones(2**22))
    with pytest.raises(UsageError, match=r"arguments of 'block' cannot be sent: there is a range"):
        remote(range(2))
    with pytest.raises(UsageError, match="no second derivative"):
        torch.autograd.grad(remote(x).sum(), x, create_graph=True)
    with pytest.raises(UsageError, match="state_dict"):
        pickle.dumps(remote)
    outputs = remote(changed := x * 1)
    changed.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs.sum().backward()
    assert_same(copy.deepcopy(remote)(x), x.tanh())
    swarm.dht.close()
    with pytest.raises(ClosedError):
        remote(x)


def test_modules_run_on_a_thread_of_their_own_and_never_on_the_loop(swarm):
    server = swarm.serve({"where": Function(lambda: threading.current_thread().name)})
    assert RemoteModule(swarm.dht, "where")() == "peergrad-executor"
    thread = server._core._thread._thread
    server.close()
    thread.join()


def test_no_tensor_waits_for_the_cycle_collector(swarm):
    seen = []

    def note(x):
        seen.extend(map(weakref.ref, [x.untyped_storage(), (y := x.exp()).untyped_storage()]))
        return y

    swarm.serve({"exp": Function(note), "other": nn.Identity()})
    remote, losses = RemoteModule(swarm.dht, "exp"), []
    gc.disable()
    try:
        for _ in range(3):
            x = torch.randn(5, requires_grad=True) * 1
            losses.append((y := remote(x)).sum())
            losses[-1].backward()
            seen.extend(weakref.ref(each.untyped_storage()) for each in (x, y))
        del x, y
        RemoteModule(swarm.dht, "other")(torch.ones(1))  # Both loops have then moved on.
        assert [each() for each in seen] == [None] * 12
    finally:
        gc.enable()
