"""Each strategy, with three unequal peers, against one process that follows its paper's formulas.

They run in float64, so that rounding cannot move a value to another step of a codec.
"""

import asyncio
import itertools

import pytest
import torch

from peergrad.averaging import Int4, Lossless, TopK
from peergrad.optim import DiLoCo, LocalSGD, PowerSGD, Synchronous

ROUNDS = 8
TOP_K = TopK(k=4, block_size=16)


@pytest.fixture
def model(learner):
    return lambda: learner(0, dtype=torch.float64)


@pytest.fixture
def train(join, assert_one_shared_state):
    async def train(strategy, **options):
        peers = [
            await join(seed, strategy=strategy, dtype=torch.float64, **options) for seed in range(3)
        ]
        await asyncio.gather(
            peers[0].train(ROUNDS, sizes=(1, 9), seconds=0.011),
            peers[1].train(ROUNDS, sizes=(16, 3, 5), seconds=0.05),
            peers[2].train(ROUNDS, sizes=(7,), seconds=0.023),
        )
        assert_one_shared_state(peers)
        assert all(len(result.weights) == 3 for result in peers[0].rounds)
        return peers

    return train


def assert_weights(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=tolerance)


def mean(values, weights):
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)


class Compressor:
    """Error feedback (Seide et al., 2014) for one tensor, on sums in place of means."""

    def __init__(self, codec, decay=1):
        self.codec, self.decay, self.errors = codec, decay, [0, 0, 0]

    def compress(self, value):
        return self.codec.decode(self.codec.encode(value), value.shape, value.dtype)

    def mean(self, values, weights):
        sums = [
            w * v + self.decay * e for v, w, e in zip(values, weights, self.errors, strict=True)
        ]
        sent = list(map(self.compress, sums))
        self.errors = [each - part for each, part in zip(sums, sent, strict=True)]
        total = sum(sent) / sum(weights)
        return total if self.codec.is_sparse else self.compress(total)


class PowerIteration:
    """Algorithms 1 and 2 of Vogels et al., 2019, for one tensor."""

    def __init__(self, index, rank):
        self.generator, self.rank = torch.Generator().manual_seed(index), rank
        self.q, self.error = None, 0

    def mean(self, values, weights):
        if values[0].shape != (16, 8):
            return mean(values, weights)
        if self.q is None:
            self.q = torch.randn(8, self.rank, dtype=torch.float64, generator=self.generator)
        m = mean(values, weights) + self.error / sum(weights)
        p = torch.linalg.qr(m @ self.q).Q
        self.q = m.T @ p
        self.error = (m - p @ self.q.T) * sum(weights)
        return p @ self.q.T


def step_on_mean_gradients(reference, peers, reducers):
    for step, result in enumerate(peers[0].rounds):
        gradients = []
        for peer in peers:
            reference.backward(torch.cat(peer.batches[step]))
            gradients.append([each.grad for each in reference.model.parameters()])
        weights = [result.weights[peer.id] for peer in peers]
        for index, parameter in enumerate(reference.model.parameters()):
            parameter.grad = reducers[index].mean([each[index] for each in gradients], weights)
        reference.inner.step()
        reference.scheduler.step()
    return reference


@pytest.mark.large_after_first
@pytest.mark.parametrize("feedback", [True, pytest.param(False, marks=pytest.mark.large)])
@pytest.mark.parametrize("codec", [Int4(), TOP_K], ids=repr)
async def test_synchronous_with_a_codec(train, model, codec, feedback):
    peers = await train(Synchronous(target_batch_size=90, codec=codec, error_feedback=feedback))
    reducers = [Compressor(codec, decay=int(feedback)) for _ in range(4)]
    peers[0].assert_equals(step_on_mean_gradients(model(), peers, reducers), tolerance=1e-9)


@pytest.mark.large_after_first
@pytest.mark.parametrize("rank", [1, 2])
async def test_power_sgd(train, model, rank):
    peers = await train(PowerSGD(target_batch_size=90, rank=rank))
    reducers = [PowerIteration(index, rank) for index in range(4)]
    peers[0].assert_equals(step_on_mean_gradients(model(), peers, reducers), tolerance=1e-5)


class Worker:
    """Takes plain steps on the batches of one peer, in their order."""

    def __init__(self, learner, peer, steps_a_round, max_grad_norm):
        self.learner, self.id, self.weights = learner, peer.id, list(learner.model.parameters())
        self.steps_a_round, self.max_grad_norm = steps_a_round, max_grad_norm
        self.queue = [(step, each) for step in sorted(peer.batches) for each in peer.batches[step]]
        self.round = self.steps = self.samples = 0

    def step(self):
        batch, inner = self.queue.pop(0)[1], self.learner.inner
        position = self.round * self.steps_a_round + min(self.steps, self.steps_a_round)
        inner.param_groups[0]["lr"] = 0.01 * 0.97**position
        self.learner.backward(batch)
        torch.nn.utils.clip_grad_norm_(self.weights, self.max_grad_norm)
        inner.step()
        self.steps, self.samples = self.steps + 1, self.samples + len(batch)

    def reach(self, result):
        """Returns its weights when the round began, and goes on until it had the result."""
        while self.samples < result.weights[self.id]:
            self.step()
        assert self.samples == result.weights[self.id]
        sent = [each.detach().clone() for each in self.weights]
        self.round, self.steps, self.samples = self.round + 1, 0, 0
        while self.queue and self.queue[0][0] < self.round:
            self.step()
        return sent


@pytest.mark.large_after_first
@pytest.mark.parametrize("overlap", [False, True])
async def test_local_sgd(train, model, overlap):
    """Stich, 2019, with the first moment averaged too."""
    peers = await train(
        LocalSGD(inner_steps=6, statistics=["exp_avg"] * (not overlap)), overlap=overlap
    )
    workers = [Worker(model(), peer, 6, torch.inf) for peer in peers]
    for result in peers[0].rounds:
        sent, weights = [w.reach(result) for w in workers], [result.weights[p.id] for p in peers]
        assert any(worker.steps for worker in workers) == overlap
        means = [mean(values, weights) for values in zip(*sent, strict=True)]
        for worker, ours in zip(workers, sent, strict=True):
            for weight, old, new in zip(worker.weights, ours, means, strict=True):
                weight.data += new - old
        for index in range(0 if overlap else 4):
            moments = [each.learner.inner.state[each.weights[index]] for each in workers]
            moment = mean([each["exp_avg"] for each in moments], weights)
            for each in moments:
                each["exp_avg"] = moment.clone()
    assert_weights(peers[0].local.checkpoint()["weights"].values(), means)
    for peer, worker in zip(peers, workers, strict=True):
        assert_weights(peer.model.parameters(), worker.weights)


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    ("settings", "overlap", "lr", "momentum", "decay"),
    [
        pytest.param({"outer_lr": 0.7, "outer_momentum": 0.9}, False, 0.7, 0.9, 1, id="DiLoCo"),
        pytest.param({"codec": Int4()}, False, 1, 0.5, 1, id="int4", marks=pytest.mark.large),
        pytest.param({"codec": Int4()}, True, 1, 0.5, 1, id="overlapped", marks=pytest.mark.large),
        pytest.param({"codec": TOP_K}, False, 2.5, 0, 0.95, id="SparseLoCo"),
        pytest.param({"fragments": 2, "mixing": 0.5}, True, 1, 0.5, 1, id="Streaming DiLoCo"),
        pytest.param(
            {"fragments": 2, "codec": Int4()},
            True,
            1,
            0.5,
            1,
            id="streaming, unmixed",
            marks=pytest.mark.large,
        ),
    ],
)
async def test_diloco(train, model, settings, overlap, lr, momentum, decay):
    """Douillard et al., 2023 and 2025, and Sarfi et al., 2025."""
    fragments = [[0], [1, 2, 3]] if "fragments" in settings else [[0, 1, 2, 3]]
    strategy = DiLoCo(inner_steps=6 * len(fragments), **settings)
    peers = await train(strategy, overlap=overlap, max_grad_norm=1)
    workers, anchors = [Worker(model(), peer, 6, 1) for peer in peers], model().model.parameters()
    anchors = [each.detach() for each in anchors]
    outer = torch.optim.SGD(anchors, lr=lr, momentum=momentum, nesterov=momentum > 0)
    reducers = [Compressor(settings.get("codec", Lossless()), decay) for _ in anchors]
    for result, fragment in zip(peers[0].rounds, itertools.cycle(fragments), strict=False):
        sent, weights = [w.reach(result) for w in workers], [result.weights[p.id] for p in peers]
        assert any(worker.steps for worker in workers) == overlap
        outer.zero_grad()
        for i in fragment:
            anchors[i].grad = reducers[i].mean([anchors[i] - each[i] for each in sent], weights)
        outer.step()
        for (worker, ours), i in itertools.product(zip(workers, sent, strict=True), fragment):
            if alpha := settings.get("mixing"):
                worker.weights[i].data = alpha * worker.weights[i].data + (1 - alpha) * anchors[i]
            else:
                worker.weights[i].data += anchors[i] - ours[i]
    assert_weights(peers[0].local.checkpoint()["weights"].values(), anchors)
    for peer, worker in zip(peers, workers, strict=True):
        assert_weights(peer.model.parameters(), worker.weights)
