"""An edit that most peers make becomes the run's. A peer with any other is healed, or told."""

import asyncio
import copy

import pytest
import torch

from peergrad.averaging import NoContributorsError
from peergrad.optim import DiLoCo, PowerSGD, Synchronous
from peergrad.optim._edits import _watch
from peergrad.utils import UsageError

SYNCHRONOUS, DILOCO = Synchronous(target_batch_size=32), DiLoCo(inner_steps=4)
MODES = {
    "plain": {"strategy": SYNCHRONOUS},
    "overlap": {"strategy": SYNCHRONOUS, "overlap": True},
    "powersgd": {"strategy": PowerSGD(target_batch_size=32, rank=1)},
    "min_peers": {"strategy": SYNCHRONOUS, "min_peers": 2},
}
each_mode = pytest.mark.parametrize(
    "options",
    [
        pytest.param(MODES[name], id=name, marks=[pytest.mark.large] * (name != "plain"))
        for name in MODES
    ],
)


def train_all(peers, until):
    return asyncio.gather(*(peer.train(until) for peer in peers))


def train_editing(peer, until, edit, *, each_batch=False):
    async def train():
        while (before := peer.step) < until:
            await peer.take_batch()
            if (each_batch or peer.step != before) and peer.step < until:
                edit(peer)

    return peer.host.spawn(train())


def shrink(peer):
    peer.model[0].weight.data.mul_(0.9)


def clamp(peer):
    peer.model[0].weight.data.clamp_(-0.05, 0.05)


def update_teacher(peer):
    peer.model.ballast.data.lerp_(peer.model[2].bias.data, 0.5)


@each_mode
@pytest.mark.parametrize("value", [3.0, torch.nan])
async def test_a_peer_that_is_edited_is_healed_before_it_counts(
    join, learner, caplog, assert_one_state, options, value
):
    sick, sound = peers = [await join(0, **options) for _ in range(2)]
    await train_all(peers, 3)
    sick.model[0].weight.data[0, 0] = value
    sick.drawn_at.clear() if options.get("overlap") else sick.drawn_at.pop(sick.history, None)
    await train_all(peers, 8)
    await train_all(peers, max(peer.step for peer in peers))
    assert_one_state(peers)
    assert (sick.loads, sound.loads) == (1, 0)
    assert "0.weight" in caplog.text
    assert sick.id in sound.rounds[-1].weights
    assert sound.model[0].weight[0, 0] < 1
    if options == MODES["plain"]:
        assert sick.id not in sound.rounds[3].weights
        sound.assert_equals(learner(0).retrace(sound.history, peers), tolerance=1e-5)


@pytest.mark.parametrize("strategy", [SYNCHRONOUS, DILOCO])
@pytest.mark.parametrize(
    ("part", "steps"),
    [(slice(None), 1), pytest.param(slice(-1, None), 17, marks=pytest.mark.large)],
)
async def test_a_frozen_weight_is_healed_too(join, caplog, strategy, part, steps):
    """A dense edit shows in any slice, and a sparse one within a turn of them all."""
    sick, sound = peers = [await join(0, ballast=2**18, strategy=strategy) for _ in range(2)]
    agreed = sound.model.ballast.detach().clone()
    sick.model.ballast.data[part] = 7
    await train_all(peers, steps)
    assert torch.equal(sick.model.ballast, agreed)
    assert torch.equal(sound.model.ballast, agreed)
    assert "ballast changed outside step()" in caplog.text


async def test_a_nan_that_the_step_makes_on_one_peer_is_healed(join, assert_one_state):
    sick, sound = peers = [await join(0) for _ in range(2)]
    await train_all(peers, 2)
    sick.inner.state[sick.model[0].bias]["exp_avg"][0] = torch.nan
    await train_all(peers, 3)
    assert_one_state([sound, sick])


@pytest.mark.parametrize("count", [1, 2])
async def test_with_no_sound_peer_all_raise_and_can_go_on_once_mended(
    join, assert_one_state, count
):
    peers = [await join(0) for _ in range(count)]
    await train_all(peers, 2)
    agreed, checkpoint = peers[0].model[0].bias.detach().clone(), peers[0].peer.state_dict()
    checkpoint = copy.deepcopy(checkpoint)
    for peer in peers:
        peer.model[0].bias.data[0] = torch.nan
    for error in await asyncio.gather(*(p.train(3) for p in peers), return_exceptions=True):
        assert isinstance(error, NoContributorsError)
        assert "in 0.bias, and no other peer holds a sound state" in str(error)
    if count == 1:
        peers[0].model[0].bias.data.copy_(agreed)
    else:
        await peers[0].peer.load_state_dict(checkpoint)
        await asyncio.sleep(1)
    await train_all(peers, 5)
    assert_one_state(peers)


async def test_under_local_steps_a_nan_gives_way_to_its_anchor(join, caplog):
    alone = await join(0, strategy=DILOCO)
    await alone.train(1)
    alone.model[0].bias.data[0] = torch.nan
    await alone.train(2)
    assert alone.model[0].bias.isfinite().all()
    assert "NaNs or infinities in 0.bias" in caplog.text


@pytest.mark.parametrize("offload", [False, True])
async def test_an_edit_that_all_make_alike_is_as_in_one_process(
    join, learner, caplog, assert_one_state, offload
):
    dtype = torch.bfloat16 if offload else None
    peers = [await join(0, dtype=dtype, offload=offload) for _ in range(2)]
    await asyncio.gather(*(train_editing(peer, 6, shrink) for peer in peers))
    assert_one_state(peers)
    assert (sum(peer.loads + peer.replays for peer in peers), caplog.text) == (0, "")
    reference = learner(0)
    for step in range(6):
        shrink(reference) if step else None
        reference.backward(torch.cat([batch for each in peers for batch in each.batches[step]]))
        reference.inner.step()
        reference.scheduler.step()
    ours = peers[0].model[0].weight.float()
    torch.testing.assert_close(
        ours, reference.model[0].weight, rtol=0, atol=0.02 if offload else 1e-6
    )


@pytest.mark.large
@pytest.mark.parametrize(
    ("edit", "options"),
    [
        (shrink, MODES["plain"]),
        pytest.param(shrink, MODES["powersgd"], marks=pytest.mark.large),
        pytest.param(clamp, MODES["overlap"], marks=pytest.mark.large),
        pytest.param(update_teacher, MODES["plain"], marks=pytest.mark.large),
        pytest.param(update_teacher, {"strategy": DILOCO}, marks=pytest.mark.large),
    ],
)
async def test_a_slow_joiner_and_a_helper_end_up_equal_to_peers_that_edit_alike(
    sim, join, assert_one_shared_state, edit, options
):
    def start(peer):
        return train_editing(peer, 30, edit, each_batch=edit is clamp)

    def decay(peer):  # With it, an edit reaches the moments too.
        peer.inner.param_groups[0].update(weight_decay=0.1, decoupled_weight_decay=False)

    options = options | {"ballast": 2**15, "prepare": decay}
    first = await join(0, **options)
    helper = await join(2, is_helper=True, **options)
    training = [start(first), helper.help(30)]
    await asyncio.sleep(3)
    late = await join(
        1, host=sim.add_host(bandwidth=1e5 if edit is not update_teacher else 1e6), **options
    )
    await asyncio.gather(*training, start(late))
    assert first.loads == 0
    assert late.id in first.rounds[-1].weights
    assert_one_shared_state([first, late] + [helper] * (helper.step == first.step))


async def test_an_edit_too_large_to_log_reaches_a_late_peer_as_a_snapshot(
    join, assert_one_state, monkeypatch
):
    monkeypatch.setattr(_watch, "COPY_ALLOWANCE_BYTES", 0)
    *active, _ = peers = [await join(0, ballast=2**12) for _ in range(3)]
    for peer in active:
        peer.model.ballast.data.neg_()
    await train_all(active, 3)
    await train_all(peers, 5)
    assert_one_state(peers)
    assert [peer.loads for peer in peers] == [0, 0, 1]


def round_otherwise(peer):
    def hook(*_):
        weight = peer.model[0].weight.data
        weight.copy_(weight.nextafter(weight + 1))

    peer.inner.register_step_post_hook(hook)


@pytest.mark.parametrize(
    "hardware", [lambda peer: None, pytest.param(round_otherwise, marks=pytest.mark.large)]
)
@pytest.mark.large
async def test_a_layer_that_edits_its_weights_in_each_forward_pass_is_named(join, hardware):
    def renormalise(peer):
        def hook(layer, inputs):
            layer.weight.data.mul_(1 - inputs[0].abs().mean() / 10)

        peer.model[0].register_forward_pre_hook(hook)

    peers = [await join(0, prepare=renormalise) for _ in range(2)]
    hardware(peers[0])
    outcomes = await asyncio.gather(*(p.train(30) for p in peers), return_exceptions=True)
    [error] = filter(None, outcomes)
    assert isinstance(error, UsageError)
    assert str(error).startswith("0.weight keeps changing outside step()")
    assert max(peer.step for peer in peers) == 30
    for peer in peers:
        assert peer.peer.state_dict()["history"]["step"] == peer.step


@pytest.mark.large_after_first
@pytest.mark.parametrize("edit", [lambda peer: None, shrink])
async def test_other_rounding_is_never_an_edit(join, caplog, edit):
    peers = [await join(0), await join(0, prepare=round_otherwise)]
    await asyncio.gather(*(train_editing(peer, 10, edit) for peer in peers))
    assert (sum(peer.loads for peer in peers), caplog.text) == (0, "")
    assert len(peers[0].rounds[-1].weights) == 2


def test_a_model_that_is_converted_after_it_has_joined_is_named(learner, wrap):
    alone = learner()
    opt = wrap(alone)
    alone.model.double()
    alone.dtype = torch.float64
    with pytest.raises(UsageError, match=r"0\.weight, .* changed in shape or dtype"):
        alone.train(opt, 1)
