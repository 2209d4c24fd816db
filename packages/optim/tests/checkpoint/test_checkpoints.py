"""`state_dict` and `load_state_dict`, in every format that was ever written."""

import asyncio
import copy
import io
from pathlib import Path

import pytest
import torch

from peergrad.optim import (
    Adaptive,
    DiLoCo,
    Metric,
    PowerSGD,
    SwarmDataLoader,
    Synchronous,
    checkpoint_lineage,
    load_checkpoint,
)
from peergrad.optim._state._state import digest_of
from peergrad.optim._state._tree import digest_of_tree
from peergrad.utils import MismatchError, UsageError

KINDS = {"optimizer": "AdamW", "scheduler": "LambdaLR", "group_sizes": [6]}


def test_a_checkpoint_restores_a_run_and_others_follow_it(learner, wrap):
    first, restored, file = learner(0), learner(1), io.BytesIO()
    with wrap(first) as opt:
        first.train(opt, 3)
        torch.save(opt.state_dict(), file)
    opt = wrap(restored, run_id="again")
    opt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    restored.train(opt, 5)
    follower = learner(2)
    assert wrap(follower, run_id="again").global_step == 5
    follower.assert_equals(learner(0).replay([first, restored], 5))


def stored(version):
    path = Path(__file__).with_name(f"checkpoint-format-{version}.pt")
    return torch.load(path, weights_only=True)


def as_format(version, saved):
    later = ["base", "shared_state", "ledger", "stage", "empty_rounds"]
    later += ["extra", "requires_grad"] * (version < 5)
    assert not any(saved[key] for key in later)
    return {key: saved[key] for key in saved if key not in later} | {"peergrad_format": version}


def test_a_checkpoint_of_format_1_opens(learner, wrap):
    checkpoint, restored = stored(1), learner(width=2)
    opt = wrap(restored)
    opt.load_state_dict(checkpoint)
    assert (opt.global_step, restored.scheduler.last_epoch) == (3, 3)
    assert opt.param_groups[0]["lr"] == pytest.approx(0.01 * 0.97**3)
    assert torch.equal(restored.model[0].weight, checkpoint["weights"]["0.weight"])
    assert opt.state[restored.model[0].weight]["step"] == 3
    assert opt.state_dict()["history"] == checkpoint["history"]


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("adaptive", Synchronous(target_batch_size=Adaptive(reference=32, largest=64))),
        ("powersgd", PowerSGD(target_batch_size=32, rank=1)),
        ("diloco", DiLoCo(inner_steps=4)),
    ],
)
def test_a_strategys_state_of_format_2_opens_whole(learner, wrap, name, strategy):
    checkpoint, opt = stored("2-strategies")[name], wrap(learner(width=4), strategy=strategy)
    opt.load_state_dict(checkpoint)
    saved = opt.state_dict()
    assert (saved["history"], len(saved["strategy"])) == (checkpoint["history"], 1)
    torch.testing.assert_close(saved["strategy"], checkpoint["strategy"], rtol=0, atol=0)


@pytest.mark.torch_from("2.7")
def test_a_checkpoint_of_format_2_opens_whole(learner, wrap):
    checkpoint, restored = stored(2), learner(width=2, norm=True)
    restored.model.bfloat16()
    opt = wrap(restored, offload=True)
    opt.load_state_dict(checkpoint)
    saved = opt.state_dict()
    assert (opt.global_step, restored.scheduler.last_epoch, len(saved["masters"])) == (3, 3, 6)
    torch.testing.assert_close(restored.model.state_dict(), checkpoint["weights"], rtol=0, atol=0)
    assert saved["history"] == checkpoint["history"]
    assert digest_of(saved | {"kinds": checkpoint["kinds"]}).hex() == checkpoint["state_digest"]
    assert saved["kinds"] == KINDS | {"master_dtype": "float32"}


@pytest.mark.torch_from("2.7")
def test_a_checkpoint_of_format_3_opens_whole(learner, wrap):
    checkpoint, opt = stored(3), wrap(learner(width=2, norm=True))
    opt.load_state_dict(checkpoint)
    saved = opt.state_dict()
    assert (saved["peergrad_format"], saved["kinds"]) == (7, KINDS)
    renamed = {key: checkpoint[key] for key in ("kinds", "state_digest")}
    assert digest_of_tree(as_format(3, saved) | renamed) == digest_of_tree(checkpoint)
    opt.load_state_dict(copy.deepcopy(saved))
    assert digest_of_tree(opt.state_dict()) == digest_of_tree(saved)


@pytest.mark.torch_from("2.7")
def test_a_checkpoint_of_format_4_opens_whole(learner, wrap):
    checkpoint, opt = stored(4), wrap(learner(width=2, norm=True))
    opt.load_state_dict(checkpoint)
    assert digest_of_tree(as_format(4, opt.state_dict())) == digest_of_tree(checkpoint)


def test_an_edited_checkpoint_of_another_torch_may_lack_our_private_keys(learner, wrap):
    checkpoint, opt = stored(4), wrap(learner(width=2, norm=True))
    del checkpoint["scheduler"]["_is_initial"]
    opt.load_state_dict(checkpoint)
    assert opt.global_step == checkpoint["history"]["step"]


class Scaled(torch.nn.Identity):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def with_extra_states(learner, scale):
    made = learner(width=2, norm=True)
    made.model.extend([Scaled(torch.tensor(scale)), Scaled({"scale": scale})])
    return made


@pytest.mark.torch_from("2.7")
def test_a_checkpoint_of_format_5_opens_whole(learner, wrap):
    checkpoint, opt = stored(5), wrap(restored := with_extra_states(learner, 1.0))
    opt.load_state_dict(checkpoint)
    assert digest_of_tree(as_format(5, opt.state_dict())) == digest_of_tree(checkpoint)
    assert (restored.model[4].state, restored.model[5].state) == (4.0, {"scale": 4.0})
    assert not restored.model[1].bias.requires_grad


@pytest.mark.torch_from("2.7")
def test_a_checkpoint_of_format_7_opens_whole(learner, wrap):
    """It is of a run that was ended in mid-epoch, so this also pins the order of the data."""
    checkpoint, ema = stored(7), torch.nn.Linear(2, 1)
    opt = wrap(learner(width=2), shared_state={"ema": ema}, total_steps=9)
    opt.load_state_dict(checkpoint)
    assert digest_of_tree(opt.state_dict()) == digest_of_tree(checkpoint)
    assert (opt.finished, opt.global_step, opt.metric) == (True, 3, Metric(1, 0.5))
    assert torch.equal(ema.weight, checkpoint["shared_state"]["ema"]["weight"])
    opt = wrap(learner(width=2), shared_state={"ema": ema}, total_steps=99, run_id="further")
    opt.load_state_dict(checkpoint)
    loader = SwarmDataLoader(range(20), opt, batch_size=4, seed=7)
    assert next(iter(loader)).tolist() == [10, 7, 9, 6]


def test_extra_state_that_an_older_format_kept_among_the_weights_opens(learner, wrap):
    checkpoint, opt = stored("2-extra-state"), wrap(restored := with_extra_states(learner, 1.0))
    opt.load_state_dict(checkpoint)
    assert opt.state_dict()["history"] == checkpoint["history"]
    assert (restored.model[4].state, restored.model[5].state) == (4.0, {"scale": 1.0})


@pytest.mark.parametrize("version", [1, 3, 4])
def test_an_edit_is_noticed_in_every_format(learner, wrap, version):
    checkpoint, opt = stored(version), wrap(learner(width=2, norm=version > 1))
    opt.load_state_dict(checkpoint)
    lineage = opt.state_dict()["lineage"]
    checkpoint["weights"]["0.bias"].add_(1)
    opt.load_state_dict(checkpoint)
    assert opt.state_dict()["history"]["digest"] != checkpoint["history"]["digest"]
    assert opt.state_dict()["lineage"] != lineage


def test_a_migrated_checkpoint_of_another_optimizer_is_named(learner, wrap):
    opt = wrap(learner(width=2, optimizer=torch.optim.Adam))
    with pytest.raises(MismatchError, match="the optimizer is Adam, not AdamW"):
        opt.load_state_dict(stored(1))


def test_a_lineage_begins_with_the_first_round_and_outlasts_a_checkpoint(learner, wrap):
    learners = [learner(), learner(), learner()]
    first, again, resumed = (wrap(each, run_id=f"run {i}") for i, each in enumerate(learners))
    assert first.status().lineage is first.state_dict()["lineage"] is None
    again.load_state_dict(first.state_dict())
    learners[0].train(first, 1)
    learners[1].train(again, 1)
    assert (lineage := first.status().lineage) != again.status().lineage
    resumed.load_state_dict(checkpoint := copy.deepcopy(first.state_dict()))
    learners[2].train(resumed, 3)
    assert resumed.state_dict()["lineage"] == lineage
    checkpoint["weights"]["0.bias"].zero_()
    resumed.load_state_dict(checkpoint)
    assert resumed.status().lineage not in (lineage, None)


def test_a_run_that_resumes_from_an_older_format_has_that_checkpoints_lineage(learner, wrap):
    folder = Path(__file__).with_name("folder-format-1")
    restored = learner(width=2, norm=True, dtype=torch.bfloat16)
    opt = wrap(restored, offload=True)
    opt.load_state_dict(load_checkpoint(folder))
    restored.train(opt, 5)
    assert opt.status().lineage == checkpoint_lineage(folder) is not None


def test_the_present_format_has_a_stored_example(learner, wrap):
    checkpoint = wrap(learner()).state_dict()
    assert checkpoint.keys() == stored(checkpoint["peergrad_format"]).keys()


@pytest.mark.large
@pytest.mark.parametrize("overlap", [pytest.param(False, marks=pytest.mark.large), True])
async def test_restoring_one_peer_restarts_a_swarm_that_has_begun_anew(
    join, learner, assert_one_state, overlap
):
    first = await join(0, overlap=overlap)
    await first.train(8)
    checkpoint = first.local.checkpoint()
    first.host.crash()
    *_, restored = peers = [await join(seed, overlap=overlap) for seed in (1, 2, 3)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    await restored.drive(restored.driver.load(restored.local.read_checkpoint(checkpoint)))
    restored.assert_equals(first)
    await asyncio.gather(*(peer.train(12) for peer in peers))
    assert_one_state(peers)
    assert first.history in [each.parent for each in restored.applied_rounds]
    assert len(restored.rounds[-1].weights) == 3


def test_a_checkpoint_that_does_not_fit_changes_nothing(learner, wrap):
    ours = learner()
    opt, other = wrap(ours), wrap(learner(1, width=3), run_id="other").state_dict()
    no_groups = opt.state_dict() | {"optimizer": {"state": {}, "param_groups": []}}
    history = opt.state_dict()["history"]
    for checkpoint, error, cause in [
        (other, MismatchError, "differs from the checkpoint: 0.weight"),
        (ours.inner.state_dict(), UsageError, "not the state_dict"),
        (other | {"peergrad_format": 99}, UsageError, "format 99"),
        (other | {"weights": None}, UsageError, "damaged"),
        (no_groups, MismatchError, "parameter groups"),
    ]:
        with pytest.raises(error, match=cause):
            opt.load_state_dict(checkpoint)
    ours.assert_equals(learner())
    assert opt.state_dict()["history"] == history


def test_optimizer_state_of_another_shape_is_refused_by_a_fresh_peer(learner, wrap):
    checkpoint = stored(1)
    checkpoint["optimizer"]["state"][0]["exp_avg"] = torch.zeros(3, 8)
    with pytest.raises(MismatchError, match=r"exp_avg of 0.weight is a tensor of \[3, 8\]"):
        wrap(learner(width=2)).load_state_dict(checkpoint)


def test_an_edited_checkpoint_starts_a_history_of_its_own(learner, wrap):
    opt = wrap(learner())
    checkpoint = copy.deepcopy(opt.state_dict())
    opt.load_state_dict(checkpoint)
    assert opt.state_dict()["history"] == checkpoint["history"]
    checkpoint["weights"]["0.bias"].zero_()
    opt.load_state_dict(checkpoint)
    assert opt.state_dict()["history"] != checkpoint["history"]
