import asyncio
from collections import Counter

import pytest

from peergrad.optim import Synchronous
from peergrad.remote._pipeline._rules._placement import MovePolicy, SpeedModel
from peergrad.remote._pipeline._rules._plan import StageMove
from peergrad.remote._pipeline._rules._status import ReplicaStatus


@pytest.mark.large
async def test_peers_that_start_together_spread_over_the_stages(sim, run):
    peers = await asyncio.gather(*(run.add() for _ in range(6)))
    await run.train(12)
    assert Counter(each.core.stage for each in peers) == {0: 2, 1: 2, 2: 2}
    run.audit.check()


async def test_a_newcomer_takes_the_slowest_stage_and_loads_its_state(sim, run):
    peers = await run.begin(0, 1, 2, seconds=[0.05, 0.05, 0.4])
    newcomer = await run.add()
    assert (newcomer.core.stage, newcomer.history) == (2, peers[2].history)


@pytest.mark.large
async def test_a_spare_replica_moves_when_the_bottleneck_does(sim, run):
    run.options["strategy"] = Synchronous(target_batch_size=16)
    peers = [await run.add(seconds=[0.05, 0.2, 0.1]) for _ in range(4)]
    await run.train(10)
    assert sorted(each.core.stage for each in peers) == [0, 1, 1, 2]
    next(each for each in peers if each.core.stage == 2).seconds = [1.0, 4.0, 2.0]
    await run.train(16)
    assert sorted(each.core.stage for each in peers) == [0, 1, 2, 2]
    run.audit.check()


@pytest.mark.large
async def test_the_last_replica_of_a_stage_never_moves(sim, run):
    peers = [await run.add(seconds=[0.001, 1.0, 0.001]) for _ in range(3)]
    modules = [each.core.module for each in peers]
    await run.train(12)
    assert [each.core.module for each in peers] == modules


@pytest.mark.large
async def test_a_peer_that_is_to_move_stays_if_the_other_replica_has_just_gone(
    sim, run, monkeypatch
):
    *_, other = await run.begin(0, 2, 1, seconds=[0.01, 0.2, 0.01])
    mover = await run.add(seconds=[0.01, 0.2, 0.01])
    await run.train(run.step + 3)
    monkeypatch.setattr(MovePolicy, "next_move", lambda *_: StageMove(mover.dht.peer_id, 2))
    apply = mover.core._holder.apply

    async def apply_slowly(*arguments):
        await asyncio.sleep(0.1)
        other.host.crash()
        await asyncio.sleep(1)
        await apply(*arguments)

    mover.core._holder.apply = apply_slowly
    await run.train(run.step + 2)
    assert mover.core.stage == 1


@pytest.mark.large
async def test_a_peer_that_was_given_a_stage_stays_there(sim, run):
    peers = await run.begin(0, 0, 0, 1, 2, seconds=[0.001, 1.0, 0.001])
    await run.train(run.step + 8)
    assert [each.core.stage for each in peers] == [0, 0, 0, 1, 2]


async def test_a_spare_takes_over_from_the_last_replica_of_a_stage_that_closes(sim, run):
    first, middle, last = await run.begin(0, 1, 2, seconds=[0.4, 0.05, 0.05])
    spare = await run.add(seconds=[0.4, 0.05, 0.05])
    assert spare.core.stage == 0
    tasks = [each.train(run.step + 3) for each in (first, spare, last)]
    await asyncio.wait_for(asyncio.gather(middle.close(timeout=60), *tasks), 30)
    assert spare.core.stage == 1
    run.audit.check()


@pytest.mark.parametrize("speeds", [(4, 4, 4, 1, 1, 1), (1, 1, 1, 4, 4, 4), (4, 1, 1, 4, 1, 4)])
@pytest.mark.large
async def test_unequal_peers_find_the_best_placement(sim, run, speeds):
    run.options["strategy"] = Synchronous(target_batch_size=20)
    costs = [0.1, 0.1, 0.2]  # The last stage has one call for both its passes.
    peers = [await run.add(seconds=[each / speed for each in costs]) for speed in speeds]
    await run.train(24)
    capacities = Counter()
    for peer, speed in zip(peers, speeds, strict=True):
        capacities[peer.core.stage] += speed
    assert list(capacities.values()) == [5, 5, 5]


def test_peers_stop_moving_back_and_forth_on_noisy_timings():
    """Whichever peer is alone in its stage seems a fifth slower than the others."""
    policy, stages, moves = MovePolicy(), {"a": 0, "b": 1, "c": 0}, 0
    for _ in range(100):
        crowded = max(0, 1, key=list(stages.values()).count)
        statuses = {
            peer: ReplicaStatus(stage=stage, seconds={stage: 1.0 if stage == crowded else 1.2})
            for peer, stage in stages.items()
        }
        if move := policy.next_move(statuses, SpeedModel(statuses, 2)):
            stages[move.peer], moves = move.stage, moves + 1
    assert 1 < moves < 5
