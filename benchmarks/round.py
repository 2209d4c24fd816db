"""Times one averaging round of peergrad, hivemind and gloo: one process a peer, on loopback.

A round's time is its slowest peer's. Every peer checks every value of every round. It needs Linux,
since all peers run in a network namespace with no way out.
"""

import argparse
import json
import os
import secrets
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from hosts import Host
from rivals import python_for, restart_isolated
from worker_process import Worker

HERE = Path(__file__).resolve().parent
SYSTEMS = ("peergrad", "hivemind", "gloo")
TARGET_SPEED_UP = 3.0


def time_rounds(
    system: str, hosts: Sequence[Host | None], values: int, rounds: int
) -> tuple[list[float], int]:
    """Runs a peer on each host, or on loopback for None.

    Returns the rounds' times, and how many rounds left some peer without the mean.
    """
    with ExitStack() as stack:
        workers: list[Worker] = []
        address, secret = "", secrets.token_hex()
        for rank, host in enumerate(hosts):
            job = {"rank": rank, "peers": len(hosts), "values": values, "address": address}
            if host:
                job |= {"ip": host.ip, "interface": "eth0", "secret": secret}
            command = [python_for(system), str(HERE / "round_peer.py"), system, json.dumps(job)]
            workers.append(stack.enter_context(host.start(command) if host else Worker(command)))
            address = address or workers[0].expect("address")
        times, wrong = [], 0
        for worker in workers:
            worker.expect("correct")
        for _ in range(rounds):
            for worker in workers:
                worker.send("go")
            times.append(max(worker.expect("seconds") for worker in workers))
            for worker in workers:  # Only now, so that checking does not slow a peer's round.
                worker.send("check")
            wrong += False in [worker.expect("correct") for worker in workers]
    return times, wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=4)
    parser.add_argument("--values", type=int, default=25_000_000, help="fp32 values a peer")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated:
        restart_isolated(options.systems)

    print(f"{options.peers} peers, {options.values:,} fp32 values, {os.cpu_count()} cores\n")
    print("| System | Median round | Range | Wrong results |\n|---|---|---|---|")
    medians = {}
    for system in options.systems:
        on_loopback = [None] * options.peers
        times, wrong = time_rounds(system, on_loopback, options.values, 1 + options.rounds)
        del times[0]  # A warm-up.
        medians[system] = statistics.median(times)
        row = f"| {system} | {medians[system]:.3f} s | {min(times):.3f} to {max(times):.3f} s |"
        print(f"{row} {wrong} of {options.rounds + 1} |", flush=True)
        if wrong and system == "peergrad":
            return 1
    if {"peergrad", "gloo"} <= medians.keys():
        print(f"\npeergrad takes {medians['peergrad'] / medians['gloo']:.2f}x the time of gloo.")
    if not {"peergrad", "hivemind"} <= medians.keys():
        return 0
    speed_up = medians["hivemind"] / medians["peergrad"]
    print(f"peergrad is {speed_up:.2f}x as fast as hivemind; the target is {TARGET_SPEED_UP:g}x.")
    return int(speed_up < TARGET_SPEED_UP)


if __name__ == "__main__":
    sys.exit(main())
