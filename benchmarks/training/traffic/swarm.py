"""Makes one run, with a process for each peer."""

import signal
import sys
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.training.traffic.peer import bytes_on_loopback
from benchmarks.training.traffic.runs import RUNS
from peergrad.dht import DHT
from tools.worker import Worker

PEER = "benchmarks.training.traffic.peer"
RUN_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class Result:
    """Holds one run's loss against its traffic, and whether its peers agreed."""

    curve: list[tuple[float, float]]
    """The mean bytes that a peer has sent, and the held-out loss by then."""
    samples: int
    peers_agree: bool


def train(name: str, seed: int) -> Result:
    run = RUNS[name]
    with ExitStack() as stack:
        address = str(stack.enter_context(DHT()).addresses[0])
        workers = [
            stack.enter_context(Worker([sys.executable, "-m", PEER, name, str(seed), str(number)]))
            for number in range(run.peers * (1 + run.has_churn))
        ]
        for worker in workers:
            worker.expect("ready")
        peers, newcomers = workers[: run.peers], workers[run.peers :]
        before = bytes_on_loopback()
        _join(peers, address)
        for place, newcomer in enumerate(newcomers):
            if (status := peers[place].process.wait(RUN_SECONDS)) != -signal.SIGKILL:
                raise RuntimeError(f"a peer ended with status {status} before it was killed")
            peers[place] = newcomer
            _join([newcomer], address)
        first, *others = [peer.expect("end", RUN_SECONDS) for peer in peers]
        peers[0].send("evaluate")
        curve = peers[0].expect("curve", RUN_SECONDS)
    return Result(
        curve=[((count - before) / run.peers, loss) for count, loss in curve],
        samples=first[0],
        peers_agree=all(each == first for each in others),
    )


def _join(peers: list[Worker], address: str) -> None:
    for peer in peers:
        peer.send(address)
        peer.expect("joined")
    for peer in peers:
        peer.send("begin")
