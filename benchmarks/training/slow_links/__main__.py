"""Measures how much of the time DiLoCo's peers compute, on links where a dense round takes 10 s.

Each peer is a process in a network namespace of its own, and a sleep stands in for its GPU. It
needs Linux, iproute2 and nftables.
"""

import argparse
import secrets
import statistics
import sys
from typing import Any

from benchmarks.harness.results import report_targets
from benchmarks.harness.rivals import isolate
from benchmarks.training.slow_links.peer import (
    BATCH_SECONDS,
    INNER_STEPS,
    MODEL_VALUES,
    PEERS,
    RUNS,
)
from tools.netns.hosts import Internet

PEER = "benchmarks.training.slow_links.peer"
MEGABITS = 20
TARGET = 0.95


def train(name: str, periods: int) -> list[dict[str, Any]]:
    secret = secrets.token_hex()
    with Internet() as internet:
        command = [sys.executable, "-m", PEER, name, str(periods)]
        hosts = [internet.add_host(megabits=MEGABITS) for _ in range(PEERS)]
        peers, address = [host.start(command) for host in hosts], ""
        for host, peer in zip(hosts, peers, strict=True):
            peer.send(f"{host.ip} {secret} {address}")
            address = peer.expect("address")
        for peer in peers:
            peer.send("begin")
        seconds = periods * 4 * INNER_STEPS * BATCH_SECONDS
        return [peer.expect("outcome", seconds) for peer in peers]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS), metavar="NAME")
    parser.add_argument("--periods", type=int, default=6, help="times that each weight is averaged")
    options = parser.parse_args()
    isolate()

    print(
        f"{PEERS} peers at {MEGABITS} Mbit/s, {4 * MODEL_VALUES / 1e6:g} MB, "
        f"{INNER_STEPS} inner steps of {1000 * BATCH_SECONDS:g} ms\n"
    )
    print("| Run | Median round | Time spent computing, by the worst peer |\n|---|---|---|")
    targets = {}
    for name in options.runs:
        outcomes = train(name, options.periods)
        seconds = statistics.median(each for peer in outcomes for each in peer["round_seconds"])
        busy = min(peer["busy"] for peer in outcomes)
        print(f"| {name} | {seconds:.1f} s | {busy:.1%} |", flush=True)
        if RUNS[name].overlap:
            targets[f"{name}: at least {TARGET:.0%}"] = busy >= TARGET
        targets[f"{name}: all peers are in every round, and agree"] = (
            all(peer["was_whole"] for peer in outcomes)
            and len({peer["digest"] for peer in outcomes}) == 1
        )
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
