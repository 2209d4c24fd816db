"""Counts the DHT lookups with which a new caller finds a token's best four experts.

The servers' own code announces full grids of several shapes on the simulated network. Each search
is checked against trying every expert.
"""

import argparse
import asyncio
import gc
import math
import sys
from typing import Any

import torch

from benchmarks.harness.results import report_targets
from peergrad.averaging import Lossless
from peergrad.dht import AsyncDHT
from peergrad.p2p import Addresses
from peergrad.p2p.testing import Simulation
from peergrad.remote._calling._client import ModuleClient
from peergrad.remote._directory._announcer import Announcer
from peergrad.remote._experts._beam_search import find_best_cells, unflatten
from peergrad.remote._protocol._exchange import ServerId

K, JOINING_AT_ONCE = 4, 16
GRIDS = {"small": (16, 16), "square": (64, 64), "cube": (16, 16, 16)}


class CountingDHT(AsyncDHT):
    """Counts its reads, each of which is one lookup."""

    lookups = 0

    async def get_subkeys(self, *arguments: Any, **options: Any) -> Any:
        self.lookups += 1
        return await super().get_subkeys(*arguments, **options)


async def join(simulation: Simulation, seeds: Addresses) -> CountingDHT:
    node = await simulation.add_host(delay=0.025).start_node(seeds)
    return await CountingDHT(node=node).start()


async def announce(dht: AsyncDHT, prefix: str, cells: range) -> None:
    names = (".".join([prefix, *map(str, unflatten(each, GRIDS[prefix]))]) for each in cells)
    weights = dict.fromkeys(names, b"")
    await Announcer(dht, ServerId(dht.peer_id, 0), lambda: weights, lambda: 0.0).announce()


async def search(dht: CountingDHT, prefix: str) -> bool:
    """Finds the best experts and their servers, and tells whether they are the right ones."""
    scores = [torch.randn(1, size) for size in GRIDS[prefix]]
    async with ModuleClient(dht, Lossless(), timeout=None, patience=0) as client:
        running = find_best_cells(scores, K)
        try:
            prefixes = next(running)
            while True:
                names = [".".join([prefix, *map(str, each)]) for each in prefixes]
                prefixes = running.send(await client.live_children(names, is_urgent=False))
        except StopIteration as end:
            cells = end.value[0].tolist()
        names = [".".join([prefix, *map(str, unflatten(each, GRIDS[prefix]))]) for each in cells]
        lookups = [client._directory.servers_of(name, max_age=0) for name in names]
        await client._changes.wait_until(lambda: all(each.is_read for each in lookups))
    totals = torch.cartesian_prod(*(each[0] for each in scores)).sum(1)
    return all(each.values for each in lookups) and cells == totals.topk(K).indices.tolist()


async def measure(simulation: Simulation, size: int) -> dict[str, bool]:
    peers, targets = [await join(simulation, ())], {}
    while len(peers) < size:
        count = min(JOINING_AT_ONCE, len(peers), size - len(peers))
        seeds = (simulation.random.choice(peers).addresses for _ in range(count))
        peers += await asyncio.gather(*(join(simulation, each) for each in seeds))
    print("| Grid | Experts | Lookups | Seconds | Received |\n|---|---|---|---|---|")
    for prefix, grid in GRIDS.items():
        cells = range(math.prod(grid))
        share = -(-len(cells) // size)
        shares = (cells[index * share :][:share] for index in range(size))
        await asyncio.gather(*map(announce, peers, [prefix] * size, shares))
        caller = await join(simulation, peers[0].addresses)
        host, started_at = simulation.hosts[-1], simulation.now
        received = host.bytes_received
        is_right = await search(caller, prefix)
        cost = (
            f"{simulation.now - started_at:.2f} | {(host.bytes_received - received) / 1e3:,.0f} kB"
        )
        print(f"| {' × '.join(map(str, grid))} | {len(cells):,} | {caller.lookups} | {cost} |")  # noqa: RUF001
        targets[f"{grid}: the best {K}"] = is_right
        targets[f"{grid}: {K} lookups an axis, and one"] = caller.lookups <= K * len(grid) + 1
    return targets


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=256)
    gc.set_threshold(100_000)
    simulation = Simulation()
    return report_targets(simulation.run(measure(simulation, parser.parse_args().peers)))


if __name__ == "__main__":
    sys.exit(main())
