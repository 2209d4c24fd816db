"""Several trainers on the simulated network."""

import asyncio
import gc
import signal
import weakref

import pytest
import torch

from peergrad.averaging import AsyncAverager, RoundFailedError
from peergrad.optim._recovery._donor import Donor
from peergrad.utils import MismatchError, NetworkError


@pytest.mark.seeds(3)
async def test_unequal_peers_match_each_other_and_plain_pytorch(
    sim, join, learner, assert_one_state
):
    peers = [await join(seed) for seed in range(3)]
    await asyncio.gather(
        peers[0].train(20, sizes=(1, 9), seconds=0.05),
        peers[1].train(20, sizes=(16, 3, 5), seconds=0.2),
        peers[2].train(20, sizes=(7,), seconds=0.13),
    )
    assert_one_state(peers)
    peers[0].assert_equals(learner(0).replay(peers, 20), tolerance=1e-5)
    for step, result in enumerate(peers[0].rounds):
        assert result.weights == {peer.id: sum(map(len, peer.batches[step])) for peer in peers}


@pytest.mark.seeds(8)
async def test_peers_that_start_together_take_one_set_of_weights(sim, join, assert_one_state):
    peers = await asyncio.gather(*map(join, range(5)))
    assert_one_state(peers)
    await asyncio.gather(*(peer.train(3) for peer in peers))
    assert_one_state(peers)
    assert [peer.loads for peer in peers] == [0] * 5


@pytest.mark.seeds(4)
async def test_newcomers_never_replace_the_weights_that_they_find(sim, join, learner):
    first = await join(0)
    for newcomer in await asyncio.gather(join(1), join(1), join(1)):
        newcomer.assert_equals(learner(0))
    first.assert_equals(learner(0))


@pytest.mark.large
async def test_the_global_batch_is_near_its_target_and_fast_peers_give_more(join):
    peers = [await join(target_batch_size=400) for _ in range(4)]
    paces = [0.02, 0.05, 0.1, 0.2]
    await asyncio.gather(*map(lambda peer, pace: peer.train(10, seconds=pace), peers, paces))
    sizes = [sum(result.weights.values()) for result in peers[0].rounds]
    assert sizes == pytest.approx([400] * 10, rel=0.1)
    last = peers[0].rounds[-1].weights
    assert last[peers[0].id] > 5 * last[peers[3].id] > 0


@pytest.mark.large
async def test_a_slow_first_batch_does_not_spoil_the_first_step(join):
    peers = [await join(target_batch_size=800) for _ in range(8)]
    await asyncio.gather(*(peer.take_batch(seconds=20) for peer in peers))
    await asyncio.gather(*(peer.train(1) for peer in peers))
    assert peers[0].history.samples == pytest.approx(800, rel=0.1)


@pytest.mark.large
async def test_reports_are_paced_by_the_step_and_not_by_the_batch(join):
    peers = [await join(target_batch_size=2000) for _ in range(2)]
    sent = peers[0].host.bytes_sent
    await asyncio.gather(*(peer.train(2, sizes=(1,), seconds=0.001) for peer in peers))
    assert sum(map(len, peers[0].batches.values())) > 1500
    assert peers[0].host.bytes_sent - sent < 15_000


@pytest.mark.large
async def test_a_late_joiner_gets_the_whole_state_and_contributes(join, assert_one_state):
    early = [await join(seed) for seed in range(2)]
    training = asyncio.gather(*(peer.train(30) for peer in early))
    await asyncio.sleep(8)
    late = await join(2)
    assert 0 < late.step < 25
    await asyncio.gather(training, late.train(30))
    assert_one_state([*early, late])
    assert late.id in early[0].rounds[-1].weights
    assert [peer.loads for peer in early] == [0, 0]


async def test_with_min_peers_unmet_a_step_waits_and_says_why(join, caplog):
    first = await join(min_peers=2)
    training = first.train(1)
    await asyncio.sleep(2)
    assert "step 1 waits for more peers: the run has 1, and min_peers is 2" in caplog.text
    await asyncio.sleep(100)
    assert first.step == 0
    assert "nobody else is here; 1 of the 2 peers needed" in caplog.text
    second = await join(min_peers=2)
    await asyncio.gather(training, second.train(1))
    assert first.rounds[0].weights == {first.id: 64, second.id: 4}


@pytest.mark.large
async def test_a_paused_peer_holds_the_others_up_once_and_then_catches_up(
    sim, join, assert_one_state
):
    *active, paused = peers = [await join(seed) for seed in range(3)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    started_at = sim.now
    await asyncio.gather(*(peer.train(12) for peer in active))
    assert sim.now - started_at < 5 + 10 * 1.1
    await asyncio.gather(*(peer.train(20) for peer in peers))
    assert_one_state(peers)
    assert [peer.loads for peer in active] == [0, 0]
    assert paused.id in active[0].rounds[-1].weights


@pytest.mark.seeds(6)
async def test_the_survivors_of_a_crash_count_each_of_their_samples_once(
    sim, join, learner, assert_one_state
):
    *survivors, victim = peers = [await join(seed) for seed in range(3)]
    *training, doomed = [peer.train(10) for peer in peers]
    await asyncio.sleep(sim.random.uniform(1, 4))
    victim.host.crash()
    await asyncio.gather(*training)
    doomed.cancel()
    for step, result in enumerate(survivors[0].rounds):
        if victim.id not in result.weights:
            victim.batches[step].clear()
    assert_one_state(survivors)
    survivors[0].assert_equals(learner(0).replay(peers, 10), tolerance=1e-5)


@pytest.mark.large
async def test_a_healed_partition_ends_on_the_history_with_more_samples(
    sim, join, caplog, assert_one_state
):
    *majority, loner = peers = [await join(seed) for seed in range(3)]
    sim.partition([loner.host], [host for host in sim.hosts if host is not loner.host])
    await asyncio.gather(*(peer.train(10) for peer in majority), loner.train(4))
    sim.heal()
    await asyncio.sleep(30)
    await asyncio.gather(*(peer.train(15) for peer in peers))
    assert_one_state(peers)
    assert [peer.loads for peer in majority] == [0, 0]
    assert "was at step 4, and has loaded step 10" in caplog.text


@pytest.mark.large
@pytest.mark.parametrize(
    ("pair", "when"),
    [
        ((0, 1), "in the middle"),
        *(pytest.param((n, 2), "in the middle", marks=pytest.mark.large) for n in (0, 1)),
        *(pytest.param((0, n), "from the start", marks=pytest.mark.large) for n in (1, 2)),
    ],
    ids=str,
)
async def test_each_of_three_counts_though_two_cannot_reach_each_other(
    sim, join, assert_one_state, pair, when
):
    hosts = [sim.add_host(delay=0.02) for _ in range(3)]
    cut = [hosts[pair[0]]], [hosts[pair[1]]]
    if when == "from the start":
        sim.partition(*cut)
    peers = [await join(seed, host=host) for seed, host in enumerate(hosts)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    sim.partition(*cut)
    await asyncio.gather(*(peer.train(40) for peer in peers))
    assert_one_state(peers)
    [third] = [peer for index, peer in enumerate(peers) if index not in pair]
    for peer in peers:
        assert sum(bool(each.weights.get(peer.id)) for each in third.rounds) >= 0.8 * 40


@pytest.mark.parametrize("has_healed", [False, pytest.param(True, marks=pytest.mark.large)])
async def test_two_peers_stay_together_when_the_third_between_them_dies(
    sim, join, assert_one_state, has_healed
):
    *pair, third = peers = [await join(seed) for seed in range(3)]
    sim.partition([pair[0].host], [pair[1].host])
    seed = next(host for host in sim.hosts if host not in [peer.host for peer in peers])
    seed.freeze()  # So that the detour goes through the third.
    await asyncio.sleep(60)
    seed.thaw()
    await asyncio.sleep(40)
    assert pair[0].host.nodes[0].relay_to(pair[1].id) == third.id
    if has_healed:
        sim.heal()
        await asyncio.sleep(700)
        assert not pair[0].host.nodes[0].is_relayed(pair[1].id)

    def crash_in_a_round(write):
        if write.sender is third.host and b"header" in write.data:
            third.host.crash()
            sim.watch_writes()

    sim.watch_writes(before=crash_in_a_round)
    doomed = third.train(4)
    await asyncio.gather(*(peer.train(4) for peer in pair))
    doomed.cancel()
    assert third.host.frozen
    assert_one_state(pair)
    assert [set(each.weights) for each in pair[0].rounds] == [{peer.id for peer in pair}] * 4


async def test_a_learning_rate_that_differs_is_outvoted(join, caplog, learner, assert_one_state):
    peers = [await join(seed) for seed in range(3)]
    peers[2].inner.param_groups[0]["lr"] = 0.5
    await asyncio.gather(*(peer.train(5) for peer in peers))
    assert_one_state(peers)
    peers[2].assert_equals(learner(0).replay(peers, 5), tolerance=1e-5)
    assert [peer.loads for peer in peers] == [0, 0, 0]
    assert "step 1 is taken with the settings of most peers" in caplog.text
    assert "lr is 0.01, not 0.5" in caplog.text


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"width": 17}, r"0.weight is float32 \[17, 8\], not float32 \[16, 8\]"),
        ({"optimizer": torch.optim.SGD}, "the optimizer is SGD, not AdamW"),
        (
            {"target_batch_size": 65},
            r"the strategy is Synchronous\(target_batch_size=65, .*\), not",
        ),
    ],
)
async def test_a_peer_that_differs_is_told_how_and_disturbs_nobody(sim, join, options, difference):
    first = await join()
    training = first.train(3)
    with pytest.raises(MismatchError, match=difference):
        await join(**options)
    await training
    assert (first.loads, sim.now) == (0, pytest.approx(3 * 1.6, abs=0.5))


@pytest.mark.large
async def test_a_peer_whose_batches_take_long_still_contributes(join):
    fast, slow = await join(), await join()
    await asyncio.gather(fast.train(30), slow.train(30, seconds=40))
    assert slow.replays > 0  # Until its first batch, nobody knew how long to wait.
    assert slow.id in fast.rounds[-1].weights


async def test_a_newcomer_that_cannot_load_the_state_does_not_start_its_own(join, monkeypatch):
    async def refuse(*_):
        return None

    monkeypatch.setattr(Donor, "provide", refuse)
    await join(0)
    with pytest.raises(NetworkError, match="fail to send its state"):
        await join(1)


async def test_peers_that_freeze_different_layers_end_with_one_choice(join, assert_one_state):
    peers = [await join(), await join()]
    for peer in peers:
        peer.model[2].bias.requires_grad_(peer is peers[0])
    await asyncio.gather(*(peer.train(4) for peer in peers))
    assert_one_state(peers)
    assert peers[0].model[2].bias.requires_grad == peers[1].model[2].bias.requires_grad


async def test_a_peer_is_told_when_its_samples_are_left_out(join, caplog, assert_one_state):
    healthy, broken = peers = [await join(), await join()]
    broken.model[0].bias.register_hook(lambda grad: grad * torch.nan)
    await asyncio.gather(*(peer.train(2) for peer in peers))
    assert_one_state(peers)
    assert list(healthy.rounds[-1].weights) == [healthy.id]
    assert "batches are left out, since the gradients are not finite" in caplog.text


async def test_a_failed_round_keeps_its_gradients(join, learner, monkeypatch, caplog):
    peers, average, failures = [await join(0), await join(1)], AsyncAverager.average, [1, 2, 3]

    async def fail_at_first(*args, **options):
        if failures:
            raise RoundFailedError(f"failure {failures.pop()}")
        return await average(*args, **options)

    monkeypatch.setattr(AsyncAverager, "average", fail_at_first)
    await asyncio.gather(*(peer.train(2) for peer in peers))
    peers[0].assert_equals(learner(0).replay(peers, 2), tolerance=1e-6)
    assert caplog.text.count("step 1 has failed, and is tried again") == 3


async def test_a_peer_that_is_left_alone_says_so_once(join, caplog):
    survivor, victim = peers = [await join(), await join()]
    await asyncio.gather(*(peer.train(1) for peer in peers))
    victim.host.crash()
    await survivor.train(4)
    [message] = caplog.messages
    assert message == "step 2 is taken without any other peer: they have gone, or are behind"


async def test_a_peer_ten_times_slower_is_in_every_step(join):
    peers = [await join(seed, target_batch_size=100) for seed in range(3)]
    await asyncio.gather(
        *(peer.train(6, seconds=s) for peer, s in zip(peers, [1, 1, 10], strict=True))
    )
    assert [len(result.weights) for result in peers[0].rounds] == [3] * 6


@pytest.mark.seeds(3)  # The slow peer leads in some.
async def test_a_pause_is_not_waited_out_for_as_long_as_a_slow_peers_batches(sim, join):
    *active, _ = peers = [await join(seed, target_batch_size=12) for seed in range(3)]
    paces = [0.1, 10, 0.1]
    await asyncio.gather(*(peer.train(2, seconds=s) for peer, s in zip(peers, paces, strict=True)))
    began_at = sim.now
    await asyncio.gather(active[0].train(3), active[1].train(3, seconds=10))
    # If the slow peer leads, it gives the paused one 5 s from its own call.
    assert sim.now - began_at < (11 if active[0].id < active[1].id else 16)


@pytest.mark.parametrize("gap", [0, 1])
async def test_peers_that_evaluate_while_one_waits_all_take_the_step(sim, join, gap):
    peers = [
        await join(seed, target_batch_size=16, min_peers=fewest, host=sim.add_host(delay=0.05))
        for seed, fewest in enumerate([3, 1, 1])
    ]
    await asyncio.gather(*(peer.train(2) for peer in peers))

    async def train_after(peer, seconds):
        await asyncio.sleep(seconds)
        await peer.train(3)

    await asyncio.gather(*map(train_after, peers, [0, 10, 10 + gap]))
    assert [len(peer.rounds[-1].weights) for peer in peers] == [3] * 3


async def test_ctrl_c_just_as_a_step_is_handed_to_the_loop_skips_no_step(join, assert_one_state):
    interrupted, other = peers = [await join(seed, target_batch_size=16) for seed in range(2)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    submit, interruptions = interrupted.driver._submit, []

    def submit_and_interrupt(call):
        interrupted.driver._submit, future = submit, submit(call)
        signal.raise_signal(signal.SIGINT)
        return future

    async def train():
        while interrupted.step < 6:
            try:
                await interrupted.take_batch()
            except KeyboardInterrupt as error:
                interruptions.append(error)

    interrupted.driver._submit = submit_and_interrupt
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # In place of asyncio's.
    try:
        await asyncio.gather(interrupted.host.spawn(train()), other.train(6))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(interruptions) == 1
    assert_one_state(peers)


async def test_a_call_that_is_given_up_frees_its_gradients_without_the_collector(join):
    leader, left_out = await join(0), await join(1, min_peers=3)
    contribute, contributions = left_out.local.contribute, weakref.WeakSet()

    def note_contribution():
        contributions.add(contribution := contribute())
        return contribution

    left_out.local.contribute = note_contribution
    gc.disable()
    try:
        await asyncio.gather(leader.train(3), left_out.train(3))
        await asyncio.sleep(5)
        assert (left_out.replays, len(contributions)) == (3, 0)
    finally:
        gc.enable()


async def test_with_min_peers_above_half_a_minority_waits_and_nothing_forks(
    sim, join, until, assert_one_state
):
    *majority, loner = peers = [await join(seed, min_peers=2) for seed in range(3)]
    sim.partition([loner.host], [host for host in sim.hosts if host is not loner.host])
    waiting = loner.train(8)
    await asyncio.gather(*(peer.train(5) for peer in majority))
    assert loner.step == 0
    sim.heal()
    await until(lambda: loner.step == 5)
    await asyncio.gather(waiting, *(peer.train(8) for peer in majority))
    assert_one_state(peers)
    assert (loner.loads, loner.replays) == (0, 5)


async def test_peers_that_began_with_different_weights_end_on_one_history(
    join_apart, assert_one_state
):
    peers = await join_apart()
    assert peers[0].history != peers[1].history
    await asyncio.gather(*(peer.train(3) for peer in peers))
    assert_one_state(peers)
    assert sorted(peer.loads for peer in peers) == [0, 1]


async def test_peers_that_began_with_different_models_are_told_and_go_on(sim, join_apart, caplog):
    peers = await join_apart(width=3)
    began_at = sim.now
    await asyncio.gather(*(peer.train(3) for peer in peers))
    assert sim.now - began_at == pytest.approx(3 * 1.6, abs=0.1)
    assert caplog.text.count("1 peers train without us") == 2
    assert "0.weight is float32 [3, 8], not float32 [16, 8]" in caplog.text


async def test_peers_that_all_change_a_setting_keep_it(join, learner, assert_one_state):
    *peers, reference = [await join(0), await join(1), learner(0)]
    for each in [*peers, reference]:
        each.inner.param_groups[0]["betas"] = (0.5, 0.6)
    await asyncio.gather(*(peer.train(3) for peer in peers))
    assert_one_state(peers)
    peers[0].assert_equals(reference.replay(peers, 3), tolerance=1e-5)


async def test_a_peer_catches_up_with_one_that_steps_faster_than_a_round_trip(sim, join):
    peers = [await join(host=sim.add_host(delay=0.05), target_batch_size=16) for _ in range(2)]
    await asyncio.gather(*(peer.train(20, seconds=0.02) for peer in peers))
    assert [len(result.weights) for result in peers[0].rounds[10:]] == [2] * 10
