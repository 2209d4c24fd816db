"""Trainers on simulated hosts, and a plain PyTorch process to compare them with."""

import asyncio
import copy
import itertools
from collections import defaultdict
from contextlib import ExitStack

import pytest
import torch

from peergrad.dht import DHT, AsyncDHT
from peergrad.optim import Optimizer, Synchronous
from peergrad.optim._replica import Replica
from peergrad.optim._trainer import Trainer


class Learner:
    """A small model with its optimizer, its scheduler and a stream of batches."""

    def __init__(self, seed=0, width=16, optimizer=torch.optim.AdamW):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(
            torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
        )
        self.inner = optimizer(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.inner, lambda step: 0.97**step)
        self.generator = torch.Generator().manual_seed(seed)
        self.batches = defaultdict(list)

    def loss(self, inputs):
        return (self.model(inputs).squeeze(1) - inputs.sum(1).sin()).square().mean()

    def backward(self, inputs):
        self.model.zero_grad()
        self.loss(inputs).backward()

    def compute_batch(self, size, step):
        self.batches[step].append(torch.randn(size, 8, generator=self.generator))
        self.backward(self.batches[step][-1])

    def replay(self, learners, steps):
        """Takes plain steps on all the batches that `learners` drew at each global step."""
        for step in range(steps):
            self.backward(torch.cat([batch for each in learners for batch in each.batches[step]]))
            self.inner.step()
            self.scheduler.step()
        return self

    def state(self):
        moments = self.inner.state_dict()["state"]
        return copy.deepcopy([self.model.state_dict(), moments, self.inner.param_groups[0]["lr"]])

    def assert_equals(self, other, tolerance=0):
        torch.testing.assert_close(self.state(), other.state(), rtol=0, atol=tolerance)


class SimulatedPeer(Learner):
    async def start(self, host, dht, target_batch_size, min_peers):
        self.host, self.id, self.rounds, self.loads = host, dht.peer_id, [], 0
        self.trainer = await Trainer(
            Replica(self.inner, self.model, self.scheduler),
            dht,
            run_id="run",
            strategy=Synchronous(target_batch_size=target_batch_size),
            min_peers=min_peers,
        ).start()
        try:
            self.trainer.apply(await self.trainer.arrive())
        except Exception:
            await self.trainer.close()
            raise
        return self

    @property
    def step(self):
        return self.trainer.history.step

    def train(self, until, sizes=(4,), seconds=0.1):
        async def train():
            for size in itertools.cycle(sizes):
                if self.step >= until:
                    return
                await asyncio.sleep(seconds)
                self.compute_batch(size, self.step)
                self.trainer.add_batch(size)
                if self.trainer.is_due():
                    self.trainer.apply(await self.trainer.next_update())
                    if self.trainer.last_round is None:
                        self.loads += 1
                    else:
                        self.rounds.append(self.trainer.last_round)

        return self.host.spawn(train())


@pytest.fixture
def learner():
    return Learner


@pytest.fixture
def join(sim):
    seed_dht = []

    async def start_seed():
        return await AsyncDHT(node=await sim.add_host().start_node()).start()

    async def join(*args, target_batch_size=64, min_peers=1, **options):
        if not seed_dht:
            seed_dht.append(asyncio.create_task(start_seed()))
        host = sim.add_host(delay=0.005, jitter=0.005)
        dht = await AsyncDHT(node=await host.start_node((await seed_dht[0]).addresses)).start()
        return await SimulatedPeer(*args, **options).start(host, dht, target_batch_size, min_peers)

    return join


@pytest.fixture
def wrap():
    with ExitStack() as stack:
        seed = stack.enter_context(DHT())

        def wrap(learner, target=4, **options):
            defaults = {
                "optimizer": learner.inner,
                "dht": stack.enter_context(DHT(seed.addresses)),
                "run_id": "run",
                "strategy": Synchronous(target_batch_size=target),
                "model": learner.model,
                "scheduler": learner.scheduler,
            }
            return stack.enter_context(Optimizer(**defaults | options))

        yield wrap
