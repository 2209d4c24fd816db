"""With `checkpoint_dir`, the same program resumes, and no fault of the disk loses a checkpoint."""

import asyncio
import errno
import shutil
from pathlib import Path

import pytest

from peergrad.optim import (
    DamagedCheckpointError,
    Helper,
    list_checkpoints,
    load_checkpoint,
    save_checkpoint,
)
from peergrad.optim._checkpoint import _directory, _folder
from peergrad.utils import MismatchError, UsageError


def saved_in(folder):
    return list(list_checkpoints(folder))


def files_in(folder):
    return {each: each.read_bytes() for each in folder.rglob("step-*/*")}


def damage(step):
    (step / "model.safetensors").write_bytes(b"half of it")


async def test_it_saves_now_and_then_at_the_end_and_keeps_the_last_three(join, tmp_path):
    peer, seen = await join(0, checkpoint_dir=tmp_path, total_steps=40, target_batch_size=4), set()
    peer.on_update = lambda _: seen.update(saved_in(tmp_path))
    await peer.train(seconds=30)
    assert sorted(seen) == [1, 3, 7, 15, 25, 35]
    assert saved_in(tmp_path) == [25, 35, 40]
    assert load_checkpoint(tmp_path)["stage"] == 1


async def test_a_restart_has_the_whole_state_that_close_has_saved(join, strategy, tmp_path):
    first = await join(0, strategy=strategy, checkpoint_dir=tmp_path)
    await first.train(5)
    saved = first.peer.state_dict()["state_digest"]
    await first.close()
    second = await join(1, strategy=strategy, checkpoint_dir=tmp_path)
    assert (second.history, second.peer.state_dict()["state_digest"]) == (first.history, saved)


async def test_a_peer_takes_the_live_run_or_its_checkpoint_by_their_samples(
    join, tmp_path, assert_one_state, caplog
):
    ahead = await join(0, checkpoint_dir=tmp_path / "ahead")
    await ahead.train(2)
    await ahead.close()
    shutil.copytree(tmp_path / "ahead", tmp_path / "behind")
    ahead = await join(1, checkpoint_dir=tmp_path / "ahead")
    await ahead.train(6)
    behind = await join(2, checkpoint_dir=tmp_path / "behind")
    assert_one_state([ahead, behind])
    assert caplog.records == []
    behind.host.crash()
    await ahead.close()
    behind = await join(3, checkpoint_dir=tmp_path / "behind")
    await behind.train(3)
    ahead = await join(4, checkpoint_dir=tmp_path / "ahead")
    await behind.take_batch()
    assert_one_state([ahead, behind])
    assert ahead.step == 6


async def test_a_finished_run_stays_so_until_total_steps_are_raised(join, tmp_path):
    first = await join(0, checkpoint_dir=tmp_path, total_steps=9)
    await first.train(3)
    await first.peer.finish()
    await first.close()
    again = await join(1, checkpoint_dir=tmp_path, total_steps=9)
    assert (again.peer.finished, again.history) == (True, first.history)
    await again.close()
    further = await join(2, checkpoint_dir=tmp_path, total_steps=10)
    await further.train()
    assert (further.step, saved_in(tmp_path)[-1]) == (10, 10)


@pytest.mark.large
def test_checkpoints_of_another_lineage_are_neither_resumed_nor_displaced(learner, wrap, tmp_path):
    with wrap(alone := learner(0), run_id="trial", checkpoint_dir=tmp_path, total_steps=2) as trial:
        alone.train(trial, 2)
    kept = files_in(tmp_path)
    live = wrap(alone := learner(1))
    for step in range(3, 8):
        alone.train(live, step)
        wrap(learner(2), checkpoint_dir=tmp_path).close()
    assert not live.finished
    assert kept.items() <= files_in(tmp_path).items()
    [own] = tmp_path.glob("lineage-*")
    assert saved_in(own) == [5, 6, 7]
    assert wrap(learner(3), run_id="restarted", checkpoint_dir=tmp_path).global_step == 7


@pytest.mark.large
def test_a_fork_that_has_lost_keeps_its_checkpoints(learner, wrap, tmp_path):
    with wrap(alone := learner(0), run_id="lost", checkpoint_dir=tmp_path) as lost:
        alone.train(lost, 1)
        save_checkpoint(lost.state_dict(), tmp_path / "common")
        alone.train(lost, 3)
    kept, winner = files_in(tmp_path), wrap(alone := learner(1))
    winner.load_state_dict(load_checkpoint(tmp_path / "common"))
    alone.train(winner, 3, sizes=[9])
    wrap(learner(2), checkpoint_dir=tmp_path).close()
    assert kept.items() < files_in(tmp_path).items()
    resumed = wrap(learner(3), run_id="later", checkpoint_dir=tmp_path)
    assert resumed.state_dict()["history"] == winner.state_dict()["history"]


@pytest.mark.large
async def test_peers_may_share_a_folder(join, tmp_path, caplog):
    peers = [await join(seed, checkpoint_dir=tmp_path, total_steps=20) for seed in range(3)]
    await asyncio.gather(*(peer.train(seconds=1) for peer in peers))
    assert (len(saved_in(tmp_path)), saved_in(tmp_path)[-1]) == (3, 20)
    assert (list(tmp_path.glob("lineage-*")), caplog.records) == ([], [])


async def test_a_full_disk_loses_nothing_and_the_run_goes_on(join, tmp_path, monkeypatch, caplog):
    def fill(checkpoint, draft):
        (draft / "model.safetensors").write_bytes(b"half of it")
        raise OSError(errno.ENOSPC, "No space left on device")

    peer = await join(0, checkpoint_dir=tmp_path)
    await peer.train(3, seconds=1)
    await asyncio.sleep(1)
    kept = files_in(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(_folder, "write_files", fill)
        await peer.train(12, seconds=1)
    assert kept
    assert files_in(tmp_path) == kept
    assert "is not saved, but no earlier checkpoint is lost" in caplog.text
    assert "No space left on device" in caplog.text
    await peer.close()
    assert "works again" in caplog.text
    assert saved_in(tmp_path)[-1] == 12


class Killed(BaseException):
    pass


@pytest.mark.large_after_first
@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_kill_at_any_point_of_a_save_leaves_a_checkpoint(
    learner, wrap, tmp_path, monkeypatch, renames
):
    """The end replaces the checkpoint of its step, which takes the most renamings."""
    directory, opt = _directory.CheckpointDirectory(tmp_path), wrap(alone := learner())
    alone.train(opt, 2)
    directory.save(opt.state_dict())
    opt.finish()
    left, rename = iter(range(renames)), Path.rename

    def rename_or_die(path, target):
        if next(left, None) is None:
            raise Killed
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_or_die)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        with pytest.raises(Killed):
            directory.save(opt.state_dict())
    assert directory.latest()["stage"] == min(renames, 1)
    further = wrap(alone := learner(), run_id="other", checkpoint_dir=tmp_path, total_steps=3)
    alone.train(further, 3)
    further.close()
    assert sorted(each.name for each in tmp_path.glob("*step-*")) == ["step-2", "step-3"]


async def test_a_damaged_checkpoint_is_passed_over_and_never_begins_the_run_again(
    join, tmp_path, caplog
):
    first = await join(0, checkpoint_dir=tmp_path)
    await first.train(2)
    await first.close()
    damage(tmp_path / "step-2")
    second = await join(1, checkpoint_dir=tmp_path)
    assert second.step == 1
    assert "it is passed over for step-1" in caplog.text
    damage(tmp_path / "step-1")
    third = await join(2, checkpoint_dir=tmp_path)
    assert third.history == second.history
    for peer in second, third:
        peer.host.crash()
    with pytest.raises(DamagedCheckpointError, match="has no whole checkpoint"):
        await join(3, checkpoint_dir=tmp_path)


async def test_a_resumed_peer_is_told_how_it_differs_from_the_live_run(join, tmp_path):
    first, second = await join(0), await join(1, checkpoint_dir=tmp_path)
    await asyncio.gather(first.train(2), second.train(2))
    await second.close()
    with pytest.raises(MismatchError, match="target_batch_size=32"):
        await join(2, checkpoint_dir=tmp_path, target_batch_size=32)


def test_a_helper_resumes_and_saves_too(learner, wrap, tmp_path):
    with wrap(alone := learner(0), checkpoint_dir=str(tmp_path)) as first:
        alone.train(first, 2)
    helper = wrap(learner(1), wrapper=Helper, checkpoint_dir=tmp_path)
    assert helper.global_step == wrap(learner(2)).global_step == 2


def test_a_checkpoint_dir_that_cannot_be_one_is_refused(learner, wrap, tmp_path):
    (tmp_path / "file").touch()
    for path in tmp_path / "file", tmp_path / "file/within", "", 5:
        with pytest.raises(UsageError, match="checkpoint_dir must"):
            wrap(learner(), checkpoint_dir=path)
