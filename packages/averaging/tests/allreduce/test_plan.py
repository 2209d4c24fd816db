"""A plan cuts the tensors into shards and chunks."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from peergrad.averaging._allreduce._limits import ChunkSizes
from peergrad.averaging._allreduce._plan import ChunkPlanner
from peergrad.averaging._group._group import Group
from peergrad.p2p import PeerId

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
    plan = ChunkPlanner(group(shares), ChunkSizes()).shard_elements({dtype: count})
    chunks = list(itertools.chain(*plan.values()))
    assert [chunk.start for chunk in chunks] + [count] == [0] + [chunk.stop for chunk in chunks]
    assert all(0 < chunk.nbytes <= ChunkSizes().max_bytes for chunk in chunks)
    for share, own in zip(shares, plan.values(), strict=True):
        size = sum(chunk.stop - chunk.start for chunk in own)
        assert abs(size - count * (share / sum(shares))) <= (512 if share else 0)
