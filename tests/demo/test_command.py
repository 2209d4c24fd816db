"""These run `peergrad demo` with real processes. Each loads torch, so most are `large`."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

DEMO = [Path(sys.executable).with_name("peergrad"), "demo"]
PROSE = "The quick brown fox jumps over the lazy dög.\n" * 100
BROWSER = "#!/bin/sh\necho the browser got $1\n"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def run_demo(arguments):
    run = subprocess.run([*DEMO, *arguments.split()], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run


def losses_in(output):
    return map(float, re.search(r"loss: (\S+) before, (\S+) after", output).groups())


def digests_in(output):
    """By peer number."""
    return dict(re.findall(r"peer (\d+) +12D3\w+  (\w+)", output))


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


@pytest.mark.parametrize(
    ("flags", "peers"), [("--peers 2", 2), pytest.param("", 4, marks=pytest.mark.large)]
)
def test_the_peers_train_and_agree(flags, peers):
    run = run_demo(f"--steps 30 {flags}")
    assert run.stderr == ""
    assert run.stdout.count("step 30/30") == 1
    assert "\x1b" not in run.stdout
    assert "killed" not in run.stdout
    before, after = losses_in(run.stdout)
    assert after < 3.5 < 5 < before
    ids, digests = zip(*re.findall(r"peer \d  (12D3\w+)  (\w+)", run.stdout), strict=True)
    assert (len(set(ids)), len(set(digests))) == (peers, 1)


@pytest.mark.large
def test_the_same_command_takes_the_run_further_from_its_checkpoints(tmp_path):
    run_demo(f"--peers 2 --steps 10 --checkpoint-dir {tmp_path}")
    output = run_demo(f"--peers 2 --steps 20 --checkpoint-dir {tmp_path}").stdout
    assert min(map(int, re.findall(r"step +(\d+)/20", output))) == 11
    assert (tmp_path / "step-20").is_dir()


@pytest.mark.large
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
        # At most eight halves of a model of 1.9 MB, at about 4 bits a value.
        assert 0.4 < float(re.search(r"up to (\S+) MB a peer", output)[1]) <= 1.1


@pytest.mark.large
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


@pytest.mark.large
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


@pytest.mark.large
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
    if end == "peer killed":  # The survivor may notice the loss first, and warn of it.
        errors = re.sub(r"(?m)^peer \d: step \d+ waits for more peers.*\n", "", errors)
    if end == "parent killed":
        assert errors == ""
    else:
        assert not any(peer.is_running() for peer in peers)
        message, status = ("interrupted", 130) if end == "Ctrl-C" else ("ended early", 1)
        assert (demo.returncode, errors.count("\n")) == (status, 1)
        assert message in errors


@pytest.mark.large
def test_ctrl_c_ends_a_replacement_that_is_still_starting():
    command = [*DEMO, "--peers", "2", "--chaos", "0.01"]
    with subprocess.Popen(command, start_new_session=True, **PIPES) as demo:
        next(line for line in demo.stdout if line.startswith("killed"))
        peers = psutil.Process(demo.pid).children()
        os.killpg(demo.pid, signal.SIGINT)
        demo.communicate()
    assert demo.returncode == 130
    assert [peer.is_running() for peer in peers] == [False, False]


@pytest.mark.large
def test_a_pipeline_trains_through_kills():
    output = run_demo("--stages 3 --peers 4 --steps 100 --chaos 1").stdout
    before, after = losses_in(output)
    assert after < 3 < 5 < before
    assert len(set(digests_in(output).values())) == 1
    assert "killed and replaced" in output
