"""Gives peers encrypted, multiplexed connections, and typed remote calls over them."""

from peergrad.p2p._admission._rule import Admission, Applicant
from peergrad.p2p._admission._token import Token
from peergrad.p2p._admission._token_admission import TokenAdmission
from peergrad.p2p._base._address import Address, Addresses
from peergrad.p2p._base._errors import (
    AdmissionError,
    BrokenStreamError,
    IdentityInUseError,
    RefusedError,
    RemoteError,
    UnreachableError,
    UnsupportedProtocolError,
)
from peergrad.p2p._base._framing import parse_protobuf
from peergrad.p2p._base._identity import Identity, verify_signature
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._nat._reachability import Reachability
from peergrad.p2p._nat._relay_limits import RelayLimits, RelayUsage
from peergrad.p2p._node._blocking import Node
from peergrad.p2p._node._flags import add_node_flags, node_options_from
from peergrad.p2p._node._node import AsyncNode
from peergrad.p2p._node._options import NodeOptions
from peergrad.p2p._protocols._identify import PeerInfo
from peergrad.p2p._protocols._perf import Bandwidth
from peergrad.p2p._rpc._service import Service, rpc
from peergrad.p2p._transport._network import Listener, Network

__all__ = [
    "Address",
    "Addresses",
    "Admission",
    "AdmissionError",
    "Applicant",
    "AsyncNode",
    "Bandwidth",
    "BrokenStreamError",
    "Identity",
    "IdentityInUseError",
    "Listener",
    "Network",
    "Node",
    "NodeOptions",
    "PeerId",
    "PeerInfo",
    "Reachability",
    "RefusedError",
    "RelayLimits",
    "RelayUsage",
    "RemoteError",
    "Service",
    "Stream",
    "Token",
    "TokenAdmission",
    "UnreachableError",
    "UnsupportedProtocolError",
    "add_node_flags",
    "node_options_from",
    "parse_protobuf",
    "rpc",
    "verify_signature",
]
