"""The user's own state and metric are the same on every peer, and after a restart."""

import asyncio
import copy

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from peergrad.optim import DiLoCo, Metric, Synchronous, load_checkpoint, save_checkpoint
from peergrad.optim._state._tree import digest_of_tree
from peergrad.utils import MismatchError, UsageError

TWO_KINDS = pytest.mark.parametrize(
    "strategy", [Synchronous(target_batch_size=16), DiLoCo(inner_steps=4)], ids=["sync", "diloco"]
)


class Box:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def add_ema(peer):
    peer.ema = AveragedModel(peer.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    return {"ema": peer.ema}


def update_ema(peer):
    peer.ema.update_parameters(peer.model)


WITH_EMA = {"shared_state": add_ema, "on_step": update_ema}


@pytest.mark.large_after_first
@pytest.mark.parametrize("overlap", [False, True])
async def test_an_ema_is_the_same_on_peers_that_join_late_or_pause(join, strategy, overlap, caplog):
    options = {"strategy": strategy, "overlap": overlap, **WITH_EMA}
    first, second = [await join(seed, **options) for seed in range(2)]
    training = first.train(seconds=0.3)
    await second.train(2)
    third = await join(2, **options)
    await third.train(6)
    await asyncio.gather(second.train(9), third.train(9))
    await asyncio.gather(third.peer.finish(), second.train(), training)
    assert second.replays
    assert len({digest_of_tree(dict(p.ema.state_dict())) for p in (first, second, third)}) == 1
    assert first.ema.n_averaged == first.step
    assert "shared_state" not in caplog.text


@TWO_KINDS
async def test_an_ema_is_the_same_after_a_restart(join, strategy, tmp_path):
    first = await join(0, strategy=strategy, checkpoint_dir=tmp_path, **WITH_EMA)
    await first.train(3)
    await first.close()
    resumed = await join(1, strategy=strategy, checkpoint_dir=tmp_path, **WITH_EMA)
    resumed.generator = first.generator
    await resumed.train(6)
    await resumed.close()
    unbroken = await join(0, strategy=strategy, **WITH_EMA)
    await unbroken.train(6)
    torch.testing.assert_close(resumed.ema.state_dict(), unbroken.ema.state_dict(), rtol=0, atol=0)


def with_plateau(peer):
    peer.scheduler = [ReduceLROnPlateau(peer.inner, factor=0.5, patience=0)]


@pytest.mark.large_after_first
@TWO_KINDS
@pytest.mark.parametrize("overlap", [False, True])
async def test_a_plateau_scheduler_takes_each_agreed_value_once(join, strategy, overlap, caplog):
    options = {"strategy": strategy, "overlap": overlap, "prepare": with_plateau}
    peers = [await join(seed, **options) for seed in range(2)]

    async def train(peer, values):
        for step, value in zip((2, 5, 8), values, strict=True):
            await peer.train(step)
            peer.peer.submit_metric(value)
        await peer.train(11)

    # Alone, the first would see no plateau, and the second two.
    await asyncio.gather(train(peers[0], [3.0, 2.0, 1.0]), train(peers[1], [1.0, 1.0, 5.0]))
    peers.append(await join(2, **options))
    for peer in peers:
        assert peer.peer.metric == Metric(8, 3.0)
        assert (peer.scheduler[0].last_epoch, peer.scheduler[0].best) == (3, 1.5)
        assert peer.inner.param_groups[0]["lr"] == 0.005
    assert caplog.records == []


@TWO_KINDS
async def test_a_rate_that_on_step_sets_is_part_of_the_step(join, strategy, caplog):
    def without_scheduler(peer):
        peer.scheduler = None
        del peer.inner.param_groups[0]["initial_lr"]

    def halve(peer):
        peer.inner.param_groups[0]["lr"] /= 2

    options = {"strategy": strategy, "prepare": without_scheduler, "on_step": halve}
    first = await join(0, **options)
    await first.train(2)
    second = await join(1, **options)
    assert second.inner.param_groups[0]["lr"] == first.inner.param_groups[0]["lr"] == 0.0025


def test_stepping_a_plateau_scheduler_by_hand_is_refused(learner, wrap):
    alone = learner()
    opt = wrap(alone, scheduler=(plateau := ReduceLROnPlateau(alone.inner)))
    plateau.step(1.0)
    with pytest.raises(UsageError, match=r"opt\.submit_metric\(\) instead"):
        alone.train(opt, 1)


def test_any_plain_state_outlasts_a_folder(learner, wrap, tmp_path):
    state = {"counts": [1, 2.5, None], "best": {"weights": torch.randn(3)}, "name": "x"}
    opt = wrap(learner(), shared_state={"box": Box(state)})
    save_checkpoint(opt.state_dict(), tmp_path / "saved")
    checkpoint, box = load_checkpoint(tmp_path / "saved"), Box({})
    wrap(learner(), run_id="other", shared_state={"box": box}).load_state_dict(checkpoint)
    assert digest_of_tree(box.state) == digest_of_tree(state)
    assert box.state["best"]["weights"] is not checkpoint["shared_state"]["box"]["best"]["weights"]


def test_a_change_outside_on_step_is_named(learner, wrap, caplog):
    opt = wrap(alone := learner(), shared_state={"box": (box := Box({"sum": torch.zeros(2)}))})
    alone.train(opt, 2)
    assert not caplog.records
    box.state["sum"].add_(1)
    alone.train(opt, 3)
    assert "box of shared_state changed outside `on_step`" in caplog.text


def test_peers_and_checkpoints_must_have_the_same_objects(learner, wrap):
    first = wrap(learner(), shared_state={"ema": torch.nn.Linear(2, 2)})
    with pytest.raises(MismatchError, match=r"shared_state is None, not \['ema'\]"):
        wrap(learner())
    other = wrap(alone := learner(1), run_id="other", shared_state={"ema": torch.nn.Linear(2, 3)})
    before = copy.deepcopy(alone)
    with pytest.raises(MismatchError, match=r"shared_state\['ema'\] differs .* in weight, bias"):
        other.load_state_dict(first.state_dict())
    alone.assert_equals(before)


@pytest.mark.parametrize(
    ("shared_state", "cause"),
    [
        ([Box({})], "must be a dict"),
        ({"steps": 5}, r"shared_state\['steps'\] must have state_dict"),
        ({"box": Box({"rule": print})}, r"shared_state\['box'\]\['rule'\] is a builtin"),
    ],
)
def test_a_bad_shared_state_is_named(learner, wrap, shared_state, cause):
    with pytest.raises(UsageError, match=cause):
        wrap(learner(), shared_state=shared_state)
