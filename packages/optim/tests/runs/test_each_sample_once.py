"""Seeded swarms that train a whole run on dealt data, through kills, joins and partitions.

The model is the oracle: see `Tally`. It knows nothing of leases, so it checks them from outside.
"""

import asyncio
import itertools
from collections import deque
from functools import partial

import pytest
import torch

from peergrad.optim import Adaptive, DiLoCo, LocalSGD, PowerSGD, RunFinishedError, Synchronous
from peergrad.optim._ledger._lease import LeaseTerms
from peergrad.optim._ledger._schedule import DataSchedule
from peergrad.optim._local._local_state import Batch
from peergrad.optim._step._limits import StepLimits
from peergrad.utils import NetworkError

EPOCHS = 2
# None is lossy, since a codec would move the weights of other samples too.
STRATEGIES = {
    "synchronous": Synchronous(target_batch_size=48),
    "diloco": DiLoCo(inner_steps=4),
    "adaptive": Synchronous(target_batch_size=Adaptive(reference=32, largest=64)),
    "powersgd": PowerSGD(target_batch_size=48, rank=1),
    "local-sgd": LocalSGD(inner_steps=4),
    "streaming": DiLoCo(inner_steps=8, fragments=2),
}
QUICK = ("synchronous", True), ("diloco", False)


class Run:
    def __init__(self, sim, join, tally, length, **options):
        self.sim, self.random, self._tally = sim, sim.random, partial(tally, EPOCHS, length)
        self._join = partial(join, prepare=self._prepare, **options)
        self.schedule = DataSchedule(length=length, epochs=EPOCHS)
        self.peers, self.tasks, self._seeds = [], {}, itertools.count()

    def _prepare(self, peer):
        peer.model = self._tally()
        peer.optimize_with(torch.optim.SGD)

    async def add(self, seconds=None, ahead=None, **options):
        delay = self.random.choice([0, 0.05, 0.5])
        host = self.sim.add_host(delay=0.005, jitter=0.005, offload_delay=delay)
        limits = StepLimits(max_inline_bytes=0)
        peer = await self._join(next(self._seeds), host=host, limits=limits, **options)
        peer.pause, peer.waits = 0, 0
        seconds = seconds or self.random.uniform(0.2, 2)
        ahead = self.random.choice([0, 2]) if ahead is None else ahead
        self.peers.append(peer)
        size = self.random.choice([2, 4, 8])
        self.tasks[peer] = host.spawn(self._train(peer, size, seconds, ahead))
        return peer

    async def _train(self, peer, size, seconds, ahead):
        """It does what `SwarmDataLoader` does, whose waits cannot be awaited."""
        lease, schedule, loading = peer.local.lease, self.schedule, deque()
        terms = LeaseTerms(
            schedule=schedule, batch_size=size, batches_ahead=ahead, holder=str(peer.id)
        )
        await peer.drive(peer.driver.use_loader(terms))
        while not peer.peer.finished:
            while lease.can_draw and len(loading) <= ahead:
                loading.append(lease.available.first(size))
                lease.draw(loading[-1])
            if not loading:
                peer.waits += 1
                await peer.drive(peer.driver.wait_for_lease())
                continue
            pause, peer.pause, positions = peer.pause, 0, loading.popleft()
            await asyncio.sleep(seconds + pause)
            places = [each for run in positions for each in run]
            epochs = torch.tensor(list(map(schedule.epoch_of, places)))
            peer.model.zero_grad()
            peer.model(epochs, list(map(schedule.index_at, places))).backward()
            await peer.drive(peer.driver.step(Batch(len(places), positions=positions)))

    async def strike(self, fault):
        victim = self.random.choice(self.peers)
        if fault == "kill" and len(self.peers) > 2:
            self.peers.remove(victim)
            victim.host.crash()
        elif fault == "pause":
            victim.pause = self.random.uniform(5, 25)
        elif fault == "freeze":
            victim.host.freeze()
            await asyncio.sleep(self.random.uniform(0.1, 15))
            victim.host.thaw()
        elif fault == "join":
            while True:  # It may be cut off from the seed or the donors. Its owner tries again.
                try:
                    return await self.add()
                except NetworkError:
                    await asyncio.sleep(5)
        elif fault == "partition":
            side = [each.host for each in self.random.sample(self.peers, len(self.peers) // 2)]
            self.sim.partition(side, [host for host in self.sim.hosts if host not in side])
            await asyncio.sleep(self.random.uniform(1, 20))
            self.sim.heal()
        return None

    async def end(self):
        async with asyncio.timeout(1000):
            await asyncio.gather(*(self.tasks[peer] for peer in self.peers))
        for task in self.tasks.values():
            task.cancel()
        first = self.peers[0]
        assert len({(peer.history, peer.shared_digest) for peer in self.peers}) == 1
        for peer in self.peers:
            peer.model.assert_each_once(first.history.samples)
            assert torch.equal(peer.model.first, first.model.first)
        return first


@pytest.fixture(
    params=[
        pytest.param((name, overlap), id=name + "-overlap" * overlap, marks=marks)
        for name in STRATEGIES
        for overlap in (False, True)
        for marks in [[pytest.mark.large] * ((name, overlap) not in QUICK)]
    ]
)
def run(request, sim, join, tally):
    name, overlap = request.param
    return partial(Run, sim, join, tally, strategy=STRATEGIES[name], overlap=overlap)


@pytest.mark.large_after_first
@pytest.mark.seeds(2)
async def test_each_sample_counts_once_through_random_faults(sim, run):
    run, faults = run(length=601), ["kill", "pause", "freeze", "join", "partition"]
    for _ in range(4):
        await run.add()
    strikes = []
    for fault in sim.random.sample(faults, len(faults)):
        await asyncio.sleep(sim.random.uniform(0, 5))
        strikes.append(asyncio.create_task(run.strike(fault)))
    await asyncio.gather(*strikes)
    await run.end()


@pytest.mark.large
async def test_unequal_peers_wait_only_for_their_first_lease_and_at_the_end(run, until, caplog):
    run = run(length=400, min_peers=3)
    peers = [await run.add(seconds) for seconds in (0.2, 0.4, 0.6)]
    caplog.clear()
    await until(lambda: peers[0].step >= 3)
    before = [peer.waits for peer in peers]
    while peers[0].local.ledger.deal.free:
        assert [peer.waits for peer in peers] == before
        await asyncio.sleep(0.1)
    first = await run.end()
    assert first.history.empty_rounds == 1
    assert (first.model.first * first.model.second).all(), "a fragment has lost its last work"
    assert all(peer.loads == peer.replays == 0 for peer in peers)
    assert caplog.records == []


async def test_a_dataset_may_have_fewer_samples_than_there_are_peers(run):
    run = run(length=1, min_peers=4)
    await asyncio.gather(*(run.add() for _ in range(4)))
    await run.end()


@pytest.mark.parametrize("fault", ["dies", "pauses"])
async def test_the_last_samples_are_dealt_again_if_their_holder_is_lost(run, fault):
    run = run(length=20, min_peers=1)
    holder = await run.add(seconds=200)
    await asyncio.sleep(2)
    assert holder.local.lease.positions
    other = await run.add(seconds=0.1)
    if fault == "dies":
        run.peers.remove(holder)
        holder.host.crash()
    await asyncio.wait_for(asyncio.shield(run.tasks[other]), 120)
    await run.end()


@pytest.mark.large
async def test_all_peers_restart_in_mid_epoch_from_folders_of_different_ages(run, until, tmp_path):
    run = run(length=400)
    older, newer = [await run.add(0.3, checkpoint_dir=tmp_path / name) for name in "ab"]
    for peer, step in (older, 3), (newer, 10):
        await until(lambda: peer.step >= step)  # noqa: B023
        run.tasks[peer].cancel()
        await peer.close()
    run.peers.clear()
    first = await run.add(5, checkpoint_dir=tmp_path / "a")
    assert first.history == older.history
    await run.add(0.3, checkpoint_dir=tmp_path / "b")
    await until(lambda: first.step >= newer.step)
    assert first.loads == 1
    await run.end()
    for peer in run.peers:
        await peer.close()
    with pytest.raises(RunFinishedError):
        await run.add()


async def test_a_run_that_begins_again_says_so_though_its_first_round_is_empty(
    sim, join, tally, caplog
):
    for seconds in 70, 30:  # The first outlasts a renewal of the run's listing.
        assert "begun again" not in caplog.text
        run = Run(sim, join, tally, 5000, strategy=Synchronous(target_batch_size=8))
        peer = await run.add(seconds=2, ahead=0)
        await asyncio.sleep(seconds)
        peer.host.crash()
    assert caplog.text.count("has begun again from step 0") == 1
