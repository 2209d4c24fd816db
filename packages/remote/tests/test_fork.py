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
from peergrad.remote._execution import _fork_guard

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


class Doing(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action, self.has_begun, self.is_running = action, threading.Event(), False

    def forward(self, x):
        self.is_running = True
        self.has_begun.set()
        self.action()
        self.is_running = False
        return x


@pytest.fixture
def begin(swarm):
    """Serves a module that does `action`, and returns it with a call of it that has begun."""
    with ThreadPoolExecutor() as threads:

        def begin(action, name="module"):
            swarm.serve({name: (module := Doing(action))})
            call = threads.submit(RemoteModule(swarm.dht, name), torch.ones(1))
            assert module.has_begun.wait(20)
            return module, call

        yield begin


def test_a_fork_waits_until_a_served_module_has_finished_drawing(begin):
    module, call = begin(lambda: [torch.randn(1 << 20) for _ in range(10)])
    assert forks_and_seeds(lambda: not module.is_running)
    assert call.result().item() == 1


def test_two_served_modules_may_fork_at_once(begin, caplog):
    def fork_together():
        both.wait()
        assert forks_and_seeds()

    both = threading.Barrier(2, timeout=20)
    calls = [begin(fork_together, name)[1] for name in "ab"]
    assert [each.result().item() for each in calls] == [1, 1]
    assert "has forked during" not in caplog.text


def test_a_batch_that_waits_for_the_fork_delays_it_only_for_a_while(begin, monkeypatch, caplog):
    monkeypatch.setattr(_fork_guard, "MAX_WAIT_SECONDS", 0.01)
    _, call = begin((has_forked := threading.Event()).wait)
    assert forks_and_seeds()
    has_forked.set()
    assert call.result().item() == 1
    assert "has forked during a served module's batch" in caplog.text


def test_ctrl_c_is_not_lost_while_a_fork_waits(begin, monkeypatch):
    def press(*_):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    def fork_and_wait():
        forks_and_seeds()
        for _ in range(400):  # The interrupt comes between waits, as it does between polls.
            may_end.wait(0.05)

    _, call = begin((may_end := threading.Event()).wait)
    monkeypatch.setattr(_fork_guard.fork_guard()._changed, "wait_for", press)
    with pytest.raises(KeyboardInterrupt):
        fork_and_wait()
    may_end.set()
    assert call.result().item() == 1
