"""A mixture of remote experts equals a local one, and does without those that fail."""

import copy
import itertools
import threading

import pytest
import torch
from torch import nn

from peergrad.remote import RemoteMixtureOfExperts, TooFewExpertsError
from peergrad.utils import UsageError

GRID = 2, 3
NAMES = [f"ffn.{row}.{column}" for row, column in itertools.product(*map(range, GRID))]


class Expert(nn.Linear):
    def __init__(self):
        super().__init__(4, 5)
        self.fault, self.calls = None, 0

    def forward(self, x):
        self.calls += 1
        return self.fault(x) if self.fault else super().forward(x).tanh()


def mixture(swarm, **options):
    return RemoteMixtureOfExperts(swarm.dht, "ffn", in_features=4, grid_size=GRID, **options)


def mix_locally(layer, experts, x, *, among=None, answering=None):
    """Routes `among` some experts, of which those that are `answering` count."""
    rows, columns = layer.gate(x).split(GRID, -1)
    scores = (rows[..., :, None] + columns[..., None, :]).flatten(-2)

    def bar(scores, names):
        return scores.masked_fill(torch.tensor([n not in names for n in NAMES]), -torch.inf)

    chosen = bar(scores, among or experts).topk(layer.k).indices
    is_chosen = torch.zeros_like(scores).scatter(-1, chosen, 1)
    weights = scores.softmax(-1) * is_chosen
    if layer.normalize:
        weights = bar(scores + is_chosen.log(), answering or NAMES).softmax(-1)
    outputs = sum(
        weights[..., NAMES.index(name), None] * nn.Linear.forward(expert, x).tanh()
        for name, expert in experts.items()
    )
    shares = is_chosen.reshape(-1, 6).mean(0) / layer.k
    return outputs, 6 * (shares * scores.softmax(-1).reshape(-1, 6).mean(0)).sum()


@pytest.fixture
def experts(swarm):
    return {name: Expert() for name in NAMES}


def serve_apart(swarm, experts, name):
    """Returns the server of `name`, and the names of the others."""
    others = {each: expert for each, expert in experts.items() if each != name}
    swarm.serve(others)
    return swarm.serve({name: experts[name]}), list(others)


@pytest.mark.parametrize(("k", "live"), [(1, NAMES), (3, NAMES), (2, NAMES[::2])])
def test_it_equals_a_local_mixture_with_one_request_an_expert(swarm, k, live):
    experts = {name: Expert() for name in live}
    serve_apart(swarm, experts, live[0])
    layer, x = mixture(swarm, k=k), torch.randn(2, 30, 4, requires_grad=True)
    results = []
    for outputs, loss in (layer(x), layer.balancing_loss), mix_locally(layer, experts, x):
        wanted = [x, layer.gate.weight]
        of_outputs = torch.autograd.grad(outputs.square().sum(), wanted, retain_graph=True)
        results.append([outputs, loss, *of_outputs, *torch.autograd.grad(loss, wanted)])
    torch.testing.assert_close(*results)
    assert all(each.abs().max() > 1e-4 for each in results[0])
    assert max(each.calls for each in experts.values()) == 1
    assert copy.deepcopy(layer)(x[0, 0]).shape == (5,)


def test_the_balancing_loss_spreads_a_gate_that_favours_one_expert(swarm, experts):
    swarm.serve(experts)
    layer, x = mixture(swarm, k=1), torch.randn(200, 4) + 2
    optimizer, losses = torch.optim.Adam(layer.parameters(), lr=0.03), []
    with torch.no_grad():
        layer.gate.weight[[0, 2]] += 0.5
    for _ in range(40):
        layer(x)
        optimizer.zero_grad()
        layer.balancing_loss.backward()
        optimizer.step()
        losses.append(layer.balancing_loss.item())
    assert (losses[0] > 4, losses[-1] < 1.3) == (True, True)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: torch.full([len(x), 5], torch.nan), "NaN or infinity"),
        (lambda x: (x, x), "one float tensor"),
    ],
)
def test_a_broken_expert_is_left_out_or_routed_around_or_named(
    swarm, experts, caplog, fault, cause
):
    _, others = serve_apart(swarm, experts, NAMES[1])
    experts[NAMES[1]].fault, x = fault, torch.randn(50, 4)
    layer = mixture(swarm, k=2)
    torch.testing.assert_close(layer(x), mix_locally(layer, experts, x, answering=others)[0])
    assert cause in caplog.text
    layer = mixture(swarm, k=1)
    torch.testing.assert_close(layer(x), mix_locally(layer, experts, x, among=others)[0])
    with pytest.raises(TooFewExpertsError, match=f"5 experts .* k_min is 6: .*{cause}"):
        mixture(swarm, k=6, k_min=6)(x)


@pytest.mark.large
def test_a_late_expert_is_left_out_and_not_waited_for_again(swarm, experts):
    _, others = serve_apart(swarm, experts, NAMES[1])
    release, layer, x = threading.Event(), mixture(swarm, k=2, timeout=2), torch.randn(50, 4)
    experts[NAMES[1]].fault = lambda x: release.wait()
    try:
        torch.testing.assert_close(layer(x), mix_locally(layer, experts, x, answering=others)[0])
        torch.testing.assert_close(layer(x), mix_locally(layer, experts, x, among=others)[0])
    finally:
        release.set()


@pytest.mark.parametrize("was_called", [False, True])
def test_top_1_routing_goes_around_a_server_that_has_left(swarm, experts, was_called):
    server, others = serve_apart(swarm, experts, NAMES[1])
    layer, x = mixture(swarm, k=1), torch.randn(50, 4)
    layer._search([torch.randn(50, size) for size in GRID], (), is_urgent=False)
    if was_called:
        layer(x)
    server.close()
    torch.testing.assert_close(layer(x), mix_locally(layer, experts, x, among=others)[0])


def test_an_expert_that_is_lost_between_the_passes_raises_or_adds_nothing(swarm, experts, caplog):
    server, _ = serve_apart(swarm, experts, NAMES[1])
    x = torch.randn(50, 4, requires_grad=True)
    strict, tolerant = mixture(swarm, k=1), mixture(swarm, k=1, backward_k_min=0)
    losses = [each(x).sum() for each in (strict, tolerant)]
    server.close()
    with pytest.raises(
        TooFewExpertsError, match=r"0 gradients .* backward_k_min is 1: .*ffn\.0\.1"
    ):
        losses[0].backward()
    losses[1].backward()
    assert "a backward pass goes on without 1 of its experts" in caplog.text
    assert x.grad.isfinite().all()
    assert x.grad.abs().amax(1).min() > 0


def test_top_1_routing_goes_on_to_the_last_server_that_is_left(swarm, experts):
    servers = [swarm.serve({name: each}) for name, each in experts.items()]
    layer, x = mixture(swarm, k=1, patience=0), torch.randn(1, 4)
    layer(torch.randn(200, 4))
    rows, columns = layer.gate(x)[0].split(GRID)
    worst = int((rows[:, None] + columns).argmin())
    for server in servers[:worst] + servers[worst + 1 :]:
        server.close()
    torch.testing.assert_close(layer(x), mix_locally(layer, experts, x, among=[NAMES[worst]])[0])


def test_a_broken_experts_nan_reaches_no_healthy_token_in_either_pass(swarm):
    swarm.serve({NAMES[0]: Expert(), NAMES[1]: (broken := Expert())})
    layer, x = mixture(swarm, k=2), torch.randn(3, 4, requires_grad=True)
    broken.fault = lambda x: (x - x).sqrt()[:, :1].expand(-1, 5)
    layer(x).sum().backward()
    assert x.grad.isfinite().all()
    broken.fault = lambda x: torch.full([len(x), 5], torch.nan)
    assert layer(torch.cat([x, torch.full([1, 4], torch.nan)]))[:3].isfinite().all()


def test_mistakes_are_named(swarm):
    swarm.serve({"fnn.0.0": Expert()})
    with pytest.raises(TooFewExpertsError, match=r"0 experts of 'ffn'.* serves 'fnn\.0\.0'"):
        mixture(swarm, k=2, patience=0)(torch.ones(4))
    with pytest.raises(UsageError, match=r"takes \[\.\.\., 4\], not \[2, 3\]"):
        mixture(swarm, k=2)(torch.ones(2, 3))
    for options in {"k": 7}, {"k": 2, "k_min": 3}, {"k": 2, "backward_k_min": 2}:
        with pytest.raises(UsageError, match="must be at most"):
            mixture(swarm, **options)
