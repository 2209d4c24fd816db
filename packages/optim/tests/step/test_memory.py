"""A peer's memory stays flat with the garbage collector off, for 200 steps."""

import asyncio
import gc
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from peergrad.averaging import BySize
from peergrad.optim import ProgressTracker, Synchronous, load_checkpoint, save_checkpoint
from peergrad.optim._step._limits import StepLimits

WIDTH = 512
MODEL_BYTES = 40 * WIDTH
# The first layer's weight takes this much even in 4 bits.
LARGE_TENSOR_BYTES = 4 * WIDTH
# A connection that breaks during its handshake leaves a buffer of half this size.
LARGE_BUFFER_BYTES = 2**13
# Worker threads handle the rounds, as they do for a model of real size.
LIMITS = StepLimits(max_inline_bytes=0)
LAPS, STEPS_PER_LAP = 4, 50


@pytest.fixture(autouse=True)
def _no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def tensor_bytes():
    """Counts the memory of all large tensors, whether they are in use or wait for the collector."""
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu]
    storages = [each.untyped_storage() for each in tensors if each.layout == torch.strided]
    sizes = {each.data_ptr(): each.nbytes() for each in storages}
    return sum(size for size in sizes.values() if size >= LARGE_TENSOR_BYTES)


def collect():
    """Returns the bytes of the large tensors and buffers that only the collector could free."""
    before = tensor_bytes()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
    finally:
        gc.set_debug(0)
    # The collector does not list these, since they refer to nothing.
    buffers = {
        id(each): sys.getsizeof(each)
        for each in gc.get_referents(*gc.garbage)
        if type(each) in (bytes, bytearray, np.ndarray)
    }
    gc.garbage.clear()
    gc.collect()
    large = [size for size in buffers.values() if size >= LARGE_BUFFER_BYTES]
    return before - tensor_bytes() + sum(large)


class Run:
    """Takes two simulated peers through laps of steps, each with the same mishaps."""

    def __init__(self, sim, join, observe, folder, **options):
        self.seen = Counter()
        self._sim, self._join, self._observe, self._folder = sim, join, observe, folder
        self._options = {"width": WIDTH, "norm": True, "limits": LIMITS, **options}
        self._peers = []

    async def start(self):
        self._observer = await self._observe()
        for seed in range(2):
            host = self._sim.add_host(delay=0.005, bandwidth=1e7)
            self._peers.append(await self._join(seed, host=host, **self._options))
            self._peers[-1].on_update = self._count_and_forget
            await self._train(self._peers, 1)

    async def take_lap(self):
        first, second = peers = self._peers
        end = first.step + STEPS_PER_LAP
        # The second peer misses a few rounds, and then more than the first has kept.
        for missed in 3, 20:
            await self._train([first], missed)
            await self._train(peers, 3)
        await asyncio.gather(self._train(peers, 6), self._break_rounds(second, 3))
        await asyncio.gather(self._train(peers, 3), self._save_from_outside())
        await second.peer.load_state_dict(load_checkpoint(self._folder))
        save_checkpoint(first.peer.state_dict(), self._folder / f"own-{end}")
        await self._train(peers, end - first.step)
        await asyncio.sleep(35)  # A donor keeps its snapshot for a while after a break.

    async def _train(self, peers, steps):
        until = self._peers[0].step + steps
        await asyncio.gather(*(peer.train(until, sizes=[32]) for peer in peers))

    async def _break_rounds(self, peer, count):
        """Each break comes a little later in its round than the last."""
        until, breaks = peer.step + count, {}
        while peer.step < until:
            await asyncio.sleep(0.005)
            if peer.client._averager.in_round and peer.step not in breaks:
                breaks[peer.step] = 0.005 * len(breaks)
                await asyncio.sleep(breaks[peer.step])
                peer.host.reset_connections()

    async def _save_from_outside(self):
        checkpoint = await self._observer.download_checkpoint()
        save_checkpoint(checkpoint, self._folder / f"step-{checkpoint['history']['step']}")

    def _count_and_forget(self, peer):
        self.seen["aborts"] += sum(each.attempts > 1 for each in peer.rounds)
        self.seen["replays"] += sum(each.is_replayed for each in peer.applied_rounds)
        self.seen["snapshots"] += len(peer.updates) - len(peer.rounds)
        for record in peer.updates, peer.batches, peer.drawn_at:
            record.clear()


async def assert_flat(run, laps=LAPS):
    await run.start()
    sizes = []
    for _ in range(laps):
        await run.take_lap()
        sizes.append(tensor_bytes())
    assert collect() == 0
    assert all(run.seen[each] for each in ("aborts", "replays", "snapshots"))
    assert sizes[-1] < sizes[0] + MODEL_BYTES


@pytest.mark.large
@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
async def test_under_every_strategy(sim, join, observe, tmp_path, strategy, overlap):
    run = Run(sim, join, observe, tmp_path, strategy=strategy, overlap=overlap)
    await assert_flat(run, laps=2 if overlap else LAPS)


@pytest.mark.large
async def test_with_the_codecs_that_those_leave_out(sim, join, observe, tmp_path):
    strategy = Synchronous(
        target_batch_size=32, codec=BySize(2 * WIDTH, large="bf16", small="fp16")
    )
    await assert_flat(Run(sim, join, observe, tmp_path, strategy=strategy))


@pytest.mark.large
def test_on_real_threads(learner, wrap, tmp_path):
    # The rounds of this model are too large to be handled on the loop.
    learners = [learner(seed, width=16 * WIDTH) for seed in range(2)]
    opts = [wrap(each, min_peers=2) for each in learners]
    tracker, sizes = ProgressTracker(wrap.connect(), "run"), []
    with tracker, ThreadPoolExecutor() as threads:
        for until in range(STEPS_PER_LAP, LAPS * STEPS_PER_LAP + 1, STEPS_PER_LAP):
            list(threads.map(type(learners[0]).train, learners, opts, [until] * 2))
            sizes.append(tensor_bytes())
            save_checkpoint(tracker.download_checkpoint(), tmp_path / f"step-{until}")
        # The other threads may still hold the last round or snapshot, but not one for each step.
        assert sizes[-1] < sizes[0] + 10 * 16 * MODEL_BYTES
