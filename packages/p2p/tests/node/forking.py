"""Each function is a program that forks. `test_fork.py` runs them in processes of their own."""

import asyncio
import concurrent.futures
import gc
import os
import signal
import socket
import sys
import threading
from pathlib import Path

from peergrad.p2p import Node
from peergrad.utils import UsageError

PROTOCOL = "/test/echo/1"


def open_files():
    """Returns what each descriptor refers to, but for the null device and the listing itself."""
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.is_symlink()]
    return {int(path.name): link for path in paths if (link := str(path.readlink())) != os.devnull}


def sockets_and_pollers():
    kinds = "socket:", "anon_inode:[event"
    return {number: link for number, link in open_files().items() if link.startswith(kinds)}


def in_child(function):
    """The child ends as a program does, so that its finalisers and exit handlers run."""
    if not (child := os.fork()):
        function()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


async def echo(stream):
    while data := await stream.read():
        await stream.write(data)


async def serve_echo(node):
    node.core.add_handler(PROTOCOL, echo)


def calls_raise_and_the_parent_goes_on():
    server = Node()
    client = Node(server.addresses)
    server.run(serve_echo(server))
    stream = client.run(client.core.open_stream(server.peer_id, PROTOCOL))
    future = client.submit(asyncio.Event().wait())
    held, released = threading.Event(), threading.Event()

    def hold_the_locks():
        with client._thread._lock, future._condition:
            held.set()
            released.wait()

    def child():
        for call in (
            lambda: client.ping(server.peer_id),
            lambda: client.submit(asyncio.sleep(0)),
            lambda: client.peers,
            lambda: client.relay_usage,
            lambda: asyncio.run(client.core.ping(server.peer_id)),
            lambda: asyncio.run(stream.read()),
            lambda: asyncio.run(stream.write(b"child")),
            lambda: concurrent.futures.wait([future]),
            future.result,
            future.done,
        ):
            try:
                call()
            except UsageError as error:
                message = str(error)
            else:
                message = "it returned"
            assert "fork" in message, message
        assert not future.cancel()
        stream.close()
        stream.reset()
        client.close()
        asyncio.run(server.core.close())
        gc.collect()
        with Node(server.addresses) as own:
            assert own.ping(server.peer_id) > 0

    threading.Thread(target=hold_the_locks).start()
    held.wait()
    try:
        in_child(child)
    finally:
        released.set()
    client.run(stream.write(b"parent"))
    assert client.run(stream.read()) == b"parent"
    assert not future.done()


def the_child_holds_only_the_users_files():
    before = sockets_and_pollers()
    with Node() as gone, Node(f"localhost:{gone.addresses[0].port}"):
        pass
    # These take the numbers that the closed nodes had. The first never accepts, and is soon full.
    full = socket.create_server(("127.0.0.1", 0), backlog=0)
    ours = [full, socket.create_connection(full.getsockname())]
    ours += [socket.socket() for _ in range(30)]
    server = Node()
    client = Node(server.addresses)
    client.submit(client.core.connect(f"127.0.0.1:{full.getsockname()[1]}"))
    while not is_dialling(full):
        client.run(asyncio.sleep(0))

    # The server's loop is held between accepting a connection and reporting it.
    accepted, released = threading.Event(), threading.Event()
    manager = server.core._connections
    limits = manager._socket_limits

    class Pausing(type(manager)):
        @property
        def _socket_limits(self):
            accepted.set()
            released.wait()
            return limits

    manager.__class__ = Pausing
    ours.append(socket.create_connection(("127.0.0.1", server.addresses[0].port)))
    accepted.wait()
    expected = before | {each.fileno(): open_files()[each.fileno()] for each in ours}
    socket.setdefaulttimeout(5)

    def child():
        assert sockets_and_pollers() == expected, (sockets_and_pollers(), expected)
        for each in ours:
            each.close()

    try:
        in_child(child)
    finally:
        released.set()
    assert os.get_blocking(full.fileno())
    for each in ours:
        each.close()


def is_dialling(listener):
    rows = map(str.split, Path("/proc/self/net/tcp").read_text().splitlines())
    syn_sent = [f"0100007F:{listener.getsockname()[1]:04X}", "02"]
    return any(row[2:4] == syn_sent for row in rows)


def be_killed_and_leave_a_child():
    """It prints its address, and dies once a line has come. The child lives until stdin ends."""
    node = Node()
    node.run(serve_echo(node))
    print(node.addresses[0], flush=True)
    sys.stdin.readline()
    has_begun, begun = os.pipe()
    if not os.fork():
        os.write(begun, b"1")
        sys.stdin.read()
        os._exit(0)
    os.read(has_begun, 1)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[2] == "asyncio":
        sys.modules["uvloop"] = None
    globals()[sys.argv[1]]()
