"""A process that serves a module may fork, as a `DataLoader` does for its workers."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from peergrad.remote import RemoteModule

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


def forks_and_seeds(is_as_expected=lambda: True):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        torch.default_generator.manual_seed(0)
        os._exit(int(not is_as_expected()))
    return os.waitpid(child, 0)[1] == 0


class Noise(nn.Module):
    """It draws for a while, and then calls `then`."""

    def __init__(self, then):
        super().__init__()
        self.then, self.has_begun, self.is_running = then, threading.Event(), False

    def forward(self, x):
        self.is_running = True
        self.has_begun.set()
        for _ in range(10):
            torch.randn(1 << 20)
        x = self.then(x)
        self.is_running = False
        return x


@pytest.mark.parametrize(
    "is_nested", [False, pytest.param(True, marks=pytest.mark.large)], ids=["alone", "nested"]
)
def test_a_fork_waits_until_a_served_module_has_finished_drawing(swarm, is_nested):
    swarm.serve({"inner": nn.Identity()})
    noise = Noise(RemoteModule(swarm.dht, "inner") if is_nested else nn.Identity())
    swarm.serve({"noise": noise})
    with ThreadPoolExecutor() as threads:
        call = threads.submit(RemoteModule(swarm.dht, "noise"), torch.ones(2))
        assert noise.has_begun.wait(20)
        assert forks_and_seeds(lambda: not noise.is_running)
        assert call.result().tolist() == [1, 1]


def test_two_served_modules_may_fork_at_once(swarm):
    both = threading.Barrier(2, timeout=20)

    class Forking(nn.Module):
        def forward(self, x):
            both.wait()
            return x * forks_and_seeds()

    for name in "ab":
        swarm.serve({name: Forking()})
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(RemoteModule(swarm.dht, name), torch.ones(1)) for name in "ab"]
        assert [each.result().item() for each in calls] == [1, 1]
