"""Measures the share of the peers' time spent on batches that count, in peergrad and hivemind.

Each peer is a process on loopback, and a sleep stands in for its GPU. A batch counts if it has
moved the weights that win in the end. It needs Linux, since all peers run in a network namespace
with no way out.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness.results import report_targets
from benchmarks.harness.rivals import isolate, python_for
from benchmarks.training.utilisation.job import (
    BATCH_SECONDS,
    MODEL_VALUES,
    PEERS,
    SETTLING_SECONDS,
    STEP_SECONDS,
    Job,
    Log,
)
from benchmarks.training.utilisation.score import Life, Score, score
from tools.worker import Worker

PEER = "benchmarks.training.utilisation.peer"
LIBRARIES = {
    "peergrad": "peergrad",
    "peergrad-overlap": "peergrad",
    "hivemind": "hivemind",
    "hivemind-tuned": "hivemind",
}
TARGETS = {"steady": 0.90, "churn": 0.85}
KILL_PERIOD_SECONDS = 15
# Every replacement waits in memory from the start.
MAX_SECONDS = 600


class Peer:
    """Directs a process that does its imports at once, and then waits to be called."""

    def __init__(self, job: Job, stack: ExitStack) -> None:
        command = [python_for(LIBRARIES[job.system]), "-m", PEER, json.dumps(vars(job))]
        self.worker = stack.enter_context(Worker(command))
        self._log_path = Path(job.log_path)
        self._called_at: float | None = None
        self._killed_at: float | None = None

    def replace(self, victim: "Peer", address: str, ends_at: float) -> None:
        victim.worker.kill()
        victim._killed_at = self._called_at = time.monotonic()
        self.worker.send(address)
        self.worker.send(str(ends_at))

    def settle(self, give_up_at: float) -> bool:
        """Returns whether it took enough further steps for the last timed batches to count."""
        try:
            for name in ["settled"] if self._called_at is None else ["joined", "settled"]:
                self.worker.expect(name, max(give_up_at - time.monotonic(), 0))
        except (TimeoutError, RuntimeError):  # It hangs, or has crashed.
            return False
        return True

    def life(self, ends_at: float) -> Life:
        return Life(
            log=Log.read(self._log_path),
            called_at=self._called_at,
            until=ends_at if self._killed_at is None else self._killed_at,
            survived=self._killed_at is None,
        )


def run(system: str, scenario: str, seconds: int, folder: Path) -> tuple[Score, bool]:
    """Also returns whether all the survivors were still taking steps at the end."""
    kills = seconds // KILL_PERIOD_SECONDS if scenario == "churn" else 0
    library, processes = LIBRARIES[system], PEERS + kills
    with ExitStack() as stack:
        # It takes no part in the training and is never killed, so anybody can join through it.
        first_node = stack.enter_context(Worker([python_for(library), "-m", PEER, library]))
        peers = []
        for number in range(processes):
            path = str(folder / f"{number}.jsonl")
            job = Job(
                system=system, seconds=seconds, processes=processes, number=number, log_path=path
            )
            peers.append(Peer(job, stack))
        address = first_node.expect("address")
        for peer in peers:
            peer.worker.expect("ready")
        for peer in peers[:PEERS]:
            peer.worker.send(address)
            peer.worker.expect("joined")

        began_at = time.monotonic()
        ends_at = began_at + seconds
        for peer in peers[:PEERS]:
            peer.worker.send(str(ends_at))
        for index, spare in enumerate(peers[PEERS:]):
            # In the middle of each period, so that all that a kill costs is in the timed part.
            time.sleep(max(began_at + (index + 0.5) * KILL_PERIOD_SECONDS - time.monotonic(), 0))
            spare.replace(peers[index], address, ends_at)
        settled = [peer.settle(ends_at + SETTLING_SECONDS) for peer in peers[kills:]]
    return score([peer.life(ends_at) for peer in peers]), all(settled)


def format_row(system: str, scenario: str, result: Score, settled: bool) -> str:
    cells = [
        system,
        scenario,
        f"{result.utilisation:.1%}",
        f"{result.counted_batches:,} of {result.batches:,}",
        str(result.steps),
        f"{statistics.median(result.join_seconds):.1f} s" if result.join_seconds else "",
        "no" if settled else "yes",
    ]
    return f"| {' | '.join(cells)} |"


def check(name: str, target: float, result: Score, settled: bool) -> dict[str, bool]:
    return {
        f"{name}: at least {target:.0%}": result.utilisation >= target,
        f"{name}: the survivors hold equal weights": settled and result.weights_are_equal,
        f"{name}: the history's samples are those in the weights": result.samples_add_up,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--scenarios", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=int, default=120, help="the timed part of each run")
    options = parser.parse_args()
    if options.seconds not in range(KILL_PERIOD_SECONDS, MAX_SECONDS + 1, KILL_PERIOD_SECONDS):
        parser.error(f"--seconds must be a multiple of {KILL_PERIOD_SECONDS}, up to {MAX_SECONDS}")
    isolate([LIBRARIES[system] for system in options.systems])

    rows = []
    targets: dict[str, bool] = {}
    for system in options.systems:
        for scenario in options.scenarios:
            name = f"{system}, {scenario}"
            print(f"Running {name}", file=sys.stderr)
            with tempfile.TemporaryDirectory() as folder:
                result, settled = run(system, scenario, options.seconds, Path(folder))
            rows.append(format_row(system, scenario, result, settled))
            if LIBRARIES[system] == "peergrad":
                targets |= check(name, TARGETS[scenario], result, settled)

    # Only now, so that the peers' warnings do not break up the table.
    print(
        f"\n{PEERS} peers, {4 * MODEL_VALUES / 1e6:g} MB, {1000 * BATCH_SECONDS:g} ms a batch, "
        f"{STEP_SECONDS:g} s a step, {options.seconds} s a run, {os.cpu_count()} cores\n"
    )
    print("| System | Swarm | Utilisation | Batches that count | Steps | Median join | Stalled |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
