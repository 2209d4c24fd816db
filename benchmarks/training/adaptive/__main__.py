"""Trains the demo's model to a fixed held-out loss, with `Adaptive` and with fixed batch sizes.

The training is real. The network and the time are simulated, so a busy machine changes nothing.
"""

import argparse
import multiprocessing
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.harness.results import DOCS, KeptResults, report_targets
from benchmarks.training.adaptive.swarm import TARGET_LOSS, Job, Trace, train

SEEDS = 3
MAX_EXTRA_TIME = 0.15


@dataclass(frozen=True, kw_only=True)
class Setting:
    """Names a link's speed, and the batch sizes that are compared on it."""

    name: str
    megabits: float
    batch_sizes: tuple[int, ...]

    def jobs(self, batch_size: int | None) -> list[Job]:
        return [Job(batch_size=batch_size, megabits=self.megabits, seed=n) for n in range(SEEDS)]


SETTINGS = [
    Setting(name="A cheap round", megabits=1000, batch_sizes=(16, 32, 64, 128)),
    Setting(name="A costly round", megabits=30, batch_sizes=(64, 128, 256, 512)),
]


def train_or_recall(jobs: Sequence[Job], kept: KeptResults, processes: int) -> dict[Job, Trace]:
    missing = [job for job in jobs if repr(job) not in kept]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for job, trace in zip(missing, pool.map(train, missing), strict=True):
            print(f"{job}: {trace.seconds_to_target:.1f} s", file=sys.stderr)
            kept[repr(job)] = asdict(trace)
    return {job: Trace(**kept[repr(job)]) for job in jobs}


def times(setting: Setting, batch_size: int | None, traces: dict[Job, Trace]) -> list[float]:
    return [traces[job].seconds_to_target for job in setting.jobs(batch_size)]


def report(setting: Setting, traces: dict[Job, Trace]) -> int:
    sizes = setting.batch_sizes
    means = {size: statistics.mean(times(setting, size, traces)) for size in (*sizes, None)}
    best = min(sizes, key=means.__getitem__)
    print(f"\n| {setting.name} | Seconds, by seed | Mean | Against the best fixed |")
    print("|---|---|---|---|")
    for size, mean in means.items():
        by_seed = ", ".join(f"{each:.1f}" for each in times(setting, size, traces))
        print(f"| {size or 'Adaptive'} | {by_seed} | {mean:.1f} | {mean / means[best] - 1:+.1%} |")
    targets = {
        f"adaptive is within {MAX_EXTRA_TIME:.0%}": means[None] / means[best] - 1 <= MAX_EXTRA_TIME,
        "the best fixed size is inside the sweep": best in sizes[1:-1],
    }
    return report_targets(targets)


def plot(traces: dict[Job, Trace], path: Path) -> None:
    from matplotlib import pyplot

    figure, grid = pyplot.subplots(2, len(SETTINGS), figsize=(9, 6), layout="constrained")
    for setting, (sweep, course) in zip(SETTINGS, grid.T, strict=True):
        sizes = setting.batch_sizes
        fixed = [times(setting, size, traces) for size in sizes]
        adaptive = times(setting, None, traces)
        sweep.plot(sizes, list(map(statistics.mean, fixed)), color="C0", label="Fixed")
        sweep.plot(sizes, fixed, ".", color="C0")
        sweep.axhline(statistics.mean(adaptive), color="C1", label="Adaptive")
        sweep.axhspan(min(adaptive), max(adaptive), color="C1", alpha=0.2)
        sweep.set(xscale="log", xlabel="Batch size", ylabel=f"Seconds to a loss of {TARGET_LOSS}")
        sweep.set_xticks(sizes, labels=map(str, sizes))
        sweep.set(title=f"{setting.name}: {setting.megabits} Mbit/s", ylim=0)
        sweep.minorticks_off()
        sweep.legend(frameon=False, loc="lower right")
        for trace in map(traces.__getitem__, setting.jobs(None)):
            batches = [b - a for a, b in zip(trace.samples, trace.samples[1:], strict=False)]
            course.plot(trace.seconds[1:], batches, color="C1", alpha=0.6)
        course.set(xlabel="Seconds", ylabel="Adaptive's batch, by seed", ylim=0)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=DOCS / "adaptive-batch-size.png")
    parser.add_argument("--resume", type=Path, help="keeps each result here, and skips those kept")
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    jobs = [job for s in SETTINGS for size in (None, *s.batch_sizes) for job in s.jobs(size)]
    traces = train_or_recall(jobs, KeptResults(options.resume), options.processes)
    plot(traces, options.plot)
    return max(report(setting, traces) for setting in SETTINGS)


if __name__ == "__main__":
    sys.exit(main())
