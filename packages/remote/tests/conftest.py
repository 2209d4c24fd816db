import asyncio
import random
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from peergrad.averaging import EncodedTree, Lossless
from peergrad.dht import DHT, AsyncDHT
from peergrad.remote import AsyncModuleServer, ModuleServer
from peergrad.remote._calling._client import ModuleClient
from peergrad.remote._wire_pb2 import Pass

torch.set_num_threads(1)
CPU = torch.device("cpu")


class RealSwarm:
    """Its peers are on loopback. `dht` is the caller's."""

    def __init__(self, stack):
        self._stack, self.dht = stack, stack.enter_context(DHT())

    def serve(self, modules, **options):
        dht = self._stack.enter_context(DHT(self.dht.addresses))
        return self._stack.enter_context(ModuleServer(dht, modules, **options))


@pytest.fixture
def swarm():
    torch.manual_seed(0)
    with ExitStack() as stack:
        yield RealSwarm(stack)


class SimulatedCaller:
    """Does for one tensor what `RemoteModule` does, which would block the simulation."""

    def __init__(self, host, client):
        self.host, self.client, self._random = host, client, random.Random(host.ip)

    async def forward(self, name, inputs, *, expects_backward=True, **keywords):
        call = Pass(
            name=name,
            id=self._random.randbytes(16),
            seed=self._random.getrandbits(64),
            codec="none",
            training=True,
            expects_backward=expects_backward,
            differentiable=[0] * expects_backward,
        )
        tree = EncodedTree.of({"inputs": ((inputs,), keywords)}, Lossless())
        outputs, receipt = await self.host.spawn(self.client.forward(call, tree))
        return outputs.decode(CPU)["outputs"], (receipt, tree)

    async def backward(self, forward, gradient, *, backward_id=None):
        (receipt, inputs), backward_id = forward, backward_id or self._random.randbytes(16)
        gradients = EncodedTree.of({"gradients": [gradient]}, Lossless())
        for given in None, inputs:
            request = self.client.backward(receipt, backward_id, gradients, given)
            if tree := await self.host.spawn(request):
                return tree.decode(CPU)["gradients"][0]
        raise AssertionError("a request with its inputs got no answer")

    async def ask(self, name, inputs, **keywords):
        """Returns the outputs, and the peer that gave them."""
        outputs, (receipt, _) = await self.forward(name, inputs, expects_backward=False, **keywords)
        return outputs, receipt.server.peer


class SimulatedSwarm:
    def __init__(self, sim):
        self.sim, self._seed = sim, None

    async def join(self, host):
        if self._seed is None:
            node = await self.sim.add_host(delay=0.005).start_node()
            self._seed = await AsyncDHT(node=node).start()
        node = await host.start_node(self._seed.addresses)
        return await AsyncDHT(node=node).start()

    async def serve(self, modules, *, delay=0.005, seconds=0.0, **options):
        """A batch takes `seconds`."""
        host = self.sim.add_host(delay=delay)

        async def offload(function):
            await asyncio.sleep(server.seconds)
            return function()

        host.runtime = replace(host.runtime, offload=offload)
        server = AsyncModuleServer(dht := await self.join(host), modules, **options)
        server.host, server.dht, server.peer_id, server.seconds = host, dht, dht.peer_id, 0
        await server.start()
        server.seconds = seconds
        return server

    async def caller(self, *, dht=None, timeout=None, patience=30):
        host = self.sim.add_host(delay=0.005)
        client = ModuleClient(
            dht or await self.join(host), Lossless(), timeout=timeout, patience=patience
        )
        return SimulatedCaller(host, await client.start())


@pytest.fixture
def simulated(sim):
    torch.manual_seed(0)
    return SimulatedSwarm(sim)
