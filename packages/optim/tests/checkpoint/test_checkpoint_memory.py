"""Saving and loading take at most one state more of the host's memory, and share none of it."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from peergrad.dht import DHT
from peergrad.optim import DiLoCo, Optimizer, load_checkpoint, save_checkpoint
from peergrad.optim._state._tree import digest_of_tree, tensor_bytes, tensors_in


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
async def test_a_peer_and_the_checkpoint_that_it_has_loaded_share_nothing(join, strategy, dtype):
    peer = await join(strategy=strategy, norm=True, dtype=dtype)
    await peer.train(1)
    saved = copy.deepcopy(peer.peer.state_dict())
    expected = digest_of_tree(saved)
    await peer.peer.load_state_dict(saved)
    for tensor in tensors_in(saved):
        tensor.add_(1)
    assert digest_of_tree(peer.peer.state_dict()) == expected


async def test_two_weights_of_a_state_dict_can_be_swapped(join):
    peer = await join(norm=True)
    saved = peer.peer.state_dict()
    weights = saved["weights"]
    weights["0.weight"], weights["0.bias"] = weights["0.bias"], weights["0.weight"]
    await peer.peer.load_state_dict(saved)
    assert (peer.model[0].weight.sum(), peer.model[0].bias.sum()) == (0, 8)


async def test_an_optimizer_that_loads_into_its_old_moments_keeps_them(join):
    class InPlace(torch.optim.Adagrad):
        def load_state_dict(self, state_dict):
            for index, parameter in enumerate(self.param_groups[0]["params"]):
                for key, value in state_dict["state"][index].items():
                    self.state[parameter][key].copy_(value)

    await (peer := await join(optimizer=InPlace)).train(1)
    saved = copy.deepcopy(peer.peer.state_dict())
    await peer.train(2)
    await peer.peer.load_state_dict(saved)
    torch.testing.assert_close(peer.inner.state_dict()["state"], saved["optimizer"]["state"])


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_the_peak_is_at_most_one_state_more(tmp_path):
    # glibc then gives each tensor's memory back at once.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, __file__, tmp_path]
    peaks = json.loads(subprocess.check_output(command, env=environment, timeout=100))
    assert max(peaks["torch.save"], peaks["save_checkpoint"]) < 1, peaks
    # The checkpoint itself is the one state.
    assert max(peaks["torch.load"], peaks["load_checkpoint"]) < 1.1, peaks


def peak_of(action):
    def resident(key):
        return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    action()
    return resident("VmHWM") - before


def measure(folder):
    model = torch.nn.ParameterList(torch.randn(2**19) for _ in range(32))
    inner, strategy = torch.optim.AdamW(model.parameters()), DiLoCo(inner_steps=1)
    with DHT() as dht, Optimizer(inner, dht, run_id="run", strategy=strategy, model=model) as opt:
        sum(each.sum() for each in model).backward()
        opt.step(batch_size=1)
        actions = {
            "torch.save": lambda: torch.save(opt.state_dict(), folder / "run.pt"),
            "save_checkpoint": lambda: save_checkpoint(opt.state_dict(), folder / "run"),
            "torch.load": lambda: opt.load_state_dict(torch.load(folder / "run.pt")),
            "load_checkpoint": lambda: opt.load_state_dict(load_checkpoint(folder / "run")),
        }
        state_bytes = tensor_bytes(opt.state_dict())
        return {name: peak_of(action) / state_bytes for name, action in actions.items()}


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]))))
