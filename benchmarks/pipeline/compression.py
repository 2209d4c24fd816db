"""Counts the steps that the demo's model takes to a given loss, with each codec between its stages.

It has three stages with one peer each, and every codec sees the same weights and batches.
"""

import argparse
import logging
import statistics
import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

from benchmarks.pipeline.swarm import SimulatedPipeline
from peergrad.averaging import EncodedTree, as_codec
from peergrad.demo._training import HELD_OUT_ROWS, LEARNING_RATE, make_scheduler
from peergrad.demo.model import CONTEXT, WIDTH, ByteStage, split_into_rows
from peergrad.demo.text import read_text
from peergrad.optim import Synchronous
from peergrad.p2p.testing import Simulation
from peergrad.remote._pipeline._settings import PipelineOptions

STAGES, ROWS, WINDOW = 3, 16, 40


def make_stage(index: int, seed: int) -> ByteStage:
    torch.manual_seed(seed)
    return ByteStage(index, STAGES)


def draw_batches(rows: torch.Tensor, seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        batch = rows[torch.randint(len(rows), (ROWS,), generator=generator)].long()
        yield batch[:, :-1], batch[:, 1:]


async def train(
    simulation: Simulation, rows: torch.Tensor, codec: str, steps: int, planned: int, seed: int
) -> list[float]:
    """Returns the mean loss of the last `WINDOW` steps, as of each step from there on."""
    options = PipelineOptions(
        run_id="benchmark",
        stages=[partial(make_stage, index, seed) for index in range(STAGES)],
        loss=lambda logits, targets: functional.cross_entropy(logits.mT, targets),
        optimizer=lambda module: torch.optim.AdamW(module.parameters(), lr=LEARNING_RATE),
        scheduler=partial(make_scheduler, steps=2 * planned),
        strategy=Synchronous(target_batch_size=ROWS),
        codec=codec,
        max_grad_norm=1.0,
    )
    run = SimulatedPipeline(simulation, options, partial(draw_batches, rows, seed))
    for stage in range(STAGES):
        await run.add(stage, [0.1] * STAGES)
    await run.reach(steps)
    losses = [loss or 0.0 for _, (_, loss) in sorted(run.steps.items())][:steps]
    return [statistics.fmean(losses[end - WINDOW : end]) for end in range(WINDOW, steps + 1)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codecs", nargs="+", default=["int8", "int4"])
    parser.add_argument("--steps", type=int, default=300, help="the loss to reach is that of these")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    rows, _ = split_into_rows(bytearray(read_text([])), HELD_OUT_ROWS)
    goals: dict[int, float] = {}
    for codec in "none", *options.codecs:
        tree = EncodedTree.of([torch.randn(ROWS, CONTEXT, WIDTH)], as_codec(codec))
        print(f"{codec}: {tree.payloads[0].nbytes / ROWS / CONTEXT:.0f} bytes a token, each way")
        for seed in range(options.seeds):
            simulation, steps = (
                Simulation(seed=seed),
                options.steps * (6 if goals.get(seed) else 5) // 5,
            )
            losses = simulation.run(train(simulation, rows, codec, steps, options.steps, seed))
            goal = goals.setdefault(seed, losses[-1])
            reached = (WINDOW + at for at, loss in enumerate(losses) if loss <= goal)
            print(
                f"  seed {seed}: {next(reached, f'over {steps}')} steps to {goal:.3f}", flush=True
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
