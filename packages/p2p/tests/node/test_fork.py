"""A forked child can neither use its parent's node nor keep it alive."""

import socket
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from peergrad.p2p import BrokenStreamError, Node

from .forking import PROTOCOL

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
    pytest.mark.parametrize("loop", ["uvloop", pytest.param("asyncio", marks=pytest.mark.large)]),
]


def command(program, loop):
    path = Path(__file__).with_name("forking.py")
    return [sys.executable, "-Werror", "-Wignore:This process", path, program, loop]


@pytest.mark.large
@pytest.mark.parametrize(
    "program", ["calls_raise_and_the_parent_goes_on", "the_child_holds_only_the_users_files"]
)
def test_a_program_that_forks_ends_cleanly(program, loop):
    run = subprocess.run(command(program, loop), capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, "")


def test_a_killed_node_is_gone_at_once_though_its_child_lives(loop):
    arguments = command("be_killed_and_leave_a_child", loop)
    with (
        subprocess.Popen(arguments, stdin=PIPE, stdout=PIPE, text=True) as parent,
        Node(parent.stdout.readline().strip()) as node,
    ):
        stream = node.run(node.core.open_stream(node.peers[0], PROTOCOL))
        print(file=parent.stdin, flush=True)
        parent.wait()
        socket.create_server(("127.0.0.1", node.core.initial_peers[0].port)).close()
        with pytest.raises(BrokenStreamError, match=r"closed the connection|connection was lost"):
            node.run(stream.read())
