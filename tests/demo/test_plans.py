"""Each `--strategy` trains with each `--codec`, on the simulated network."""

import asyncio
import copy

import pytest
import torch

from peergrad.demo._plans import CODECS, STRATEGIES, make_plan
from peergrad.dht import AsyncDHT
from peergrad.optim.testing import SimulatedPeer

WIDTH = 128
# The most that a round sends, as a fraction of what it sends with no codec.
FRACTIONS = {
    "none": 1,
    "fp16": 0.51,
    "bf16": 0.51,
    "int8": 0.27,
    "int4": 0.15,
    "int2": 0.1,
    "topk": 0.1,
}


@pytest.fixture(autouse=True)
def _one_thread():
    """On tensors this small, more threads only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


async def start_peer(sim, seeds, plan):
    host = sim.add_host()
    dht = await AsyncDHT(node=await host.start_node(seeds)).start()
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"strategy": plan.strategy, "overlap": plan.overlap, "model": model, "min_peers": 2}
    peer = await SimulatedPeer(inner, dht, host=host, run_id="run", **options).start()
    return peer, model, dht.addresses


async def train(peer, model, steps):
    while peer.global_step < steps:
        model.zero_grad()
        model(torch.randn(4, WIDTH)).square().mean().backward()
        await asyncio.sleep(0.1)
        await peer.step(batch_size=4)


async def bytes_of_a_round(sim, strategy, codec):
    """Checks that two peers move their weights, and agree on them."""
    plan = make_plan(strategy, codec, target_batch_size=8)
    first, first_model, seeds = await start_peer(sim, (), plan)
    second, second_model, _ = await start_peer(sim, seeds, plan)
    before = copy.deepcopy(first.state_dict()["weights"])
    await asyncio.gather(train(first, first_model, 2), train(second, second_model, 2))
    ours, theirs = (peer.state_dict()["weights"] for peer in (first, second))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert not any(torch.equal(ours[name], before[name]) for name in ours)
    assert len(first.last_round.weights) == 2
    await asyncio.gather(first.close(), second.close())
    return first.last_round.bytes_sent


@pytest.mark.parametrize("strategy", [each for each in STRATEGIES if each != "powersgd"])
@pytest.mark.large_after_first
async def test_every_strategy_takes_every_codec(sim, strategy):
    assert len({make_plan(strategy, codec, 8).strategy for codec in CODECS}) == len(CODECS)
    sent = {codec: await bytes_of_a_round(sim, strategy, codec) for codec in CODECS}
    for codec, size in sent.items():
        assert 0 < size <= FRACTIONS[codec] * sent["none"], codec


async def test_powersgd_compresses_in_its_own_way(sim):
    assert len({make_plan("powersgd", codec, 8).strategy for codec in CODECS}) == 1
    dense = await bytes_of_a_round(sim, "synchronous", "none")
    assert 0 < await bytes_of_a_round(sim, "powersgd", "none") < dense / 4
