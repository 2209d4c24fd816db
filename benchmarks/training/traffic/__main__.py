"""Trains with each strategy, and plots the held-out loss against the bytes sent.

Each peer is a process, in a network namespace that carries nothing else, so the kernel's count
of its traffic leaves nothing out. It needs Linux.
"""

import argparse
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.harness.results import DOCS, KeptResults, report_targets
from benchmarks.harness.rivals import isolate
from benchmarks.training.traffic.runs import BASELINES, CHURN, PLOTTED, RECIPE, RUNS, TARGETED
from benchmarks.training.traffic.swarm import Result, train
from benchmarks.training.traffic.tasks import TASKS, download_pretrained

SEEDS = 3
MIN_SAVING = 1000
MAX_EXTRA_LOSS = 0.01
MAX_EXTRA_LOSS_WITH_CHURN = 0.02
# Peers cannot stop in the middle of a batch, so runs differ a little in their samples.
SAMPLES_TOLERANCE = 0.02


@dataclass(frozen=True)
class Row:
    """Holds one run's results, by seed."""

    results: list[Result]

    @property
    def sent(self) -> float:
        return fmean(each.curve[-1][0] for each in self.results)

    @property
    def losses(self) -> list[float]:
        return [each.curve[-1][1] for each in self.results]

    def extra_loss(self, baseline: "Row") -> float:
        """It compares only the seeds that both have."""
        return fmean(self.losses) / fmean(baseline.losses[: len(self.losses)]) - 1


def train_or_recall(name: str, seed: int, kept: KeptResults) -> Result:
    if (key := f"{RUNS[name]}, seed {seed}") not in kept:
        print(f"Running {name}, seed {seed}", file=sys.stderr)
        kept[key] = asdict(train(name, seed))
    return Result(**kept[key])


def plot(rows: dict[str, Row], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(9, 5), layout="constrained")
    for name in filter(rows.__contains__, PLOTTED):
        curve = rows[name].results[0].curve
        megabytes, losses = zip(*((sent / 1e6, loss) for sent, loss in curve), strict=True)
        axes.plot(megabytes, losses, marker="o", markevery=[-1], label=name)
    axes.set(xscale="log", xlabel="MB sent by a peer", ylabel="Held-out loss, in nats a byte")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def print_table(rows: dict[str, Row]) -> None:
    print("\n| Run | Sent by a peer | Times less | Held-out loss | Against AdamW | By seed |")
    print("|---|---|---|---|---|---|")
    for name, row in rows.items():
        baseline = rows[BASELINES[RUNS[name].task]]
        print(
            f"| {name} | {row.sent / 1e6:,.1f} MB | {baseline.sent / row.sent:,.0f} "
            f"| {fmean(row.losses):.3f} | {row.extra_loss(baseline):+.1%} "
            f"| {', '.join(f'{each:.3f}' for each in row.losses)} |"
        )


def check(rows: dict[str, Row]) -> dict[str, bool]:
    baseline, recipe, churn = rows[BASELINES["demo"]], rows[RECIPE], rows[CHURN]
    results = [(TASKS[RUNS[n].task], each) for n, row in rows.items() for each in row.results]
    return {
        f"it sends {MIN_SAVING:,} times less": baseline.sent >= MIN_SAVING * recipe.sent,
        f"its loss is within {MAX_EXTRA_LOSS:.0%}": recipe.extra_loss(baseline) <= MAX_EXTRA_LOSS,
        f"with churn, it is within {MAX_EXTRA_LOSS_WITH_CHURN:.0%}": churn.extra_loss(baseline)
        <= MAX_EXTRA_LOSS_WITH_CHURN,
        "all runs have equal samples": all(
            abs(each.samples / (task.batch * task.steps) - 1) <= SAMPLES_TOLERANCE
            for task, each in results
        ),
        "the peers of each run agree": all(each.peers_agree for _, each in results),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs",
        nargs="*",
        choices=RUNS,
        default=list(RUNS),
        metavar="NAME",
        help="besides those that the targets need (default: all)",
    )
    parser.add_argument("--plot", type=Path, help="default: the one in docs, if all runs are made")
    parser.add_argument("--resume", type=Path, help="keeps each result here, and skips those kept")
    options = parser.parse_args()
    names = {*TARGETED, *options.runs, *(BASELINES[RUNS[each].task] for each in options.runs)}
    if BASELINES["pretrained"] in names:
        download_pretrained()
    isolate()

    kept = KeptResults(options.resume)
    rows = {
        name: Row([train_or_recall(name, n, kept) for n in range(SEEDS if name in TARGETED else 1)])
        for name in filter(names.__contains__, RUNS)
    }
    print_table(rows)
    if options.plot or rows.keys() >= set(PLOTTED):
        plot(rows, options.plot or DOCS / "loss-against-traffic.png")
    return report_targets(check(rows))


if __name__ == "__main__":
    sys.exit(main())
