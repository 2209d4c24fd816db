"""Trains for weeks of virtual time, while tokens expire and thousands of peers come and go.

A seed with a monitor and two trainers last throughout, and renew their tokens each day. A visitor
comes every quarter of an hour, and soon closes, crashes, falls silent, or outstays its token.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import logging
import math
import sys
import time
from datetime import UTC, datetime

import torch

from benchmarks.harness.results import report_targets
from benchmarks.soak.measures import count_records, count_references
from benchmarks.soak.trends import Trends
from peergrad.dht import AsyncDHT
from peergrad.monitor._observer import RunObserver
from peergrad.optim import Synchronous
from peergrad.optim.testing import SimulatedPeer
from peergrad.p2p import Addresses, Identity, Token, TokenAdmission
from peergrad.p2p.testing import Simulation
from peergrad.utils import ClosedError

RUN_ID = "soak"
DAY_SECONDS, VISIT_SECONDS, STAY_SECONDS = 86_400, 900, 120
BATCH_SECONDS, BATCHES_PER_STEP = 30.0, 8
SLACK = {"references": 0, "DHT records": 5, "seconds a step": 0}


class SoakMember:
    """It is a host with a token and a DHT, and perhaps a trainer."""

    dht: AsyncDHT

    def __init__(self, simulation: Simulation, organiser: Identity, token_seconds: float) -> None:
        self.host = simulation.add_host(delay=simulation.random.uniform(0.005, 0.05))
        self._organiser, self._identity = organiser, Identity(random=simulation.random)
        self._admission = TokenAdmission(self._token(token_seconds))
        self.peer: SimulatedPeer | None = None
        self.observer: RunObserver | None = None
        self.stepped_at = self.host.runtime.clock()

    async def connect(self, seeds: Addresses = ()) -> None:
        node = await self.host.start_node(seeds, identity=self._identity, admission=self._admission)
        self.dht = await AsyncDHT(node=node).start()

    async def watch_run(self) -> None:
        self.observer = await self.host.spawn(RunObserver(self.dht, RUN_ID, None).start())

    async def join_run(self) -> None:
        weights = torch.zeros(16, requires_grad=True)
        inner = torch.optim.SGD([weights], lr=0.01)
        strategy = Synchronous(target_batch_size=BATCHES_PER_STEP)
        self.peer = SimulatedPeer(inner, self.dht, host=self.host, run_id=RUN_ID, strategy=strategy)
        await self.host.spawn(self.peer.start())
        self._training = self.host.spawn(self._train(self.peer, weights))

    def renew_token(self) -> None:
        self._admission.renew(self._token(2 * DAY_SECONDS))

    async def close(self) -> None:
        self._training.cancel()
        await self.host.spawn(self.dht.node.close())

    def _token(self, seconds: float) -> Token:
        expires = datetime.fromtimestamp(self.host.runtime.wall_clock() + seconds, UTC)
        return Token.issue(self._organiser, self._identity.peer_id, expires=expires)

    async def _train(self, peer: SimulatedPeer, weights: torch.Tensor) -> None:
        with contextlib.suppress(ClosedError):
            while True:
                await asyncio.sleep(BATCH_SECONDS)
                weights.grad, step = torch.randn_like(weights), peer.global_step
                await peer.step(batch_size=1)
                if peer.global_step != step:
                    self.stepped_at = self.host.runtime.clock()


async def _visit(simulation: Simulation, organiser: Identity, seeds: Addresses, end: str) -> None:
    visitor = SoakMember(
        simulation, organiser, STAY_SECONDS / 2 if end == "expire" else DAY_SECONDS
    )
    await visitor.connect(seeds)
    await visitor.join_run()
    await asyncio.sleep(STAY_SECONDS)
    if end == "expire" and visitor.dht.node.peers:
        raise AssertionError("a peer has outstayed its token")
    if end == "crash":
        visitor.host.crash()
    elif end == "freeze":
        visitor.host.freeze()
    else:
        await visitor.close()


async def soak(
    simulation: Simulation, visits: int, trends: Trends, until: float
) -> dict[str, bool]:
    """It stops short of `visits` once the real clock has reached `until`."""
    organiser = Identity(random=simulation.random)
    lasting = {
        name: SoakMember(simulation, organiser, 2 * DAY_SECONDS)
        for name in ("seed", "first", "second")
    }
    seed, *trainers = lasting.values()
    await seed.connect()
    await seed.watch_run()
    for each in trainers:
        await each.connect(seed.dht.addresses)
        await each.join_run()
    first, second = (each.peer for each in trainers if each.peer)
    ends = itertools.cycle(["close", "crash", "freeze", "expire"])
    for number, end in zip(range(1, visits + 1), ends, strict=False):
        step, stepped_at = first.global_step, trainers[0].stepped_at
        await asyncio.gather(
            _visit(simulation, organiser, seed.dht.addresses, end), asyncio.sleep(VISIT_SECONDS)
        )
        seconds = (trainers[0].stepped_at - stepped_at) / (first.global_step - step)
        trends.add("first", {"seconds a step": round(seconds)})
        for name, each in lasting.items():
            held = count_references(each.dht, each.peer, each.observer)
            trends.add(name, {"references": held, "DHT records": count_records(each.dht)})
            if number * VISIT_SECONDS % DAY_SECONDS == 0:
                each.renew_token()
                print(f"Day {number * VISIT_SECONDS // DAY_SECONDS}: {name} holds {held:,}")
        if time.monotonic() >= until:
            break
    await asyncio.gather(first.finish(), second.finish())
    days, steps = number * VISIT_SECONDS / DAY_SECONDS, first.global_step
    print(f"The run took {steps:,} steps in {days:.1f} days, and {number:,} peers came and went.\n")
    return {
        "the run lasts all its days": number == visits,
        "the trainers end with one state": first.shared_digest() == second.shared_digest(),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=30)
    parser.add_argument("--minutes", type=float, default=math.inf, help="the most real time")
    options = parser.parse_args()
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # The dead hosts stay in memory, and each collection scans them.
    logging.disable(logging.WARNING)
    simulation, trends = Simulation(), Trends(SLACK)
    visits = max(round(options.days * DAY_SECONDS / VISIT_SECONDS), 1)
    until = time.monotonic() + 60 * options.minutes
    outcome = simulation.run(soak(simulation, visits, trends, until), max_seconds=None)
    return report_targets(trends.report() | outcome)


if __name__ == "__main__":
    sys.exit(main())
