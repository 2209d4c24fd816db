"""Seeded swarms that train through kills, freezes, joins and partitions, and through none."""

import asyncio
import itertools
from collections import Counter
from functools import partial

import pytest
import torch

from peergrad.optim._recovery._donor import Donor
from peergrad.optim._state._tree import digest_of_tree
from peergrad.optim._step._limits import StepLimits
from peergrad.utils import NetworkError

MODEL = {"width": 4, "norm": True, "optimizer": partial(torch.optim.SGD, momentum=0.9)}


class Swarm:
    FAULTS = ("kill", "freeze", "join", "partition")

    def __init__(self, sim, join, size, overlap=False, strategy=None):
        self.sim, self.random = sim, sim.random
        self.size, self.overlap, self._join = size, overlap, join
        self.strategy = strategy
        self.everyone, self.alive, self.training, self.joining = [], [], {}, []
        self.states = {}
        self.last_step = None
        self._seeds = itertools.count()

    async def start(self):
        await self.add()
        await asyncio.gather(*(self.add() for _ in range(self.size - 1)))
        for peer in self.alive:
            self.train(peer)

    async def add(self):
        options = {"target_batch_size": 16 * self.size, "overlap": self.overlap}
        model = MODEL if self.strategy is None else {"norm": True, "strategy": self.strategy}
        # Worker threads are slow on some hosts, so that news comes while they work.
        delay = self.random.choice([0, 0.05, 1])
        host = self.sim.add_host(delay=0.005, jitter=0.005, offload_delay=delay)
        options["limits"] = StepLimits(max_inline_bytes=0)
        peer = await self._join(next(self._seeds), host=host, **options, **model)
        peer.on_update = self.check_state
        self.check_state(peer)
        self.everyone.append(peer)
        self.alive.append(peer)
        return peer

    def check_state(self, peer):
        """Equal histories must mean equal states, whenever and however a peer gets to one."""
        digest = digest_of_tree(peer.state()) if self.strategy is None else peer.shared_digest
        assert self.states.setdefault(peer.history, digest) == digest, peer.history

    def train(self, peer):
        async def train(size, seconds):
            while self.last_step is None or peer.step < self.last_step:
                await peer.take_batch(size, seconds)

        size, seconds = self.random.choice([2, 4, 8]), self.random.uniform(0.3, 3)
        self.training[peer] = peer.host.spawn(train(size, seconds))

    async def strike(self, fault):
        victim = self.random.choice(self.alive)
        if fault == "kill" and len(self.alive) > self.size // 2:
            self.alive.remove(victim)
            victim.host.crash()
        elif fault == "freeze":
            victim.host.freeze()
            await asyncio.sleep(self.random.uniform(0.1, 15))
            victim.host.thaw()
        elif fault == "join":
            while True:  # It may be cut off from the seed or the donors. Its owner tries again.
                try:
                    return self.train(await self.add())
                except NetworkError:
                    await asyncio.sleep(5)
        elif fault == "partition":
            side = self.random.sample(self.alive, self.random.randint(1, len(self.alive) // 2))
            hosts = [peer.host for peer in side]
            self.sim.partition(hosts, [host for host in self.sim.hosts if host not in hosts])
            await asyncio.sleep(self.random.uniform(1, 30))
            self.sim.heal()
        return None

    async def suffer(self, faults):
        strikes = []
        for fault in self.random.sample(faults, len(faults)):
            await asyncio.sleep(self.random.uniform(0, 6))
            strikes.append(asyncio.create_task(self.strike(fault)))
        await asyncio.gather(*strikes)

    async def converge(self):
        async with asyncio.timeout(120):
            while not all(peer.sees_training(self.alive) for peer in self.alive):
                self.require_no_error()
                await asyncio.sleep(1)
            await self.finish(max(peer.step for peer in self.alive) + 4)

    async def finish(self, last_step):
        self.last_step = last_step
        await asyncio.gather(*(self.training[peer] for peer in self.alive))
        self.require_no_error()
        for task in self.training.values():
            task.cancel()

    def require_no_error(self):
        for task in self.training.values():
            if task.done():
                task.result()

    def assert_equals_plain_pytorch(self, learner, **options):
        reference = learner(0, **MODEL)
        reference.retrace(self.alive[0].history, self.everyone, overlap=self.overlap, **options)
        self.alive[0].assert_equals(reference, tolerance=1e-5, buffers=False)


async def survive(swarm, faults, learner, assert_one_state):
    await swarm.start()
    await swarm.suffer(faults)
    await swarm.converge()
    assert_one_state(swarm.alive)
    assert swarm.alive[0].rounds[-1].weights.keys() == {peer.id for peer in swarm.alive}
    swarm.assert_equals_plain_pytorch(learner, may_begin_fresh=True)


def pytest_generate_tests(metafunc):
    # So many seeds of the fault simulation of rounds make one of these.
    costs = {
        test_small_swarms_converge_after_random_faults: 50,
        test_small_swarms_converge_with_every_strategy: 200,
    }
    if cost := costs.get(metafunc.function):
        first, last = map(int, metafunc.config.getoption("--seeds").split(":"))
        seeds = range(first, first + -(-(last - first) // cost))
        quick = 1 if metafunc.function is test_small_swarms_converge_after_random_faults else 0
        slow = [pytest.param(seed, marks=pytest.mark.large) for seed in seeds[quick:]]
        metafunc.parametrize("sim", [*seeds[:quick], *slow], indirect=True)


async def test_small_swarms_converge_after_random_faults(sim, join, learner, assert_one_state):
    swarm = Swarm(sim, join, size=5, overlap=sim.seed % 3 == 2)
    await survive(swarm, Swarm.FAULTS * 2, learner, assert_one_state)


@pytest.mark.parametrize("overlap", [False, True])
async def test_small_swarms_converge_with_every_strategy(
    sim, join, strategy, overlap, assert_one_shared_state
):
    swarm = Swarm(sim, join, size=4, overlap=overlap, strategy=strategy)
    await swarm.start()
    await swarm.suffer(Swarm.FAULTS)
    await swarm.converge()
    assert_one_shared_state(swarm.alive)
    assert swarm.alive[0].rounds[-1].weights.keys() == {peer.id for peer in swarm.alive}


@pytest.mark.large
@pytest.mark.parametrize("sim", [0], indirect=True)
async def test_32_peers_converge_after_random_faults(sim, join, learner, assert_one_state):
    swarm = Swarm(sim, join, size=32)
    await survive(swarm, Swarm.FAULTS * 3, learner, assert_one_state)
    assert max(Counter(history.step for history in swarm.states).values()) > 1, "it never forked"


@pytest.mark.large
@pytest.mark.parametrize(("size", "overlap"), [(6, False), (6, True), (16, False)])
async def test_with_no_faults_unequal_peers_never_fork_and_download_nothing(
    sim, join, learner, monkeypatch, caplog, size, overlap
):
    requests, provide = [], Donor.provide
    monkeypatch.setattr(Donor, "provide", lambda *args: requests.append(args[1]) or provide(*args))
    swarm = Swarm(sim, join, size, overlap)
    await swarm.start()
    assert requests
    requests.clear()
    await swarm.finish(12)
    assert requests == []
    assert sorted(history.step for history in swarm.states) == list(range(13))
    assert all(len(result.weights) == size for result in swarm.alive[0].rounds)
    assert all(result.attempts == 1 for peer in swarm.alive for result in peer.rounds)
    assert caplog.records == []
    swarm.assert_equals_plain_pytorch(learner)
