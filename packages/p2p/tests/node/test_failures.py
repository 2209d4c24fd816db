"""No call is left waiting by a thread, a task or a callback that has died."""

import asyncio
import logging
import socket
import threading

import pytest

from peergrad.p2p import BrokenStreamError, Node, UnreachableError
from peergrad.p2p._connections._dialler import Dialler
from peergrad.p2p._muxer._limits import MuxerLimits
from peergrad.p2p._muxer._liveness import Watchdog
from peergrad.p2p._node import _loop_thread, _stalls
from peergrad.p2p._node._limits import NodeLimits
from peergrad.utils import ClosedError, InternalError

PROTOCOL = "/test/silent/1"


class Fatal(BaseException):
    pass


def fail(*_, **__):
    raise Fatal("a bug")


async def stay_silent(_=None):
    await asyncio.Future()


@pytest.fixture(params=["asyncio", "uvloop"])
def _each_loop(request, monkeypatch):
    library = pytest.importorskip(request.param)
    monkeypatch.setattr(_loop_thread, "new_event_loop", library.new_event_loop)


async def stop_the_loop():
    asyncio.get_running_loop().stop()


async def cancel_every_task():
    for task in asyncio.all_tasks():
        task.cancel()


@pytest.mark.logs_errors
@pytest.mark.usefixtures("_each_loop")
@pytest.mark.parametrize(
    ("harm", "cause"), [(stop_the_loop, "loop stopped"), (cancel_every_task, "CancelledError")]
)
def test_a_loop_that_ends_fails_every_call_and_frees_the_port(harm, cause):
    with Node() as node:
        waiting = node.submit(stay_silent())
        node.submit(harm())
        with pytest.raises(InternalError, match=cause):
            waiting.result()
        with pytest.raises(InternalError, match=cause):
            node.run(asyncio.sleep(0))
        node._thread._thread.join()
        socket.create_server(("127.0.0.1", node.addresses[0].port)).close()


@pytest.mark.logs_errors
def test_a_loop_that_can_never_run_again_fails_every_call(monkeypatch):
    class BreakableLoop(asyncio.SelectorEventLoop):
        is_broken = False

        def _run_once(self):
            return fail() if self.is_broken else super()._run_once()

    async def harm():
        loop.is_broken = True
        await stay_silent()

    loop = BreakableLoop()
    monkeypatch.setattr(_loop_thread, "new_event_loop", lambda: loop)
    monkeypatch.setattr(loop, "close", lambda: None)
    with Node(listen=()) as node, pytest.raises(InternalError, match="a bug"):
        node.run(harm())
    monkeypatch.undo()
    loop.is_broken = False
    with asyncio.Runner(loop_factory=lambda: loop):
        pass  # It clears away the tasks.


def test_a_wait_says_where_the_nodes_thread_is_blocked(monkeypatch):
    warned = threading.Event()

    class Listener(logging.Handler):
        def emit(self, record):
            if "blocked in" in record.getMessage() and "block_the_loop" in record.getMessage():
                warned.set()

    async def block_the_loop():
        return warned.wait(60)

    monkeypatch.setattr(_stalls, "STALL_SECONDS", 0)
    monkeypatch.setattr(_stalls.logger, "handlers", [Listener(logging.WARNING)])
    with Node() as node:
        assert node.run(block_the_loop())


async def silent_pair(sim, **options):
    server = await sim.add_host().start_node()
    server.add_handler(PROTOCOL, stay_silent)
    return server, await sim.add_host().start_node(server.addresses, **options)


@pytest.mark.logs_errors
async def test_a_node_whose_probe_dies_leaves_and_names_the_cause(sim, monkeypatch):
    server, client = await silent_pair(sim)
    stream = await client.open_stream(server.peer_id, PROTOCOL)
    probe = client._reachability.probe
    monkeypatch.setattr(probe, "_servers", fail)
    with pytest.raises(ClosedError, match="a bug"):
        await stream.read()
    with pytest.raises(InternalError, match="a bug"):
        await client.ping(server.peer_id)
    await asyncio.sleep(1)
    assert server.peers == ()


@pytest.mark.logs_errors
async def test_a_callback_that_dies_costs_only_its_connection(sim, monkeypatch):
    server, client = await silent_pair(sim)
    stream = await client.open_stream(server.peer_id, PROTOCOL)
    with monkeypatch.context() as patch:
        patch.setattr(Watchdog, "_allowed_ticks", fail)
        with pytest.raises(BrokenStreamError):
            await stream.read()
    assert await client.ping(server.peer_id) > 0


@pytest.mark.logs_errors
async def test_a_dial_that_dies_answers_those_who_wait_for_it(sim, monkeypatch):
    server, client = await sim.add_host().start_node(), await sim.add_host().start_node()
    with monkeypatch.context() as patch:
        patch.setattr(Dialler, "dial", fail)
        with pytest.raises(UnreachableError, match="a bug"):
            await client.connect(server.addresses)
    assert await client.connect(server.addresses) == server.peer_id


@pytest.mark.logs_errors
async def test_a_peer_whose_checks_die_does_not_stay_admitted(sim, monkeypatch):
    server, client = await silent_pair(sim, admission=lambda _: True)
    stream = await client.open_stream(server.peer_id, PROTOCOL)
    monkeypatch.setattr(client._enforcer, "check", fail)
    client._enforcer._recheck_all()
    with pytest.raises(BrokenStreamError, match="a bug"):
        await stream.read()


async def test_callers_that_wait_for_a_stream_say_so_once_for_all(sim, caplog):
    limits = NodeLimits(muxer=MuxerLimits(max_outbound_streams=1))
    server, client = await silent_pair(sim, limits=limits)
    await client.open_stream(server.peer_id, PROTOCOL)
    calls = [asyncio.create_task(client.open_stream(server.peer_id, PROTOCOL)) for _ in range(3)]
    await asyncio.sleep(70)
    assert ["1 are open already" in each for each in caplog.messages] == [True, True]
    for call in calls:
        call.cancel()
