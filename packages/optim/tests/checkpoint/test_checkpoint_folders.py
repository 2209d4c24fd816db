"""Checkpoints that an observer downloads, and checkpoints as folders of safetensors files."""

import asyncio
import errno
import math
import os
import re
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model

from peergrad.averaging import NoStateError
from peergrad.optim import DiLoCo, ProgressTracker, load_checkpoint, save_checkpoint
from peergrad.optim._state._tree import digest_of_tree
from peergrad.utils import ClosedError, UsageError

HERE = Path(__file__).parent


@pytest.fixture
def checkpoint():
    return torch.load(HERE / "checkpoint-format-2.pt", weights_only=True)


@pytest.mark.large_after_first
async def test_a_run_resumes_from_what_an_observer_saved(join, observe, strategy, tmp_path):
    peers = [await join(seed, strategy=strategy, norm=True) for seed in range(2)]
    await asyncio.gather(*(peer.train(2) for peer in peers))
    save_checkpoint(await (await observe()).download_checkpoint(), tmp_path / "saved")
    for peer in peers:
        await peer.close()
    resumed = await join(2, strategy=strategy, norm=True)
    snapshot = resumed.local.read_checkpoint(load_checkpoint(tmp_path / "saved"))
    await resumed.drive(resumed.driver.load(snapshot))
    assert (resumed.history, resumed.shared_digest) == (peers[0].history, peers[0].shared_digest)
    await resumed.train(3)


@pytest.mark.large_after_first
@pytest.mark.parametrize("name", ["synchronous", "diloco"])
async def test_an_observer_gets_one_whole_step_of_a_run_that_overlaps(join, observe, name):
    strategy = DiLoCo(inner_steps=4) if name == "diloco" else None
    peers, digests = [await join(strategy=strategy, overlap=True) for _ in range(2)], {}
    peers[0].on_update = lambda peer: digests.update({peer.history: peer.shared_digest})
    training = asyncio.gather(*(peer.train(8) for peer in peers))
    observer, steps = await observe(), set()
    await asyncio.sleep(2)
    while not training.done():
        checkpoint = await observer.download_checkpoint()
        await asyncio.sleep(0.3)
        history = peers[0].local.read_checkpoint(checkpoint).history
        assert checkpoint["state_digest"] == digests[history].hex()
        steps.add(history.step)
    assert len(steps) > 1


async def test_a_long_download_shows_progress_and_holds_no_step_up(sim, join, observe, caplog):
    peer = await join(ballast=750_000)
    observer = await observe(sim.add_host(bandwidth=100_000))
    began_at, download = sim.now, asyncio.create_task(observer.download_checkpoint())
    await peer.train(3)
    assert sim.now - began_at == pytest.approx(3 * 1.6, abs=0.01)
    assert (await download)["history"]["step"] == 0
    await join(1, ballast=750_000, host=sim.add_host(bandwidth=100_000))
    line = r"downloading the run's state: (\S+) of 3.0 MB, about (\d+) s to go"
    notices = [re.fullmatch(line, message).groups() for message in caplog.messages]
    assert len(notices) >= 4
    for megabytes, seconds in notices:
        assert int(seconds) == pytest.approx((3 - float(megabytes)) * 10, abs=4)


def test_the_blocking_tracker_downloads_the_state_dict_or_says_why_not(learner, wrap):
    with pytest.raises(NoStateError, match="no peer of the run holds"):
        ProgressTracker(wrap.connect(), "another run").download_checkpoint()
    alone = learner()
    alone.train(opt := wrap(alone), 2)
    with ProgressTracker(wrap.connect(), "run") as tracker:
        assert digest_of_tree(tracker.download_checkpoint()) == digest_of_tree(opt.state_dict())
        with pytest.raises(NoStateError, match="the limit is 100"):
            tracker.download_checkpoint(max_bytes=100)
    with pytest.raises(ClosedError, match="the ProgressTracker is closed"):
        tracker.download_checkpoint()


def test_the_weights_load_into_a_plain_model_tied_ones_too(learner, wrap, tmp_path):
    def tied(seed):
        made = learner(seed, width=8, dtype=torch.bfloat16)
        made.model.insert(1, torch.nn.Linear(8, 8, dtype=torch.bfloat16))
        made.model[1].weight = made.model[0].weight
        made.model.register_buffer("turned", torch.randn(2, 3).T)
        made.optimize_with(torch.optim.AdamW)
        return made

    trained, plain = tied(0), tied(1)
    trained.train(opt := wrap(trained), 2)
    save_checkpoint(opt.state_dict(), tmp_path / "new folder" / "my run")
    load_model(plain.model, tmp_path / "new folder/my run/model.safetensors")
    torch.testing.assert_close(plain.model.state_dict(), trained.model.state_dict(), rtol=0, atol=0)
    loaded = load_checkpoint(tmp_path / "new folder" / "my run")
    assert digest_of_tree(loaded) == digest_of_tree(opt.state_dict())


def test_a_folder_of_format_1_opens_whole(checkpoint):
    assert digest_of_tree(load_checkpoint(HERE / "folder-format-1")) == digest_of_tree(checkpoint)


def test_a_folder_of_format_2_opens_whole(checkpoint):
    assert digest_of_tree(load_checkpoint(HERE / "folder-format-2")) == digest_of_tree(checkpoint)


def test_extra_state_that_is_a_tensor_loads_into_a_plain_model(checkpoint, tmp_path):
    extra = {
        "_extra_state": torch.tensor(3),
        "empty._extra_state": torch.ones(0, 2),
        "nested._extra_state": {"scale": torch.ones(2)},
        "none._extra_state": None,
    }
    save_checkpoint(saved := checkpoint | {"extra": extra}, tmp_path / "saved")
    tensors = {name: extra[name] for name in ("_extra_state", "empty._extra_state")}
    stock = load_file(tmp_path / "saved/model.safetensors")
    torch.testing.assert_close(stock, checkpoint["weights"] | tensors, rtol=0, atol=0)
    assert digest_of_tree(load_checkpoint(tmp_path / "saved")) == digest_of_tree(saved)


@pytest.mark.filterwarnings("ignore:.*Complex.* support is experimental")
def test_it_holds_every_dtype_shape_and_layout_that_a_state_can(checkpoint, tmp_path):
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    noise = torch.randint(2, (96,), dtype=torch.uint8)
    odd = {
        f"{dtype} {shape}": noise.view(dtype)[: math.prod(shape)].view(shape)
        for dtype in dtypes
        for shape in [(), (0,), (2, 0), (1,), (2, 3)]
        if not str(dtype).startswith("torch.q")
    } | {
        "turned": torch.randn(2, 3, dtype=torch.complex128).T,
        "conjugate": torch.randn(2, dtype=torch.complex64).conj(),
        "negated": torch.randn(1, dtype=torch.complex64).conj().imag,
        "expanded": torch.randn(1).expand(3),
        "sparse": torch.eye(2).to_sparse(),
    }
    saved = checkpoint | {"weights": checkpoint["weights"] | odd, "strategy": odd}
    save_checkpoint(saved, tmp_path / "saved")
    assert digest_of_tree(load_checkpoint(tmp_path / "saved")) == digest_of_tree(saved)


def test_of_several_it_reads_the_latest_step(checkpoint, tmp_path):
    for step in 9, 10:
        history = checkpoint["history"] | {"step": step}
        save_checkpoint(checkpoint | {"history": history}, tmp_path / f"step-{step}")
    (tmp_path / "step-11.old").mkdir()
    assert load_checkpoint(tmp_path)["history"]["step"] == 10


def test_a_save_that_fails_leaves_nothing_and_replaces_nothing(checkpoint, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_checkpoint(checkpoint, tmp_path / "first")
    with pytest.raises(UsageError, match="exists already"):
        save_checkpoint(checkpoint, tmp_path / "first")
    with pytest.raises(UsageError, match="not the state_dict"):
        save_checkpoint({"weight": torch.ones(1)}, tmp_path / "second")
    with pytest.raises(UsageError, match="aliases name 'gone', which its weights lack"):
        save_checkpoint(checkpoint | {"aliases": {"tied": "gone"}}, tmp_path / "second")
    with pytest.raises(UsageError, match="a weight's name is not a string"):
        save_checkpoint(checkpoint | {"aliases": {"tied": []}}, tmp_path / "second")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UsageError, match=r"cannot write the checkpoint .*second: No space left"):
        save_checkpoint(checkpoint, tmp_path / "second")
    assert [each.name for each in tmp_path.iterdir()] == ["first"]


def test_it_saves_where_modes_and_flushing_a_folder_are_refused(checkpoint, tmp_path, monkeypatch):
    def refuse_folders(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "fsync", refuse_folders)
    monkeypatch.setattr(Path, "chmod", refuse)
    save_checkpoint(checkpoint, tmp_path / "saved")
    assert digest_of_tree(load_checkpoint(tmp_path / "saved")) == digest_of_tree(checkpoint)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (None, "path must name a folder"),
        ("", "path must name a folder"),
        ("~no such user/run", "a user who does not exist"),
        ("x" * 300, "File name too long"),
    ],
    ids=["none", "empty", "user", "long"],
)
def test_a_bad_path_is_named_as_such(checkpoint, path, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=cause):
        save_checkpoint(checkpoint, path)
    with pytest.raises(UsageError, match=cause):
        load_checkpoint(path)
