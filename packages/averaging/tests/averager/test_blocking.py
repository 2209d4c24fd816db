"""The blocking twin, on real sockets."""

import concurrent.futures
import gc
import itertools
import signal
import subprocess
import sys
import threading

import pytest
import torch

from peergrad.averaging import Averager, FixedPeers
from peergrad.averaging._averager._session import Session
from peergrad.averaging._tensors._memory import Staging
from peergrad.dht import DHT
from peergrad.p2p import Node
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


def test_the_leader_of_a_group_sees_its_members_as_busy(pair):
    assert [(averager.busy_peers, averager.in_round) for averager in pair] == [((), False)] * 2
    assert pair[1].listed_peers == pair[1].peers != ()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        group, _ = pool.map(lambda averager: averager.form_group([torch.ones(1)]), pair)
    [leader] = [averager for averager in pair if averager.peers == group.members[1:]]
    assert (leader.busy_peers, leader.in_round) == (group.members[1:], True)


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


def test_ctrl_c_ends_the_call_and_the_next_round_works(pair, monkeypatch):
    def interrupt_once(session, search):
        monkeypatch.undo()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return session.form_group(search)

    monkeypatch.setattr(Session, "form_group", interrupt_once)
    ours = torch.ones(3)
    with pytest.raises(KeyboardInterrupt):
        pair[0].average([ours])
    assert ours.tolist() == [1] * 3
    pair[1].submit([torch.zeros(3)])
    pair[0].average([ours])
    assert ours.tolist() == [0.5] * 3


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_things_close_in_any_order_and_twice(order):
    node = Node()
    dht = DHT(node=node)
    parts = [node, dht, averager := Averager(dht, "test")]
    future = averager.submit([torch.ones(1)])
    for index in order * 2:
        parts[index].close()
    with pytest.raises(ClosedError):
        future.result()


def test_a_fixed_list_forms_a_group_and_averages_with_no_dht():
    with Node() as first, Node() as second, concurrent.futures.ThreadPoolExecutor(2) as pool:
        everyone = first.addresses + second.addresses
        averagers = [Averager(FixedPeers(node, everyone), "test") for node in (first, second)]

        def take_part(averager, tensor):
            group = averager.form_group([tensor])
            return averager.average([tensor], group=group, retry=False).id == group.id

        inputs = [torch.zeros(3), torch.ones(3)]
        assert all(pool.map(take_part, averagers, inputs))
    assert [tensor.tolist() for tensor in inputs] == [[0.5] * 3] * 2


@pytest.mark.parametrize("part", ["_membership", "_session"])
def test_the_loops_objects_refuse_another_thread(pair, part):
    future = pair[0].submit([torch.ones(1)])
    assert pair[1].average([torch.ones(1)]) == future.result()
    owned = getattr(pair[0].core, part)
    with pytest.raises(AssertionError):
        owned.end_call() if part == "_session" else owned.keep_linked([])


def test_closing_ends_a_waiting_call(pair):
    future = pair[0].submit([torch.ones(1)])
    pair[0].close()
    with pytest.raises(ClosedError):
        future.result()


def test_a_bad_call_is_refused_at_once(pair):
    with pytest.raises(UsageError, match="weight"):
        pair[0].submit([torch.ones(1)], weight=-1)


def test_an_unknown_option_is_named_with_the_public_function(pair):
    with pytest.raises(TypeError, match=r"^average\(\) got .* 'weights'"):
        pair[0].average([torch.ones(1)], weights=1)
    with pytest.raises(TypeError, match=r"^average\(\) got .* 'us'"):
        pair[0]._node.run(pair[0].core.average([torch.ones(1)], us=1))
    with DHT() as dht, pytest.raises(TypeError, match=r"^Averager\(\) got .* 'timeout'"):
        Averager(dht, "test", timeout=1)


def test_a_dropped_averager_is_not_waited_for():
    with DHT() as first, DHT(first.addresses) as second:
        Averager(first, "test")
        gc.collect()
        result = Averager(second, "test", min_peers=1).average([torch.ones(1)], patience=1000)
        assert list(result.weights) == [second.peer_id]


@pytest.mark.large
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
