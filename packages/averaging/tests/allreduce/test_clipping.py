"""Clipping bounds what one contribution can do to the mean."""

import asyncio

import pytest
import torch

from peergrad.utils import MismatchError


def filled(value, size=1000):
    return [torch.full((size,), float(value))]


async def average_all(peers, inputs, **options):
    calls = [peer.average(x, **options) for peer, x in zip(peers, inputs, strict=True)]
    return await asyncio.gather(*calls)


def firsts(inputs):
    return [tensors[0][0].item() for tensors in inputs]


@pytest.mark.parametrize("factor", [1e6, 1e30])
async def test_clipping_bounds_the_effect_of_a_huge_contribution(swarm, factor):
    peers = await swarm.of(4, clip=2)
    inputs = [filled(value) for value in (1, 2, 3, 4 * factor)]
    results = await average_all(peers, inputs)
    assert results[0].clipped == {peers[3].id: pytest.approx(1 / factor)}
    assert firsts(inputs) == [pytest.approx((1 + 2 + 3 + 2 * 2) / 4)] * 4


async def test_clipping_leaves_ordinary_contributions_alone_and_all_must_ask_for_it(swarm):
    peers, inputs = await swarm.of(2, clip=3), [filled(1), filled(3)]
    odd = (await swarm.add()).average(filled(1))
    assert (await average_all(peers, inputs))[0].clipped == {}
    assert firsts(inputs) == [2, 2]
    with pytest.raises(MismatchError, match=r"clip is None, not 3\.0"):
        await odd
