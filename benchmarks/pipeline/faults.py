"""Times a pipeline on slow links, through kills, and with peers of unequal speeds.

Two cores cannot compute for eight peers, so this runs in virtual time, and a pass takes a stated
time there. The protocol, the encryption and the bytes on the simulated links are the real ones.
"""

import argparse
import asyncio
import itertools
import logging
import sys
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from benchmarks.harness.results import report_targets
from benchmarks.pipeline.swarm import SimulatedPipeline
from peergrad.optim import Synchronous
from peergrad.p2p.testing import Simulation
from peergrad.remote._pipeline._settings import PipelineOptions

STAGES, REPLICAS = 4, 2
BYTES_PER_SECOND, ROUND_TRIP_SECONDS = 100e6 / 8, 0.05
# These are the time of both passes, and the values of a micro-batch's activations and of a stage.
SECONDS, ACTIVATION_VALUES, STAGE_VALUES = 0.2, 2**16, 2**19
KILL_SECONDS, KILLS = 30.0, 8
SPEEDS = 4, 4, 4, 4, 1, 1, 1, 1
STAGE_COSTS = (1, 1, 1, 1), (1, 2, 1, 3)
SETTLING_STEPS = 40
MIN_OF_BOUND, MIN_WITH_KILLS, MIN_OF_BEST_PLACEMENT = 0.85, 0.8, 0.9


class SizedStage(nn.Module):
    """It has the bytes of a real stage, and next to none of its computing."""

    def __init__(self, values: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(values))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.weight[: hidden.shape[1]]


def make_run(simulation: Simulation, micro_batches: int, *, shrink: int = 1) -> SimulatedPipeline:
    options = PipelineOptions(
        run_id="benchmark",
        stages=[partial(SizedStage, STAGE_VALUES // shrink)] * STAGES,
        loss=lambda outputs, _: outputs.square().mean(),
        optimizer=lambda module: torch.optim.AdamW(module.parameters()),
        strategy=Synchronous(target_batch_size=micro_batches),
    )
    batches = partial(itertools.repeat, (torch.randn(1, ACTIVATION_VALUES // shrink), None))
    link = {"delay": ROUND_TRIP_SECONDS / 4, "bandwidth": BYTES_PER_SECOND}
    return SimulatedPipeline(simulation, options, batches, **link)


def bound_for(micro_batches: int) -> float:
    """Returns the least time of a step: a replica's share, the bubble, and the averaging."""
    wire = 4 * ACTIVATION_VALUES / BYTES_PER_SECOND
    share = micro_batches / REPLICAS * max(SECONDS, 2 * wire)
    bubble = (STAGES - 1) * (SECONDS + 2 * wire + ROUND_TRIP_SECONDS)
    return share + bubble + 2 * (REPLICAS - 1) / REPLICAS * 4 * STAGE_VALUES / BYTES_PER_SECOND


async def time_kills(simulation: Simulation, micro_batches: int) -> tuple[float, float]:
    """Returns the seconds of a step when undisturbed, and with a kill in each stage in turn."""
    run = make_run(simulation, micro_batches)
    for stage in [*range(STAGES)] * REPLICAS:
        await run.add(stage, [SECONDS] * STAGES)
    undisturbed = await run.seconds_per_step(after=5, steps=4)
    began = await run.reach(first := max(run.steps))
    for kill in range(KILLS):
        await asyncio.sleep(
            began + (kill + simulation.random.uniform(0, 0.4)) * KILL_SECONDS - simulation.now
        )
        alive = (each for each in run.peers if not each.host.frozen)
        next(each for each in alive if each.core.stage == kill % STAGES).host.crash()
        await run.add(None, [SECONDS] * STAGES)
    await asyncio.sleep(began + KILLS * KILL_SECONDS - simulation.now)
    last = max(run.steps)
    return undisturbed, (await run.reach(last) - began) / (last - first)


async def time_placement(
    simulation: Simulation, costs: Sequence[int], stages: Sequence[int | None], after: int
) -> float:
    run = make_run(simulation, 40, shrink=2**10)
    for stage, speed in zip(stages, SPEEDS, strict=True):
        await run.add(stage, [4 * SECONDS * cost / speed for cost in costs])
    return await run.seconds_per_step(after=after, steps=5)


def best_placement(costs: Sequence[int]) -> tuple[int, ...]:
    def capacities(stages: tuple[int, ...]) -> list[float]:
        pairs = list(zip(stages, SPEEDS, strict=True))
        return sorted(sum(s for at, s in pairs if at == i) / costs[i] for i in range(STAGES))

    return max(itertools.product(range(STAGES), repeat=len(SPEEDS)), key=capacities)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batches", type=int, nargs="*", default=[40, 80])
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    targets = {}
    for count in options.micro_batches:
        simulation, bound = Simulation(), bound_for(count)
        calm, killed = simulation.run(time_kills(simulation, count))
        print(
            f"{count} micro-batches: the bound is {bound:.2f} s, a step takes {calm:.2f} s "
            f"({bound / calm:.0%}), and with kills {killed:.2f} s ({calm / killed:.0%})"
        )
        targets[f"{count} micro-batches, against the bound"] = bound / calm >= MIN_OF_BOUND
        targets[f"{count} micro-batches, with kills"] = calm / killed >= MIN_WITH_KILLS
    for costs in STAGE_COSTS:
        by_hand, free = Simulation(), Simulation()
        best = by_hand.run(time_placement(by_hand, costs, best_placement(costs), 12))
        found = free.run(time_placement(free, costs, [None] * len(SPEEDS), SETTLING_STEPS))
        print(
            f"Costs {costs}: a step takes {found:.2f} s, at best {best:.2f} s ({best / found:.0%})"
        )
        targets[f"placement with costs {costs}"] = best / found >= MIN_OF_BEST_PLACEMENT
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
