"""A server that trains resumes where it stopped."""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from peergrad.optim import DamagedCheckpointError
from peergrad.remote import RemoteModule, load_server_state
from peergrad.utils import MismatchError, UsageError

STORED = Path(__file__).with_name("server-format-1")


def trained(width=2, kind=torch.optim.AdamW, name="m"):
    module = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))
    return {"modules": {name: module}, "optimizer": kind(module.parameters(), lr=0.1)}


def train(swarm, batches):
    remote = RemoteModule(swarm.dht, "m")
    for batch in batches:
        remote(batch)[0].sum().backward()


def tensors_of(server):
    state = server.state_dict()
    return [state["steps"], state["modules"], state["optimizer"]["state"]]


def test_a_resumed_server_goes_on_as_one_that_never_stopped(swarm, tmp_path):
    batches = torch.randn(4, 3, 2)
    with swarm.serve(**trained(), checkpoint_dir=tmp_path) as first:
        train(swarm, batches[:2])
        halfway = first.state_dict()
    results = []
    for folder in tmp_path, None, None:
        with swarm.serve(**trained(), checkpoint_dir=folder) as server:
            if folder is None:
                server.load_state_dict(halfway)
            train(swarm, batches[2:])
            results.append(tensors_of(server))
    with swarm.serve(**(parts := trained())) as server:
        parts["modules"]["m"].load_state_dict(halfway["modules"]["m"])
        parts["optimizer"].load_state_dict(halfway["optimizer"])
        train(swarm, batches[2:])
        expected = [4, *tensors_of(server)[1:]]
    torch.testing.assert_close(results, [expected] * 3, rtol=0, atol=0)


async def test_a_crash_loses_minutes_and_a_repeat_after_it_still_counts_once(simulated, tmp_path):
    server = await simulated.serve(**trained(), checkpoint_dir=tmp_path / "first")
    caller, x = await simulated.caller(), torch.randn(3, 2)
    _, forward = await caller.forward("m", x)
    await caller.backward(forward, x, backward_id=bytes(16))
    await asyncio.sleep(301)
    server.host.crash()
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    resumed = await simulated.serve(**trained(), checkpoint_dir=tmp_path / "second")
    await caller.backward(forward, x, backward_id=bytes(16))
    assert resumed.steps == 1
    await caller.backward(forward, x)
    assert resumed.steps == 2


@pytest.mark.large
def test_a_program_that_ends_without_closing_still_saves(swarm, tmp_path):
    program = """
import torch
from peergrad.dht import DHT
from peergrad.remote import ModuleServer, RemoteModule

dht, module = DHT(), torch.nn.Linear(1, 1)
ModuleServer(dht, {"m": module}, optimizer=torch.optim.SGD(module.parameters()), checkpoint_dir=".")
RemoteModule(dht, "m")(torch.ones(1)).backward()
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
    optimizer = torch.optim.SGD((module := nn.Linear(1, 1)).parameters())
    assert swarm.serve({"m": module}, optimizer=optimizer, checkpoint_dir=tmp_path).steps == 1


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "folder")


def test_a_folder_of_format_1_opens_whole(swarm, folder):
    (parts := trained())["optimizer"].param_groups[0]["lr"] = 0.5
    state = swarm.serve(**parts, checkpoint_dir=folder).state_dict()
    torch.testing.assert_close(load_server_state(folder)["modules"], state["modules"])
    assert state["optimizer"]["param_groups"][0]["lr"] == 0.5
    weights, moments = state["modules"]["m"], state["optimizer"]["state"][2]
    assert (state["steps"], len(state["counted"]), weights["1.num_batches_tracked"]) == (1, 1, 1)
    assert weights["1.bias"].tolist() == pytest.approx([-0.1, -0.1])
    assert (moments["step"], moments["exp_avg"].shape) == (1, (2,))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (
            {"width": 3},
            r"0.weight of 'm' is of shape \[2, 2\] in the saved state, and of shape \[3",
        ),
        ({"kind": torch.optim.SGD}, "the optimizer is AdamW in the saved state, and SGD here"),
        ({"name": "n"}, "the trained module 'n' is absent in the saved state"),
    ],
)
def test_the_state_of_other_modules_is_refused_and_kept(swarm, folder, other, cause):
    with pytest.raises(MismatchError, match=cause):
        swarm.serve(**trained(**other), checkpoint_dir=folder)
    assert swarm.serve(**trained(), checkpoint_dir=folder).steps == 1


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_a_damaged_file_is_named_and_never_replaced(swarm, folder, damage):
    path = folder / "server.safetensors"
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(DamagedCheckpointError, match=r"server\.safetensors"):
        swarm.serve(**trained(), checkpoint_dir=folder)
    assert path.read_bytes() == damaged


def test_a_state_that_was_loaded_is_saved_though_it_has_as_many_steps(swarm, folder):
    (state := load_server_state(folder))["modules"]["m"]["1.bias"].fill_(7)
    with swarm.serve(**trained(), checkpoint_dir=folder) as server:
        server.load_state_dict(state)
    assert load_server_state(folder)["modules"]["m"]["1.bias"].tolist() == [7, 7]


def test_a_folder_belongs_to_one_server_and_a_failed_last_save_raises(swarm, folder):
    server = swarm.serve(**trained(), checkpoint_dir=folder)
    with pytest.raises(UsageError, match="another server uses"):
        swarm.serve(**trained(), checkpoint_dir=folder)
    train(swarm, torch.randn(1, 3, 2))
    shutil.rmtree(folder)
    with pytest.raises(UsageError, match="cannot write"):
        server.close()
