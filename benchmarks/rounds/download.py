"""Times the download of a state from one donor. Run as a program, it is one of the two peers."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch

from benchmarks.harness.hivemind_dht import address_of, start_hivemind_dht
from benchmarks.harness.rivals import python_for
from benchmarks.rounds.values import Values
from tools.worker import Worker, say, wait_for_command

SHAPES = [[1000, 1000]] * 100
DISCOVERY_SECONDS = 30

Download = Callable[[], Sequence[torch.Tensor]]


def time_downloads(system: str, count: int) -> tuple[float, int]:
    """Returns the median after a warm-up, and how many gave a wrong state."""
    command = [python_for(system), "-m", __name__, system]
    with Worker([*command, ""]) as donor, Worker([*command, donor.expect("address")]) as taker:
        donor.expect("is_ready")
        taker.expect("is_ready")
        results = []
        for _ in range(1 + count):
            taker.send("go")
            results.append(taker.expect("result"))
    seconds, are_right = zip(*results, strict=True)
    return statistics.median(seconds[1:]), are_right.count(False)


def start_peergrad(address: str, tensors: list[torch.Tensor]) -> Download:
    from peergrad.averaging import SharedState, StateTransfer
    from peergrad.dht import DHT

    dht = DHT(address)
    if not address:
        say(address=str(dht.addresses[0]))
    # A new offer each time, so that each download pays for the hashing.
    transfer = StateTransfer(dht, "benchmark", provide=lambda _: SharedState(state=tensors))
    return lambda: list(transfer.download(dht.node.peers).state)


def start_hivemind(address: str, tensors: list[torch.Tensor]) -> Download:
    import hivemind

    dht = start_hivemind_dht(address)
    if not address:
        say(address=address_of(dht))
    averager = hivemind.DecentralizedAverager(
        tensors, dht, prefix="benchmark", allow_state_sharing=not address, start=True
    )

    def download() -> Sequence[torch.Tensor]:
        give_up_at = time.monotonic() + DISCOVERY_SECONDS
        while (loaded := averager.load_state_from_peers()) is None:  # Only in the warm-up.
            if time.monotonic() > give_up_at:
                raise TimeoutError("hivemind found no donor")
            time.sleep(0.5)
        return list(loaded[1])

    return download


def main(system: str, address: str) -> None:
    expected = Values(SHAPES, rank=0, peers=1).tensors
    start = {"peergrad": start_peergrad, "hivemind": start_hivemind}[system]
    download = start(address, [torch.zeros(1)] if address else expected)
    say(is_ready=True)
    while wait_for_command():
        started_at = time.perf_counter()
        got = download()
        seconds = time.perf_counter() - started_at
        is_right = len(got) == len(expected) and all(map(torch.equal, got, expected))
        del got
        say(result=(seconds, is_right))


if __name__ == "__main__":
    main(*sys.argv[1:])
