"""Kills real processes of a pipeline, and compares its weights with those of one process."""

import json
import runpy
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch
from torch import nn

from peergrad.dht import DHT
from peergrad.remote._execution._randomness import seeded
from peergrad.remote._pipeline._local._stage import seed_of

PEER = Path(__file__).with_name("peer.py")


def lines_of(log):
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]]


def train_alone(steps):
    script = runpy.run_path(PEER)
    model = nn.Sequential(*(script["make_stage"]() for _ in range(3)))
    optimizer = script["make_optimizer"](model)
    for step, batches in enumerate(steps):
        for index, number in batches.items():
            hidden, targets = script["make_batch"](number)
            for stage, module in enumerate(model):
                with seeded(torch.device("cpu"), seed_of("run", step, int(index), stage)):
                    hidden = module(hidden)
            (nn.functional.mse_loss(hidden, targets) / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.large
def test_a_run_with_a_kill_in_each_stage_is_that_of_one_process(tmp_path):
    output, logs = tmp_path / "weights.pt", [tmp_path / f"{each}.log" for each in range(6)]
    with ExitStack() as stack:
        address, peers = stack.enter_context(DHT()).addresses[0], []
        for number, log in enumerate(logs):
            command = map(str, [sys.executable, PEER, address, number % 3, number, output])
            peers.append(subprocess.Popen(command, stdout=stack.enter_context(log.open("w"))))
            stack.enter_context(peers[-1])
            stack.callback(peers[-1].kill)

        def wait_for_commits(log, count):
            while sum("committed" in line for line in lines_of(log)) < count:
                with suppress(subprocess.TimeoutExpired):
                    pytest.fail(f"a peer ended with status {peers[0].wait(0.02)}")

        for log in logs:
            wait_for_commits(log, 3)
        for victim in peers[3:]:
            victim.kill()
            wait_for_commits(logs[0], sum("committed" in line for line in lines_of(logs[0])) + 3)
        output.touch()
        assert [each.wait() for each in peers[:3]] == [0] * 3

    lines = [line for log in logs for line in lines_of(log)]
    parents = {line["committed"]: line["parent"] for line in lines if "committed" in line}
    plan, steps = lines_of(logs[0])[-1]["committed"], []
    while plan:
        told = [line["batches"] for line in lines if line.get("plan") == plan]
        steps.insert(0, {index: number for each in told for index, number in each.items()})
        plan = parents[plan]
    steps = list(filter(None, steps))
    numbers = [number for each in steps for number in each.values()]
    assert len(set(numbers)) == len(numbers) == 8 * len(steps) >= 8 * 12
    torch.testing.assert_close(torch.load(output), train_alone(steps))
