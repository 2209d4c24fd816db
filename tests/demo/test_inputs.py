"""The demo reads its flags and its text, and starts no peer after a mistake."""

import codecs
from pathlib import Path

import pytest

from peergrad.cli import main
from peergrad.demo._chaos import Chaos
from peergrad.demo.text import read_text

PROSE = "The quick brown fox jumps over the lazy dög.\n" * 100


@pytest.mark.parametrize(("peers", "survivors"), [(2, 1), (3, 2), (4, 2), (64, 32)])
def test_chaos_leaves_half_of_the_peers_holding_the_state(peers, survivors):
    chaos = Chaos(peers=peers, mean_seconds=1)
    assert chaos.victims(dict.fromkeys(range(survivors + 1))) == [*range(survivors + 1)]
    assert not chaos.victims(dict.fromkeys(range(survivors)))


def test_chaos_spares_the_last_replica_of_a_stage():
    assert Chaos(peers=6, mean_seconds=1).victims({1: 0, 2: 1, 3: 2, 5: 1}) == [2, 5]


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + PROSE.encode(),
        PROSE.replace("\n", "\r\n").encode(),
    ],
    ids=["BOM", "CRLF"],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    assert read_text([tmp_path / "text"] * 2) == 2 * PROSE.encode()


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my text").write_bytes(PROSE.encode())
    assert read_text([Path("~/my text")]) == PROSE.encode()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--data missing.txt", "cannot read missing.txt: No such file"),
        ("--data .", "cannot read .: Is a directory"),
        ("--data empty.txt", "empty.txt is empty"),
        ("--data short.txt", "short.txt is too short, at 5 bytes"),
        ("--data wide.txt", "wide.txt is not UTF-8 text"),
        ("--data latin.txt", "latin.txt is not UTF-8 text"),
        ("--steps 0", "--steps must be"),
        ("--strategy powersgd --codec int8", "takes no --codec"),
        ("--peers 65", "--peers must be"),
        ("--chaos --peers 1", "--chaos needs at least 2 peers"),
        ("--guests -1", "--guests must be"),
        ("--join nonsense", "--join takes what the other demo printed"),
        ("--join 127.0.0.1:1 --steps 5", "--steps is for the demo that begins the run"),
        ("--announce example.org:4001", "--announce needs --listen"),
        ("--monitor 70000", "port must be"),
        ("--chaos 0", "--chaos must be"),
        ("--chaos nan", "--chaos must be"),
    ],
)
def test_a_mistake_gives_one_clear_line(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("wide.txt").write_text(PROSE, "utf-16")
    Path("latin.txt").write_text(PROSE, "latin-1")
    Path("short.txt").write_text("short")
    assert main(["demo", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
