"""Measures what faults cost real processes, and that load and abandoned rounds leave nothing."""

import argparse
import json
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from benchmarks.harness.results import report_targets
from benchmarks.harness.rivals import isolate
from tools.worker import Worker

PEER = "benchmarks.faults.peer"
ALLOWED_LOSS_SECONDS = {signal.SIGKILL: 1.0, signal.SIGSTOP: 6.0}
SOAK_ROUNDS = 200
# The allocator keeps some of what it has freed.
ALLOWED_GROWTH = 1.1


@contextmanager
def swarm(peers: int, values: int) -> Iterator[list[Worker]]:
    """Yields the peers in the order in which they lead."""
    with ExitStack() as stack:

        def start(address: str) -> Worker:
            return stack.enter_context(Worker([sys.executable, "-m", PEER, address, str(values)]))

        first = start("")
        address = first.expect("address")
        workers = [first, *(start(address) for _ in range(peers - 1))]
        ids = {worker: worker.expect("id") for worker in workers}
        yield sorted(workers, key=ids.__getitem__)


def order(workers: list[Worker], command: str, **arguments: Any) -> None:
    for worker in workers:
        worker.send(json.dumps([command, arguments]))


def run_round(workers: list[Worker]) -> float:
    started_at = time.perf_counter()
    order(workers, "average")
    collect(workers)
    return time.perf_counter() - started_at


def collect(workers: list[Worker]) -> dict[str, Any]:
    rounds: list[dict[str, Any]] = [worker.expect("round") for worker in workers]
    if len({(each["id"], each["digest"]) for each in rounds}) > 1:
        sys.exit("the peers disagree")
    return rounds[0]


def time_lost(fault: signal.Signals, victim_rank: int) -> float:
    """From the fault until the survivors return, less the time of one round of theirs."""
    with swarm(4, 10_000_000) as workers:
        usual = min(run_round(workers) for _ in range(3))
        order(workers, "average")
        time.sleep(usual / 2)
        workers.pop(victim_rank).process.send_signal(fault)
        struck_at = time.perf_counter()
        if collect(workers)["members"] != 3:
            sys.exit("the fault missed the round")
        elapsed = time.perf_counter() - struck_at
        return elapsed - statistics.median(run_round(workers) for _ in range(3))


def count_full_rounds_under_load() -> int:
    with swarm(8, 100_000) as workers:
        order(workers, "average", rounds=SOAK_ROUNDS, busy_seconds=0.02)
        return sum(collect(workers)["members"] == 8 for _ in range(SOAK_ROUNDS))


def usage_around_abandoned_rounds() -> list[dict[str, int]]:
    with swarm(3, 5_000_000) as workers:
        usages = []
        for rounds in (20, SOAK_ROUNDS):
            for _ in range(rounds):
                order(workers, "abandon")
                if False in [worker.expect("abandoned") for worker in workers]:
                    sys.exit("a round finished before it could be abandoned")
            run_round(workers)
            order(workers[:1], "measure")
            usages.append(workers[0].expect("usage"))
        return usages


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    isolate()

    targets = {}
    for fault, allowed in ALLOWED_LOSS_SECONDS.items():
        losses = [time_lost(fault, rank) for rank in (0, 1, 3)]
        shown = ", ".join(f"{loss:.2f} s" for loss in losses)
        print(f"{fault.name} of the leader, its successor, another: {shown} lost", flush=True)
        targets[f"{fault.name} loses at most {allowed:g} s"] = max(losses) <= allowed
    full = count_full_rounds_under_load()
    print(f"8 busy peers: {full} of {SOAK_ROUNDS} rounds had all 8", flush=True)
    targets["no busy peer is left out"] = full == SOAK_ROUNDS
    before, after = usage_around_abandoned_rounds()
    for name in before:
        print(f"{name} around {SOAK_ROUNDS} abandoned rounds: {before[name]}, {after[name]}")
        targets[f"no growth in {name}"] = after[name] <= ALLOWED_GROWTH * before[name]
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
