"""The blocking twin, on real sockets."""

import concurrent.futures
import gc
import subprocess
import sys
import threading

import pytest
import torch

from peergrad.averaging import Averager
from peergrad.averaging._tensors import Staging
from peergrad.dht import DHT
from peergrad.utils import ClosedError, UsageError


@pytest.fixture
def pair():
    with DHT() as first, DHT(first.addresses) as second:
        yield Averager(first, "test"), Averager(second, "test")


def test_three_peers_in_one_process_average():
    with DHT() as first, DHT(first.addresses) as second, DHT(first.addresses) as third:
        averagers = [Averager(dht, "test", min_peers=3) for dht in (first, second, third)]
        inputs = [torch.randn(2_000_000) for _ in averagers]
        expected = (inputs[0] + inputs[1] + 2 * inputs[2]) / 4
        futures = [averagers[0].submit(inputs[:1]), averagers[1].submit(inputs[1:2])]
        result = averagers[2].average(iter(inputs[2:]), weight=2)
        assert [future.result() for future in futures] == [result] * 2
    torch.testing.assert_close(inputs[0], expected)
    assert all(torch.equal(tensor, inputs[0]) for tensor in inputs)


def test_a_cancelled_call_leaves_the_tensors_and_the_next_one_works(pair):
    ours = torch.ones(3)
    future = pair[0].submit([ours])
    assert future.cancel()
    assert concurrent.futures.wait([future]).done == {future}
    assert ours.tolist() == [1] * 3
    future = pair[0].submit([ours])
    assert pair[1].average([torch.zeros(3)]) == future.result()
    assert ours.tolist() == [0.5] * 3


def test_once_the_copy_has_begun_cancel_returns_false(pair, monkeypatch):
    copying, may_copy, copy_to = threading.Semaphore(0), threading.Event(), Staging.copy_to

    def slow_copy(staging, tensors):
        copying.release()
        may_copy.wait()
        copy_to(staging, tensors)

    monkeypatch.setattr(Staging, "copy_to", slow_copy)
    inputs = [torch.zeros(1), torch.ones(1)]
    futures = [averager.submit([tensor]) for averager, tensor in zip(pair, inputs, strict=True)]
    for _ in futures:
        copying.acquire()
    cancelled = [future.cancel() for future in futures]
    may_copy.set()
    assert cancelled == [False, False]
    assert futures[0].result() == futures[1].result()
    assert [tensor.item() for tensor in inputs] == [0.5, 0.5]


def test_closing_ends_a_waiting_call(pair):
    future = pair[0].submit([torch.ones(1)])
    pair[0].close()
    with pytest.raises(ClosedError):
        future.result()


def test_a_bad_call_is_refused_at_once(pair):
    with pytest.raises(UsageError, match="weight"):
        pair[0].submit([torch.ones(1)], weight=-1)


def test_a_dropped_averager_is_not_waited_for():
    with DHT() as first, DHT(first.addresses) as second:
        Averager(first, "test")
        gc.collect()
        result = Averager(second, "test", min_peers=1).average([torch.ones(1)], patience=1000)
        assert list(result.weights) == [second.peer_id]


def test_a_program_that_closes_nothing_ends_cleanly():
    program = """
import torch
from peergrad.averaging import Averager
from peergrad.dht import DHT
first = DHT()
one, other = Averager(first, "test"), Averager(DHT(first.addresses), "test")
one.submit([torch.ones(10)])
other.average([torch.ones(10)])
one.submit([torch.ones(10)])
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, b"")
