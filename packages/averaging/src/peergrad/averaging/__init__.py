"""All-or-nothing, bit-identical averaging of PyTorch tensors, with no coordinator."""

from peergrad.averaging._averager import AsyncAverager
from peergrad.averaging._blocking import Averager
from peergrad.averaging._directory import FixedPeers
from peergrad.averaging._errors import (
    NoContributorsError,
    NoStateError,
    RoundFailedError,
    RoundTimeoutError,
)
from peergrad.averaging._group import Group
from peergrad.averaging._packed_state import PackedState
from peergrad.averaging._result import RoundResult
from peergrad.averaging._transfer._blocking import StateTransfer
from peergrad.averaging._transfer._service import AsyncStateTransfer
from peergrad.averaging._transfer._states import DownloadedState, SharedState

__all__ = [
    "AsyncAverager",
    "AsyncStateTransfer",
    "Averager",
    "DownloadedState",
    "FixedPeers",
    "Group",
    "NoContributorsError",
    "NoStateError",
    "PackedState",
    "RoundFailedError",
    "RoundResult",
    "RoundTimeoutError",
    "SharedState",
    "StateTransfer",
]
