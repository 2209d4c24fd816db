"""This is one peer. Its arguments are the run's name, the seed and the peer's number."""

import copy
import math
import sys
from pathlib import Path

import torch

from benchmarks.training.traffic.runs import (
    BATCH_SIZE,
    EMBEDDING_STD,
    HELD_OUT_ROWS,
    LEARNING_RATE,
    PEERS,
    RUNS,
    STEPS,
    STEPS_PER_POINT,
    WARM_UP_STEPS,
)
from peergrad.demo.model import ByteTransformer, split_into_rows
from peergrad.demo.text import read_text
from peergrad.dht import DHT
from peergrad.optim import Optimizer
from tools.worker import say, wait_for_command


def bytes_on_loopback() -> int:
    """All that the kernel has carried in this namespace, with TCP's and IP's headers."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if " lo:" in line)


def schedule(step: int) -> float:
    return min((step + 1) / WARM_UP_STEPS, 1) * (1 + math.cos(math.pi * min(step / STEPS, 1))) / 2


def main(name: str, seed: int, number: int) -> None:
    run = RUNS[name]
    rows, held_out = split_into_rows(bytearray(read_text([])), HELD_OUT_ROWS)
    torch.manual_seed(seed)
    model = ByteTransformer(EMBEDDING_STD)
    torch.manual_seed(1000 * (seed + 1) + number)
    inner = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    say(ready=True)

    address, bytes_before = wait_for_command(), bytes_on_loopback()
    optimizer = Optimizer(
        inner,
        DHT(address),
        run_id="benchmark",
        strategy=run.strategy,
        batch_size=BATCH_SIZE,
        model=model,
        scheduler=torch.optim.lr_scheduler.LambdaLR(inner, schedule),
        max_grad_norm=1.0,
        overlap=run.overlap,
        min_peers=PEERS,
    )
    say(joined=True)

    wait_for_command()
    points = []
    for steps in range(STEPS_PER_POINT, STEPS + 1, STEPS_PER_POINT):
        while optimizer.global_step * run.steps_per_round < steps:
            torch.autograd.backward(
                model.loss(rows[torch.randint(len(rows), (BATCH_SIZE,))].long())
            )
            optimizer.step()
            optimizer.zero_grad()
        state = optimizer.state_dict()
        points.append(
            ((bytes_on_loopback() - bytes_before) / PEERS, copy.deepcopy(state["weights"]))
        )
        say(steps=steps)

    # Only now, so that no peer falls behind for it.
    curve = []
    for sent, weights in points if number == 0 else points[-1:]:
        model.load_state_dict(weights)
        with torch.no_grad():
            losses = [model.loss(part).item() for part in torch.split(held_out, 64)]
        curve.append((sent, sum(losses) / len(losses)))
    say(outcome={"curve": curve, "samples": state["history"]["samples"], "digest": model.digest()})
    wait_for_command()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
