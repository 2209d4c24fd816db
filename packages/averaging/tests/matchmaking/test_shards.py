"""Shares follow the members' bandwidths."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peergrad.averaging._matchmaking._shards import shares_of, water_fill
from peergrad.averaging._matchmaking._wire_pb2 import Offer


@given(st.lists(st.sampled_from([0, 1, 2, 3, 10, 50]), min_size=1, max_size=8).filter(any))
def test_no_shift_of_work_between_two_members_beats_water_filling(bandwidths):
    def slowest(shares):
        loads = [1 + (len(shares) - 2) * share for share in shares]
        return max(load / speed for load, speed in zip(loads, bandwidths, strict=True) if speed)

    shares = water_fill(bandwidths)
    assert sum(shares) == pytest.approx(1)
    assert all(speed or not share for speed, share in zip(bandwidths, shares, strict=True))
    for giver, taker in itertools.permutations(range(len(shares)), 2):
        if bandwidths[taker]:
            shifted = list(shares)
            shifted[giver], shifted[taker] = (
                0.9 * shares[giver],
                shares[taker] + 0.1 * shares[giver],
            )
            assert slowest(shifted) >= slowest(shares) - 1e-12


def test_shares_for_known_and_unknown_bandwidths():
    assert water_fill([5, 4, 3]) == pytest.approx([2 / 3, 1 / 3, 0])
    assert shares_of([Offer(bandwidth=0)] * 3 + [Offer()] * 2) == pytest.approx([0, 0, 0, 0.5, 0.5])
    measured = [Offer(bandwidth=each, measured=True) for each in (10, 6, 9, 1)]
    assert shares_of(measured) == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0])
    measured = [Offer(bandwidth=each, measured=True) for each in (10.6, 5.4, 5.2, 5.1)]
    assert shares_of(measured) == pytest.approx(water_fill([10.6, 5.4, 5.4, 5.4]))
    assert sum(shares_of([Offer(bandwidth=each) for each in (1e308, 1e308, 5e-324)])) == 1
