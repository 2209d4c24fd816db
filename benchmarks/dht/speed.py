"""Times the DHTs of peergrad and hivemind: one process a node, on loopback, with default settings.

Both swarms are up at once and take turns, so that the machine's changing speed falls on both. Every
result is checked. It needs Linux, since all nodes run in a network namespace with no way out.
"""

import argparse
import compileall
import json
import os
import statistics
import sys
import time
from contextlib import ExitStack

import psutil

from benchmarks.harness.results import report_targets
from benchmarks.harness.rivals import isolate, python_for
from tools.worker import ROOT, Worker

SYSTEMS = ("peergrad", "hivemind")
WORKS = {
    "store": "Store",
    "get": "Complete get",
    "concurrent": "Complete gets, 32 in flight, each",
    "first": "First-answer get",
}
TARGET_SPEED_UPS = {"store": 3.0, "get": 3.0, "concurrent": 3.0}
PEER = "benchmarks.dht.peer"
MAX_START_SECONDS = 0.5
MAX_MEMORY_BYTES = 60e6


class Swarm:
    """Starts one system's nodes, and collects the times of their turns."""

    def __init__(self, system: str, nodes: int, stack: ExitStack) -> None:
        self._workers: list[Worker] = []
        self.start_times: list[float] = []
        self.times: dict[str, list[float]] = {work: [] for work in WORKS}
        self.wrong = 0
        seed = ""
        for _ in range(nodes):
            started_at = time.perf_counter()
            self._workers.append(
                stack.enter_context(Worker([python_for(system), "-m", PEER, system, seed]))
            )
            address = self._workers[-1].expect("address")
            self.start_times.append(time.perf_counter() - started_at)
            seed = seed or address

    def take_turn(self, turn: int, key_count: int) -> None:
        """Each work falls to another node, so that no reader has seen the keys before."""
        keys = [f"{turn}/{index}" for index in range(key_count)]
        for index, work in enumerate(WORKS):
            worker = self._workers[(turn + index) % len(self._workers)]
            worker.send(json.dumps([work, keys]))
            seconds, wrong = worker.expect("result")
            self.times[work].append(seconds)
            self.wrong += wrong

    def median(self, work: str) -> float:
        return statistics.median(self.times[work][1:])  # The first turn is a warm-up.

    def largest_process(self) -> int:
        """The largest resident size of a node's own process, without those that it started."""
        return max(psutil.Process(each.process.pid).memory_info().rss for each in self._workers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=16)
    parser.add_argument("--keys", type=int, default=128, help="keys a turn")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    options = parser.parse_args()
    isolate(options.systems)

    # pip does this when it installs, but not for an editable checkout.
    for package in "utils", "p2p", "dht":
        compileall.compile_dir(ROOT / "packages" / package / "src", quiet=1)
    with ExitStack() as stack:
        swarms = {system: Swarm(system, options.nodes, stack) for system in options.systems}
        for turn in range(1 + options.turns):
            for swarm in swarms.values():
                swarm.take_turn(turn, options.keys)
        memory = {system: swarm.largest_process() for system, swarm in swarms.items()}

    starts = {system: statistics.median(swarm.start_times) for system, swarm in swarms.items()}
    rows = {
        name: [f"{1000 * each.median(work):.2f} ms" for each in swarms.values()]
        for work, name in WORKS.items()
    }
    rows["Start and join"] = [f"{seconds:.2f} s" for seconds in starts.values()]
    rows["Memory"] = [f"{size / 1e6:.0f} MB" for size in memory.values()]
    rows["Wrong results"] = [str(swarm.wrong) for swarm in swarms.values()]
    print(f"{options.nodes} nodes, 64-byte values, {os.cpu_count()} cores\n")
    print(f"| Median | {' | '.join(swarms)} |\n|---|{'---|' * len(swarms)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")

    if (ours := swarms.get("peergrad")) is None:
        return 0
    targets = {
        "no wrong result": not ours.wrong,
        f"a start in under {MAX_START_SECONDS} s": starts["peergrad"] < MAX_START_SECONDS,
        f"under {MAX_MEMORY_BYTES / 1e6:.0f} MB": memory["peergrad"] < MAX_MEMORY_BYTES,
    }
    if rival := swarms.get("hivemind"):
        for work, target in TARGET_SPEED_UPS.items():
            speed_up = rival.median(work) / ours.median(work)
            targets[f"{work} {target:g}x as fast ({speed_up:.2f}x)"] = speed_up >= target
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
