"""`peergrad-dht`, as a real process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from argparse import Namespace
from datetime import timedelta
from pathlib import Path

import pytest

from peergrad.dht import DHT
from peergrad.dht._command import _invite, _relay_limits, _report_for_ever
from peergrad.p2p import Address, Identity, Node, RefusedError, Token, TokenAdmission
from peergrad.utils import InternalError

SECRET = "correct horse battery staple"

COMMAND = Path(sys.executable).with_name("peergrad-dht")


@contextlib.contextmanager
def seed(*arguments, stop=signal.SIGTERM, **variables):
    """Yields the address that it prints."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([COMMAND, *arguments], env=os.environ | variables, **options) as process:
        try:
            address = process.stdout.readline()
            assert "--initial-peers" in process.stderr.readline()
            assert "local only" in process.stderr.readline()
            yield address
            process.send_signal(stop)
            output, errors = process.communicate()
            assert (process.returncode, output) == (0, "")
            assert "Traceback" not in errors
            assert "sesame" not in output + errors
        finally:
            process.kill()


@pytest.mark.parametrize("source", ["file", "environment"])
def test_a_seed_admits_those_with_its_secret_and_stops_cleanly(tmp_path, source):
    (tmp_path / "my secret").write_text(f"{SECRET}\r\n", encoding="utf-8-sig")
    arguments = ["--secret-file", tmp_path / "my secret"] if source == "file" else []
    with seed(*arguments, PEERGRAD_SECRET="outranked" if arguments else SECRET) as address:
        with DHT(address, secret=SECRET) as first:
            first.store("key", "value")
        with DHT(address, secret=SECRET) as second:
            assert second.get("key").value == "value"
        with pytest.raises(RefusedError, match="secret is missing"):
            DHT(address)


def test_a_seed_keeps_its_key_and_takes_a_token(tmp_path):
    organiser, peer = Identity.from_file(tmp_path / "seed.key"), Identity()
    tokens = [
        Token.issue(organiser, each.peer_id, expires=timedelta(1)) for each in (organiser, peer)
    ]
    (tmp_path / "seed.token").write_text(f"{tokens[0]}\n")
    arguments = "--identity", tmp_path / "seed.key", "--token-file", tmp_path / "seed.token"
    with seed(*arguments, stop=signal.SIGINT) as address:
        assert Address.parse(address).peer_id == organiser.peer_id
        DHT(address, identity=peer, admission=TokenAdmission(tokens[1])).close()
        with pytest.raises(RefusedError, match="token is missing"):
            DHT(address)


@pytest.mark.parametrize("places", [0, 1])
def test_a_seed_relays_for_as_many_as_it_is_told(places):
    with seed("--relay-peers", str(places)) as address, contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Node(listen=(), relays=address)) for _ in range(2)]
        assert [node.reachability for node in nodes].count("relayed") == places


def test_the_relays_rate_is_in_megabits():
    assert _relay_limits(Namespace(relay_peers=1, relay_megabits=8.0)).bandwidth == 1e6


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        (["--secret-file", "missing"], {}, "cannot read the secret file missing"),
        ([], {"PEERGRAD_SECRET": ""}, "$PEERGRAD_SECRET is empty"),
        (["--listen", "4001"], {}, "HOST:PORT"),
        (["--relay-peers", "-1"], {}, "--relay-peers must be"),
        (["--relay-peers", "513"], {}, "--relay-peers: reservations must be at most 512"),
        (["--relay-megabits", "0"], {}, "--relay-megabits must be"),
        (["--listen", "127.0.0.1:{port}"], {}, "address already in use"),
    ],
)
@pytest.mark.large_after_first
def test_a_mistake_gives_one_line(tmp_path, arguments, variables, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [COMMAND, *(each.format(port=taken.getsockname()[1]) for each in arguments)]
        run = subprocess.run(
            command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | variables
        )
    [line] = run.stderr.splitlines()
    assert (run.returncode, run.stdout) == (2, "")
    assert cause in line


@pytest.mark.parametrize(("host", "is_local"), [("192.168.1.2", True), ("seed.example", False)])
def test_the_invitation_leaves_out_loopback_and_says_how_far_it_reaches(capsys, host, is_local):
    _invite(Address.parse_all([f"{host}:1", "127.0.0.1:1"]), Namespace(identity="key"))
    output, remarks = capsys.readouterr()
    assert Address.parse(output).host == host
    assert ("local network only" in remarks) == is_local


def test_a_seed_whose_table_has_failed_does_not_go_on():
    async def fail():
        dht.core.fail(InternalError("a bug"))

    with DHT() as dht:
        dht.node.run(fail())
        with pytest.raises(InternalError, match="a bug"):
            _report_for_ever(dht)
