"""A group is a checked, immutable value."""

import pytest

from peergrad.averaging._group._group import Group
from peergrad.p2p import PeerId
from peergrad.utils import UsageError

IDS = [PeerId(b"\x12\x20" + index.to_bytes(32)) for index in range(8)]


def group(shares):
    members = tuple(IDS[: len(shares)])
    weights = dict.fromkeys(members, 1)
    return Group(
        id="id", members=members, weights=weights, shares=dict(zip(IDS, shares, strict=False))
    )


def test_a_group_is_validated_and_immutable():
    with pytest.raises(UsageError, match="listed twice"):
        Group(id="id", members=(IDS[0], IDS[0]), weights={IDS[0]: 1}, shares={IDS[0]: 1})
    with pytest.raises(UsageError, match="share of"):
        group([1, float("nan")])
    with pytest.raises(UsageError, match="must have a share"):
        group([0, 0])
    with pytest.raises(TypeError):
        group([1]).weights[IDS[0]] = 2
