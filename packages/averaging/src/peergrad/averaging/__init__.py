"""All-or-nothing, bit-identical averaging of PyTorch tensors, with no coordinator."""

from peergrad.averaging._allreduce._encoded import EncodedTensors
from peergrad.averaging._averager._averager import AsyncAverager
from peergrad.averaging._averager._blocking import Averager
from peergrad.averaging._averager._result import RoundResult
from peergrad.averaging._channel._channel import TensorChannel
from peergrad.averaging._channel._encoded_tree import EncodedTree
from peergrad.averaging._channel._outline import Outline
from peergrad.averaging._codecs._choices import ByName, ByRole, BySize, as_codec, name_of_codec
from peergrad.averaging._codecs._codec import Codec, CodecChoice, TensorInfo
from peergrad.averaging._codecs._feedback import ErrorFeedback
from peergrad.averaging._codecs._floats import BFloat16, Float16
from peergrad.averaging._codecs._integers import Int4, Int8
from peergrad.averaging._codecs._lossless import Lossless
from peergrad.averaging._codecs._top_k import TopK
from peergrad.averaging._codecs._two_bits import Int2
from peergrad.averaging._errors import (
    DeclinedError,
    NoContributorsError,
    NoStateError,
    RoundFailedError,
    RoundTimeoutError,
)
from peergrad.averaging._group._group import Group
from peergrad.averaging._matchmaking._wait_list import WaitList
from peergrad.averaging._membership._directory import FixedPeers
from peergrad.averaging._membership._membership import Membership
from peergrad.averaging._membership._table import Attribute
from peergrad.averaging._tensors._bus import copy_across, copy_to_host, move
from peergrad.averaging._tensors._device import Device, Fence, is_out_of_memory
from peergrad.averaging._tensors._exact_norm import ExactNorm
from peergrad.averaging._tensors._packed_state import PackedState
from peergrad.averaging._tensors._subnormals import keeping_subnormals
from peergrad.averaging._transfer._blocking import StateTransfer
from peergrad.averaging._transfer._service import AsyncStateTransfer
from peergrad.averaging._transfer._states import DownloadedState, SharedState, TensorSource

__all__ = [
    "AsyncAverager",
    "AsyncStateTransfer",
    "Attribute",
    "Averager",
    "BFloat16",
    "ByName",
    "ByRole",
    "BySize",
    "Codec",
    "CodecChoice",
    "DeclinedError",
    "Device",
    "DownloadedState",
    "EncodedTensors",
    "EncodedTree",
    "ErrorFeedback",
    "ExactNorm",
    "Fence",
    "FixedPeers",
    "Float16",
    "Group",
    "Int2",
    "Int4",
    "Int8",
    "Lossless",
    "Membership",
    "NoContributorsError",
    "NoStateError",
    "Outline",
    "PackedState",
    "RoundFailedError",
    "RoundResult",
    "RoundTimeoutError",
    "SharedState",
    "StateTransfer",
    "TensorChannel",
    "TensorInfo",
    "TensorSource",
    "TopK",
    "WaitList",
    "as_codec",
    "copy_across",
    "copy_to_host",
    "is_out_of_memory",
    "keeping_subnormals",
    "move",
    "name_of_codec",
]
