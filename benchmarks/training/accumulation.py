"""Times batches between rounds, with `Optimizer.step()` and with bare gradient accumulation.

Run as a program, it is one of the run's two peers. The other is frozen for each timed turn, so a
`step()` that waited for the network would show.
"""

import signal
import statistics
import sys
import time
from collections.abc import Callable

import torch

from peergrad.demo.model import ByteTransformer
from peergrad.dht import DHT
from peergrad.optim import Optimizer, Synchronous
from tools.worker import Worker, say, wait_for_command

BATCH_SIZE = 16
BATCHES_PER_TURN = 20


def time_batches(turns: int) -> tuple[float, float]:
    """Returns the median seconds of a batch: with the optimizer, and bare."""
    command = [sys.executable, "-m", __name__]
    with Worker([*command, ""]) as other, Worker([*command, other.expect("address")]) as timed:
        other.expect("is_ready")
        timed.expect("is_ready")
        results = []
        for _ in range(1 + turns):
            other.process.send_signal(signal.SIGSTOP)
            timed.send("go")
            results.append(timed.expect("seconds"))
            other.process.send_signal(signal.SIGCONT)
            timed.send("ping")
            timed.expect("peers")
    wrapped, bare = map(statistics.median, zip(*results[1:], strict=True))
    return wrapped, bare


def seconds_per_batch(model: torch.nn.Module, after_backward: Callable[[], None]) -> float:
    rows = torch.randint(256, (BATCH_SIZE, 64))
    started_at = time.perf_counter()
    for _ in range(BATCHES_PER_TURN):
        model(rows).square().mean().backward()
        after_backward()
    return (time.perf_counter() - started_at) / BATCHES_PER_TURN


def main(address: str) -> None:
    dht, model, bare = DHT(address), ByteTransformer(), ByteTransformer()
    inner, never = torch.optim.AdamW(model.parameters()), Synchronous(target_batch_size=10**9)
    optimizer = Optimizer(
        inner, dht, run_id="benchmark", strategy=never, batch_size=BATCH_SIZE, model=model
    )
    if not address:
        say(address=str(dht.addresses[0]))

    def step() -> None:
        optimizer.step()
        optimizer.zero_grad()

    say(is_ready=True)
    while wait_for_command():
        say(seconds=(seconds_per_batch(model, step), seconds_per_batch(bare, lambda: None)))
        wait_for_command()
        (peer,) = dht.node.peers
        say(peers=dht.node.ping(peer))


if __name__ == "__main__":
    main(sys.argv[1])
