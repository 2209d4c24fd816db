"""The plan, the mean and the choice of members, with no network."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from peergrad.averaging._allreduce._bandwidth import HEAD_START_BYTES, Bandwidth, sustained_rate
from peergrad.averaging._allreduce._plan import MAX_CHUNK_BYTES, plan_chunks
from peergrad.averaging._group._group import Group
from peergrad.averaging._matchmaking._selection import select
from peergrad.averaging._matchmaking._shards import shares_of, water_fill
from peergrad.averaging._matchmaking._wire_pb2 import Offer
from peergrad.averaging._tensors._mean import WeightedMean
from peergrad.averaging._tensors._tensors import Chunk, Source
from peergrad.p2p import PeerId
from peergrad.utils import UsageError

IDS = [PeerId(b"\x12\x20" + index.to_bytes(32)) for index in range(8)]


def group(shares):
    members = tuple(IDS[: len(shares)])
    weights = dict.fromkeys(members, 1)
    return Group(
        id="id", members=members, weights=weights, shares=dict(zip(IDS, shares, strict=False))
    )


@given(
    st.lists(st.floats(0, 1e6), min_size=1, max_size=8).filter(any),
    st.integers(1, 10**7),
    st.sampled_from([torch.float64, torch.bfloat16]),
)
def test_a_plan_covers_every_element_once_in_proportion(shares, count, dtype):
    plan = plan_chunks(group(shares), {dtype: count})
    chunks = list(itertools.chain(*plan.values()))
    assert [chunk.start for chunk in chunks] + [count] == [0] + [chunk.stop for chunk in chunks]
    assert all(0 < chunk.nbytes <= MAX_CHUNK_BYTES for chunk in chunks)
    for share, own in zip(shares, plan.values(), strict=True):
        size = sum(chunk.stop - chunk.start for chunk in own)
        assert abs(size - count * (share / sum(shares))) <= (512 if share else 0)


@given(st.lists(st.integers(0, 5), min_size=1).filter(any), st.data())
def test_a_chunk_reads_across_tensors(sizes, data):
    whole = torch.arange(float(sum(sizes)))
    start = data.draw(st.integers(0, len(whole) - 1))
    stop = data.draw(st.integers(start + 1, len(whole)))
    read = Source(whole.split(sizes)).read(Chunk(torch.float32, start, stop))
    assert torch.equal(read, whole[start:stop])


def mean(values, weights, dtype=torch.float32):
    out = torch.empty(1, dtype=dtype)
    WeightedMean(weights).compute([torch.tensor([value], dtype=dtype) for value in values], out)
    return out.item()


def test_the_mean_of_small_integers_is_exact():
    assert mean([1, 2, 3], [1, 1, 1]) == 2
    assert mean([7] * 7, [3] * 7) == 7
    assert mean([1, 11], [7, 3]) == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "weights", [[1e308, 1e308, 1e308], [5e-324] * 3, [0.1, 0.7, 0.3], [1, 5, 3]]
)
def test_neither_huge_values_nor_extreme_weights_overflow(dtype, weights):
    largest = torch.finfo(dtype).max
    assert mean([largest] * 3, weights, dtype) == pytest.approx(largest, rel=1e-6)


def test_half_precision_is_summed_in_single():
    assert mean([256] + [1] * 255, [1] * 256, torch.bfloat16) == 2  # In bf16, 256 + 1 is 256.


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
    assert sum(shares_of([Offer(bandwidth=each) for each in (1e308, 1e308, 5e-324)])) == 1


def chosen(*offers):
    return [IDS.index(peer) for peer in select(dict(zip(IDS, offers, strict=False)))]


def test_selection_honours_terms_conflicts_and_each_peers_minimum():
    plain = Offer(min_peers=2)
    assert chosen(plain) == []
    assert chosen(Offer(min_peers=4), plain, plain) == [1, 2]
    assert chosen(Offer(min_peers=3), plain, plain) == [0, 1, 2]
    assert chosen(Offer(terms=b"odd"), plain, plain) == [1, 2]
    shuns_first = Offer(avoided=[bytes(IDS[0])])
    assert chosen(plain, shuns_first, shuns_first) == [1, 2]
    assert chosen(plain, shuns_first, plain) == [0, 2]


def test_a_group_is_validated_and_immutable():
    with pytest.raises(UsageError, match="listed twice"):
        Group(id="id", members=(IDS[0], IDS[0]), weights={IDS[0]: 1}, shares={IDS[0]: 1})
    with pytest.raises(UsageError, match="share of"):
        group([1, float("nan")])
    with pytest.raises(UsageError, match="must have a share"):
        group([0, 0])
    with pytest.raises(TypeError):
        group([1]).weights[IDS[0]] = 2


def test_a_slow_opening_cannot_rate_a_link_below_what_the_round_carried():
    bandwidth, floor = Bandwidth(), sustained_rate(3 * HEAD_START_BYTES + 10**7, 3, seconds=0.5)
    bandwidth.update(up=[1e6] * 3, down=[9e6] * 3, floor=floor)
    assert bandwidth.estimate == floor == 2e7


def test_what_may_have_arrived_before_the_round_shows_no_rate():
    assert sustained_rate(3 * HEAD_START_BYTES, 3, seconds=0.001) == 0
