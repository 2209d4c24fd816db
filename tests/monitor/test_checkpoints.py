"""When the monitor saves, what it deletes, and what it never does."""

import asyncio
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from peergrad.averaging import NoStateError
from peergrad.monitor import _saver
from peergrad.monitor._saver import RETRY_SECONDS, Saver
from peergrad.monitor._shelf import Shelf
from peergrad.utils import UsageError


class FakeRun:
    step, failure = 0, None

    def status(self):
        return SimpleNamespace(step=self.step)

    async def download_checkpoint(self, max_bytes):
        if self.failure:
            raise self.failure
        return {"history": {"step": self.step}}


def shelf_in(folder, run_id="run"):
    return Shelf(folder, run_id, seconds_between=600, keep=2)


def names_in(folder):
    return {each.name for each in folder.iterdir()} - {"run-id.txt"}


@pytest.fixture
def start_saver(sim, tmp_path, monkeypatch):
    monkeypatch.setattr(_saver, "save_checkpoint", lambda _, path: path.mkdir(parents=True))

    async def start_saver():
        host, run = sim.add_host(), FakeRun()
        saver = Saver(run, shelf_in(tmp_path), (await host.start_node()).runtime)
        host.spawn(saver.run())
        return run, saver

    return start_saver


async def test_it_saves_the_first_step_then_every_so_often_and_keeps_a_few(start_saver, tmp_path):
    run, _ = await start_saver()
    (tmp_path / "notes").mkdir()
    (tmp_path / ".step-5.0a1b2c3d.partial").mkdir()
    await asyncio.sleep(1000)
    assert not list(tmp_path.glob("step-*"))
    for run.step, wait, kept in [
        (8, 2, {8}),
        (9, 590, {8}),
        (10, 20, {8, 10}),
        (10, 2000, {8, 10}),
        (100, 2, {10, 100}),
    ]:
        await asyncio.sleep(wait)
        assert names_in(tmp_path) == {"notes", *(f"step-{each}" for each in kept)}


@pytest.mark.parametrize("failure", [NoStateError("all left"), OSError("all left")])
async def test_a_failure_is_named_once_and_tried_again(start_saver, tmp_path, caplog, failure):
    run, saver = await start_saver()
    run.step, run.failure = 3, failure
    await asyncio.sleep(5 * RETRY_SECONDS)
    assert (caplog.messages, saver.state.error) == (
        ["no checkpoint was saved: all left"],
        "all left",
    )
    run.failure = None
    await asyncio.sleep(RETRY_SECONDS + 1)
    assert (names_in(tmp_path), saver.state.step, saver.state.error) == ({"step-3"}, 3, None)


async def test_a_swarm_that_began_again_displaces_no_checkpoint(start_saver, tmp_path):
    for step in 50, 60:
        shelf_in(tmp_path).path_for(step).mkdir()
    run, saver = await start_saver()
    run.step = 55
    await asyncio.sleep(2000)
    assert names_in(tmp_path) == {"step-50", "step-60"}
    assert "behind the saved step 60" in saver.state.error


async def test_a_folder_that_was_deleted_meanwhile_is_still_ours_at_a_restart(
    start_saver, tmp_path
):
    run, _ = await start_saver()
    shutil.rmtree(tmp_path)
    run.step = 3
    await asyncio.sleep(2)
    assert shelf_in(tmp_path).latest_step() == 3


async def test_it_leaves_a_folder_that_another_run_was_first_to_save_in(start_saver, tmp_path):
    run, saver = await start_saver()
    theirs = shelf_in(tmp_path, "another")
    for step in 1, 2:
        theirs.path_for(step).mkdir()
    run.step = 3
    await asyncio.sleep(2)
    assert names_in(tmp_path) == {"step-1", "step-2"}
    assert "of the run 'another'" in saver.state.error


def test_a_deletion_that_is_cut_short_leaves_no_half_checkpoint(tmp_path, monkeypatch):
    shelf = shelf_in(tmp_path)
    for step in 1, 2, 3:
        shelf.path_for(step).mkdir()
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
    shelf.prune()
    assert {each.name for each in tmp_path.glob("step-*")} == {"step-2", "step-3"}


def test_a_tilde_that_names_no_user_is_taken_as_the_shell_takes_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert shelf_in(Path("~checkpoints")).folder == tmp_path / "~checkpoints"


def test_it_takes_no_folder_with_the_checkpoints_of_others(tmp_path):
    shelf_in(tmp_path, "mistyped")
    shelf_in(tmp_path).path_for(1).mkdir()
    with pytest.raises(UsageError, match="of the run 'run'"):
        shelf_in(tmp_path, "another")
    (tmp_path / "run-id.txt").unlink()
    with pytest.raises(UsageError, match="that no monitor saved"):
        shelf_in(tmp_path)
