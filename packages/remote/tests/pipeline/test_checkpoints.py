import asyncio
import logging
import shutil
from functools import partial
from pathlib import Path

import pytest

from peergrad.optim import DamagedCheckpointError
from peergrad.remote._pipeline._local._checkpoints import StageFolder
from peergrad.utils import MismatchError, UsageError


def steps_in(folder, stage):
    return sorted(
        each.history.step for each in StageFolder(folder, 3).survey() if each.stage == stage
    )


async def begin(run, tmp_path, stages=(0, 1, 2), **options):
    """Each peer has a folder of its own, which is named by its stage."""
    adding = (run.add(s, checkpoint_dir=tmp_path / str(s), **options) for s in stages)
    return await asyncio.gather(*adding)


async def train_past_a_checkpoint(run, tmp_path):
    await run.train(12)
    await asyncio.sleep(1)
    while (saved := steps_in(tmp_path / "1", 1)[-1]) == run.step:
        await run.train(run.step + 1)
    return saved


@pytest.mark.large
async def test_all_stages_save_the_same_steps_and_keep_the_last_few(sim, run, tmp_path):
    await begin(run, tmp_path, seconds=1.0)
    await run.train(20)
    await asyncio.sleep(1)
    saved = [steps_in(tmp_path / str(stage), stage) for stage in range(3)]
    assert saved[0] == saved[1] == saved[2]
    assert len(saved[0]) == 3


@pytest.mark.parametrize("shares_folder", [False, True])
async def test_a_run_resumes_where_its_peers_have_closed(sim, run, tmp_path, shares_folder):
    async def start():
        if shares_folder:
            return await asyncio.gather(*(run.add(checkpoint_dir=tmp_path) for _ in range(3)))
        return await begin(run, tmp_path)

    peers = await start()
    await run.train(5)
    closed_at = peers[0].history
    for each in peers:
        await each.close()
    peers = await start()
    assert [each.history for each in peers] == [closed_at] * 3
    await run.train(8)
    assert closed_at in run.audit.line_of(peers[0].history)
    run.audit.check()


@pytest.mark.large
async def test_a_stage_that_comes_back_with_the_present_step_costs_nothing(sim, run, tmp_path):
    first, middle, last = await begin(run, tmp_path)
    await train_past_a_checkpoint(run, tmp_path)
    present = first.history
    await middle.close()
    for each in first, last:
        each.train(present.step + 2)
    await asyncio.sleep(300)
    await begin(run, tmp_path, [1])
    await run.train(present.step + 2)
    assert run.audit.line_of(first.history)[-3] == present
    assert first.history.lineage == present.lineage
    run.audit.check()


@pytest.mark.large
async def test_all_go_back_together_if_only_a_checkpoint_has_a_stage(sim, run, tmp_path, caplog):
    first, middle, last = await begin(run, tmp_path)
    saved = await train_past_a_checkpoint(run, tmp_path)
    lost = first.history
    middle.host.freeze()
    for each in first, last:
        each.train(lost.step + 1)
    await begin(run, tmp_path, [1])
    await run.train(lost.step + 1)
    assert f"goes back from step {lost.step} to step {saved}" in caplog.text
    assert lost not in run.audit.line_of(first.history)
    assert first.history.lineage != lost.lineage
    assert first.history.stage > lost.stage

    superseding = first.history
    middle.host.thaw()
    await run.until(lambda: len(middle.core._roster.statuses) == 4)
    await run.train(lost.step + 4)
    assert superseding in run.audit.line_of(middle.history)
    run.audit.check()


@pytest.mark.large
async def test_evaluations_begin_anew_when_the_run_comes_to_a_step_again(sim, run, tmp_path):
    async def evaluate_twice(peer):
        return [await peer.call("evaluate", [run.make_batch(number)]) for number in range(2)]

    _, middle, _ = await begin(run, tmp_path)
    await train_past_a_checkpoint(run, tmp_path)
    step = run.step
    await asyncio.gather(*map(evaluate_twice, run.alive))
    middle.host.crash()
    await run.add(1, checkpoint_dir=tmp_path / "1")
    await asyncio.gather(*(each.call("step", each.batches) for each in run.alive))
    await run.train(step)
    first, *others = await asyncio.gather(*map(evaluate_twice, run.alive))
    assert others == [first, first]
    assert first[0] != first[1]


@pytest.mark.large
async def test_a_peer_that_is_gathering_goes_back_with_the_others(sim, run, tmp_path):
    first, middle, last = await begin(run, tmp_path)
    saved = await train_past_a_checkpoint(run, tmp_path)
    middle.host.crash()
    gathering = first.call("gather_state_dict")
    last.train(100)
    await run.add(1, checkpoint_dir=tmp_path / "1")
    await asyncio.wait_for(gathering, 200)
    assert first.core.global_step == saved


async def test_a_peer_that_is_interrupted_in_the_commit_saves_that_step(sim, run, tmp_path):
    async def apply_slowly(apply, *arguments):
        applying.append(apply)
        await asyncio.sleep(0.2)
        await apply(*arguments)

    applying = []
    _, middle, _ = peers = await begin(run, tmp_path)
    await run.train(2)
    for each in peers:
        each.core._holder.apply = partial(apply_slowly, each.core._holder.apply)
        each.train(3)
    await run.until(lambda: len(applying) == 3)
    middle.task.cancel()
    await middle.close()
    assert steps_in(tmp_path / "1", 1)[-1] == run.step == 3


@pytest.mark.large
async def test_a_holder_that_is_cut_off_for_a_moment_is_waited_for(sim, run, tmp_path):
    peers = await begin(run, tmp_path)
    await train_past_a_checkpoint(run, tmp_path)
    present = peers[0].history
    peers[1].host.freeze()
    tasks = [each.train(present.step + 1) for each in peers[::2]]
    await run.add(1, checkpoint_dir=tmp_path / "1", waits=False)
    await asyncio.sleep(50)
    peers[1].host.thaw()
    await asyncio.gather(peers[1].train(present.step + 1), *tasks)
    assert run.audit.line_of(peers[0].history)[-2] == present


@pytest.mark.large
async def test_the_last_step_that_all_have_saved_outlives_a_full_disk(sim, run, tmp_path, caplog):
    peers = await begin(run, tmp_path, seconds=1.0)
    await run.train(4)
    await asyncio.sleep(1)

    def fail(*_):
        raise OSError("the disk is full")

    peers[1].core._saver._folder.save = fail
    await run.train(48)
    assert "the disk is full" in caplog.text
    common, others = steps_in(tmp_path / "1", 1)[-1], steps_in(tmp_path / "0", 0)
    assert (others[0], len(others)) == (common, 4)


@pytest.mark.large
async def test_a_finished_run_is_resumed_as_finished_or_taken_further(sim, run, tmp_path):
    for total_steps, was_finished in (3, False), (3, True), (5, False):
        peers = await begin(run, tmp_path, total_steps=total_steps)
        assert [each.core.finished for each in peers] == [was_finished] * 3
        await run.train(100)
        assert {(each.core.finished, each.core.global_step) for each in peers} == {
            (True, total_steps)
        }
        assert "head.bias" in await peers[0].call("gather_state_dict")
        for each in peers:
            await each.close()
    run.audit.check()


@pytest.mark.large
async def test_a_damaged_file_is_passed_over_and_kept(sim, run, tmp_path, caplog):
    peers = await begin(run, tmp_path)
    await train_past_a_checkpoint(run, tmp_path)
    step = run.step
    for each in peers:
        await each.close()
    latest = max((tmp_path / "1").glob("stage-*"))
    latest.write_bytes(latest.read_bytes()[:-9] + bytes(9))
    for stage in range(3):
        (await run.add(stage, checkpoint_dir=tmp_path / str(stage), waits=False)).train(step + 1)
    await run.finish_training()
    assert "is passed over" in caplog.text
    assert latest.exists()
    run.audit.check()


async def test_a_folder_with_only_damaged_files_does_not_begin_the_run_again(sim, run, tmp_path):
    (tmp_path / "stage-0-step-000009-00000000.safetensors").write_bytes(b"half")
    with pytest.raises(DamagedCheckpointError, match="has no whole checkpoint"):
        await run.add(0, checkpoint_dir=tmp_path)


async def test_a_checkpoint_of_another_pipeline_is_refused(sim, run, tmp_path, caplog):
    peers = await begin(run, tmp_path)
    await run.train(1)
    for each in peers:
        await each.close()
    first, _, last = run.options["stages"]
    with pytest.raises(MismatchError, match="a pipeline of 3 stages, and this one has 2"):
        await run.add(0, checkpoint_dir=tmp_path / "0", stages=[first, last])
    shutil.copytree(tmp_path / "1", tmp_path / "copy")
    with pytest.raises(MismatchError, match=r"stage 1 of the checkpoint in .*copy"):
        await run.add(1, checkpoint_dir=tmp_path / "copy", stages=[first, last, last], tied=[])
    with pytest.raises(UsageError, match="must be a folder"):
        await run.add(0, checkpoint_dir=next((tmp_path / "0").glob("stage-*")))
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.torch_from("2.7")
async def test_a_checkpoint_of_format_1_resumes(sim, run, tmp_path):
    shutil.copytree(Path(__file__).with_name("stage-format-1"), tmp_path, dirs_exist_ok=True)
    peers = await asyncio.gather(*(run.add(checkpoint_dir=tmp_path) for _ in range(3)))
    weights = await peers[0].call("gather_state_dict")
    assert (run.step, weights["head.bias"].sum().item()) == (2, pytest.approx(-0.30738146))
    await run.train(3)
    optimizer = peers[0].core._holder.stage.part._replica.optimizer
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.3 * 0.99**3)
