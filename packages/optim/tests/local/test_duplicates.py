"""Peers that compute the same batches are told, and those that only seem to are not."""

import asyncio
import itertools

import pytest
import torch

from peergrad.optim._local._duplicates import Fingerprinter, _Fingerprint
from peergrad.optim._state._sketch import SKETCH
from peergrad.utils import UsageError


def with_one_order(peers):
    for peer in peers:
        peer.generator.manual_seed(7)
    return peers


async def outcomes(*tasks):
    return [type(each) for each in await asyncio.gather(*tasks, return_exceptions=True)]


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.large)])
async def test_peers_with_the_same_batches_are_told_at_the_first_step(join, strategy, overlap):
    peers = [await join(seed, strategy=strategy, overlap=overlap) for seed in range(3)]
    twins = with_one_order(peers[:2])
    training = [twins[0].train(1, seconds=0.05), twins[1].train(1, seconds=0.3), peers[2].train(1)]
    assert await outcomes(*training) == [UsageError, UsageError, type(None)]
    assert f"same batches as {twins[1].id}" in str(training[0].exception())
    assert len({peer.history for peer in peers}) == 1


async def test_the_same_batches_are_noticed_in_peers_that_join_later(join):
    await (first := await join(0)).train(2)
    twins = with_one_order([await join(1), await join(2)])
    training = [first.train(3), twins[0].train(3), twins[1].train(3, seconds=0.3)]
    assert await outcomes(*training) == [type(None), UsageError, UsageError]


async def test_later_on_it_takes_three_rounds_in_a_row(join):
    async def step(*, alike):
        training = [peer.train(peer.step + 1) for peer in with_one_order(peers[: 1 + alike])]
        training += [peer.train(peer.step + 1) for peer in peers[1 + alike :]]
        return await outcomes(*training)

    peers = [await join(seed) for seed in range(2)]
    for alike in False, True, True, False, True, True:
        assert await step(alike=alike) == [type(None)] * 2
    assert await step(alike=True) == [UsageError] * 2


async def test_a_first_sample_that_is_shared_by_chance_troubles_nobody(join):
    peers = with_one_order([await join(seed, target_batch_size=8) for seed in range(2)])
    await asyncio.gather(*(peer.take_batch(1) for peer in peers))
    peers[1].generator.manual_seed(8)
    await asyncio.gather(*(peer.train(3, sizes=(1,)) for peer in peers))
    assert len(peers[0].rounds[0].weights) == 2


def test_gradients_that_differ_only_in_where_their_values_are_do_not_match():
    def fingerprint(place, noise=0.0):
        gradients, fingerprinter = torch.zeros(2, 100), Fingerprinter()
        gradients.view(-1)[place] = 1 + noise
        fingerprinter.add(list(gradients), 1.0, index=0)
        [[packed], _] = fingerprinter.take(samples=4)
        return _Fingerprint([SKETCH.unpack(packed)], True, 4)

    pairs = itertools.combinations(map(fingerprint, range(200)), 2)
    assert not any(one.matches(other) for one, other in pairs)
    assert fingerprint(7).matches(fingerprint(7, noise=1e-6))


async def test_gradients_of_zero_are_not_taken_for_the_same_batches(join):
    peers = [await join(seed) for seed in range(2)]
    for parameter in [each for peer in peers for each in peer.model.parameters()]:
        parameter.register_hook(torch.zeros_like)
    await asyncio.gather(*(peer.train(4) for peer in peers))
    assert [len(each.weights) for each in peers[0].rounds] == [2] * 4
