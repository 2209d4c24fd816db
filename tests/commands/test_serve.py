"""`peergrad serve` builds what it is told to, and its processes can be killed and stopped."""

import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from peergrad.cli import main
from peergrad.dht import DHT
from peergrad.remote import RemoteModule

COMMAND = Path(sys.executable).with_name("peergrad")
MODELS = """
import torch

def block(seed=0):
    print("building")
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout())

def both():
    return {"first": block(), "second": torch.nn.Tanh()}
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PEERGRAD_SECRET", raising=False)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    Path("served_models.py").write_text(MODELS)


@pytest.fixture
def serve():
    def serve(*arguments):
        process = subprocess.Popen(
            [COMMAND, "serve", *arguments], stdout=subprocess.PIPE, text=True
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield serve


@pytest.mark.large
def test_a_backward_pass_outlives_the_process_of_its_forward_pass(serve):
    first = serve("first=served_models:block(seed=0)")
    with DHT(first.stdout.readline().strip()) as dht:
        x = torch.randn(4, requires_grad=True)
        outputs = RemoteModule(dht, "first")(x)
        [expected] = torch.autograd.grad(outputs.sum(), x, retain_graph=True)
        serve("served_models:both", "--initial-peers", str(dht.addresses[0])).stdout.readline()
        first.kill()
        first.wait()
        outputs.sum().backward()
    assert 0 < outputs.count_nonzero() < 64
    assert torch.equal(x.grad, expected)


@pytest.mark.large
def test_sigterm_saves_and_the_same_command_resumes(serve):
    arguments = ["m=torch.nn:Linear(1, 1, bias=False)", "--optimizer", "torch.optim:SGD(lr=1)"]
    outputs = []
    for _ in range(2):
        process = serve(*arguments, "--checkpoint-dir", "saved")
        with DHT(process.stdout.readline().strip()) as dht:
            outputs.append(RemoteModule(dht, "m")(torch.ones(1)))
            outputs[-1].backward()
        process.terminate()
        assert process.wait() == 0
    assert outputs[1] == outputs[0] - 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["served_models:block"], "block from served_models needs a name"),
        (["m=served_models.py:block"], "name a file without its .py"),
        (["m=served_models:blok"], "has no attribute 'blok'"),
        (["m=torch.nn:Linear"], "missing 2 required positional arguments"),
        (["m=torch.nn:Linear(x, 1)"], "must be literals"),
        (["m=served_models:both"], "'m' is a dict, and not an nn.Module"),
        (["served_models:both", "first=torch.nn:Tanh"], "two modules have the name 'first'"),
        (["m=torch.nn:Linear(1, 1)", "--device", "gpu"], "cannot use --device gpu"),
        (["m=torch.nn:Tanh", "--checkpoint-dir", "saved"], "needs an optimizer"),
    ],
)
def test_a_mistake_is_named(capsys, arguments, cause):
    assert main(["serve", *arguments]) == 2
    output, errors = capsys.readouterr()
    assert (output, cause in errors.splitlines()[-1]) == ("", True)
