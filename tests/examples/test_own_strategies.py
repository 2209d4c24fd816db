"""The two strategies that are written outside the package do what their papers say."""

import asyncio
import math

import pytest
import torch

from examples.decoupled_momentum import DeMo
from examples.sign_sgd import SignSGD
from peergrad.dht import AsyncDHT
from peergrad.optim.testing import SimulatedPeer


async def take_steps(sim, strategy, gradients):
    """`gradients[peer][step]` are those of one weight, which starts at 0 and has a rate of 1."""
    peers, addresses = [], []
    for own in gradients:
        host, weight = sim.add_host(), torch.nn.Parameter(torch.zeros_like(own[0]))
        dht = await AsyncDHT(node=await host.start_node(addresses)).start()
        addresses, inner = dht.addresses, torch.optim.SGD([weight], lr=1)
        options = {"run_id": "run", "strategy": strategy, "min_peers": len(gradients)}
        peers.append((await SimulatedPeer(inner, dht, host=host, **options).start(), weight, own))

    async def train(peer, weight, own):
        for weight.grad in own:
            await asyncio.sleep(1)
            await peer.step(batch_size=1)
        assert peer.global_step == len(own)
        return weight.detach()

    first, *others = await asyncio.gather(*(train(*each) for each in peers))
    assert all(torch.equal(first, each) for each in others)
    return first, peers[0][0].last_round


async def test_sign_sgd_steps_by_the_majority_of_the_momenta_at_a_bit_a_weight(sim):
    gradients = torch.randn(3, 2, 2**16, generator=torch.Generator().manual_seed(0))
    gradients[0] *= 1000  # It would decide a mean, but has only one vote.
    weight, result = await take_steps(sim, SignSGD(target_batch_size=1, momentum=0.5), gradients)
    momenta = torch.stack([gradients[:, 0], gradients[:, 0] / 2 + gradients[:, 1]])
    assert torch.equal(weight, -momenta.sign().sum(1).sign().sum(0))
    assert result.bytes_sent < 2 * 2**16 / 8


def wave(rows, columns):
    """It is one frequency of a chunk of 8 by 8."""
    down, across = (torch.cos(math.pi * n * (torch.arange(8) + 0.5) / 8) for n in (rows, columns))
    return down[:, None] * across


async def test_demo_sends_the_strongest_frequency_of_each_chunk_and_the_next_one_later(sim):
    left, right = 3 * wave(1, 2) + 2 * wave(3, 5), wave(2, 7) - 2 * wave(6, 1)
    gradients = [[torch.cat([left, right], dim=1), torch.zeros(8, 16)]]
    weight, _ = await take_steps(sim, DeMo(target_batch_size=1, side=8, k=1), gradients)
    first, second = [wave(1, 2), -wave(6, 1)], [wave(3, 5), wave(2, 7)]
    assert torch.equal(weight, -torch.cat(first, dim=1).sign() - torch.cat(second, dim=1).sign())


@pytest.mark.examples
@pytest.mark.parametrize("example", ["sign_sgd.py", "decoupled_momentum.py"])
def test_it_passes_the_conformance_kit_and_learns(start, example):
    program = start(example)
    report = program.expect(r"aborted_rounds=[1-9], first_loss=(\S+), last_loss=(\S+)\)")
    assert float(report[2]) < 0.7 * float(report[1])
    assert program.finish().count("\n") == 1
