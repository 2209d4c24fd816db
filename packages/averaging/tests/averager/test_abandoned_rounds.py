"""A call that is cut short says what is in doubt, and leaves nothing behind."""

import asyncio
import gc

import pytest
import torch

from peergrad.averaging import RoundTimeoutError
from peergrad.averaging._commit._table import CommitTable
from peergrad.p2p.testing import current_host

SIZE = 600_000  # Four chunks to a shard.


def filled(value, size=SIZE):
    return [torch.full((size,), float(value))]


async def test_a_timeout_in_doubt_names_the_round(swarm, monkeypatch):
    leader, member = await swarm.fixed(2)
    finish = CommitTable.finish

    def finish_and_freeze_the_leader(table, round_id, digest):
        if current_host() is leader.host:
            leader.host.freeze()
        finish(table, round_id, digest)

    monkeypatch.setattr(CommitTable, "finish", finish_and_freeze_the_leader)
    tensors, leading = filled(1, 10), leader.average(filled(3, 10))
    with pytest.raises(RoundTimeoutError) as caught:
        await member.average(tensors, timeout=2)
    leader.host.thaw()
    assert caught.value.round_id == member.averager.round_in_doubt == (await leading).id
    assert await member.averager.was_committed(caught.value.round_id)
    assert tensors[0][0] == 1


@pytest.mark.large
async def test_abandoned_rounds_leave_nothing_behind(swarm):
    peers, inputs = await swarm.fixed(3, {"bandwidth": 1e7}), [filled(1, 30_000) for _ in range(3)]

    async def abandon(rounds):
        for _ in range(rounds):
            calls = [peer.average(x) for peer, x in zip(peers, inputs, strict=True)]
            await asyncio.sleep(0.012)
            assert all(peer.averager.in_round for peer in peers)
            for call in calls:
                call.cancel()
            await asyncio.sleep(0.1)
        await asyncio.sleep(700)  # Verdicts are remembered for ten minutes.
        await asyncio.gather(*map(lambda peer, x: peer.average(x), peers, inputs))
        await asyncio.sleep(1)
        gc.collect()
        return len(asyncio.all_tasks()), len(gc.get_objects())

    tasks, objects = await abandon(5)
    tasks_after, objects_after = await abandon(200)
    assert tasks_after == tasks
    assert objects_after - objects < 100


async def test_aborted_rounds_hold_no_buffers_for_the_garbage_collector(swarm):
    peers, inputs = await swarm.fixed(3, {"bandwidth": 1e7}), [filled(1) for _ in range(3)]

    async def abandon_and_list_buffers():
        calls = [peer.average(x) for peer, x in zip(peers, inputs, strict=True)]
        await asyncio.sleep(0.1)
        for call in calls:
            call.cancel()
        await asyncio.sleep(1)
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu]
        return {each.untyped_storage().data_ptr() for each in tensors if each.dtype == torch.uint8}

    gc.disable()
    try:
        first = await abandon_and_list_buffers()
        assert await abandon_and_list_buffers() == first
    finally:
        gc.enable()
