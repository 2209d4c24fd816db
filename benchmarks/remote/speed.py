"""Times calls of four feed-forward experts on one server, beside hivemind and the local modules.

The server and the callers are two processes on loopback, each with one thread for torch. The
servers train with Adam. Last, one of two servers is killed while a caller keeps calling.
"""

import argparse
import json
import statistics
import sys
import time
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.harness.results import report_targets
from benchmarks.harness.rivals import isolate, python_for
from tools.worker import Worker

SYSTEMS = "peergrad", "hivemind", "local"
REPEATS = 3
MIN_GAIN, MIN_SHARE_OF_LOCAL, MAX_LATENCY_RATIO, MAX_FAILOVER_SECONDS = 2, 0.9, 1 / 3, 1


class Work(NamedTuple):
    """Says how many threads keep calling, and with what."""

    callers: int
    rows: int
    has_backward: bool


THROUGHPUT = [Work(8, rows, backward) for rows in (8, 2048) for backward in (False, True)]
# No other caller then changes an expert between two passes, so no forward pass is repeated.
ONE_CALLER_EACH = Work(4, 2048, True)
LATENCY = Work(1, 1, False)


def start(stack: ExitStack, system: str, role: str, width: int, address: str = "") -> Worker:
    python = python_for("peergrad" if system == "local" else system)
    command = [python, "-m", "benchmarks.remote.peer", system, role, str(width), address]
    return stack.enter_context(Worker(command))


def ask(caller: Worker, work: Work, seconds: float) -> None:
    caller.send(json.dumps([*work, seconds]))


def measure(callers: dict[str, Worker], work: Work, seconds: float, field: int) -> list[float]:
    """The systems take turns, and the first turn of each is a warm-up."""
    results: dict[str, list[float]] = {system: [] for system in callers}
    for turn in range(REPEATS + 1):
        for system, caller in callers.items():
            own = work._replace(callers=1) if system == "local" else work
            ask(caller, own, seconds if turn else seconds / 4)
            results[system].append(caller.expect("result")[field])
    return [statistics.median(each[1:]) for each in results.values()]


def measure_failover(width: int) -> float:
    """Returns the longest pair of passes, of callers that are spread over both servers."""
    with ExitStack() as stack:
        first = start(stack, "peergrad", "server", width)
        address = start(stack, "peergrad", "server", width, first.expect("address")).expect(
            "address"
        )
        caller = start(stack, "peergrad", "caller", width, address)
        ask(caller, work := Work(8, 8, True), 1)
        caller.expect("result")
        ask(caller, work, 3)
        time.sleep(1)
        first.kill()
        return float(caller.expect("result")[2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256, help="hivemind's own benchmark has 1024")
    parser.add_argument("--seconds", type=float, default=3, help="the time of each turn")
    options = parser.parse_args()
    isolate(["hivemind"])
    targets, callers = {}, {}
    with ExitStack() as stack:
        for system in SYSTEMS:
            server = None if system == "local" else start(stack, system, "server", options.width)
            address = server.expect("address") if server else ""
            callers[system] = start(stack, system, "caller", options.width, address)
        print("| Samples a second | peergrad | hivemind | Local | Against hivemind | Of local |")
        print("|---|---|---|---|---|---|")
        for work in *THROUGHPUT, ONE_CALLER_EACH:
            ours, theirs, local = measure(callers, work, options.seconds, field=0)
            passes = "both passes" if work.has_backward else "forward"
            name = f"{work.callers} callers, {work.rows:,} rows, {passes}"
            rates = f"{ours:,.0f} | {theirs:,.0f} | {local:,.0f}"
            print(f"| {name} | {rates} | {ours / theirs:.2f} | {ours / local:.0%} |", flush=True)
            targets[name] = ours >= min(MIN_GAIN * theirs, MIN_SHARE_OF_LOCAL * local)
        ours, theirs, local = measure(callers, LATENCY, options.seconds / 2, field=1)
    print(
        f"\nOne row takes {1e3 * ours:.2f} ms, with hivemind {1e3 * theirs:.2f} ms, and locally "
        f"{1e3 * local:.2f} ms: {ours / theirs:.2f} of hivemind's."
    )
    targets["a third of hivemind's latency"] = ours <= MAX_LATENCY_RATIO * theirs
    seconds = measure_failover(options.width)
    print(f"Around a kill, the longest call took {seconds:.2f} s.")
    return report_targets(targets | {"failover within a second": seconds <= MAX_FAILOVER_SECONDS})


if __name__ == "__main__":
    sys.exit(main())
