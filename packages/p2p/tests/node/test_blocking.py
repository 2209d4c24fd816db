import asyncio
import gc
import signal
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from peergrad.p2p import Node, UnreachableError, verify_signature
from peergrad.p2p._node import _loop_thread
from peergrad.utils import ClosedError, UsageError


def test_it_works_from_many_threads_and_leaves_none_behind():
    threads = set(threading.enumerate())
    with Node() as server, Node(server.addresses) as client, ThreadPoolExecutor(4) as pool:
        assert [address.host for address in client.addresses] == ["127.0.0.1"]
        assert verify_signature(client.peer_id, b"note", client.identity.sign(b"note"))
        assert all(seconds > 0 for seconds in pool.map(client.ping, [server.peer_id] * 20))
    client.close()
    assert set(threading.enumerate()) <= threads
    with pytest.raises(ClosedError):
        client.ping(server.peer_id)


async def test_it_works_inside_a_running_loop():
    with Node() as server, Node(f"localhost:{server.addresses[0].port}") as client:
        assert client.identify(server.peer_id).addresses == server.addresses


def test_a_blocking_call_from_its_own_thread_is_refused():
    async def misuse():
        node.ping(node.peer_id)

    with Node() as node, pytest.raises(UsageError, match="own thread"):
        node.run(misuse())


def test_closing_ends_a_call_in_another_thread():
    started = threading.Event()

    async def wait_for_ever():
        started.set()
        await asyncio.Future()

    with ThreadPoolExecutor(1) as pool:
        with Node() as node:
            call = pool.submit(node.run, wait_for_ever())
            started.wait()
        with pytest.raises(ClosedError):
            call.result()


def test_ctrl_c_returns_once_the_call_has_cleaned_up():
    cleaned = []

    async def interrupted():
        try:
            await asyncio.to_thread(
                signal.pthread_kill, threading.main_thread().ident, signal.SIGINT
            )
            await asyncio.Future()
        finally:
            await asyncio.to_thread(cleaned.append, True)

    with Node() as node:
        with pytest.raises(KeyboardInterrupt):
            node.run(interrupted())
        assert cleaned == [True]


def test_a_result_is_freed_without_the_garbage_collector():
    class Result:
        pass

    with Node() as node:
        gc.disable()
        try:
            result = weakref.ref(node.submit(asyncio.sleep(0, Result())).result())
            node.run(asyncio.sleep(0))  # The loop has now let go of the first call.
            assert result() is None
        finally:
            gc.enable()


def test_an_exit_inside_a_call_spares_the_node():
    async def leave():
        sys.exit(3)

    with Node() as node:
        with pytest.raises(SystemExit):
            node.run(leave())
        assert node.run(asyncio.sleep(0, "alive")) == "alive"


async def test_the_core_refuses_another_loop():
    with Node() as one, Node(one.addresses) as other, pytest.raises(UsageError, match="loop"):
        await other.core.ping(one.peer_id)


def test_announced_addresses_replace_the_listening_ones():
    with Node(announce="seed.example:4001", admission="open") as node:
        assert list(map(str, node.addresses)) == [f"/dns/seed.example/tcp/4001/p2p/{node.peer_id}"]


def test_a_wildcard_stands_for_the_machines_addresses():
    with Node(listen="0.0.0.0:0", admission=lambda _: False) as node:
        assert node.addresses[-1].is_loopback
        assert "0.0.0.0" not in {address.host for address in node.addresses}


def test_a_server_of_another_kind_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        joining = pool.submit(Node, f"127.0.0.1:{server.getsockname()[1]}")
        with server.accept()[0] as connection:
            connection.sendall(b"SSH-2.0\r\n")
            with pytest.raises(UnreachableError, match="not a libp2p peer"):
                joining.result()


def test_a_node_goes_on_serving_after_garbage():
    with Node() as server:
        with socket.create_connection(("127.0.0.1", server.addresses[0].port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
            while stranger.recv(100):
                pass
        with Node(server.addresses) as client:
            assert client.ping(server.peer_id) > 0


@pytest.mark.parametrize("prelude", ["", "import sys; sys.modules['uvloop'] = None"])
def test_nodes_that_are_never_closed_let_the_program_end_cleanly(prelude):
    program = f"""{prelude}
import logging
from peergrad.p2p import Node
logging.getLogger("asyncio").setLevel("ERROR")  # It warns of slow callbacks on a busy machine.
first = Node()
Node(first.addresses).ping(first.peer_id)
"""
    run = subprocess.run([sys.executable, "-Xdev", "-c", program], capture_output=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, b"")


def test_a_session_refuses_a_thread_that_does_not_own_it():
    with Node() as server, Node(server.addresses) as client:
        session = client.core._connections.pool.usable(server.peer_id).session
        with pytest.raises(AssertionError):
            session.retire()
        assert not session.retired


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_both_ends_of_a_connection_send_small_writes_at_once(library, monkeypatch):
    monkeypatch.setattr(_loop_thread, "new_event_loop", pytest.importorskip(library).new_event_loop)
    with Node() as server, Node(server.addresses) as client:
        for node, peer in (server, client), (client, server):
            transport = node.core._connections.pool.usable(peer.peer_id).socket._transport
            raw = transport.get_extra_info("socket")
            assert raw.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
