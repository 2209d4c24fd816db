"""The launcher hands a script its swarm, and keeps the peer's id and its peers."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from peergrad.cli import main
from peergrad.dht import DHT
from peergrad.p2p import Identity

SECRET = "a secret of some length"
SHOW_ID = """
from peergrad.dht import DHT
os.chdir("/")
with DHT.from_env() as dht:
    print(dht.peer_id)
    sys.stdin.readline()
"""


def id_of(launcher):
    return launcher.stdout.readline().strip() or pytest.fail(launcher.stderr.read())


@pytest.mark.parametrize("way", ["flags", "variables"])
@pytest.mark.large
def test_the_script_joins_with_no_address_or_secret_on_a_command_line(launch, monkeypatch, way):
    with DHT(secret=SECRET) as seed:
        Path("seeds.txt").write_text(str(seed.addresses[0]))
        Path("swarm.secret").write_text(SECRET)
        flags = ["--initial-peers", "seeds.txt", "--secret-file", "swarm.secret"]
        if way == "variables":
            monkeypatch.setenv("PEERGRAD_INITIAL_PEERS", "seeds.txt")
            monkeypatch.setenv("PEERGRAD_SECRET", SECRET)
        launcher = launch(SHOW_ID, "--identity", "my.key", *flags if way == "flags" else [])
        assert id_of(launcher) == str(Identity.from_file("my.key").peer_id)
        assert seed.node.peers == (Identity.from_file("my.key").peer_id,)
        commands = [each.cmdline() for each in psutil.Process(launcher.pid).children()]
        assert [sys.executable, "train.py"] in commands
        assert SECRET not in str(commands)


@pytest.mark.large
def test_each_launcher_of_a_script_has_an_id_that_it_keeps(launch):
    first = launch(SHOW_ID)
    ids = [id_of(first), id_of(launch(SHOW_ID)), id_of(launch(SHOW_ID, name="other.py"))]
    first.communicate()
    assert len(set(ids)) == 3
    assert id_of(launch(SHOW_ID)) == ids[0]
    assert [each.parent.stat().st_mode & 0o777 for each in Path("home").rglob("*.key")] == [
        0o700
    ] * 3


@pytest.mark.large
def test_two_launchers_cannot_share_a_state_folder(launch):
    id_of(launch(SHOW_ID, "--state-dir", "state"))
    second = launch(SHOW_ID, "--state-dir", "state")
    assert "another launcher is using" in second.communicate()[1]
    assert second.returncode == 2


@pytest.mark.large
def test_a_restart_has_the_same_id_and_finds_the_swarm_though_the_seed_is_gone(launch):
    with DHT() as seed, DHT(seed.addresses) as other:
        launcher = launch(
            f"""
            import time
            from pathlib import Path
            from peergrad.dht import DHT
            dht, cache = DHT.from_env(), Path(os.environ["PEERGRAD_PEER_CACHE"])
            while not (cache.exists() and "{other.peer_id}" in cache.read_text()):
                time.sleep(0.01)
            print(dht.peer_id, dht.get("seed") and dht.get("seed").value)
            input()
            os.kill(os.getpid(), signal.SIGKILL)
            """,
            *("--initial-peers", seed.addresses[0]),
        )
        first, _ = id_of(launcher).split()
        seed.close()
        other.store("seed", "gone")
        print(file=launcher.stdin, flush=True)
        assert id_of(launcher).split() == [first, "gone"]


@pytest.mark.parametrize(("name", "value"), [("PEERGRAD_OPEN", "yes"), ("PEERGRAD_PEER_CACHE", "")])
def test_a_bad_variable_is_named_before_the_script_starts(capsys, monkeypatch, name, value):
    Path("train.py").touch()
    monkeypatch.setenv(name, value)
    assert (main(["run", "train.py"]), name in capsys.readouterr().err) == (2, True)


@pytest.mark.large
def test_a_module_runs_and_needs_no_separator():
    Path("trainer.py").write_text("import sys; print(sys.argv[1:])")
    command = [Path(sys.executable).with_name("peergrad"), "run"]
    for words in ["--", "-m", "trainer"], ["trainer.py"]:
        assert subprocess.check_output([*command, *words, "--open"]) == b"['--open']\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name a script after --"),
        ("--initial-peers 127.0.0.1:1 train.py", "name a script after --"),
        ("-- python train.py", "there is no script python"),
        ("--initial-peers 192.0.2.1:4001 -- train.py", "secret"),
        ("--initial-peers nowhere -- train.py", "nowhere"),
        ("--secret-file missing -- train.py", "cannot read the"),
        ("--secret-file pipe -- train.py", "must be a plain file"),
        ("--initial-peers pipe -- train.py", "must be a plain file"),
        ("-- -m nowhere.train", "there is no module nowhere.train"),
        ("--token-file train.py -- train.py", "--token-file needs --identity"),
        ("--state-dir train.py/state -- train.py", "cannot keep this peer's state"),
        ("--max-restarts -1 -- train.py", "--max-restarts must be"),
        ("--nproc-per-node 0 -- train.py", "--nproc-per-node must be"),
        ("--peers 65 -- train.py", "--peers must be"),
        ("--peers 2 --open -- train.py", "cannot go with --open"),
        ("--identity '' -- train.py", "the value of --identity is empty"),
    ],
)
def test_a_mistake_is_named_before_the_script_starts(capsys, words, cause):
    Path("train.py").write_text("open('started', 'w')")
    os.mkfifo("pipe")
    assert main(["run", *shlex.split(words)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not Path("started").exists()
