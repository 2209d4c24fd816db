"""Damage to a checkpoint's folder is found, and told from other reasons not to read it."""

import contextlib
import errno
import itertools
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from peergrad.optim import (
    DamagedCheckpointError,
    checkpoint_lineage,
    load_checkpoint,
    save_checkpoint,
)
from peergrad.optim._state._state import digest_of
from peergrad.utils import UsageError

HERE = Path(__file__).parent
# Commit 6066b6a wrote it, for a model whose weights "0.weight" and "1.weight" are tied.
OLD_FOLDER = HERE / "folder-format-1-tied"
FILES = "model.safetensors", "state.safetensors", "checksums.txt"


def save_step(folder, step):
    """Each step has other weights, and a lineage of its own to be told by."""
    stored = torch.load(HERE / "checkpoint-format-4.pt", weights_only=True)
    changes = {
        "history": stored["history"] | {"step": step},
        "lineage": f"{step:016}",
        "weights": {name: each + step for name, each in stored["weights"].items()},
    }
    save_checkpoint(stored | changes, folder / f"step-{step}")
    return folder / f"step-{step}"


def flip(file, position, bit=0):
    with file.open("rb+") as stream:
        stream.seek(position, os.SEEK_SET if position >= 0 else os.SEEK_END)
        [byte] = stream.read(1)
        stream.seek(-1, os.SEEK_CUR)
        stream.write(bytes([byte ^ 1 << bit]))


def assert_refused(file):
    for read in load_checkpoint, checkpoint_lineage:
        with pytest.raises(DamagedCheckpointError, match=re.escape(file.name)):
            read(file.parent)


@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.large)])
@pytest.mark.parametrize("name", FILES)
def test_a_flipped_bit_or_a_cut_anywhere_is_refused_by_the_files_name(tmp_path, name, stride):
    file = save_step(tmp_path, 1) / name
    positions = range(file.stat().st_size - 1, -1, -stride)
    for position in positions:
        flip(file, position, position % 8)
        assert_refused(file)
        flip(file, position, position % 8)
    load_checkpoint(file.parent)
    for size in positions:
        os.truncate(file, size)
        assert_refused(file)


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_missing_or_from_another_step_is_refused_by_its_name(tmp_path, name):
    file = save_step(tmp_path, 1) / name
    shutil.copy(save_step(tmp_path, 2) / name, file)
    assert_refused(file)
    file.unlink()
    assert_refused(file)


@pytest.mark.parametrize("number", [b"1", b"2", b"4"])
def test_a_damaged_number_does_not_pass_for_another_format(tmp_path, number):
    file = save_step(tmp_path, 1) / "state.safetensors"
    file.write_bytes(file.read_bytes().replace(b'folder":"3', b'folder":"' + number))
    assert_refused(file)


def test_of_several_it_takes_the_latest_whole_one_and_logs_the_others(tmp_path, caplog):
    for step in 8, 9, 10:
        save_step(tmp_path, step)
    flip(tmp_path / "step-10/model.safetensors", -1)
    (tmp_path / "step-11").mkdir()
    assert load_checkpoint(tmp_path)["history"]["step"] == 9
    first, second = caplog.messages
    assert re.search("step-11 is damaged: it lacks state.safetensors.*for step-9", first)
    assert re.search("step-10 is damaged: model.safetensors.*for step-9", second)
    assert checkpoint_lineage(tmp_path) == f"{9:016}"


def test_a_model_that_was_exported_beside_the_steps_does_not_hide_them(tmp_path):
    shutil.copy(save_step(tmp_path, 1) / "model.safetensors", tmp_path)
    assert load_checkpoint(tmp_path)["history"]["step"] == 1


def test_if_none_is_whole_it_names_the_damage_of_each(tmp_path):
    with pytest.raises(UsageError, match="there is no checkpoint in"):
        load_checkpoint(tmp_path)
    for step, name in enumerate(FILES[:2], start=1):
        flip(save_step(tmp_path, step) / name, -1)
    with pytest.raises(DamagedCheckpointError, match=r"step-2 .*: state.*\n.*step-1 .*: model"):
        load_checkpoint(tmp_path)


def test_another_lineage_is_compared_with_the_step_that_is_whole(tmp_path):
    save_step(tmp_path, 1)
    save_step(tmp_path / "lineage-other", 2)
    flip(save_step(tmp_path, 3) / "model.safetensors", -1)
    with pytest.raises(UsageError, match=r"further on than .*step-1"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("newer", ["folder", "checkpoint"])
def test_a_newer_format_is_not_passed_over(tmp_path, monkeypatch, newer):
    checkpoint = load_checkpoint(save_step(tmp_path, 1))
    with monkeypatch.context() as patch:
        if newer == "folder":
            patch.setattr("peergrad.optim._checkpoint._contents.FORMAT", "99")
        else:
            patch.setattr("peergrad.optim._checkpoint._format.FORMAT", 99)
            checkpoint |= {"peergrad_format": 99, "extra": {}, "requires_grad": {}, "base": {}}
            checkpoint |= {"shared_state": {}, "ledger": {}}
        save_checkpoint(checkpoint, tmp_path / "step-2")
    for read in load_checkpoint, checkpoint_lineage:
        with pytest.raises(UsageError, match="has format 99; upgrade"):
            read(tmp_path)


def test_a_damaged_step_can_be_saved_again_and_is_kept(tmp_path):
    flip(save_step(tmp_path, 1) / "model.safetensors", -1)
    assert load_checkpoint(save_step(tmp_path, 1))["history"]["step"] == 1
    [aside] = tmp_path.glob("step-1.damaged-*")
    assert_refused(aside / "model.safetensors")
    (tmp_path / "step-2").mkdir()
    (tmp_path / "step-2/model.safetensors").touch()
    for step in 1, 2:
        with pytest.raises(UsageError, match="exists already"):
            save_step(tmp_path, step)


def test_a_bad_sector_is_damage_and_being_denied_access_is_not(tmp_path, monkeypatch):
    def open_or_fail(path, *arguments, **options):
        if path == file:
            raise OSError(code, os.strerror(code))
        return open_path(path, *arguments, **options)

    save_step(tmp_path, 1)
    file, open_path = save_step(tmp_path, 2) / "model.safetensors", Path.open
    monkeypatch.setattr(Path, "open", open_or_fail)
    code = errno.EIO
    assert load_checkpoint(tmp_path)["history"]["step"] == 1
    code = errno.EACCES
    with pytest.raises(UsageError, match=r"step-2.model.safetensors: Permission denied"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("source", [OLD_FOLDER, HERE / "folder-format-2"], ids=["1", "2"])
def test_weights_that_were_edited_on_purpose_load_without_verifying(tmp_path, source):
    file = shutil.copytree(source, tmp_path / "copy") / "model.safetensors"
    save_file({name: torch.ones_like(each) for name, each in load_file(file).items()}, file)
    assert_refused(file)
    assert load_checkpoint(file.parent, verify=False)["weights"]["0.weight"].eq(1).all()


def test_a_folder_of_format_1_opens_with_its_tied_weights():
    checkpoint = load_checkpoint(OLD_FOLDER)
    assert digest_of(checkpoint).hex() == "f70145e6a4a9b33858c8994b48fe7755"
    assert checkpoint["aliases"] == {"1.weight": "0.weight"}


@pytest.mark.parametrize("name", FILES[:2])
def test_in_a_folder_of_format_1_damage_to_any_tensor_is_found(tmp_path, name):
    file = shutil.copytree(OLD_FOLDER, tmp_path / "copy") / name
    for position in range(-sum(each.nbytes for each in load_file(file).values()), 0):
        flip(file, position)
        assert_refused(file)
        flip(file, position)
    os.truncate(file, file.stat().st_size - 1)
    assert_refused(file)
    file.unlink()
    assert_refused(file)


@pytest.mark.large
@pytest.mark.parametrize("name", FILES[:2])
def test_in_a_folder_of_format_1_a_damaged_header_never_gives_another_state(tmp_path, name):
    file = shutil.copytree(OLD_FOLDER, tmp_path / "copy") / name
    whole = digest_of(load_checkpoint(OLD_FOLDER))
    for position, bit in itertools.product(range(file.stat().st_size), range(8)):
        flip(file, position, bit)
        with contextlib.suppress(UsageError):
            assert digest_of(load_checkpoint(file.parent)) == whole
        flip(file, position, bit)
