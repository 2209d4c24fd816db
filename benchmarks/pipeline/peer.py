"""This is one process of the pipeline benchmark: a stage under peergrad or torch, or a whole model.

It answers each line with the seconds that a few steps took, and its peak memory so far.
"""

import itertools
import json
import resource
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import mse_loss

from peergrad.dht import DHT
from peergrad.optim import Synchronous
from peergrad.remote import Pipeline
from tools.worker import say, wait_for_command


class ModelShape(NamedTuple):
    """Each micro-batch is one sequence."""

    stages: int
    layers: int
    width: int
    tokens: int
    micro_batches: int

    def make_stage(self) -> nn.Module:
        sizes = self.width, self.width // 64, 4 * self.width
        count = self.layers // self.stages
        layers = (nn.TransformerEncoderLayer(*sizes, 0.0, batch_first=True) for _ in range(count))
        return nn.Sequential(*layers)

    def make_batch(self, rows: int = 1) -> torch.Tensor:
        return torch.randn(rows, self.tokens, self.width)


def make_optimizer(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(module.parameters(), lr=1e-4)


def start_peergrad(
    stack: ExitStack, shape: ModelShape, stage: int, meeting: str
) -> Callable[[], object]:
    pipeline = Pipeline(
        stack.enter_context(DHT(meeting)),
        run_id="benchmark",
        stages=[shape.make_stage] * shape.stages,
        stage=stage,
        loss=mse_loss,
        optimizer=make_optimizer,
        strategy=Synchronous(target_batch_size=shape.micro_batches),
    )
    batches = itertools.repeat((shape.make_batch(), shape.make_batch()))
    return lambda: pipeline.step(batches)


def start_torch(
    stack: ExitStack, shape: ModelShape, stage: int, meeting: str
) -> Callable[[], object]:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.distributed.init_process_group("gloo", meeting, rank=stage, world_size=shape.stages)
    optimizer = make_optimizer(module := shape.make_stage())
    ours = PipelineStage(module, stage, shape.stages, torch.device("cpu"))
    schedule, batch = (
        Schedule1F1B(ours, shape.micro_batches, mse_loss),
        shape.make_batch(shape.micro_batches),
    )

    def step() -> None:
        if stage == 0:
            schedule.step(batch)
        else:
            schedule.step(target=batch, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()

    return step


def start_whole(
    stack: ExitStack, shape: ModelShape, stage: int, meeting: str
) -> Callable[[], object]:
    model = nn.Sequential(*(shape.make_stage() for _ in range(shape.stages)))
    optimizer, batch = make_optimizer(model), shape.make_batch()

    def step() -> None:
        for _ in range(shape.micro_batches):
            torch.autograd.backward(mse_loss(model(batch), batch) / shape.micro_batches)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    system, shape, stage, meeting = json.loads(sys.argv[1])
    start = {"peergrad": start_peergrad, "torch": start_torch, "whole": start_whole}[system]
    with ExitStack() as stack:
        step = start(stack, ModelShape(*shape), stage, meeting)
        while True:
            steps, began = int(wait_for_command()), time.perf_counter()
            for _ in range(steps):
                step()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            say(result=[time.perf_counter() - began, peak])


if __name__ == "__main__":
    main()
