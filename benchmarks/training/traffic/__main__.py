"""Trains the demo's model with each strategy, and plots the held-out loss against the bytes sent.

Each peer is a process, in a network namespace that carries nothing else, so the kernel's count
of its traffic leaves nothing out. It needs Linux.
"""

import argparse
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.harness.results import DOCS, KeptResults, report_targets
from benchmarks.harness.rivals import isolate
from benchmarks.training.traffic.runs import (
    BASELINE,
    BATCH_SIZE,
    PEERS,
    RUNS,
    STEPS,
    STEPS_PER_POINT,
    TARGET,
)
from peergrad.dht import DHT
from tools.worker import Worker

PEER = "benchmarks.training.traffic.peer"
MIN_SAVING = 200
MAX_EXTRA_LOSS = 0.04
# Peers cannot stop in the middle of a batch, so runs differ a little in their samples.
SAMPLES_TOLERANCE = 0.02


@dataclass(frozen=True, kw_only=True)
class Result:
    """Holds one run's loss against its traffic, and whether its peers agreed."""

    curve: list[tuple[float, float]]
    """The mean bytes that a peer has sent, and the held-out loss by then."""
    samples: int
    peers_agree: bool

    @property
    def sent(self) -> float:
        return self.curve[-1][0]

    @property
    def loss(self) -> float:
        return self.curve[-1][1]


def train(name: str, seed: int) -> Result:
    with ExitStack() as stack:
        first_node = stack.enter_context(DHT())
        commands = ([sys.executable, "-m", PEER, name, str(seed), str(n)] for n in range(PEERS))
        peers = [stack.enter_context(Worker(command)) for command in commands]
        for peer in peers:
            peer.expect("ready")
        for peer in peers:
            peer.send(str(first_node.addresses[0]))
            peer.expect("joined")
        for peer in peers:
            peer.send("begin")
        for _ in range(STEPS // STEPS_PER_POINT):
            for peer in peers:
                peer.expect("steps")
        first, *others = [peer.expect("outcome") for peer in peers]
    agree = all(each["digest"] == first["digest"] for each in others)
    return Result(curve=first["curve"], samples=first["samples"], peers_agree=agree)


def train_or_recall(name: str, seed: int, kept: KeptResults) -> Result:
    if (key := f"{RUNS[name]}, seed {seed}") not in kept:
        print(f"Running {name}", file=sys.stderr)
        kept[key] = asdict(train(name, seed))
    return Result(**kept[key])


def plot(results: dict[str, Result], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(9, 5), layout="constrained")
    for name, result in results.items():
        if RUNS[name].is_plotted:
            megabytes, losses = zip(*((n / 1e6, loss) for n, loss in result.curve), strict=True)
            axes.plot(megabytes, losses, marker="o", markevery=[-1], label=name)
    axes.set(xscale="log", xlabel="MB sent by a peer", ylabel="Held-out loss, in nats a byte")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def check(results: dict[str, Result]) -> dict[str, bool]:
    samples, baseline, target = PEERS * BATCH_SIZE * STEPS, results[BASELINE], results[TARGET]
    return {
        f"{TARGET} sends {MIN_SAVING} times less": baseline.sent >= MIN_SAVING * target.sent,
        f"{TARGET} is within {MAX_EXTRA_LOSS:.0%}": target.loss / baseline.loss - 1
        <= MAX_EXTRA_LOSS,
        "all runs have equal samples": all(
            abs(each.samples / samples - 1) <= SAMPLES_TOLERANCE for each in results.values()
        ),
        "the peers of each run agree": all(each.peers_agree for each in results.values()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs",
        nargs="*",
        choices=RUNS,
        default=list(RUNS),
        metavar="NAME",
        help=f"besides {BASELINE!r} and {TARGET!r} (default: all)",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="default: the one in docs, if all runs are made")
    parser.add_argument("--resume", type=Path, help="keeps each result here, and skips those kept")
    options = parser.parse_args()
    isolate()

    names, kept = dict.fromkeys([BASELINE, TARGET, *options.runs]), KeptResults(options.resume)
    results = {name: train_or_recall(name, options.seed, kept) for name in names}
    baseline = results[BASELINE]
    print("\n| Run | Sent by a peer | Times less | Held-out loss | Against the first | Samples |")
    print("|---|---|---|---|---|---|")
    for name, each in sorted(results.items(), key=lambda item: -item[1].sent):
        print(
            f"| {name} | {each.sent / 1e6:,.1f} MB | {baseline.sent / each.sent:,.0f} "
            f"| {each.loss:.3f} | {each.loss / baseline.loss - 1:+.1%} | {each.samples:,} |"
        )
    if options.plot or results.keys() == RUNS.keys():
        plot(results, options.plot or DOCS / "loss-against-traffic.png")
    return report_targets(check(results))


if __name__ == "__main__":
    sys.exit(main())
