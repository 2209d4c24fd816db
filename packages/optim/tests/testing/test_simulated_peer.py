"""`peergrad.optim.testing`, through its public names alone."""

import asyncio

import pytest
import torch

from peergrad.optim import Synchronous
from peergrad.optim.testing import SimulatedPeer
from peergrad.utils import ClosedError, UsageError

OPTIONS = {"run_id": "run", "strategy": Synchronous(target_batch_size=8)}


@pytest.fixture
def make(sim, connect):
    async def make(**options):
        host, model = sim.add_host(), torch.nn.Linear(4, 1)
        inner = torch.optim.SGD(model.parameters(), lr=0.1)
        peer = SimulatedPeer(inner, await connect(host), **{"host": host} | OPTIONS | options)
        return peer, model

    return make


async def train(peer, model, until):
    while peer.global_step < until:
        await asyncio.sleep(0.1)
        model.zero_grad()
        model(torch.randn(2, 4)).square().mean().backward()
        await peer.step(batch_size=2)


async def test_peers_train_save_and_resume(make):
    pairs = [await make(), await make()]
    first, second = [await peer.start() for peer, _ in pairs]
    untrained = first.shared_digest()
    await asyncio.gather(*(train(*pair, 3) for pair in pairs))
    assert first.shared_digest() == second.shared_digest() != untrained
    assert len(first.last_round.weights) == len(first.status().peers) == 2
    resumed = await (await make(run_id="another"))[0].start()
    await resumed.load_state_dict(first.state_dict())
    assert (resumed.global_step, resumed.shared_digest()) == (3, first.shared_digest())


async def test_misuse_is_named(sim, make):
    with pytest.raises(UsageError, match="dht must be an AsyncDHT whose node"):
        await make(host=sim.add_host())
    peer, _ = await make()
    with pytest.raises(ClosedError, match="start the SimulatedPeer first"):
        await peer.step(batch_size=1)
    await (await peer.start()).close()
    with pytest.raises(ClosedError, match="is closed"):
        await peer.step(batch_size=1)
    with pytest.raises(UsageError, match="a helper takes no batches"):
        await (await make(is_helper=True))[0].step(batch_size=1)
