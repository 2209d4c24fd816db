"""Runs the real pipeline on the simulated network, where a pass takes a stated virtual time."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from peergrad.dht import AsyncDHT
from peergrad.p2p.testing import Host, Simulation
from peergrad.remote._pipeline._core import AsyncPipeline
from peergrad.remote._pipeline._settings import PipelineOptions
from peergrad.utils import ClosedError

T = TypeVar("T")


class SimulatedStagePeer:
    """`seconds` is its time for both passes of a micro-batch, in each stage."""

    core: AsyncPipeline

    def __init__(self, host: Host, seconds: Sequence[float]) -> None:
        self.host, self._seconds = host, seconds
        self.steps: dict[int, tuple[float, float | None]] = {}
        """It has the time and the loss of each step that the peer has seen."""

    async def compute(self, function: Callable[[], T]) -> T:
        """A forward pass takes a third. On the last stage, one call makes both passes."""
        name = getattr(getattr(function, "func", None), "__name__", "")
        if name in ("forward", "backward"):
            is_last = self.core.stage == len(self._seconds) - 1
            part = 1 if is_last else 1 / 3 if name == "forward" else 2 / 3
            await asyncio.sleep(part * self._seconds[self.core.stage])
        return function()

    async def train(self, batches: Iterable[Any]) -> None:
        with contextlib.suppress(ClosedError):
            await self.core.arrive()
            while not self.core.finished:
                loss = await self.core.step(batches)
                self.steps[self.core.global_step] = asyncio.get_running_loop().time(), loss


class SimulatedPipeline:
    """All its hosts have the same link, whose `delay` is a quarter of a round trip."""

    def __init__(
        self,
        simulation: Simulation,
        options: PipelineOptions,
        batches: Callable[[], Iterable[Any]],
        **link: Any,
    ) -> None:
        self._simulation, self._options, self._batches, self._link = (
            simulation,
            options,
            batches,
            link,
        )
        self._seed: AsyncDHT | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self.peers: list[SimulatedStagePeer] = []

    @property
    def steps(self) -> dict[int, tuple[float, float | None]]:
        """It has each step as the first peer to see it did."""
        seen = (item for peer in self.peers for item in peer.steps.items())
        return dict(sorted(seen, key=lambda item: item[1][0], reverse=True))

    async def add(self, stage: int | None, seconds: Sequence[float]) -> None:
        if self._seed is None:
            self._seed = await AsyncDHT(node=await self._simulation.add_host().start_node()).start()
        peer = SimulatedStagePeer(host := self._simulation.add_host(**self._link), seconds)
        dht = await AsyncDHT(node=await host.start_node(self._seed.addresses)).start()
        options = self._options.copy()
        options["stage"] = stage
        peer.core = await host.spawn(AsyncPipeline(dht, peer.compute, **options).start())
        self.peers.append(peer)
        self._tasks.append(host.spawn(peer.train(self._batches())))

    async def reach(self, step: int) -> float:
        """Returns the time at which the run has taken that step, or raises as a peer does."""
        while step not in self.steps:
            running = [each for each in self._tasks if not each.done()]
            for task in (await asyncio.wait(running, timeout=1))[0]:
                task.result()
        return self.steps[step][0]

    async def seconds_per_step(self, *, after: int, steps: int) -> float:
        began = await self.reach(after)
        return (await self.reach(after + steps) - began) / steps
