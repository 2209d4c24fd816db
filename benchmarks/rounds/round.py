"""Times one kind of averaging round, with one process a peer on loopback.

A round's time is its slowest peer's. Every peer checks every value of every round. It needs Linux,
since all peers run in a network namespace with no way out.
"""

import argparse
import json
import math
import secrets
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field

from benchmarks.harness.rivals import isolate, python_for
from tools.netns.hosts import Host
from tools.worker import Worker

PEER = "benchmarks.rounds.peer"
SYSTEMS = ("peergrad", "hivemind", "gloo")
# It is no system, but only seals and opens the bytes that a round would.
CIPHER = "cipher"
CODECS = ("none", "fp16", "int8", "int4")
# hivemind's processes go on working after a round has returned, which would slow the next in turn.
SECONDS_BETWEEN_TURNS = 0.25


class WrongResultError(Exception):
    """A round or a download gave a wrong result, so its time means nothing."""


@dataclass(frozen=True, kw_only=True)
class Work:
    """Says what the peers average in each round, and what else they do."""

    peers: int = 4
    shapes: tuple[tuple[int, ...], ...]
    """Of each peer's fp32 tensors."""
    codec: str = "none"
    chunk_bytes: int | None = None
    is_training: bool = False
    """Whether each peer trains a small transformer on another thread, without a pause."""
    watches_loop: bool = False
    on_device: bool = False
    repeats: int = 1
    """So many rounds follow each other with no pause, and count as one of their mean time."""

    @property
    def nbytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))


@dataclass
class Rounds:
    """Collects what the rounds of one kind cost, and how many were wrong."""

    seconds: list[float] = field(default_factory=list)
    """The first is a warm-up."""
    stalls: list[float] = field(default_factory=list)
    """For each round, the longest that any peer's event loop was held up."""
    memory: int = 0
    """The most by which any peer's own process grew, in bytes."""
    wrong: int = 0
    """Rounds that left a peer without the mean or, in peergrad, with other bits than the rest."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds[1:])


def equal_shapes(values: int, tensors: int = 1) -> tuple[tuple[int, ...], ...]:
    return ((values // tensors,),) * tensors


def transformer_layer(hidden: int) -> tuple[tuple[int, ...], ...]:
    """Attention and a feed-forward block with their biases, two layer norms and an output scale."""
    matrices = (3 * hidden, hidden), (hidden, hidden), (4 * hidden, hidden), (hidden, 4 * hidden)
    return (*matrices, *((rows,) for rows, _ in matrices), *[(hidden,)] * 5)


def time_rounds(system: str, work: Work, count: int, hosts: Sequence[Host] = ()) -> Rounds:
    """Runs a warm-up and `count` more, with a peer on each of the hosts or else on loopback."""
    return time_in_turns([(system, work)], count, hosts)[0]


def time_in_turns(
    entries: Sequence[tuple[str, Work]], count: int, hosts: Sequence[Host] = ()
) -> list[Rounds]:
    """All are up at once and take turns, so that the machine's changing speed hits all alike."""
    with ExitStack() as stack:
        runs = [(system, _start(stack, system, work, hosts), Rounds()) for system, work in entries]
        for _ in range(1 + count):
            for run in runs:
                _run_round(*run)
                if len(runs) > 1:
                    time.sleep(SECONDS_BETWEEN_TURNS)
    return [rounds for _, _, rounds in runs]


def _start(stack: ExitStack, system: str, work: Work, hosts: Sequence[Host]) -> list[Worker]:
    workers: list[Worker] = []
    address, secret = "", secrets.token_hex()
    for rank in range(work.peers):
        job = asdict(work) | {"rank": rank, "address": address}
        if hosts:
            job |= {"ip": hosts[rank].ip, "interface": "eth0", "secret": secret}
        argv = [python_for(system), "-m", PEER, system, json.dumps(job)]
        workers.append(stack.enter_context(hosts[rank].start(argv) if hosts else Worker(argv)))
        address = address or workers[0].expect("address")
    for worker in workers:
        worker.expect("is_ready")
    return workers


def _run_round(system: str, workers: Sequence[Worker], rounds: Rounds) -> None:
    for worker in workers:
        worker.send("go")
    rounds.seconds.append(max(worker.expect("seconds") for worker in workers))
    for worker in workers:  # Only now, so that checking does not slow a peer's round.
        worker.send("check")
    findings = [worker.expect("findings") for worker in workers]
    rounds.stalls.append(max(each["stall"] for each in findings))
    rounds.memory = max(each["memory"] for each in findings)
    differ = system == "peergrad" and len({each["digest"] for each in findings}) > 1
    rounds.wrong += system != CIPHER and (differ or not all(each["is_right"] for each in findings))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=4)
    parser.add_argument("--values", type=int, default=25_000_000, help="fp32 values a peer")
    parser.add_argument("--tensors", type=int, default=1, help="how many they are split into")
    parser.add_argument("--layer", type=int, help="takes a transformer layer of this width instead")
    parser.add_argument("--device", action="store_true", help="keeps them on the accelerator")
    parser.add_argument("--codec", choices=CODECS, default="none", help="hivemind has fp16 only")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=["peergrad"])
    options = parser.parse_args()
    isolate(options.systems)

    shapes = equal_shapes(options.values, options.tensors)
    shapes = transformer_layer(options.layer) if options.layer else shapes
    work = Work(peers=options.peers, shapes=shapes, codec=options.codec, on_device=options.device)
    wrong = 0
    for system in options.systems:
        rounds = time_rounds(system, work, options.rounds)
        wrong += rounds.wrong
        print(
            f"{system}: {rounds.median:.4f} s, from {min(rounds.seconds[1:]):.4f} to "
            f"{max(rounds.seconds[1:]):.4f}; grew by {rounds.memory / work.nbytes:.2f} times the "
            f"tensors; {rounds.wrong} of {len(rounds.seconds)} wrong",
            flush=True,
        )
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
