"""A peer whose inner optimizer keeps giving other bits than the rest's."""

import asyncio

import pytest
import torch

from peergrad.optim._local._limits import LocalLimits


def flat(peer):
    return torch.nn.utils.parameters_to_vector(peer.model.parameters()).detach()


def add_noise_to_steps(peer, part):
    """Each value of each update is off by about `part` of itself."""
    generator, before = torch.Generator().manual_seed(0), []

    def remember(*_):
        before[:] = [each.detach().clone() for each in peer.model.parameters()]

    @torch.no_grad()
    def disturb(*_):
        for new, old in zip(peer.model.parameters(), before, strict=True):
            new += part * (new - old) * torch.randn(new.shape, generator=generator)

    peer.inner.register_step_pre_hook(remember)
    peer.inner.register_step_post_hook(disturb)


@pytest.mark.parametrize(("part", "loads"), [(0.001, range(1, 2)), (0.2, range(4, 7))])
@pytest.mark.large
async def test_rounding_costs_one_download_and_a_fault_one_each_time(join, caplog, part, loads):
    peers = [await join(seed, target_batch_size=12) for seed in range(3)]
    for peer in peers:
        peer.local._limits = LocalLimits(steps_per_comparison=4)
    start, odd = flat(peers[0]), peers[2]
    add_noise_to_steps(odd, part)
    await asyncio.gather(*(peer.train(24) for peer in peers))
    assert odd.loads in loads
    assert peers[0].loads == peers[1].loads == 0
    assert caplog.text.count("by rounding") == (len(loads) == 1)
    distance = torch.dist(flat(odd), flat(peers[0]))
    assert 0 < distance < part * torch.dist(start, flat(peers[0]))
