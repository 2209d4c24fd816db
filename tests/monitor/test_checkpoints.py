"""When the monitor saves, what it deletes, and what it never does."""

import asyncio
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from peergrad.averaging import NoStateError
from peergrad.monitor._storage._saver import RETRY_SECONDS, CheckpointSaver
from peergrad.monitor._storage._store import CheckpointStore, delete_from
from peergrad.optim import list_checkpoints, load_checkpoint, save_checkpoint
from peergrad.utils import UsageError

STORED = Path(__file__).parents[2] / "packages/optim/tests/checkpoint"
OLD, NEW = "0a" * 8, "0b" * 8


def checkpoint_at(step, lineage):
    stored = torch.load(STORED / "checkpoint-format-3.pt", weights_only=True)
    return stored | {"history": stored["history"] | {"step": step}, "lineage": lineage}


class FakeRun:
    step, lineage, failure = 0, OLD, None

    def status(self):
        return SimpleNamespace(step=self.step, lineage=self.lineage, finished=False)

    async def download_checkpoint(self, max_bytes):
        if self.failure:
            raise self.failure
        return checkpoint_at(self.step, self.lineage)

    async def reach(self, *steps):
        for self.step in steps:
            await asyncio.sleep(700)


def store_in(folder, run_id="run"):
    return CheckpointStore(folder, run_id, seconds_between=600, keep=2)


def saved_earlier(folder, steps, run_id="run"):
    store_in(folder, run_id).close()
    for step in steps:
        save_checkpoint(checkpoint_at(step, OLD), folder / f"step-{step}")


def names_in(folder):
    return {each.name for each in folder.iterdir()} - {"run-id.txt", ".lock"}


@pytest.fixture
def start_saver(sim, tmp_path):
    async def start_saver():
        host, run = sim.add_host(), FakeRun()
        runtime = (await host.start_node()).runtime
        saver = CheckpointSaver(run, store_in(tmp_path), runtime, is_pipeline=lambda: False)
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


async def test_a_swarm_that_began_again_is_saved_beside_the_earlier_run(
    start_saver, tmp_path, caplog
):
    saved_earlier(tmp_path, [50, 60])
    run, saver = await start_saver()
    run.lineage = NEW
    await run.reach(5, 60, 61, 70, 80)
    assert names_in(tmp_path) == {"step-50", "step-60", f"lineage-{NEW}"}
    assert names_in(tmp_path / f"lineage-{NEW}") == {"step-70", "step-80"}
    assert (saver.state.step, caplog.text.count("does not descend from")) == (80, 1)
    with pytest.raises(UsageError, match=r"another lineage .* further on than .*step-60"):
        load_checkpoint(tmp_path)
    assert load_checkpoint(tmp_path / f"lineage-{NEW}")["lineage"] == NEW
    run.lineage = OLD
    await run.reach(85)
    assert names_in(tmp_path) == {"step-60", "step-85", f"lineage-{NEW}"}
    assert load_checkpoint(tmp_path)["lineage"] == OLD
    assert "which is passed over" in caplog.text


async def test_it_deletes_nothing_of_another_lineage_and_nothing_unreadable(start_saver, tmp_path):
    saved_earlier(tmp_path, [3])
    save_checkpoint(checkpoint_at(2, NEW), tmp_path / "step-2")
    (tmp_path / "step-1").mkdir()
    run, _ = await start_saver()
    await run.reach(4, 5, 6)
    assert names_in(tmp_path) == {"step-1", "step-2", "step-5", "step-6"}


def damage(checkpoint):
    """The header stays sound, so only a reading of all the bytes finds it."""
    data = bytearray((checkpoint / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (checkpoint / "model.safetensors").write_bytes(data)


async def test_a_damaged_checkpoint_takes_no_whole_ones_place(start_saver, tmp_path, caplog):
    run, _ = await start_saver()
    await run.reach(1, 2)
    damage(tmp_path / "step-2")
    await run.reach(3)
    assert names_in(tmp_path) == {"step-1", "step-2", "step-3"}
    await run.reach(4)
    assert names_in(tmp_path) == {"step-2", "step-3", "step-4"}
    assert caplog.text.count("step-2 is damaged: model.safetensors") == 1


async def test_a_run_that_resumed_before_a_damaged_step_is_saved_on(start_saver, tmp_path):
    saved_earlier(tmp_path, [50, 60])
    damage(tmp_path / "step-60")
    run, saver = await start_saver()
    await run.reach(0)
    assert saver.state.step == 50
    await run.reach(55, 60)
    assert "step-60 is damaged; delete it" in saver.state.error
    assert load_checkpoint(tmp_path)["history"]["step"] == 55
    await run.reach(61)
    assert names_in(tmp_path) == {"step-55", "step-60", "step-61"}


async def test_a_folder_that_ends_in_a_newer_format_is_left_alone(
    start_saver, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("peergrad.optim._checkpoint._contents.FORMAT", "99")
        saved_earlier(tmp_path, [50])
    run, _ = await start_saver()
    await run.reach(60)
    assert names_in(tmp_path) == {"step-50", f"lineage-{OLD}"}


async def test_a_run_that_resumes_from_a_folder_of_an_older_format_goes_on_in_it(
    start_saver, tmp_path
):
    saved_earlier(tmp_path, [])
    shutil.copytree(STORED / "folder-format-1", tmp_path / "step-3")
    run, _ = await start_saver()
    run.lineage = load_checkpoint(tmp_path)["history"]["digest"][:16]
    await run.reach(4)
    assert names_in(tmp_path) == {"step-3", "step-4"}


async def test_a_run_that_is_behind_its_saved_step_replaces_nothing(start_saver, tmp_path):
    saved_earlier(tmp_path, [50, 60])
    run, saver = await start_saver()
    await run.reach(55)
    assert list(list_checkpoints(tmp_path)) == [50, 60]
    assert "behind the saved step 60" in saver.state.error
    await run.reach(70, 80, 90)
    assert list(list_checkpoints(tmp_path)) == [50, 60, 80, 90]


async def test_a_second_monitor_is_refused_even_after_the_folder_was_deleted(start_saver, tmp_path):
    run, _ = await start_saver()
    for step in 3, 4:
        with pytest.raises(UsageError, match="another monitor saves"):
            store_in(tmp_path)
        shutil.rmtree(tmp_path)
        await run.reach(step)
    assert (names_in(tmp_path), (tmp_path / "run-id.txt").read_text()) == ({"step-4"}, "run\n")


async def test_it_leaves_a_folder_that_another_run_has_taken_meanwhile(start_saver, tmp_path):
    run, saver = await start_saver()
    shutil.rmtree(tmp_path)
    saved_earlier(tmp_path, [1, 2], "another")
    await run.reach(3)
    assert names_in(tmp_path) == {"step-1", "step-2"}
    assert "of the run 'another'" in saver.state.error


def test_a_deletion_that_is_cut_short_leaves_no_half_checkpoint(tmp_path, monkeypatch):
    saved_earlier(tmp_path, [1, 2])
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
    delete_from(tmp_path, [tmp_path / "step-1"])
    assert list(list_checkpoints(tmp_path)) == [2]


def test_a_tilde_that_names_no_user_is_taken_as_the_shell_takes_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert store_in(Path("~checkpoints")).folder == tmp_path / "~checkpoints"


def test_it_takes_no_folder_with_the_checkpoints_of_others(tmp_path):
    saved_earlier(tmp_path, [], "mistyped")
    saved_earlier(tmp_path, [1])
    with pytest.raises(UsageError, match="of the run 'run'"):
        store_in(tmp_path, "another")
    (tmp_path / "run-id.txt").unlink()
    with pytest.raises(UsageError, match="that no monitor saved"):
        store_in(tmp_path)
