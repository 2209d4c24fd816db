"""This is one peer. Its arguments are the run's name, the seed and the peer's number."""

import copy
import hashlib
import math
import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.training.traffic.muon import Muon
from benchmarks.training.traffic.runs import PLOTTED, RUNS, Run
from benchmarks.training.traffic.tasks import TASKS, Learner
from peergrad.dht import DHT
from peergrad.optim import Optimizer
from tools.worker import say, wait_for_command

WARM_UP_STEPS = 50
POINTS = 10


def bytes_on_loopback() -> int:
    """All that the kernel has carried in this namespace, with TCP's and IP's headers."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if " lo:" in line)


def schedule(step: int, steps: int) -> float:
    return min((step + 1) / WARM_UP_STEPS, 1) * (1 + math.cos(math.pi * min(step / steps, 1))) / 2


def optimizers_of(run: Run, learner: Learner) -> list[torch.optim.Optimizer]:
    trained = [each for each in learner.model.parameters() if each.requires_grad]
    if run.muon_lr is None:
        return [torch.optim.AdamW(trained, lr=run.adamw_lr)]
    in_blocks = set(learner.blocks.parameters())
    matrices = dict.fromkeys(each for each in trained if each in in_blocks and each.dim() == 2)
    return [
        Muon(list(matrices), lr=run.muon_lr, momentum=0.9, weight_decay=0.01),
        torch.optim.AdamW([each for each in trained if each not in matrices], lr=run.adamw_lr),
    ]


def digest_of(weights: dict[str, torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights.values())).hexdigest()


@torch.no_grad()
def evaluate(learner: Learner, weights: dict[str, Any]) -> float:
    learner.model.load_state_dict(weights, strict=False)
    losses = [learner.loss(part).item() for part in torch.split(learner.held_out, 16)]
    return sum(losses) / len(losses)


def main(name: str, seed: int, number: int) -> None:
    run = RUNS[name]
    task = TASKS[run.task]
    torch.manual_seed(seed)
    learner, batch_size = task.build(), task.batch // run.peers
    torch.manual_seed(1000 * (seed + 1) + number)
    inner = optimizers_of(run, learner)
    schedulers = [LambdaLR(each, partial(schedule, steps=task.steps)) for each in inner]
    # Each of the first peers dies in the middle of its own part of the run.
    last_step = (number + 0.5) / run.peers * task.steps if run.has_churn else math.inf
    say(ready=True)

    optimizer = Optimizer(
        inner,
        DHT(wait_for_command()),
        run_id="benchmark",
        strategy=run.strategy,
        batch_size=batch_size,
        model=learner.model,
        scheduler=schedulers,
        max_grad_norm=1.0,
        overlap=run.overlap,
        min_peers=run.peers,
    )
    say(joined=True)

    wait_for_command()
    is_plotted = name in PLOTTED and seed == number == 0
    points: dict[int, tuple[int, dict[str, Any]]] = {}
    while (steps := optimizer.global_step * run.steps_per_round) < task.steps:
        if schedulers[0].last_epoch >= last_step:
            os.kill(os.getpid(), signal.SIGKILL)
        if is_plotted and (point := steps * POINTS // task.steps) not in points:
            points[point] = bytes_on_loopback(), copy.deepcopy(optimizer.state_dict()["weights"])
        rows = learner.rows[torch.randint(len(learner.rows), (batch_size,))]
        torch.autograd.backward(learner.loss(rows.long()))
        optimizer.step()
        optimizer.zero_grad()
    state = optimizer.state_dict()
    points[POINTS] = bytes_on_loopback(), copy.deepcopy(state["weights"])
    say(end=[state["history"]["samples"], digest_of(state["weights"])])

    wait_for_command()  # Evaluating comes last, so that no peer falls behind for it.
    points.pop(0, None)
    say(curve=[(sent, evaluate(learner, weights)) for sent, weights in points.values()])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
