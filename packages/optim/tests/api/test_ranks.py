"""A peer of several gloo ranks: beside peers of one process, and when a rank fails."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import pytest
import torch

from peergrad.utils import UsageError


def run_two_ranks(script, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [Path(__file__).parents[1] / script, *arguments]
    ranks = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert ranks.returncode == 0, ranks.stderr[-6000:]
    return ranks.stdout


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.large
def test_two_ranks_join_train_and_give_their_state_as_one_peer(learner, wrap, tmp_path, kind):
    first, last = learner(0, width=5), learner(1, width=5)
    with wrap(first, target=24) as opt:
        first.train(opt, 2)
    checkpoint, opt = opt.state_dict(), wrap(first, target=24, min_peers=2)
    opt.load_state_dict(checkpoint)

    def train_and_hand_over():
        with opt:
            first.train(opt, 5)
        successor = wrap(last, target=24, min_peers=2)  # Only the ranks have the state now.
        last.train(successor, 8)
        return successor

    pool = ThreadPoolExecutor(1)
    training = pool.submit(train_and_hand_over)
    pool.shutdown(wait=False)  # If the ranks fail, closing the peers ends its wait.
    run_two_ranks("ranks_peer.py", str(wrap.seed.addresses[0]), kind, tmp_path)
    successor = training.result()

    reports = [SimpleNamespace(**torch.load(tmp_path / f"{rank}.pt")) for rank in range(2)]
    for report in reports:
        assert (report.joined_at, report.step) == (2, 8)
        assert report.checkpoint["history"] == successor.state_dict()["history"]
        if report is reports[0] or kind == "ddp":
            assert report.checkpoint["state_digest"] == successor.state_dict()["state_digest"]
        theirs = 2 * sum(map(len, report.batches[7]))
        assert report.samples == sorted([theirs, sum(map(len, last.batches[7]))])
        report.batches = {step: report.batches.get(step, []) for step in range(8)}
    last.assert_equals(learner(0, width=5).replay([first, last, *reports], 8), tolerance=1e-5)


@pytest.mark.large
def test_two_ranks_do_what_one_process_does_with_every_strategy():
    assert run_two_ranks("ranks_strategies.py", "cpu").count("passed") == 20


@pytest.mark.devices
def test_they_do_so_too_over_nccl(device):
    if device.type != "cuda":
        pytest.skip("it needs NCCL")
    assert run_two_ranks("ranks_strategies.py", device.type).count("passed") == 20


@pytest.mark.large
def test_two_ranks_save_and_load_checkpoints_without_their_base(tmp_path):
    run_two_ranks("ranks_checkpoints.py", tmp_path / "saved")


@pytest.mark.large
def test_two_ranks_count_each_sample_once_resume_and_end_together(tmp_path):
    run_two_ranks("ranks_runs.py", tmp_path)


@pytest.mark.large
def test_two_ranks_serve_and_load_only_the_frozen_weights_that_are_lacking():
    run_two_ranks("ranks_frozen.py")


@pytest.mark.large
def test_two_ranks_on_devices_move_and_hold_little_and_undo_a_step_together():
    assert run_two_ranks("ranks_devices.py").count("passed") == 2


@pytest.mark.large
def test_what_stops_one_of_three_ranks_is_raised_on_all(tmp_path):
    """It does without `torchrun`, which would end the other ranks when one is killed."""
    command = [sys.executable, Path(__file__).parents[1] / "ranks_failures.py", tmp_path / "store"]
    logs = [tmp_path / f"{rank}.log" for rank in range(3)]
    with ExitStack() as stack:
        ranks = []
        for rank, log in enumerate(logs):
            stderr = stack.enter_context(log.open("w"))
            ranks.append(
                stack.enter_context(subprocess.Popen([*command, str(rank)], stderr=stderr))
            )
            stack.callback(ranks[-1].kill)
        with suppress(subprocess.TimeoutExpired):
            for each in ranks:
                each.wait(220)
        codes = [each.poll() for each in ranks]
    assert codes == [0, -signal.SIGKILL, 0], "\n".join(log.read_text()[-3000:] for log in logs)


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
@pytest.mark.parametrize(
    ("how", "message"),
    [("frozen", "s for rank 0;"), ("killed, with a forked child", "rank 0 has exited")],
)
def test_a_rank_is_named_if_it_is_lost_while_its_sockets_stay_open(how, message):
    def start(port, rank):
        command = [sys.executable, Path(__file__).parents[1] / "ranks_lost.py", how, port, rank]
        process = stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True))
        stack.callback(process.kill)
        return process.stdout

    with ExitStack() as stack:
        port = start("0", "0").readline()
        assert message in start(port, "1").readline()


def test_a_process_group_must_be_one(learner, wrap):
    with pytest.raises(UsageError, match="process_group must be"):
        wrap(learner(), process_group="world")
