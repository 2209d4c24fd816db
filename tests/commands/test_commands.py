"""The `peergrad` command: its list, its one-line errors, and keys, secrets and tokens."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from pathlib import Path
from random import Random

import pytest

from peergrad.cli import main
from peergrad.cli._main import COMMANDS
from peergrad.dht import DHT
from peergrad.p2p import Identity, RefusedError, Token, TokenAdmission

COMMAND = Path(sys.executable).with_name("peergrad")
PEER = str(Identity(random=Random(1)).peer_id)
ISSUE = f"token issue {PEER} --organiser my.key"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PEERGRAD_SECRET", raising=False)


@pytest.fixture
def output_of(capsys):
    def run(*arguments):
        status = main(arguments)
        output, errors = capsys.readouterr()
        assert (status, errors) == (0, "")
        return output.strip()

    return run


def test_help_lists_the_commands_and_imports_none_of_them():
    program = """
import atexit, sys
from peergrad.cli import main
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
main(["--help"])
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0
    for name in "demo", "doctor", "seed", "key", "secret", "token":
        assert f"\n    {name} " in run.stdout
    loaded = set(run.stderr.split())
    assert "peergrad.cli" in loaded
    assert not loaded & {"torch", "rich", "aiohttp", "cryptography", "peergrad.p2p"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: peergrad {name} [-h]")


def test_the_version_of_each_package_is_shown(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    shown = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert len(shown) == 7
    assert shown["peergrad-dht"] == version("peergrad-dht")


def test_a_new_key_is_private_and_shows_the_same_id(output_of):
    peer_id = output_of("key", "new", "my key")
    assert (
        peer_id == output_of("key", "show", "my key") == str(Identity.from_file("my key").peer_id)
    )
    assert Path("my key").stat().st_mode & 0o777 == 0o600


def test_secrets_are_long_private_and_never_printed(output_of):
    printed = output_of("secret", "new", "a") + output_of("secret", "new", "b")
    first, second = (Path(name).read_text().strip() for name in "ab")
    assert first != second
    assert len(first) == 43
    assert first not in printed
    assert Path("a").stat().st_mode & 0o777 == 0o600


def test_a_token_is_printed_or_written_and_shown(output_of):
    organiser = output_of("key", "new", "my.key")
    text = output_of(*ISSUE.split(), "--days", "1.5")
    lifetime = Token.parse(text).expires_at - datetime.now(UTC)
    assert round(lifetime / timedelta(hours=1)) == 36
    shown = output_of(*ISSUE.split(), "--until", "2999-01-31T18:00+02:00", "--output", "a token")
    assert (
        shown.split()
        == f"Peer: {PEER} Organiser: {organiser} Expires: 2999-01-31 16:00:00 UTC".split()
    )
    assert output_of("token", "show", "a token") == shown
    assert Path("a token").stat().st_mode & 0o777 == 0o600


@pytest.mark.large
def test_the_commands_files_get_a_machine_into_a_seeds_swarm(output_of):
    output_of("key", "new", "organiser.key")
    output_of("secret", "new", "swarm.secret")
    for name in "seed", "peer":
        peer_id = output_of("key", "new", f"{name}.key")
        issue = f"token issue {peer_id} --organiser organiser.key --days 1 --output {name}.token"
        output_of(*issue.split())
    flags = "--identity {0}.key --token-file {0}.token --secret-file swarm.secret"
    command = [COMMAND, "seed", *flags.format("seed").split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as seed:
        try:
            Path("my seeds").write_text(
                seed.stdout.readline(), encoding="utf-8-sig", newline="\r\n"
            )
            report = output_of("doctor", "my seeds", *flags.format("peer").split())
            assert "admits this node." in report
            with pytest.raises(RefusedError, match="secret is missing"):
                DHT("my seeds", identity="peer.key", admission=TokenAdmission(Path("peer.token")))
        finally:
            seed.terminate()
    assert seed.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "peergrad: the following arguments are required: {demo,"),
        ("sead", "peergrad: argument {demo,"),
        ("key", "peergrad key: the following arguments are required: {new,show}"),
        ("seed --replicas many", "peergrad seed: argument --replicas: invalid int value: 'many'"),
        ("seed --secret sesame", "unknown argument --secret; see `peergrad seed --help`"),
        ("seed --secret_file secret", "unknown argument --secret_file;"),
        ("monitor --run-id r --initial-peers x --checkpoint_every=1", "--checkpoint_every;"),
        ("seed --ipv6", "unknown argument --ipv6;"),
        (f"{ISSUE} --until 2020-01-31T18:00+02:00", "unlike 2020-01-31T18:00+02:00"),
        ("doctor http://seed.example:4001", "'http://seed.example:4001': only TCP"),
        (f"doctor [/ip4/127.0.0.1/tcp/1/p2p/{PEER[:40]}]", "check that it was copied whole"),
        ("seed --secret=sesame", "unknown argument --secret; see"),
        ("seed --listen 127.0.0.1:{port}", "address already in use"),
        ("seed --initial-peers ,", "--initial-peers names no address"),
        ("seed --initial-peers missing.txt", "nor is there a file of that name"),
        ("seed --initial-peers empty", "the address file empty is empty"),
        ("seed --secret-file empty", "the secret file empty is empty"),
        ("seed --secret-file .", "cannot read the secret file .: Is a directory"),
        ("seed --secret-file ~nobody-here/x", "No such file"),
        ("seed --token-file old.token", "--token-file needs --identity"),
        ("seed --token-file old.token --identity typo.key", "--token-file needs --identity"),
        ("seed --identity new.key --secret-file missing", "cannot read the secret file missing"),
        ("seed --initial-peers secret", "entry 1 of the address file secret is a bad address"),
        ("seed --relay-megabits 1e308", "--relay-megabits must be at most"),
        ("seed --secret-file ''", "the value of --secret-file is empty; is a shell variable"),
        ("seed --listen=", "the value of --listen is empty"),
        ("doctor 127.0.0.1:{port} --listen 4001", "bad address '4001'"),
        ("key new ''", "peergrad key new: an argument is empty"),
        ("key new my.key", "peergrad key new: my.key exists already"),
        ("key new missing/my.key", "cannot use missing/my.key as a key file: No such file"),
        ("key show missing", "there is no key file missing"),
        ("key show empty", "the key file empty is empty"),
        ("key show old.token", "the key file old.token is not an Ed25519 key"),
        ("secret new empty", "empty exists already"),
        ("secret new missing/secret", "cannot write missing/secret: No such file"),
        (ISSUE, "one of the arguments --days --until is required"),
        (f"{ISSUE} --days 1 --output old.token", "old.token exists already"),
        (f"{ISSUE} --days nan", "--days must be a finite number"),
        (f"{ISSUE} --days 1e99", "between the years 1 and 10000"),
        (f"{ISSUE} --until 0001-01-01T00:00+05:00", "between the years 1 and 10000"),
        (f"{ISSUE} --until 01/02/2999", "--until takes a date such as"),
        (f"{ISSUE} --until 2001-01-01", "--until must be in the future"),
        (f"{ISSUE}2 --days 1", "there is no key file my.key2"),
        ("token issue 12D3 --organiser my.key --days 1", "'12D3' is not a peer id"),
        ("token show empty", "the token file empty is empty"),
        ("token show my.key", "the token file my.key is not UTF-8 text"),
        ("token show peergrad-token-1:AAAA", "give the token's file"),
        ("seed --listen 0.0.0.0:0", "`peergrad secret new swarm.secret`"),
        ("doctor 192.0.2.1:1", "--open"),
        ("monitor --run-id run --port {port} --initial-peers 192.0.2.1:1", "beyond loopback"),
        ("demo --monitor {port} --join 192.0.2.1:1", "beyond loopback"),
        ("demo --open --secret-file secret", "--open admits anyone"),
        ("seed --secret-file secret", "the secret is too short"),
        ("seed --secret-file open sesame", "there is an argument too many"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_no_file(capsys, monkeypatch, arguments, cause):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # The seed would set its own handler.
    Path("empty").touch()
    Path("secret").write_text("sesame")
    Path("my.key").write_bytes(Identity(random=Random(0))._encode())
    Path("old.token").write_text(str(Token.issue(Identity(), PEER, expires=timedelta(-1))))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(shlex.split(arguments.replace("{port}", str(taken.getsockname()[1])))) == 2
    output, errors = capsys.readouterr()
    [line] = errors.splitlines()
    assert cause in line
    assert (output, "sesame" in line) == ("", False)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "secret", ["Zq3_xW9kLm2Pv8RtY5nB7cD1fG4hJ6sA0eU", "q3+xW9//kLm2Pv8RtY5nB7c="]
)
@pytest.mark.parametrize(
    "arguments",
    [
        "{}",
        "seed {}",
        "seed -{}",
        "seed -h{}",
        "seed --open={}",
        "seed --secret-file {}",
        "seed --secret-file={}",
        "seed --identity {}",
        "seed --initial-peers {}",
        "seed --replicas {}",
        "doctor {}",
        "demo --join {}@127.0.0.1:1",
        "demo --data {}",
        "key show {}",
        "token show {}",
    ],
)
def test_a_secret_in_the_wrong_place_is_not_printed(capsys, monkeypatch, arguments, secret):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with contextlib.suppress(SystemExit):  # Later Pythons take `-h...` for a call for help.
        assert main(arguments.format(secret).split()) == 2
    assert "Pv8RtY" not in "".join(capsys.readouterr())
    assert not any(Path().iterdir())


def test_an_expired_token_is_shown_and_fails(capsys):
    Path("old.token").write_text(str(Token.issue(Identity(), PEER, expires=timedelta(-1))))
    assert main(["token", "show", "old.token"]) == 1
    output, errors = capsys.readouterr()
    assert PEER in output
    assert errors.startswith("peergrad token show: the token has expired")


@pytest.mark.parametrize("name", ["seed", "secret new file"])
def test_a_closed_pipe_gives_one_line(name):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        command = [COMMAND, *name.split()]
        run = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    line = f"peergrad {name.removesuffix(' file')}: the output's pipe was closed\n"
    assert (run.returncode, run.stderr) == (1, line)
