"""Measures a pipeline of real processes on loopback, each with one thread for torch.

Two stages take turns with torch's own 1F1B schedule on gloo. Then four stages of a larger model
are compared with one process that trains all of it, by their peak memory.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness.results import report_targets
from benchmarks.pipeline.peer import ModelShape
from peergrad.dht import DHT
from tools.worker import Worker

TIMED = ModelShape(stages=2, layers=4, width=512, tokens=256, micro_batches=12)
LARGE = ModelShape(stages=4, layers=12, width=1024, tokens=64, micro_batches=8)
MIN_OF_TORCH, MAX_OF_WHOLE = 0.9, 0.5


def start(stack: ExitStack, system: str, shape: ModelShape, stages: Sequence[int]) -> list[Worker]:
    meeting = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ranks").as_uri()
    if system == "peergrad":
        meeting = str(stack.enter_context(DHT()).addresses[0])
    command = [sys.executable, "-m", "benchmarks.pipeline.peer"]
    jobs = (json.dumps([system, shape, stage, meeting]) for stage in stages)
    return [stack.enter_context(Worker([*command, job])) for job in jobs]


def run_steps(workers: list[Worker], steps: int) -> tuple[float, int]:
    """Returns the seconds of a step, and the highest peak of memory."""
    for worker in workers:
        worker.send(str(steps))
    seconds, peaks = zip(*(worker.expect("result") for worker in workers), strict=True)
    return max(seconds) / steps, max(peaks)


def compare_speed(turns: int) -> float:
    with ExitStack() as stack:
        systems = [start(stack, each, TIMED, range(TIMED.stages)) for each in ("peergrad", "torch")]
        timings = [[run_steps(each, 2)[0] for each in systems] for _ in range(turns + 1)][1:]
    ours, theirs = map(statistics.median, zip(*timings, strict=True))
    ratios = sorted(other / own for own, other in timings)
    print(
        f"A step takes {ours:.2f} s, and {theirs:.2f} s with torch. The turns give a median of "
        f"{statistics.median(ratios):.0%} of its throughput ({ratios[0]:.0%} to {ratios[-1]:.0%})."
    )
    return statistics.median(ratios)


def peak_of(system: str, stages: Sequence[int], steps: int = 3) -> int:
    with ExitStack() as stack:
        return run_steps(start(stack, system, LARGE, stages), steps)[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    speed = compare_speed(parser.parse_args().turns)
    whole, ours = peak_of("whole", [0]), peak_of("peergrad", range(LARGE.stages))
    print(f"A peer's peak is {ours / 1e6:,.0f} MB, and {whole / 1e6:,.0f} MB with the whole model.")
    return report_targets(
        {"throughput against torch": speed >= MIN_OF_TORCH, "memory": ours / whole <= MAX_OF_WHOLE}
    )


if __name__ == "__main__":
    sys.exit(main())
