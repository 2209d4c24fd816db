"""Wherever `step()` runs out of the device's memory, the state stays whole."""

import asyncio
import gc
from functools import partial

import pytest
import torch

from peergrad.optim import Adaptive, DiLoCo, PowerSGD, Synchronous
from peergrad.optim._local._local_state import Batch
from peergrad.optim._replica import _backup
from peergrad.optim._state._state import digest_of

pytestmark = pytest.mark.devices

STRATEGIES = {
    "synchronous": Synchronous(target_batch_size=Adaptive(reference=8, largest=16), codec="int8"),
    "powersgd": PowerSGD(target_batch_size=8, rank=1),
    "diloco": DiLoCo(inner_steps=1, codec="int4"),
}
WIDTH = 64


def deepen(peer):
    """As a GPU's would, its optimizer makes a temporary for all the tensors at once."""
    for _ in range(8):
        peer.model.insert(2, torch.nn.Linear(WIDTH, WIDTH, bias=False).to(peer.device))
    peer.optimize_with(partial(torch.optim.AdamW, foreach=True))


def limit_during(peer, method, standin, monkeypatch):
    """Returns a list. While that has a number, each call of `method` gets so many bytes."""
    room, original = [], getattr(peer.local, method)

    def limited(*arguments):
        standin.Memory.limit = standin.Memory.used + room[0] if room else None
        try:
            return original(*arguments)
        finally:
            standin.Memory.limit = None

    monkeypatch.setattr(peer.local, method, limited)
    return room


@pytest.mark.parametrize("first_step", [0, 2])
@pytest.mark.parametrize("method", ["add_batch", "contribute", "apply"])
@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
async def test_the_state_stays_whole_and_the_run_goes_on(
    join, device, standin, monkeypatch, strategy, method, first_step
):
    options = {"strategy": strategy, "width": WIDTH, "prepare": deepen}
    with standin.having(defers=False):
        other, peer = await join(0, **options), await join(1, device=device, **options)
        await asyncio.gather(other.train(first_step), peer.train(first_step))
        room, failures = limit_during(peer, method, standin, monkeypatch), 0
        # The other peer waits for ours only in the round, so that it is never far ahead.
        theirs = other.train(first_step + 1, seconds=3)
        while peer.step == first_step:
            room[:] = [failures * WIDTH * WIDTH * 4]
            before = peer.shared_digest
            try:
                await peer.take_batch(seconds=0.001)
            except torch.OutOfMemoryError:
                failures += 1
                assert (peer.step, peer.shared_digest) == (first_step, before)
                assert digest_of(peer.local.source.snapshot().state) == before
                peer.peer.state_dict()
                gc.collect()
        room.clear()
        await theirs
        await asyncio.gather(other.train(first_step + 3), peer.train(first_step + 3))
        assert (peer.history, peer.shared_digest) == (other.history, other.shared_digest)
    assert peer.loads == other.loads == 0
    # The mean gradient has its memory by then, and PowerSGD's products are on another thread.
    assert failures or (method, strategy.name) == ("contribute", "power_sgd")


async def test_a_step_that_fits_in_little_room_is_copied_only_once(
    join, device, standin, monkeypatch
):
    def with_plain_sgd(peer):
        deepen(peer)
        peer.optimize_with(partial(torch.optim.SGD, momentum=0.9))

    peer = await join(target_batch_size=4, width=WIDTH, prepare=with_plain_sgd, device=device)
    await peer.train(2)
    copies, copy_to_host = [], _backup.copy_to_host
    monkeypatch.setattr(_backup, "copy_to_host", lambda x: copies.append(0) or copy_to_host(x))
    await peer.train(3)
    assert not copies
    limit_during(peer, "apply", standin, monkeypatch).append(14 * WIDTH * WIDTH * 4)
    await peer.train(8)
    assert len(copies) == 1


async def test_a_batch_after_the_error_counts_alone(join, learner, device, standin, monkeypatch):
    peer = await join(target_batch_size=12, device=device, optimizer=torch.optim.SGD)
    await peer.take_batch()
    room = limit_during(peer, "add_batch", standin, monkeypatch)
    room.append(200)
    peer.compute_batch(4, 0)
    with pytest.raises(torch.OutOfMemoryError):
        await peer.drive(peer.driver.step(Batch(4)))
    room.clear(), peer.batches.clear()
    await peer.train(1)
    peer.assert_equals(learner(optimizer=torch.optim.SGD).replay([peer], 1), tolerance=1e-6)


async def test_a_half_step_that_counts_no_versions_is_not_taken_for_undone(join, device):
    class Greedy(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data.add_(1)
            raise torch.OutOfMemoryError

    peer = await join(target_batch_size=4, device=device, optimizer=Greedy)
    with pytest.raises(torch.OutOfMemoryError):
        await peer.train(1)
    assert peer.local.source.is_torn
