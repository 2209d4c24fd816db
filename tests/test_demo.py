"""`peergrad demo`, with real processes."""

import codecs
import os
import pty
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from peergrad.cli import main
from peergrad.demo._command import DemoFailedError, check
from peergrad.demo._messages import Outcome
from peergrad.demo._text import read_text

DEMO = [Path(sys.executable).with_name("peergrad"), "demo"]
PROSE = "The quick brown fox jumps over the lazy dög.\n" * 100


def test_four_peers_train_and_agree():
    run = subprocess.run([*DEMO, "--steps", "30"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert "step 30/30" in run.stdout
    assert "\x1b" not in run.stdout
    before, after = re.search(r"loss: (\S+) before, (\S+) after", run.stdout).groups()
    assert float(after) < 3.5 < 5 < float(before)
    ids, digests = zip(*re.findall(r"peer \d  (12D3\w+)  (\w+)", run.stdout), strict=True)
    assert (len(set(ids)), len(set(digests))) == (4, 1)


def test_on_a_terminal_it_shows_live_bars_for_a_users_own_text(tmp_path):
    (tmp_path / "my text.txt").write_text(PROSE)
    screen, terminal = pty.openpty()
    command = [*DEMO, "--steps", "5", "--peers", "1", "--data", tmp_path / "my text.txt"]
    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"}) as demo:
        shown = b""
        while b"the loss fell" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert demo.returncode == 0
    assert re.search(rb"peer 1 .*\x1b.*5/5.* 40 samples", shown)


@pytest.mark.parametrize("end", ["Ctrl-C", "parent killed", "peer killed"])
def test_no_process_is_left_behind(end):
    command = [*DEMO, "--peers", "2", "--steps", "200"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as demo:
        next(line for line in demo.stdout if line.startswith("step"))
        peers = psutil.Process(demo.pid).children()
        assert len(peers) == 2
        if end == "Ctrl-C":
            os.killpg(demo.pid, signal.SIGINT)
        else:
            (demo if end == "parent killed" else peers[0]).kill()
        _, errors = demo.communicate()  # The peers share its stderr, so this waits for them too.
    if end == "parent killed":
        assert errors == ""
    else:
        assert not any(peer.is_running() for peer in peers)
        message, status = ("interrupted", 130) if end == "Ctrl-C" else ("ended early", 1)
        assert (demo.returncode, errors.count("\n")) == (status, 1)
        assert message in errors


def test_differing_digests_or_a_loss_that_did_not_fall_fail_the_run():
    good = Outcome(peer_id="", digest="a", loss_before=5, loss_after=2, sample="")
    check([good, good])
    with pytest.raises(DemoFailedError, match="different weights"):
        check([good, replace(good, digest="b")])
    for loss in (5, float("nan")):
        with pytest.raises(DemoFailedError, match="did not fall"):
            check([replace(good, loss_after=loss)])


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + PROSE.encode(),
        PROSE.encode("utf-16"),
        PROSE.replace("\n", "\r\n").encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF"],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    assert read_text([tmp_path / "text"] * 2) == 2 * PROSE.encode()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--data missing.txt", "cannot read missing.txt: No such file"),
        ("--data .", "cannot read .: Is a directory"),
        ("--data empty.txt", "empty.txt is empty"),
        ("--data short.txt", "too short, at 5 bytes"),
        ("--steps 0", "--steps must be"),
        ("--peers 65", "--peers must be"),
    ],
)
def test_a_mistake_gives_one_clear_line(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("short.txt").write_text("short")
    assert main(["demo", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
