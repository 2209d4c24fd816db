"""In one run, peers train the demo's model on the simulated network and clock."""

import asyncio
import itertools
import math
from dataclasses import dataclass, field

import torch

from peergrad.demo.model import ByteTransformer, split_into_rows
from peergrad.demo.text import read_text
from peergrad.dht import AsyncDHT
from peergrad.optim import Adaptive, Synchronous
from peergrad.optim.testing import SimulatedPeer
from peergrad.p2p.testing import Host, Simulation

PEERS = 2
MICRO_BATCH_SIZE = 8
SECONDS_PER_SAMPLE = 0.001
REFERENCE, LARGEST = 32, 4096
LEARNING_RATE = 3e-3
WARM_UP_STEPS = 20
TARGET_LOSS = 1.9
HELD_OUT_ROWS = 256
MAX_STEPS = 2000
# Evaluating is costly, so it begins when the batches' loss is near, and comes every few percent.
NEAR_LOSS, STEPS_RATIO = 2.2, 1.04


@dataclass(frozen=True, kw_only=True)
class Job:
    """Holds the settings of one run."""

    batch_size: int | None
    """None is adaptive."""
    megabits: float
    seed: int


@dataclass
class Trace:
    """Holds a run's figures for each step, from step 0."""

    seconds: list[float] = field(default_factory=lambda: [0.0])
    samples: list[int] = field(default_factory=lambda: [0])
    losses: list[tuple[int, float]] = field(default_factory=list)
    """Held out, and only at some steps."""

    @property
    def seconds_to_target(self) -> float:
        """Between the last two evaluations, the loss is taken to fall evenly."""
        (earlier, above), (later, below) = self.losses[-2:]
        if below > TARGET_LOSS:
            return math.inf
        part = (above - TARGET_LOSS) / (above - below)
        return self.seconds[earlier] + part * (self.seconds[later] - self.seconds[earlier])


class Peer:
    """Trains one simulated peer's model, a batch at a time."""

    def __init__(self, job: Job, host: Host, dht: AsyncDHT) -> None:
        torch.manual_seed(job.seed)
        self.model = ByteTransformer()
        target = job.batch_size or Adaptive(reference=REFERENCE, largest=LARGEST)
        lr = LEARNING_RATE * math.sqrt((job.batch_size or REFERENCE) / REFERENCE)
        inner = torch.optim.AdamW(self.model.parameters(), lr=lr)
        warm_up = torch.optim.lr_scheduler.LambdaLR(
            inner, lambda i: min((i + 1) / WARM_UP_STEPS, 1)
        )
        self.optimizer = SimulatedPeer(
            inner,
            dht,
            host=host,
            run_id="run",
            strategy=Synchronous(target_batch_size=target),
            model=self.model,
            scheduler=warm_up,
            max_grad_norm=1.0,
        )

    async def take_batch(self, rows: torch.Tensor) -> float:
        await asyncio.sleep(MICRO_BATCH_SIZE * SECONDS_PER_SAMPLE)
        self.model.zero_grad()
        loss = self.model.loss(rows[torch.randint(len(rows), (MICRO_BATCH_SIZE,))].long())
        torch.autograd.backward(loss)
        await self.optimizer.step(batch_size=MICRO_BATCH_SIZE)
        return loss.item()


def train(job: Job) -> Trace:
    torch.set_num_threads(1)
    simulation = Simulation(seed=job.seed)
    return simulation.run(_train(job, simulation))


async def _train(job: Job, simulation: Simulation) -> Trace:
    rows, held_out = split_into_rows(bytearray(read_text([])), HELD_OUT_ROWS)
    first_node = await AsyncDHT(node=await simulation.add_host().start_node()).start()
    peers = []
    for _ in range(PEERS):
        host = simulation.add_host(delay=0.001, bandwidth=job.megabits * 1e6 / 8)
        dht = await AsyncDHT(node=await host.start_node(first_node.addresses)).start()
        peers.append(peer := Peer(job, host, dht))
        await peer.optimizer.start()

    async def follow(peer: Peer) -> None:
        while True:
            await peer.take_batch(rows)

    leader, others = peers[0], [asyncio.create_task(follow(peer)) for peer in peers[1:]]
    trace, began_at, evaluate_at = Trace(), simulation.now, math.inf
    for step in itertools.count(1):
        while leader.optimizer.global_step < step:
            if await leader.take_batch(rows) < NEAR_LOSS and not trace.losses:
                evaluate_at = step
        trace.seconds.append(simulation.now - began_at)
        trace.samples.append(leader.optimizer.status().total_samples)
        if step >= evaluate_at:
            with torch.no_grad():
                losses = [leader.model.loss(part).item() for part in torch.split(held_out, 32)]
            trace.losses.append((step, loss := sum(losses) / len(losses)))
            evaluate_at = step * (STEPS_RATIO if loss < TARGET_LOSS + 0.1 else STEPS_RATIO**3)
        if step == MAX_STEPS or (trace.losses and trace.losses[-1][1] <= TARGET_LOSS):
            break
    for task in others:
        task.cancel()
    return trace
