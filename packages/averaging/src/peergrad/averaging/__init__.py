"""All-or-nothing, bit-identical averaging of PyTorch tensors, with no coordinator."""

from peergrad.averaging._averager import AsyncAverager
from peergrad.averaging._blocking import Averager
from peergrad.averaging._directory import FixedPeers
from peergrad.averaging._errors import NoContributorsError, RoundFailedError, RoundTimeoutError
from peergrad.averaging._group import Group
from peergrad.averaging._packed_state import PackedState
from peergrad.averaging._result import RoundResult

__all__ = [
    "AsyncAverager",
    "Averager",
    "FixedPeers",
    "Group",
    "NoContributorsError",
    "PackedState",
    "RoundFailedError",
    "RoundResult",
    "RoundTimeoutError",
]
