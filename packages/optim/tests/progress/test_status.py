"""`status()`, the public tracker, and the line that each step logs."""

import asyncio
import logging
import re

import pytest

from peergrad.optim import ProgressTracker
from peergrad.utils import ClosedError, UsageError


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.large
async def test_trainers_and_observers_see_the_same_run(sim, join, observe, until, overlap):
    options = {"target_batch_size": 600, "overlap": overlap}
    fast, slow, helper = [await join(is_helper=index == 2, **options) for index in range(3)]
    tasks = [fast.train(3, seconds=0.1), slow.train(3, seconds=0.2), helper.help(3)]
    observer = await observe()
    await until(lambda: fast.step == 1)
    await asyncio.sleep(4)
    asked_at, ours, seen = sim.now, fast.driver.status(), observer.status()
    assert (ours.step, ours.last_round, seen.step) == (1, fast.rounds[0], 1 + overlap)
    for status in ours, seen:
        activities = {peer: each.activity for peer, each in status.peers.items()}
        assert activities == {fast.id: "training", slow.id: "training", helper.id: "helping"}
        assert status.peers[slow.id].samples_per_second == pytest.approx(20, rel=0.02)
        assert status.samples_per_second == pytest.approx(60, rel=0.02)
        counted = fast.local.counts.samples + slow.local.counts.samples
        assert status.samples == pytest.approx(counted, abs=8)
        assert status.target_samples == 600
        assert status.total_samples == pytest.approx(600 * (1 + overlap), rel=0.05)
    await until(lambda: fast.step == 2)
    assert ours.seconds_to_next_step == pytest.approx(sim.now - asked_at, abs=0.3)
    await asyncio.gather(*tasks)


async def test_a_paused_peer_shows_as_behind_and_a_dead_one_not_at_all(join):
    active, paused, dead = peers = [await join() for _ in range(3)]
    await asyncio.gather(*(peer.train(1) for peer in peers))
    dead.host.crash()
    await active.train(3)
    status = active.driver.status()
    assert {peer: (each.activity, each.step) for peer, each in status.peers.items()} == {
        active.id: ("training", 3),
        paused.id: ("behind", 1),
    }
    assert status.samples_per_second == pytest.approx(40, rel=0.01)


async def test_an_observer_is_neither_counted_nor_waited_for(sim, join, observe, caplog):
    observer = await observe()
    status = observer.status()
    assert (status.step, status.peers, status.seconds_to_next_step) == (0, {}, None)
    peer, began_at = await join(), sim.now
    await peer.train(3)
    assert sim.now - began_at == pytest.approx(3 * 1.6, abs=0.01)
    assert list(peer.driver.status().peers) == [peer.id]
    assert caplog.records == []


async def test_loops_of_the_users_own_share_their_progress(observe):
    trackers = [await observe(target_samples=1000) for _ in range(2)]
    watcher = await observe()
    for batches in range(1, 31):
        await asyncio.sleep(0.1)
        trackers[0].report(step=7, samples=2 * batches)
        trackers[1].report(step=7, samples=8 * batches)
    await asyncio.sleep(0.05)
    for status in watcher.status(), trackers[0].status():
        assert (status.step, status.total_samples, len(status.peers)) == (7, 0, 2)
        assert status.samples == pytest.approx(300, rel=0.1)
        assert status.seconds_to_next_step == pytest.approx(7, rel=0.2)


@pytest.mark.large
async def test_the_traffic_of_a_peer_grows_only_in_step_with_the_swarm(sim, join):
    sent = []
    sim.watch_writes(before=lambda each: sent.append(len(each.data) * (b"progress/" in each.data)))
    bytes_a_link = []
    for size in 3, 9:
        peers = [await join(width=2, target_batch_size=64 * size) for _ in range(size)]
        sent.clear()
        await asyncio.gather(*(peer.train(3) for peer in peers))
        bytes_a_link.append(sum(sent) / size / (size - 1) / 3)
        for peer in peers:
            await peer.close()
    assert bytes_a_link[1] == pytest.approx(bytes_a_link[0], rel=0.2)
    assert 0 < max(bytes_a_link) < 1000


def test_the_blocking_tracker_follows_an_optimizer(learner, wrap):
    alone = learner()
    opt = wrap(alone)
    alone.train(opt, 2)
    with ProgressTracker(wrap.connect(), "run") as tracker:
        assert tracker.status().step == opt.status().step == 2
        assert tracker.status().peers.keys() == opt.status().peers.keys()
        with pytest.raises(UsageError, match="give the tracker a target_samples"):
            tracker.report(step=0, samples=1)
    with ProgressTracker(wrap.connect(), "mine", target_samples=10) as tracker:
        tracker.report(step=3, samples=4)
        assert (tracker.status().step, tracker.status().samples) == (3, 4)
        with pytest.raises(UsageError, match="samples must be"):
            tracker.report(step=3, samples=-1)
    with pytest.raises(ClosedError):
        tracker.report(step=3, samples=5)


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_logs_one_line_a_step(learner, wrap, caplog, verbose):
    alone = learner()
    alone.train(wrap(alone, target=8, verbose=verbose), 3)
    line = r"step (\d): 8 samples from 1 peer, 8 of them ours; [\d,.]+ samples/s; the round took"
    steps = [re.match(line, message)[1] for message in caplog.messages]
    assert steps == (["1", "2", "3"] if verbose else [])


async def test_a_slow_runs_rate_is_not_logged_as_zero(join, caplog):
    caplog.set_level(logging.INFO, "peergrad.optim")
    await (await join(target_batch_size=12)).train(1, seconds=100)
    assert "; 0.04 samples/s;" in caplog.text


def test_verbose_needs_no_logging_setup(learner, wrap, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("peergrad.optim"), "propagate", False)
    alone = learner()
    alone.train(wrap(alone, verbose=True), 1)
    assert capsys.readouterr().err.startswith("step 1: 4 samples from 1 peer,")
