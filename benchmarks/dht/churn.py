"""Measures how the DHT's records survive churn, and how lookups grow with the swarm.

The real protocol runs on the simulated network, handshakes and all, with default settings. Records
are stored once and never again. Half of the nodes that go close their ports, as a killed process
does, and half fall silent, as a machine that is switched off does. With 1,000 nodes it takes about
45 minutes and 6 GB.
"""

import argparse
import asyncio
import gc
import math
import statistics
import sys
from collections.abc import Awaitable, Callable

from benchmarks.harness.results import report_targets
from peergrad.dht import AsyncDHT
from peergrad.dht._wire_pb2 import FindReply, FindRequest, Query
from peergrad.p2p.testing import Host, Simulation
from peergrad.utils import PeergradError

TTL_SECONDS = 24 * 3600
TARGET_SUCCESS = 0.999
JOINING_AT_ONCE = 10
CALLS_AT_ONCE = 100
LOOKUPS_PER_SIZE = 200


class Swarm:
    """Grows and shrinks a swarm of simulated nodes, and counts what their reads find."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._random = simulation.random
        self._hosts: dict[AsyncDHT, Host] = {}
        self._value_queries = 0

    def __len__(self) -> int:
        return len(self._hosts)

    async def grow_to(self, size: int) -> None:
        while len(self) < size:
            count = min(JOINING_AT_ONCE, size - len(self), max(len(self), 1))
            await asyncio.gather(*(self._join() for _ in range(count)))

    def lose(self, count: int) -> None:
        for index, dht in enumerate(self._random.sample(list(self._hosts), count)):
            host = self._hosts.pop(dht)
            if index % 2:
                host.crash()
            else:
                host.freeze()

    async def store(self, keys: range) -> None:
        await self._call_for_each(
            list(keys), lambda dht, key: dht.store(key, str(key), ttl=TTL_SECONDS)
        )

    async def count_hits(self, keys: list[int]) -> int:
        async def is_hit(dht: AsyncDHT, key: int) -> bool:
            try:
                record = await dht.get(key)
            except PeergradError:
                return False
            return record is not None and record.value == str(key)

        return sum(await self._call_for_each(keys, is_hit))

    async def requests_per_lookup(self) -> float:
        self._value_queries = 0
        await self.count_hits([self._random.getrandbits(60) for _ in range(LOOKUPS_PER_SIZE)])
        return self._value_queries / LOOKUPS_PER_SIZE

    async def _call_for_each(
        self, keys: list[int], call: Callable[[AsyncDHT, int], Awaitable[bool]]
    ) -> list[bool]:
        """Each from a random node."""
        results: list[bool] = []
        for start in range(0, len(keys), CALLS_AT_ONCE):
            wave = keys[start : start + CALLS_AT_ONCE]
            callers = self._random.choices(list(self._hosts), k=len(wave))
            results += await asyncio.gather(*map(call, callers, wave))
        return results

    async def _join(self) -> None:
        seeds = self._random.choice(list(self._hosts)).addresses if self._hosts else ()
        host = self._simulation.add_host(delay=self._random.uniform(0.005, 0.025))
        dht = await AsyncDHT(node=await host.start_node(seeds)).start()
        answer = dht._service.find

        async def count_and_answer(request: FindRequest) -> FindReply:
            self._value_queries += sum(query.want == Query.VALUE for query in request.queries)
            return await answer(request)

        vars(dht._service)["find"] = count_and_answer
        self._hosts[dht] = host


def report(case: str, hits: int, gets: int) -> dict[str, bool]:
    print(f"| {case} | {hits:,} of {gets:,} | {hits / gets:.2%} |", flush=True)
    return {f"{case}: at least {TARGET_SUCCESS:.1%}": hits >= TARGET_SUCCESS * gets}


async def measure_lookups(swarm: Swarm, nodes: int) -> bool:
    """Grows the swarm to `nodes`, and tells whether requests grew no faster than log n."""
    print("| Nodes | Requests a get | Over log2 n |\n|---|---|---|")
    ratios = []
    for size in (nodes // 2**halvings for halvings in reversed(range(5))):
        await swarm.grow_to(size)
        requests = await swarm.requests_per_lookup()
        ratios.append(requests / math.log2(size))
        print(f"| {size:,} | {requests:.1f} | {ratios[-1]:.2f} |", flush=True)
    return ratios[-1] < 1.25 * statistics.mean(ratios[1:])


async def measure(simulation: Simulation, options: argparse.Namespace) -> dict[str, bool]:
    swarm, keys = Swarm(simulation), range(options.keys)
    targets = {"requests grow no faster than log n": await measure_lookups(swarm, options.nodes)}
    await swarm.store(keys)
    print("\n| Case | Gets that succeed | Rate |\n|---|---|---|")

    hits = gets = 0
    for index in range(options.minutes):
        print(f"Minute {index + 1} of {options.minutes}", file=sys.stderr)
        minute = asyncio.create_task(asyncio.sleep(60))
        swarm.lose(math.ceil(options.nodes / 100))
        sample = simulation.random.sample(keys, min(CALLS_AT_ONCE, len(keys)))
        hits, gets = hits + await swarm.count_hits(sample), gets + len(sample)
        await swarm.grow_to(options.nodes)
        await minute
    if gets:
        case = f"1% replaced every minute, during {options.minutes} minutes"
        targets |= report(case, hits, gets)

    swarm.lose(round(0.3 * options.nodes))
    case = "Then 30% vanish at once; every record, straight away"
    return targets | report(case, await swarm.count_hits(list(keys)), len(keys))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--keys", type=int, default=3000)
    parser.add_argument("--minutes", type=int, default=20, help="of steady churn, in virtual time")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    gc.set_threshold(100_000, 50, 100)  # Or most time goes to scanning the open connections.
    simulation = Simulation(seed=options.seed)
    return report_targets(simulation.run(measure(simulation, options)))


if __name__ == "__main__":
    sys.exit(main())
