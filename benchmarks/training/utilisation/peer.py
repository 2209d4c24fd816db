"""This is one process of a run. It imports only the system that it is asked to run.

With a library's name for its argument, it is the DHT's first node. With a job, it is a peer.
"""

import hashlib
import importlib
import json
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import torch

from benchmarks.harness.hivemind_dht import address_of, start_hivemind_dht
from benchmarks.training.utilisation.job import (
    BATCH_SECONDS,
    BATCH_SIZE,
    MODEL_VALUES,
    PEERS,
    SETTLING_SECONDS,
    SETTLING_STEPS,
    TARGET_BATCH_SIZE,
    Batch,
    Job,
    State,
    encode,
)
from tools.worker import say, wait_for_command

# Without momentum or decay, a weight stays at zero until a gradient moves it.
make_inner = partial(torch.optim.SGD, lr=1.0)


class MarkedModel:
    """Weights that show which batches went into them, whatever the system believes.

    Each batch of the run owns one weight, whose gradient is zero in every other batch.
    """

    def __init__(self, job: Job) -> None:
        generator = torch.Generator().manual_seed(0)
        self.weights = torch.nn.Parameter(torch.zeros(MODEL_VALUES))
        # Scattered, since each part of a tensor is averaged by another peer.
        order = torch.randperm(MODEL_VALUES, generator=generator)
        self._marks = order[: job.processes * job.max_batches].clone()
        self._gradient = torch.randn(MODEL_VALUES, generator=generator)
        self._gradient[self._marks] = 0

    def set_gradient(self, batch_ids: list[int]) -> None:
        if self.weights.grad is None:
            self.weights.grad = torch.empty_like(self._gradient)
        self.weights.grad.copy_(self._gradient)[self._marks[batch_ids]] = 1

    def batch_ids(self) -> list[int]:
        return self.weights.detach()[self._marks].nonzero().flatten().tolist()

    def digest(self) -> str:
        return hashlib.sha256(self.weights.detach().numpy().data).hexdigest()


@dataclass(frozen=True, kw_only=True)
class Member:
    """Gives the training loop one interface to either system's optimizer."""

    step: Callable[[], object]
    global_step: Callable[[], int]
    samples: Callable[[], int | None]
    batches_per_call: int = 1
    """How many batches the loop accumulates for one call of `step`."""


def join_peergrad(address: str, weights: torch.Tensor, **settings: Any) -> Member:
    from peergrad.dht import DHT
    from peergrad.optim import Optimizer, Synchronous

    optimizer = Optimizer(
        make_inner([weights]),
        DHT(address),
        run_id="benchmark",
        strategy=Synchronous(target_batch_size=TARGET_BATCH_SIZE),
        batch_size=BATCH_SIZE,
        **settings,
    )
    return Member(
        step=optimizer.step,
        global_step=lambda: optimizer.global_step,
        samples=lambda: optimizer.state_dict()["history"]["samples"],
    )


def join_hivemind(
    address: str, weights: torch.Tensor, batches_per_call: int = 1, **settings: Any
) -> Member:
    import hivemind

    optimizer = hivemind.Optimizer(
        dht=start_quiet_hivemind_dht(address),
        run_id="benchmark",
        target_batch_size=TARGET_BATCH_SIZE,
        batch_size_per_step=BATCH_SIZE * batches_per_call,
        params=[weights],
        optimizer=make_inner,
        **settings,
    )
    # Or the first step() would, and be charged for what peergrad does in its constructor.
    optimizer.load_state_from_peers()
    return Member(
        step=optimizer.step,
        global_step=lambda: optimizer.local_epoch,
        samples=lambda: None,
        batches_per_call=batches_per_call,
    )


def join_tuned_hivemind(address: str, weights: torch.Tensor) -> Member:
    """It averages in the background, with waits that suit short steps and a known group size."""
    from hivemind.optim.grad_averager import GradientAverager

    grouping = {"target_group_size": PEERS, "request_timeout": 0.5}
    return join_hivemind(
        address,
        weights,
        # Each step() writes a signed record to the DHT, and one a batch overloads a small machine.
        batches_per_call=10,
        delay_grad_averaging=True,
        delay_optimizer_step=True,
        average_state_every=10,
        matchmaking_time=1.0,
        next_chunk_timeout=3.0,
        averaging_timeout=5.0,
        averager_opts=grouping,
        grad_averager_factory=partial(GradientAverager, **grouping),
        tracker_opts={"default_refresh_period": 0.5, "metadata_expiration": 5.0},
    )


def start_quiet_hivemind_dht(address: str) -> Any:
    logging.disable()  # Under load or churn, it logs thousands of tracebacks.
    return start_hivemind_dht(address)


JOINS: dict[str, Callable[[str, torch.Tensor], Member]] = {
    "peergrad": join_peergrad,
    "peergrad-overlap": partial(join_peergrad, overlap=True),
    "hivemind": join_hivemind,
    "hivemind-tuned": join_tuned_hivemind,
}


def train(job: Job, model: MarkedModel, member: Member, ends_at: float, log: TextIO) -> None:
    last_step, late_steps = member.global_step(), 0
    accumulated: list[int] = []
    for batch_id in job.batch_ids:
        if (started_at := time.monotonic()) > ends_at + SETTLING_SECONDS:
            return
        # The benchmark's own work is done within the batch's time, so it is not charged.
        if (step := member.global_step()) != last_step:
            last_step, state = step, State(step=step, batch_ids=model.batch_ids())
            if started_at > ends_at:
                late_steps += 1
                state = replace(state, digest=model.digest(), samples=member.samples())
            log.write(encode(state))
            if late_steps == SETTLING_STEPS:
                say(settled=True)
        accumulated.append(batch_id)
        if is_call_due := len(accumulated) == member.batches_per_call:
            model.set_gradient(accumulated)
            accumulated.clear()
        time.sleep(max(started_at + BATCH_SECONDS - time.monotonic(), 0))
        log.write(encode(Batch(id=batch_id, step=step, ended_at=time.monotonic())))
        if is_call_due:
            member.step()


def run_peer(job: Job) -> None:
    # All the slow imports come first, those of torch's first optimizer step among them.
    importlib.import_module(job.system.partition("-")[0] + ".optim")
    make_inner([torch.zeros(1)]).step()
    model = MarkedModel(job)
    with Path(job.log_path).open("w", buffering=1) as log:
        say(ready=True)
        member = JOINS[job.system](wait_for_command(), model.weights)
        say(joined=True)
        train(job, model, member, float(wait_for_command()), log)


def run_first_node(library: str) -> None:
    if library == "peergrad":
        from peergrad.dht import DHT

        dht = DHT()
        say(address=str(dht.addresses[0]))
    else:
        rival_dht = start_quiet_hivemind_dht("")
        say(address=address_of(rival_dht))
    wait_for_command()


if __name__ == "__main__":
    if sys.argv[1] in ("peergrad", "hivemind"):
        run_first_node(sys.argv[1])
    else:
        run_peer(Job(**json.loads(sys.argv[1])))
