"""Counts what a step costs each of many trainers, on the simulated network.

The model is tiny, so nearly all of the cost is that of control. The steps are measured as they are,
and then with a trainer killed in the middle of each round. The survivors must end with equal
states. It fails if 32 trainers pass the target for bytes.
"""

import argparse
import asyncio
import gc
import logging
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass

import torch

from benchmarks.harness.results import report_targets
from peergrad.dht import AsyncDHT
from peergrad.optim import Synchronous
from peergrad.optim.testing import SimulatedPeer
from peergrad.p2p.testing import Host, Simulation, StreamWrite

BATCH_SIZE, BATCHES_PER_STEP, BATCH_SECONDS = 8, 8, 0.25
WARM_UP_STEPS = 1
TARGET_TRAINERS, TARGET_BYTES = 32, 60_000


@dataclass(frozen=True)
class Costs:
    """Holds what one step costs one trainer, on average."""

    bytes_sent: float
    most_bytes_sent: float
    """This is the busiest trainer's."""
    messages: float
    processor_seconds: float
    batch: float
    """It is the last step's samples, as a part of the target."""


@dataclass(eq=False)
class Trainer:
    """Holds a peer with its host and its model."""

    host: Host
    peer: SimulatedPeer
    model: torch.nn.Module


class Swarm:
    """Trains a model of 16 tensors and 513 parameters, over links of 100 Mbit/s."""

    def __init__(self, simulation: Simulation, size: int) -> None:
        self._simulation, self._size = simulation, size
        self._target = size * BATCH_SIZE * BATCHES_PER_STEP
        self._trainers: list[Trainer] = []
        self._messages: Counter[Host] = Counter()
        self._victims: dict[int, Trainer] = {}

    async def measure(self, steps: int) -> tuple[Costs, Costs]:
        """Returns the costs of undisturbed steps, and of steps with a kill."""
        gc.disable()
        seed = await AsyncDHT(node=await self._simulation.add_host().start_node()).start()
        # The DHT forms first, since it is slow to simulate with records that move at each join.
        first, *others = await asyncio.gather(*(self._connect(seed) for _ in range(self._size)))
        self._trainers.append(await self._join(*first))
        self._trainers += await asyncio.gather(*(self._join(*each) for each in others))
        await self._train(WARM_UP_STEPS)
        gc.freeze()  # Or each peer would pay for collections that go over all the others.
        gc.enable()
        self._simulation.watch_writes(before=self._note_write)
        calm = await self._train(steps)
        step = self._trainers[0].peer.global_step
        victims = self._simulation.random.sample(self._trainers, steps)
        self._victims = dict(enumerate(victims, step))
        with_kills = await self._train(steps)
        self._simulation.watch_writes()
        if len({each.peer.shared_digest() for each in self._trainers}) != 1:
            raise AssertionError("the trainers hold different states")
        return calm, with_kills

    async def _connect(self, seed: AsyncDHT) -> tuple[Host, AsyncDHT]:
        random = self._simulation.random
        host = self._simulation.add_host(delay=random.uniform(0.005, 0.025), bandwidth=12.5e6)
        await asyncio.sleep(random.uniform(0, self._size / 32))
        return host, await AsyncDHT(node=await host.start_node(seed.addresses)).start()

    async def _join(self, host: Host, dht: AsyncDHT) -> Trainer:
        layers = [torch.nn.Linear(8, 8) for _ in range(7)]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(8, 1))
        peer = SimulatedPeer(
            torch.optim.SGD(model.parameters(), lr=0.01),
            dht,
            host=host,
            run_id="benchmark",
            strategy=Synchronous(target_batch_size=self._target),
        )
        return Trainer(host, await host.spawn(peer.start()), model)

    async def _train(self, steps: int) -> Costs:
        victims, until = self._victims.values(), self._trainers[0].peer.global_step + steps
        survivors = [each for each in self._trainers if each not in victims]
        sent = [each.host.bytes_sent for each in survivors]
        self._messages.clear()
        processor = time.process_time()
        tasks = {each: each.host.spawn(self._take_batches(each, until)) for each in self._trainers}
        await asyncio.gather(*(tasks[each] for each in survivors))
        processor = time.process_time() - processor
        for victim in victims:
            tasks[victim].cancel()
        if not all(each.host.frozen for each in victims):
            raise AssertionError("a trainer was not killed")
        self._trainers = survivors
        sent = [each.host.bytes_sent - before for each, before in zip(survivors, sent, strict=True)]
        last_round = survivors[0].peer.last_round
        assert last_round is not None
        return Costs(
            statistics.fmean(sent) / steps,
            max(sent) / steps,
            statistics.fmean(self._messages[each.host] for each in survivors) / steps,
            processor / len(survivors) / steps,
            sum(last_round.weights.values()) / self._target,
        )

    async def _take_batches(self, trainer: Trainer, until: int) -> None:
        while trainer.peer.global_step < until:
            await asyncio.sleep(BATCH_SECONDS * self._simulation.random.uniform(0.9, 1.1))
            for weight in trainer.model.parameters():
                weight.grad = torch.randn_like(weight)
            await trainer.peer.step(batch_size=BATCH_SIZE)

    def _note_write(self, write: StreamWrite) -> None:
        self._messages[write.sender] += 1
        for step, victim in self._victims.items():
            peer = victim.peer
            if write.sender is victim.host and peer.in_round and peer.global_step >= step:
                victim.host.crash()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", type=int, nargs="+", default=[32, 128, 256])
    parser.add_argument("--steps", type=int, help="of each kind; by default, fewer for more peers")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)

    print("| Trainers | Sent | By the busiest | Messages | Processor | Batch |")
    print("|---|---|---|---|---|---|")
    targets = {}
    for size in options.trainers:
        simulation, steps = Simulation(seed=size), options.steps or min(max(128 // size, 1), 4)
        calm, with_kills = simulation.run(Swarm(simulation, size).measure(steps))
        gc.unfreeze()
        for name, costs in {f"{size}": calm, f"{size}, with a kill": with_kills}.items():
            print(
                f"| {name} | {costs.bytes_sent / 1e3:,.0f} kB | {costs.most_bytes_sent / 1e3:,.0f} "
                f"kB | {costs.messages:,.0f} | {costs.processor_seconds * 1e3:,.0f} ms "
                f"| {costs.batch:.2f} |",
                flush=True,
            )
        if size == TARGET_TRAINERS:
            targets[f"at most {TARGET_BYTES:,} bytes a peer"] = calm.bytes_sent <= TARGET_BYTES
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
