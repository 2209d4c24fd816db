"""`peergrad demo`, with real processes."""

import codecs
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from peergrad.cli import main
from peergrad.demo._chaos import Chaos
from peergrad.demo._messages import Outcome
from peergrad.demo._plans import CODECS, STRATEGIES, make_plan
from peergrad.demo._verdict import DemoFailedError, Result, conclude
from peergrad.demo.text import read_text

DEMO = [Path(sys.executable).with_name("peergrad"), "demo"]
PROSE = "The quick brown fox jumps over the lazy dög.\n" * 100
BROWSER = "#!/bin/sh\necho the browser got $1\n"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
OUTCOME = Outcome(peer_id="", digest="a", loss_before=5, loss_after=2, sample="", bytes_sent=0)


def run_demo(arguments):
    run = subprocess.run([*DEMO, *arguments.split()], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run


def losses_in(output):
    return map(float, re.search(r"loss: (\S+) before, (\S+) after", output).groups())


def digests_in(output):
    """By peer number."""
    return dict(re.findall(r"peer (\d+) +12D3\w+  (\w+)", output))


def result_of(*outcomes, kills=0, **others):
    return Result(outcomes=dict(enumerate(outcomes, start=1)), kills=kills, other_digests=others)


def line_with(text, process):
    return next(line.strip() for line in process.stdout if text in line)


@pytest.fixture
def start_demo():
    with ExitStack() as stack:

        def start_demo(arguments):
            demo = stack.enter_context(subprocess.Popen([*DEMO, *arguments.split()], **PIPES))
            stack.callback(demo.kill)
            return demo

        yield start_demo


def test_four_peers_train_and_agree():
    run = run_demo("--steps 30")
    assert run.stderr == ""
    assert run.stdout.count("step 30/30") == 1
    assert "\x1b" not in run.stdout
    assert "killed" not in run.stdout
    before, after = losses_in(run.stdout)
    assert after < 3.5 < 5 < before
    ids, digests = zip(*re.findall(r"peer \d  (12D3\w+)  (\w+)", run.stdout), strict=True)
    assert (len(set(ids)), len(set(digests))) == (4, 1)


def test_a_second_demo_joins_by_the_printed_line_and_takes_the_hosts_terms(start_demo):
    host = start_demo("--peers 1 --guests 1 --steps 33 --strategy streaming-diloco --codec int4")
    guest = start_demo(line_with("--join", host).removeprefix("peergrad demo") + " --peers 1")
    guests_output, hosts_output = guest.stdout.read(), host.stdout.read()
    assert (host.wait(), guest.wait()) == (0, 0)
    digest = digests_in(hosts_output)["1"]
    assert f"guest 1: {digest}" in hosts_output
    assert f"the host: {digest}" in guests_output
    for output in hosts_output, guests_output:
        assert output.count("step 33/33") == 1
        before, after = losses_in(output)
        assert after < 4 < 5 < before
        # At most seven halves of a model of 1.9 MB, at about 4 bits a value.
        assert 0.4 < float(re.search(r"up to (\S+) MB a peer", output)[1]) <= 0.9


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_takes_every_codec(strategy):
    plans = {make_plan(strategy, codec, 32).strategy for codec in CODECS}
    assert len(plans) == (1 if strategy == "powersgd" else len(CODECS))


@pytest.mark.parametrize(
    ("peers", "steps"),
    # The first kill comes at once. Five steps are over before a replacement has imported torch.
    [pytest.param(3, 80, id="in mid-run"), pytest.param(2, 5, id="after the end")],
)
def test_with_chaos_replacements_join_and_all_agree(peers, steps):
    output = run_demo(f"--peers {peers} --steps {steps} --chaos 0.01").stdout
    kills = dict(re.findall(r"killed peer (\d+), and started peer (\d+)", output))
    assert kills
    assert set(re.findall(r"peer (\d+) joined", output)) == set(kills.values())
    assert re.match(f"{len(kills)} peers? (was|were) killed", output.splitlines()[-1])
    digests = digests_in(output)
    assert digests.keys() == {str(n + 1) for n in range(peers + len(kills))} - kills.keys()
    assert len(set(digests.values())) == 1
    before, after = losses_in(output)
    assert after < 5 < before


@pytest.mark.parametrize(("peers", "survivors"), [(2, 1), (3, 2), (4, 2), (64, 32)])
def test_chaos_leaves_half_of_the_peers_holding_the_state(peers, survivors):
    chaos = Chaos(peers=peers, mean_seconds=1)
    assert chaos.can_spare_one_of(range(survivors + 1))
    assert not chaos.can_spare_one_of(range(survivors))


def test_on_a_terminal_it_shows_live_bars_for_a_users_own_text_and_opens_the_monitor(tmp_path):
    (tmp_path / "my text.txt").write_text(PROSE)
    (browser := tmp_path / "browser").write_text(BROWSER)
    browser.chmod(0o700)
    environment = os.environ | {"TERM": "xterm", "BROWSER": str(browser)}
    screen, terminal = pty.openpty()
    command = [*DEMO, "--steps", "5", "--peers", "1", "--data", tmp_path / "my text.txt"]
    with subprocess.Popen([*command, "--monitor", "0"], stdout=terminal, env=environment) as demo:
        shown = b""
        while b"the loss fell" not in shown or not re.search(rb"browser got .*\n", shown):
            shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert demo.returncode == 0
    assert re.search(rb"peer 1 .*\x1b.*5/5.* 40 samples", shown)
    assert re.search(rb"monitor is at http://127.0.0.1:(\d+)/.*browser got \S+:\1/", shown, re.S)


@pytest.mark.parametrize("end", ["Ctrl-C", "parent killed", "peer killed"])
def test_no_process_is_left_behind(end):
    command = [*DEMO, "--peers", "2", "--steps", "200"]
    with subprocess.Popen(command, start_new_session=True, **PIPES) as demo:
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


def test_ctrl_c_ends_a_replacement_that_is_still_starting():
    command = [*DEMO, "--peers", "2", "--chaos", "0.01"]
    with subprocess.Popen(command, start_new_session=True, **PIPES) as demo:
        next(line for line in demo.stdout if line.startswith("killed"))
        peers = psutil.Process(demo.pid).children()
        os.killpg(demo.pid, signal.SIGINT)
        demo.communicate()
    assert demo.returncode == 130
    assert [peer.is_running() for peer in peers] == [False, False]


def test_differing_digests_or_a_loss_that_did_not_fall_fail_the_run():
    with pytest.raises(DemoFailedError, match="different weights"):
        conclude(result_of(OUTCOME, replace(OUTCOME, digest="b")))
    with pytest.raises(DemoFailedError, match="different weights"):
        conclude(result_of(OUTCOME, guest="b"))
    for loss in (5, float("nan")):
        with pytest.raises(DemoFailedError, match="did not fall"):
            conclude(result_of(replace(OUTCOME, loss_after=loss)))


def test_the_closing_line_claims_only_the_kills_that_there_were():
    assert "killed" not in conclude(result_of(OUTCOME, OUTCOME))
    assert conclude(result_of(OUTCOME, kills=1)).startswith("1 peer was killed and replaced")
    assert conclude(result_of(OUTCOME, kills=7)).startswith("7 peers were killed and replaced")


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
