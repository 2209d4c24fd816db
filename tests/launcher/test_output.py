"""A script's lines come out whole, and as soon as it prints them."""

import os
import pty

import pytest

# The second peer prints a whole line while the first is in the middle of one.
INTERRUPTED = """
if os.environ["PEERGRAD_LOCAL_PEER"] == "0":
    print("one", end=" ")
    open("begun", "w").close()
    sys.stdin.readline()
    print("line")
else:
    open("begun").close()
    print("another line")
"""


@pytest.fixture(autouse=True)
def _buffered_as_usual(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def test_local_peers_do_not_write_into_each_others_lines(launch):
    os.mkfifo("begun")
    launcher = launch(INTERRUPTED, "--peers", 2)
    assert launcher.stdout.readline() == "another line\n"
    assert launcher.communicate("\n")[0] == "one line\n"


def test_nor_do_they_on_a_terminal(launch):
    os.mkfifo("begun")
    screen, terminal = pty.openpty()
    with open(screen) as shown, open(terminal, "w") as output:  # noqa: PTH123
        launcher = launch("assert sys.stdout.isatty()" + INTERRUPTED, "--peers", 2, stdout=output)
        assert shown.readline() == "another line\n"
        launcher.communicate("\n")
        assert shown.readline() == "one line\n"


def test_nothing_is_lost_when_a_local_peer_is_killed(launch):
    text = """
    if os.environ["PEERGRAD_LOCAL_PEER"] == "0":
        print("long " * 100_000, end="and unfinished")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert launch(text, "--peers", 2).communicate()[0] == "long " * 100_000 + "and unfinished"


def test_local_peers_end_when_nobody_reads_them_any_more(launch):
    launcher = launch("for count in range(10**8): print(count)", "--peers", 2)
    assert launcher.stdout.readline() == "0\n"
    launcher.stdout.close()
    errors = launcher.stderr.read()
    assert launcher.wait() != 0
    assert "BrokenPipeError" in errors
    assert "peergrad/launcher" not in errors
