"""The `world` fixture runs one test on the simulated network, on asyncio and on uvloop."""

import asyncio

import pytest

from peergrad.p2p import AsyncNode
from peergrad.p2p.testing import Simulation


class SimulatedWorld:
    def __init__(self):
        self._simulation = Simulation()
        self.run = self._simulation.run

    async def node(self, *args, **options):
        return await self._simulation.add_host().start_node(*args, **options)

    async def pair(self):
        server = await self.node()
        return server, await self.node(server.addresses)


class RealWorld(SimulatedWorld):
    def __init__(self, loop_factory):
        self._loop_factory = loop_factory
        self._nodes = []

    async def node(self, *args, **options):
        self._nodes.append(AsyncNode(*args, **options))
        return await self._nodes[-1].start()

    def run(self, test):
        with asyncio.Runner(loop_factory=self._loop_factory) as runner:
            try:
                runner.run(test)
            finally:
                for node in self._nodes:
                    runner.run(node.close())


@pytest.fixture(params=["simulated", "asyncio", "uvloop"])
def world(request):
    if request.param == "simulated":
        return SimulatedWorld()
    library = asyncio if request.param == "asyncio" else pytest.importorskip("uvloop")
    return RealWorld(library.new_event_loop)
