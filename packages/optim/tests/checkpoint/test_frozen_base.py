"""Checkpoints that leave out the frozen weights which the program can build again."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from peergrad.optim import (
    DamagedCheckpointError,
    DiLoCo,
    Synchronous,
    checkpoint_lineage,
    load_checkpoint,
    save_checkpoint,
)
from peergrad.optim._state._fingerprints import BLOCK_BYTES, fingerprint_of_part, fingerprints
from peergrad.optim._state._tree import digest_of_tree
from peergrad.utils import MismatchError, UsageError

HERE = Path(__file__).parent
BASE = ["table", "scales"]


def frozen(values):
    return torch.nn.Parameter(values, requires_grad=False)


def add_base(made):
    """Its values are the same with any version of torch. The optimizer holds only the table."""
    made.model.table = frozen((torch.arange(20_001) % 251 - 125) / 4)
    made.optimize_with(torch.optim.AdamW)
    made.model.scales = frozen(torch.arange(7).bfloat16())
    return made


def save(peer):
    return copy.deepcopy(peer.peer.state_dict(save_frozen=False))


async def test_a_run_resumes_exactly_without_its_base(join, strategy):
    first = await join(0, strategy=strategy, prepare=add_base)
    await first.train(2)
    saved, whole = save(first), copy.deepcopy(first.peer.state_dict())
    await first.close()
    assert list(saved["base"]) == BASE
    assert saved["weights"].keys() == whole["weights"].keys() - BASE
    resumed = await join(1, strategy=strategy, prepare=add_base)
    await resumed.peer.load_state_dict(saved)
    assert digest_of_tree(resumed.peer.state_dict()) == digest_of_tree(whole)
    await resumed.train(3)
    assert list(save(resumed)["base"]) == BASE


def test_only_a_peft_model_leaves_it_out_by_default(learner, wrap):
    plain, adapted = add_base(learner()), add_base(learner())
    adapted.model[0].peft_config = {"mine": None}
    adapted.model[0].lora_A = torch.nn.ParameterDict({"mine": frozen(torch.randn(2))})
    adapted.model[2].original_module = torch.nn.Linear(1, 1).requires_grad_(False)
    assert wrap(plain, run_id="plain").state_dict()["base"] == {}
    opt = wrap(adapted)
    assert list(opt.state_dict()["base"]) == BASE
    assert opt.state_dict(save_frozen=True)["weights"].keys() == adapted.model.state_dict().keys()
    with pytest.raises(UsageError, match="save_frozen must be True or False"):
        opt.state_dict(save_frozen="no")


@pytest.mark.large_after_first
@pytest.mark.parametrize("how", ["trained", "on_step", "loop"])
@pytest.mark.parametrize(
    "strategy", [Synchronous(target_batch_size=4), DiLoCo(inner_steps=1)], ids=["sync", "diloco"]
)
async def test_a_weight_that_has_changed_is_saved_again_and_again(join, strategy, how):
    def prepare(peer):
        add_base(peer).model[0].requires_grad_(False)

    def on_step(peer):
        if how == "on_step" and peer.step == 1:
            peer.model[0].weight.mul_(0.5)

    options = {"strategy": strategy, "prepare": prepare, "on_step": on_step}
    peer = await join(0, **options)
    built = peer.model[0].weight.clone()
    peer.model[0].weight.requires_grad_(how == "trained")
    if how == "loop":
        peer.model[0].weight.data.mul_(0.5)
    await peer.train(1)
    peer.model[0].weight.requires_grad_(False)
    await peer.train(3)
    assert not torch.equal(changed := peer.model[0].weight, built)
    for step in 4, 5:
        saved = save(peer)
        assert list(saved["base"]) == ["table", "0.bias", "scales"]
        await peer.close()
        await (peer := await join(0, **options)).peer.load_state_dict(saved)
        await peer.train(step)
        assert torch.equal(peer.model[0].weight, changed)


async def test_a_joiner_saves_the_random_weight_that_it_took_from_its_donor(join):
    donor, joiner = [await join(seed, ballast=5, prepare=add_base) for seed in (0, 1)]
    assert list(save(joiner)["base"]) == BASE
    assert torch.equal(save(joiner)["weights"]["ballast"], donor.model.ballast)


def test_what_an_earlier_peer_has_trained_is_no_base_for_the_next(learner, wrap):
    ours = add_base(learner())
    with wrap(ours) as opt:
        ours.train(opt, 1)
    ours.model[0].requires_grad_(False)
    assert list(wrap(ours, run_id="next").state_dict(save_frozen=False)["base"]) == BASE


def test_weights_that_a_framework_has_loaded_beforehand_are_no_base(learner, wrap):
    first, resumed = add_base(learner(0)), add_base(learner(1))
    saved = wrap(first).state_dict(save_frozen=False)
    resumed.model.load_state_dict(saved["weights"], strict=False)
    resumed.model[0].requires_grad_(False)
    (opt := wrap(resumed, run_id="again")).load_state_dict(saved)
    assert list(opt.state_dict(save_frozen=False)["base"]) == BASE


def test_another_base_is_refused_and_changes_nothing_unless_it_is_supplied(learner, wrap):
    first, other = (add_base(learner(seed, ballast=5)) for seed in (0, 1))
    first.train(opt := wrap(first), 2)
    saved = opt.state_dict(save_frozen=False)
    other.train(opt := wrap(other, run_id="other"), 1)
    before = digest_of_tree([opt.state_dict(), opt.state_dict(save_frozen=False)])
    with pytest.raises(MismatchError, match=r"the frozen ballast, and .* from the same base"):
        opt.load_state_dict(saved)
    assert digest_of_tree([opt.state_dict(), opt.state_dict(save_frozen=False)]) == before
    saved["weights"]["ballast"] = other.model.ballast
    opt.load_state_dict(saved)
    assert torch.equal(other.model[0].weight, first.model[0].weight)
    assert opt.status().lineage not in (None, saved["lineage"])


def test_a_base_that_has_been_edited_since_is_refused(learner, wrap):
    saved = (opt := wrap(ours := add_base(learner()))).state_dict(save_frozen=False)
    ours.model.table[-1] += 1
    with pytest.raises(MismatchError, match=r"frozen table, which .* changed on this peer"):
        opt.load_state_dict(saved)


@pytest.mark.parametrize(
    "damage",
    [{"index": -1}, {"index": 0}, {"index": None}, {"dtype": "nn"}, {"shape": [-1]}, {"digest": 1}],
    ids=str,
)
def test_a_damaged_base_is_refused(learner, wrap, damage):
    saved = (opt := wrap(add_base(learner()))).state_dict(save_frozen=False)
    saved["base"]["scales"] |= damage
    with pytest.raises(UsageError, match="damaged"):
        opt.load_state_dict(saved)


def test_its_folder_does_not_pass_for_a_whole_model(learner, wrap, tmp_path):
    ours = add_base(learner())
    ours.model.tied = ours.model.table
    save_checkpoint(saved := wrap(ours).state_dict(save_frozen=False), tmp_path / "saved")
    assert not (tmp_path / "saved/model.safetensors").exists()
    weights = tmp_path / "saved/without-base.safetensors"
    assert load_file(weights).keys() == saved["weights"].keys()
    assert digest_of_tree(load_checkpoint(tmp_path / "saved")) == digest_of_tree(saved)
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(DamagedCheckpointError, match=r"without-base\.safetensors does not match"):
        load_checkpoint(tmp_path / "saved")


@pytest.mark.torch_from("2.7")
def test_a_checkpoint_of_format_6_and_a_folder_of_format_3_open_on_their_base(learner, wrap):
    """This also pins the fingerprints, of several blocks and of a part of a word."""
    stored = torch.load(HERE / "checkpoint-format-6.pt", weights_only=True)
    assert digest_of_tree(load_checkpoint(HERE / "folder-format-3")) == digest_of_tree(stored)
    (opt := wrap(add_base(learner(1, width=2, norm=True)))).load_state_dict(stored)
    saved = opt.state_dict(save_frozen=False) | {"peergrad_format": 6}
    assert digest_of_tree({key: saved[key] for key in stored}) == digest_of_tree(stored)
    assert list(stored["base"]) == BASE
    assert checkpoint_lineage(HERE / "folder-format-3") == opt.status().lineage


@pytest.mark.parametrize("cut", [0, 1, 4, 7, BLOCK_BYTES, BLOCK_BYTES + 3, 3 * BLOCK_BYTES + 5])
def test_the_fingerprints_of_shards_add_up_wherever_they_are_cut(cut):
    total, generator = 3 * BLOCK_BYTES + 5, torch.Generator().manual_seed(0)
    memory = torch.randint(256, (total,), dtype=torch.uint8, generator=generator)
    parts = (
        fingerprint_of_part(memory[:cut], 0, total),
        fingerprint_of_part(memory[cut:], cut, total),
    )
    added = np.add(*(np.frombuffer(each, np.int64) for each in parts))
    assert added.tobytes() == fingerprints({"": memory})[""]
