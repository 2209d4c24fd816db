"""Late joiners and peers that fall behind, on the simulated network."""

import asyncio
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch

from peergrad.optim._local._updates import Round, Snapshot
from peergrad.optim._recovery._donor import Donor
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._recovery._requests import Wanted
from peergrad.optim._step._limits import StepLimits
from peergrad.utils import NetworkError

BALLAST = 2**21  # 8 MiB


@pytest.fixture
def snapshot_requests(monkeypatch):
    """How often each donor was asked for one."""
    requests, provide = Counter(), Donor.provide

    def count(donor, request):
        requests[donor] += request == Wanted.SNAPSHOT
        return provide(donor, request)

    monkeypatch.setattr(Donor, "provide", count)
    return requests


async def running_swarm(join, until, count=3, **options):
    peers = [await join(0, **options) for _ in range(count)]
    for seed, peer in enumerate(peers):
        peer.generator.manual_seed(seed)
    training = [peer.train(until) for peer in peers]
    await asyncio.sleep(3)
    return peers, training


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.large
async def test_a_joiner_contributes_after_one_download_that_outlasts_many_steps(
    sim, join, until, learner, assert_one_state, snapshot_requests, overlap
):
    options = {"ballast": BALLAST, "norm": True, "overlap": overlap, "target_batch_size": 120}
    early, training = await running_swarm(join, 45, **options)
    # A donor that is asked just as a step ends may offer another step than the rest, and sit out.
    began_at = early[0].step + 1
    await until(lambda: all(peer.step == began_at for peer in early))
    sent = [peer.host.bytes_sent for peer in early]
    late = await join(9, host=sim.add_host(bandwidth=3e5), **options)
    assert late.step > began_at + 20
    assert all(peer.host.bytes_sent - n > 2**20 for peer, n in zip(early, sent, strict=True))
    joined_at = late.step
    await asyncio.gather(*training, late.train(45))
    assert_one_state([*early, late])
    assert (late.loads, max(snapshot_requests.values())) == (0, 1)
    assert all(late.id in result.weights for result in early[0].rounds[joined_at + 2 :])
    reference = learner(0, ballast=BALLAST, norm=True)
    reference.retrace(late.history, [*early, late], overlap=overlap)
    late.assert_equals(reference, tolerance=1e-4, buffers=False)


@pytest.mark.large_after_first
@pytest.mark.parametrize("fault", ["dies", "freezes", "sends bad chunks"])
async def test_a_donor_that_fails_is_replaced(sim, join, until, assert_one_state, fault):
    *healthy, broken = peers = [await join(0, ballast=BALLAST) for _ in range(3)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    sent = broken.host.bytes_sent
    joining = asyncio.create_task(join(9, host=sim.add_host(bandwidth=1e6), ballast=BALLAST))
    await until(lambda: broken.host.bytes_sent - sent > 100_000)
    if fault == "sends bad chunks":
        broken.model.ballast.data.neg_()  # A snapshot shares the frozen weights' memory.
    else:
        broken.host.crash() if fault == "dies" else broken.host.freeze()
    late = await joining
    assert_one_state([*healthy, late])


@pytest.mark.large
@pytest.mark.usefixtures("no_detours")
async def test_nothing_changes_until_all_of_the_state_has_arrived(sim, join, until):
    peers = [await join(0, ballast=BALLAST, host=sim.add_host(bandwidth=1e6)) for _ in range(2)]
    winner, loser = peers
    sim.partition([loser.host], [winner.host])
    winner.model.ballast.data.neg_()  # So that it must travel.
    await asyncio.gather(winner.train(20), loser.train(2))
    sim.heal()
    await until(loser.is_behind)
    before, sent, loading = loser.state(), winner.host.bytes_sent, loser.train(3)
    while winner.host.bytes_sent - sent < 3 * BALLAST:
        await asyncio.sleep(0.1)
        torch.testing.assert_close(loser.state(), before, rtol=0, atol=0)
    winner.host.crash()
    await loading
    assert (loser.step, loser.loads) == (3, 0)
    assert torch.equal(loser.model.ballast, before[0]["ballast"])


async def test_frozen_weights_that_a_joiner_has_already_do_not_travel(join):
    donor = await join(0, ballast=BALLAST)
    await donor.train(2)
    sent = donor.host.bytes_sent
    (await join(0, ballast=BALLAST)).assert_equals(donor)
    assert donor.host.bytes_sent - sent < 50_000


@pytest.mark.parametrize(
    "limits",
    [{}, {"max_backlog_bytes": 0, "max_backlog_rounds": 2}, {"max_logged_bytes": 0}],
    ids=["its own patience", "its backlog", "the donors' logs"],
)
@pytest.mark.large
async def test_a_joiner_whose_link_is_too_slow_says_what_it_needs(sim, join, limits):
    options = {"width": 2000, "target_batch_size": 4, "ballast": 2**23}
    options["limits"] = StepLimits(recovery=RecoveryLimits(**limits))
    donor = await join(0, **options)
    training = donor.train(1000, seconds=1)
    with pytest.raises(NetworkError, match="commits 80,004 bytes every") as caught:
        await join(1, host=sim.add_host(bandwidth=40_000), **options)
    training.cancel()
    needed = float(re.search(r"over (\S+) Mbit/s", str(caught.value))[1])
    assert needed == pytest.approx(0.64, rel=0.25)


@pytest.mark.parametrize(("missed", "loads"), [(10, 0), (20, 1)])
@pytest.mark.large
async def test_a_few_missed_rounds_are_replayed_and_many_take_a_snapshot(
    join, learner, caplog, assert_one_state, missed, loads
):
    *active, paused = peers = [await join(seed, target_batch_size=16) for seed in range(3)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    await asyncio.gather(*(peer.train(2 + missed) for peer in active))
    await asyncio.gather(*(peer.train(30) for peer in peers))
    assert_one_state(peers)
    assert paused.loads == loads
    assert paused.replays <= 1 if loads else paused.replays == missed
    assert re.search("was at step 2, and .* its last 4 samples.* are given up", caplog.text)
    paused.assert_equals(learner(0).retrace(paused.history, peers), tolerance=1e-5)


async def test_a_joiner_gets_in_when_rounds_take_nearly_all_of_the_time(sim, join):
    options = {"target_batch_size": 8}
    early = [await join(0, host=sim.add_host(delay=0.2), **options) for _ in range(2)]
    await asyncio.sleep(2)  # Or the first would finish alone before it heard of the second.
    training = [peer.train(12, seconds=0.01) for peer in early]
    await asyncio.sleep(10)
    assert len(early[0].rounds[-1].weights) == 2
    late = await join(1, **options)
    await asyncio.gather(*training, late.train(12, seconds=0.5))
    assert late.replays == 0
    assert late.id in early[0].rounds[-1].weights


async def test_a_joiner_that_does_not_train_holds_the_others_up_only_briefly(sim, join):
    first = await join(0)
    await first.train(1)
    await join(1)
    began_at = sim.now
    await first.train(4)
    assert sim.now - began_at == pytest.approx(3 * 1.6 + 5, abs=0.5)


def with_result(update, **fields):
    return replace(update, result=replace(update.result, **fields))


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    "damage",
    [
        lambda each: replace(each, means=each.means[1:]),
        lambda each: replace(each, means=[mean.double() for mean in each.means]),
        lambda each: replace(each, trainable=b"\1"),
        lambda each: replace(each, buffers={7: torch.ones(1)}),
        lambda each: replace(each, parent=each.parent.branch(b"")),
        lambda each: replace(each, history=each.history.branch(b"")),
        lambda each: replace(each, means=[mean + 1e-6 for mean in each.means]),
        lambda each: with_result(each, weights={p: w + 1 for p, w in each.result.weights.items()}),
        lambda each: with_result(each, metadata=dict.fromkeys(each.result.metadata)),
    ],
)
async def test_rounds_that_do_not_fit_are_never_applied(
    join, monkeypatch, assert_one_state, damage
):
    active, paused = peers = [await join(), await join()]
    await active.train(3)
    to_tree = Round.to_tree
    monkeypatch.setattr(Round, "to_tree", lambda each: to_tree(damage(each)))
    await paused.train(1)
    assert [type(each) for each in paused.updates] == [Snapshot]
    assert_one_state(peers)


@pytest.mark.large
async def test_a_peer_whose_weights_have_drifted_realigns_once(join, caplog, assert_one_state):
    *_, drifter = peers = [await join(seed, target_batch_size=12) for seed in range(3)]
    await asyncio.gather(*(peer.train(2) for peer in peers))

    def round_otherwise(*_):
        hook.remove()
        drifter.model[0].bias.data.add_(1e-6)

    hook = drifter.inner.register_step_post_hook(round_otherwise)
    await asyncio.gather(*(peer.train(105) for peer in peers))
    assert_one_state(peers)
    assert [peer.loads for peer in peers] == [0, 0, 1]
    assert "our weights at step 100 differ from most peers'" in caplog.text


async def test_a_step_that_is_cut_short_is_never_served_as_the_runs_state(join, assert_one_state):
    healthy, torn = peers = [await join(), await join()]

    def fail(*_):
        hook.remove()
        raise torch.OutOfMemoryError

    hook = torn.inner.register_step_post_hook(fail)
    training = healthy.train(4)
    with pytest.raises(torch.OutOfMemoryError):
        await torn.train(4)
    assert torn.history not in [each.history for each in healthy.updates] + [healthy.history]
    await asyncio.gather(training, torn.train(4))
    assert_one_state(peers)
    assert [peer.loads for peer in peers] == [0, 1]


@pytest.mark.large
async def test_a_step_waits_for_a_replay_as_long_as_the_link_needs(sim, join):
    limits = StepLimits(joining_patience_seconds=0)
    *steady, late = peers = [
        await join(host=sim.add_host(bandwidth=1e5), width=40_000, limits=limits) for _ in range(3)
    ]
    await asyncio.gather(*(peer.train(1) for peer in peers))
    await asyncio.gather(*(peer.train(2) for peer in steady))
    assert steady[0].rounds[1].seconds["exchange"] > 2 * limits.min_patience_seconds
    await asyncio.gather(*(peer.train(3) for peer in peers))
    assert [late.id in each.weights for each in steady[0].rounds] == [True, False, True]
