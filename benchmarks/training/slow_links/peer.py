"""This is one peer. Its arguments are the run's name and the number of periods."""

import hashlib
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch

from peergrad.dht import DHT
from peergrad.optim import DiLoCo, Optimizer
from tools.worker import say, wait_for_command

PEERS = 4
MODEL_VALUES = 3_960_000
LAYERS = 12
BATCH_SECONDS = 0.2
INNER_STEPS = 60


@dataclass(frozen=True)
class Run:
    """Holds a strategy to measure, and whether its rounds overlap with training."""

    strategy: DiLoCo
    overlap: bool = False


RUNS = {
    "DiLoCo": Run(DiLoCo(inner_steps=INNER_STEPS)),
    "DiLoCo, int4": Run(DiLoCo(inner_steps=INNER_STEPS, codec="int4")),
    "Overlapped DiLoCo": Run(DiLoCo(inner_steps=INNER_STEPS), overlap=True),
    "Streaming DiLoCo, 4 fragments": Run(
        DiLoCo(inner_steps=INNER_STEPS, fragments=4), overlap=True
    ),
}


class Stopwatch:
    """Adds up the time of the batches, and of the inner optimizer's steps."""

    def __init__(self) -> None:
        self.seconds = self._started_at = 0.0

    def start(self, *_: Any) -> None:
        self._started_at = time.monotonic()

    def stop(self, *_: Any) -> None:
        self.seconds += time.monotonic() - self._started_at


def main(run: Run, periods: int) -> None:
    weights = [torch.zeros(MODEL_VALUES // LAYERS, requires_grad=True) for _ in range(LAYERS)]
    torch.seed()
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    inner, computing = torch.optim.SGD(weights, lr=1e-3), Stopwatch()
    inner.register_step_pre_hook(computing.start)
    inner.register_step_post_hook(computing.stop)

    ip, secret, *initial_peers = wait_for_command().split()
    dht = DHT(initial_peers, listen=f"{ip}:0", secret=secret)
    optimizer = Optimizer(
        inner,
        dht,
        run_id="benchmark",
        strategy=run.strategy,
        batch_size=1,
        overlap=run.overlap,
    )
    say(address=str(dht.addresses[0]))

    wait_for_command()
    began_at, rounds = time.monotonic(), {}
    while optimizer.global_step < periods * run.strategy.fragments:
        time.sleep(BATCH_SECONDS)
        computing.seconds += BATCH_SECONDS  # One that wakes late has been held up by the system.
        optimizer.step()
        if optimizer.last_round is not None:
            rounds[optimizer.global_step] = optimizer.last_round
    busy = computing.seconds / (time.monotonic() - began_at)

    agreed = torch.cat(list(optimizer.state_dict()["weights"].values()))
    whole = [each for each in rounds.values() if len(each.weights) == PEERS and each.attempts]
    outcome = {
        "busy": busy,
        "round_seconds": [sum(each.seconds.values()) for each in rounds.values()],
        "was_whole": len(whole) == optimizer.global_step,
        "digest": hashlib.sha256(agreed.numpy().data).hexdigest(),
    }
    say(outcome=outcome)
    wait_for_command()


if __name__ == "__main__":
    main(RUNS[sys.argv[1]], int(sys.argv[2]))
