"""Strikes at a run, and then checks P1 and P2 by the audit, and P3 by its going on."""

import asyncio
import contextlib
import itertools

import pytest

from peergrad.optim import Synchronous
from peergrad.p2p.testing import Simulation
from peergrad.remote._pipeline._local import _stage
from peergrad.remote._pipeline._rounds._attempt import Attempt
from peergrad.remote._pipeline._rules import _planner, _record
from peergrad.remote._pipeline._state._holder import StageHolder

TWO_OF_EACH = 0, 0, 1, 1, 2, 2


async def strike_at_write(run, stages, victim, number, strike):
    """Returns False if the victim makes fewer writes than that in a step."""
    run.options["strategy"] = Synchronous(target_batch_size=4)
    peers = await run.begin(*stages)
    host, writes, struck = peers[victim].host, itertools.count(), []

    def on_write(write):
        if write.sender is host and "/dht/" not in write.protocol and next(writes) == number:
            struck.append(strike(run, host))

    run.sim.watch_writes(after=on_write)
    await run.train(run.step + 1)
    run.sim.watch_writes()
    await asyncio.gather(*filter(None, struck))
    await run.finish_training()
    for _ in range(2):
        await run.train(run.step + 1)
    assert len({each.history for each in run.alive}) == 1
    run.audit.check()
    return bool(struck)


def kill(run, host):
    host.crash()


def freeze_for_a_while(run, host):
    async def thaw():
        await asyncio.sleep(20)
        host.thaw()

    host.freeze()
    # It must not belong to the host that it thaws.
    return run.seed_host.spawn(thaw())


def cut_off_for_a_while(run, host):
    async def heal():
        await asyncio.sleep(20)
        run.sim.heal()

    run.sim.partition([host], [each for each in run.sim.hosts if each is not host])
    return run.seed_host.spawn(heal())


def reset(run, host):
    host.reset_connections()


def sweep(new_run, stages, victim, strike):
    for number in itertools.count():
        sim = Simulation(seed=number)
        if not sim.run(
            strike_at_write(new_run(sim), stages, victim, number, strike), max_seconds=900
        ):
            break
    return number


@pytest.mark.large
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_a_replica_is_killed_at_each_message(new_run, stage):
    assert sweep(new_run, (0, 1, 2, stage), -1, kill) > 20


@pytest.mark.large
@pytest.mark.parametrize("strike", [freeze_for_a_while, cut_off_for_a_while, reset])
def test_the_only_replica_of_a_stage_is_lost_at_each_message_and_comes_back(new_run, strike):
    assert sweep(new_run, (0, 1, 2), 1, strike) > 10


async def kill_in_mid_step(run, stage, **options):
    """Returns the passes that each survivor has made in that step, of 12 micro-batches."""
    run.options["strategy"] = Synchronous(target_batch_size=24)
    peers = await run.begin(0, 1, 2, stage, **options)
    await run.train(run.step + 1)
    before = [each.passes for each in peers]
    training = asyncio.ensure_future(run.train(run.step + 1))
    await run.until(lambda: peers[-1].passes - before[-1] >= (4 if stage == 2 else 8))
    peers[-1].host.crash()
    await training
    run.audit.check()
    return [each.passes - earlier for each, earlier in zip(peers[:-1], before, strict=False)]


@pytest.mark.parametrize("stage", [1, 2])
async def test_a_killed_replica_costs_only_its_own_part(sim, run, stage):
    assert await kill_in_mid_step(run, stage) == [24, 24, 12]


async def test_the_step_is_repeated_if_too_little_may_be_kept(sim, run):
    assert (await kill_in_mid_step(run, 1, max_kept_bytes=0))[2] > 12


async def test_the_step_is_repeated_if_the_other_replica_would_draw_other_numbers(
    sim, run, monkeypatch
):
    kinds = itertools.count()
    monkeypatch.setattr(_stage, "kind_of_generator", lambda _: str(next(kinds)))
    assert (await kill_in_mid_step(run, 1))[2] > 12


async def test_a_killed_first_stage_costs_the_step_but_none_of_the_survivors_batches(sim, run):
    assert (await kill_in_mid_step(run, 0))[2] > 12
    counted = run.audit.counted_in(run.peers[0].history)
    assert len(counted[-1]) == 12


@pytest.mark.large
async def test_a_second_loss_in_the_next_stage_is_mended_too(sim, run):
    _, lost, taker, *lasts = await run.begin(
        0, 1, 1, 2, 2, strategy=Synchronous(target_batch_size=40)
    )
    training = asyncio.ensure_future(run.train(run.step + 1))
    await run.until(lambda: (attempt := lost.core._rounds.attempt) and len(attempt.counted) >= 8)
    taker.seconds = 2.0
    lost.host.crash()

    def with_gradients():
        names, todo = taker.core._neighbours.inbox, taker.core._rounds.attempt.unstarted
        return [each.micro_batch for each in names if each.is_backward and each.micro_batch in todo]

    await run.until(lambda: len(with_gradients()) >= 6)
    sender = taker.core._rounds.attempt.plan.routes[2][max(with_gradients())]
    next(each for each in lasts if each.dht.peer_id == sender).host.crash()
    await asyncio.wait_for(training, 200)
    run.audit.check()


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.large
async def test_a_new_replica_takes_a_part_of_the_step_that_is_under_way(sim, run, stage):
    peers = await run.begin(0, 1, 2, strategy=Synchronous(target_batch_size=32), seconds=0.5)
    steps, before = run.step + 1, [each.passes for each in peers]
    for each in peers:
        each.train(steps)
    await asyncio.sleep(2)
    newcomer = await run.add(stage, strategy=Synchronous(target_batch_size=32))
    await run.train(steps)
    passes = [each.passes - earlier for each, earlier in zip(peers, before, strict=True)]
    passes[stage] += newcomer.passes
    assert (passes, newcomer.passes > 4) == ([32, 32, 16], True)
    run.audit.check()


async def test_a_replica_whose_work_hangs_is_left_out(sim, run):
    *others, stuck = await run.begin(0, 1, 2, 1)
    stuck.seconds, began = 10_000, sim.now
    stuck.train(run.step + 1)
    await asyncio.gather(*(each.train(run.step + 3) for each in others))
    assert sim.now - began < 40
    run.audit.check()


async def test_a_call_that_is_cancelled_holds_nobody_up(sim, run):
    *others, leaver = await run.begin(0, 1, 2, 1)
    passes, training = leaver.passes, [each.train(run.step + 2) for each in others]
    leaver.train(run.step + 2)
    await run.until(lambda: leaver.passes > passes)
    leaver.task.cancel()
    await asyncio.wait_for(asyncio.gather(*training), 10)
    await run.train(run.step + 2)
    run.audit.check()


async def test_two_peers_that_cannot_reach_each_other_do_not_stop_the_run(sim, run, no_detours):
    first, one, last, other = await run.begin(0, 1, 2, 1)
    sim.partition([one.host], [other.host])
    steps = run.step + 3
    for each in one, other:
        each.train(steps)
    await asyncio.wait_for(asyncio.gather(first.train(steps), last.train(steps)), 120)
    run.audit.check()


@pytest.mark.large
async def test_the_side_of_a_partition_that_has_trained_more_wins(sim, run, no_detours):
    peers = await run.begin(*TWO_OF_EACH)
    sides, step = (peers[::2], peers[1::2]), run.step
    sim.partition(*([each.host for each in side] for side in sides))
    await asyncio.gather(
        *(p.train(step + n) for side, n in zip(sides, (2, 5), strict=True) for p in side)
    )
    winner = sides[1][0].history
    sim.heal()
    await run.until(lambda: all(len(each.core._roster.statuses) == 6 for each in peers))
    await run.train(step + 7)
    assert all(winner in run.audit.line_of(each.history) for each in peers)
    run.audit.check()


@pytest.mark.large
async def test_a_stage_with_no_replica_is_named_and_never_gets_fresh_weights(sim, run, caplog):
    first, middle, last = await run.begin(0, 1, 2)
    step = run.step
    middle.host.freeze()
    tasks = [each.train(step + 2) for each in (first, last)]
    newcomer = await run.add(1, waits=False)
    tasks.append(newcomer.train(step + 2))
    await asyncio.sleep(600)
    assert f"stage 1 has no replica at step {step}" in caplog.text
    assert (run.step, newcomer.history) == (step, None)
    middle.host.thaw()
    await run.train(step + 2)
    run.audit.check()


async def suffer_random_faults(run):
    sim, random = run.sim, run.sim.random
    keepers = await run.begin(0, 1, 2)
    for each in keepers:
        each.train(10_000)
    for _ in range(12):
        await asyncio.sleep(random.expovariate(1 / 1.5))
        host, fault = random.choice(run.peers).host, random.randrange(6)
        is_spare = all(host is not each.host for each in keepers)
        if fault < 2:
            (await run.add(random.choice([None, 0, 1, 2]), waits=False)).train(10_000)
        elif fault == 2 and is_spare:
            host.crash()
        elif fault == 3:
            host.reset_connections(random.choice(run.peers).host)
        elif fault == 4:
            hosts = [each.host for each in run.peers]
            side = random.sample(hosts, len(hosts) // 2)
            sim.partition(side, [each for each in hosts if each not in side])
            await asyncio.sleep(random.uniform(1, 12))
            sim.heal()
        elif fault == 5 and not host.frozen:
            host.freeze()
            await asyncio.sleep(random.uniform(1, 12))
            host.thaw()
    step = run.step
    await run.until(lambda: all(each.core.global_step > step + 3 for each in run.alive))
    assert not any(each.task.done() for each in run.alive)
    run.audit.check()


@pytest.mark.seeds(6)
@pytest.mark.large
async def test_random_faults(sim, run, no_detours):
    run.seconds = 0.2
    await suffer_random_faults(run)


# Each of these breaks the protocol in one place, and the checks above must notice.


def forget_the_lost_part(monkeypatch):
    """The replica that takes over repeats only what was still in flight, as other systems do."""
    follow = Attempt.follow

    def skip_repeats(attempt, plan, failed):
        ours = set(attempt._todo)
        follow(attempt, plan, failed)
        attempt._todo -= set(sorted(attempt._todo - ours)[:1])

    monkeypatch.setattr(Attempt, "follow", skip_repeats)
    monkeypatch.setattr(_record, "are_consistent", lambda *_: True)


def count_twice(monkeypatch):
    """A step is begun again on top of the gradients that it had."""
    monkeypatch.setattr(_stage.LocalStage, "begin_attempt", lambda _: None)
    monkeypatch.setattr(_planner, "revise", lambda broken, fresh, *_: fresh)


def draw_other_numbers(monkeypatch):
    monkeypatch.setattr(_stage, "seeded", lambda *_: contextlib.nullcontext())


@pytest.mark.parametrize("break_it", [forget_the_lost_part, count_twice, draw_other_numbers])
async def test_the_audit_notices_a_broken_protocol(sim, run, monkeypatch, break_it):
    break_it(monkeypatch)
    with pytest.raises(AssertionError, match=r"not close|Obtained"):
        await kill_in_mid_step(run, 1)


@pytest.mark.large
def test_the_sweep_notices_a_commit_that_is_forgotten_in_doubt(new_run, monkeypatch):
    def broken_run(sim):
        run, prepare = new_run(sim), StageHolder.prepare

        def keep_quiet(holder, prepared):
            prepare(holder, prepared)
            holder._roster.update(prepared_id=b"")

        monkeypatch.setattr(StageHolder, "prepare", keep_quiet)
        return run

    with pytest.raises(TimeoutError):
        sweep(broken_run, (0, 1, 2), 1, cut_off_for_a_while)
