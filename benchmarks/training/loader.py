"""Compares a run's throughput with `SwarmDataLoader` and with a plain shuffling `DataLoader`.

Two peer processes train the demo's model under `Synchronous`, in runs that take turns.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterable

import torch
from torch.utils.data import DataLoader, Dataset

from peergrad.demo.model import CONTEXT, ByteTransformer
from peergrad.dht import DHT
from peergrad.optim import Optimizer, SwarmDataLoader, Synchronous
from tools.worker import Worker, say, wait_for_command

BATCH_SIZE, TARGET_BATCH_SIZE = 8, 64
WARM_UP_STEPS, TIMED_STEPS = 4, 30
MAX_COST = 0.03
# A plain loader shuffles a list of all the indices, so it could not take the swarm's billion.
LENGTHS = {"plain": 10**5, "swarm": 10**9}


class RandomRows(Dataset[torch.Tensor]):
    """A dataset of any length, whose samples cost next to nothing, so the loader's cost shows."""

    def __init__(self, length: int) -> None:
        self._length, self._rows = length, torch.randint(256, (4096, CONTEXT + 1))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._rows[index % len(self._rows)]


def samples_per_second(dht: DHT, run_id: str, kind: str) -> float:
    model, dataset = ByteTransformer(), RandomRows(LENGTHS[kind])
    with Optimizer(
        torch.optim.AdamW(model.parameters()),
        dht,
        run_id=run_id,
        strategy=Synchronous(target_batch_size=TARGET_BATCH_SIZE),
        batch_size=BATCH_SIZE,
        model=model,
        total_steps=WARM_UP_STEPS + TIMED_STEPS,
        min_peers=2,
    ) as optimizer:
        loader: Iterable[torch.Tensor] = DataLoader(dataset, BATCH_SIZE, shuffle=True)
        if kind == "swarm":
            loader = SwarmDataLoader(dataset, optimizer, batch_size=BATCH_SIZE)
        marks = {}
        for batch in loader:
            torch.autograd.backward(model.loss(batch))
            optimizer.step()
            optimizer.zero_grad()
            if (step := optimizer.global_step) not in marks:
                marks[step] = time.perf_counter(), optimizer.status().total_samples
            if optimizer.finished:
                break
    (began, before), (ended, after) = marks[WARM_UP_STEPS], marks[max(marks) - 1]
    return (after - before) / (ended - began)


def serve(address: str, turns: int) -> None:
    torch.set_num_threads(1)
    torch.seed()
    with DHT(address) as dht:
        for turn in range(turns):
            kinds = sorted(LENGTHS, reverse=turn % 2 == 1)
            say(rates={kind: samples_per_second(dht, f"{kind} {turn}", kind) for kind in kinds})
        wait_for_command()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=21)
    parser.add_argument("--seed-address", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.seed_address:
        serve(flags.seed_address, flags.turns)
        return 0
    command = [sys.executable, "-m", "benchmarks.training.loader", "--turns", str(flags.turns)]
    with DHT() as seed:
        command += ["--seed-address", str(seed.addresses[0])]
        with Worker(command) as timed, Worker(command):
            rates = [timed.expect("rates") for _ in range(flags.turns)]
    ratios = sorted(each["swarm"] / each["plain"] for each in rates)
    for kind in LENGTHS:
        print(f"{kind}: {statistics.median(each[kind] for each in rates):,.0f} samples/s")
    ratio = statistics.median(ratios)
    print(f"swarm / plain: {ratio:.3f} (from {ratios[0]:.3f} to {ratios[-1]:.3f})")
    print(f"target: at least {1 - MAX_COST}")
    return int(ratio < 1 - MAX_COST)


if __name__ == "__main__":
    sys.exit(main())
