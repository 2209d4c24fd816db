"""The caller's tensors and the served module may each be on an accelerator."""

import copy

import pytest
import torch
from torch import nn

from peergrad.remote import RemoteMixtureOfExperts, RemoteModule
from peergrad.remote._execution._randomness import has_own_generator

pytestmark = pytest.mark.devices


@pytest.mark.parametrize("codec", ["none", "fp16"])
def test_a_module_on_a_device_trains_from_inputs_on_one(swarm, device, codec):
    local = nn.Sequential(nn.Linear(256, 256), nn.Tanh())
    served, x = copy.deepcopy(local).to(device), torch.randn(4, 256, requires_grad=True)
    server = swarm.serve({"m": served}, optimizer=torch.optim.SGD(served.parameters(), lr=0.1))
    on_device = x.detach().to(device).requires_grad_()
    outputs = RemoteModule(swarm.dht, "m", codec=codec)(on_device)
    outputs.sum().backward()
    (expected := local(x)).sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    assert outputs.device == on_device.grad.device == on_device.device
    ours = [outputs.cpu(), on_device.grad.cpu(), server.state_dict()["modules"]["m"]]
    torch.testing.assert_close(ours, [expected, x.grad, local.state_dict()], rtol=0, atol=5e-3)


def test_a_peer_serves_a_backward_pass_while_its_own_waits_on_the_same_device(swarm, device):
    """Autograd has one thread for each device, and the caller's pass waits on that."""
    swarm.serve({"m": nn.Linear(4, 4).to(device)})
    x = torch.ones(2, 4).to(device).requires_grad_()
    with torch.autograd.set_multithreading_enabled(True):  # The stand-in has turned it off.
        RemoteModule(swarm.dht, "m", timeout=20)(x).sum().backward()
    assert x.grad.shape == x.shape


def test_dropout_on_a_device_is_repeated(swarm, device):
    if not has_own_generator(device):
        pytest.skip("the stand-in has no generator")
    dropout = nn.Dropout()
    dropout.register_buffer("place", torch.zeros(1))
    swarm.serve({"m": dropout.to(device)}, max_kept_bytes=0)
    outputs = RemoteModule(swarm.dht, "m")(x := torch.ones(500, requires_grad=True))
    outputs.sum().backward()
    assert torch.equal(x.grad, outputs)
    assert 0 < outputs.count_nonzero() < 500


def test_a_mixture_on_a_device_equals_one_on_the_cpu(swarm, device):
    swarm.serve({f"ffn.{index}": nn.Linear(4, 4) for index in range(3)})
    layer = RemoteMixtureOfExperts(swarm.dht, "ffn", in_features=4, grid_size=[3], k=2)
    x, results = torch.randn(9, 4), []
    for place in "cpu", device:
        outputs = (moved := copy.deepcopy(layer).to(place))(x.to(place))
        (outputs.sum() + moved.balancing_loss).backward()
        results.append([outputs.cpu(), moved.gate.weight.grad.cpu()])
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)
