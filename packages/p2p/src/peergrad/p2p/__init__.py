"""Encrypted, multiplexed connections between peers, and typed remote calls over them."""

from peergrad.p2p._address import Address, Addresses
from peergrad.p2p._admission import Admission, Applicant
from peergrad.p2p._blocking import Node
from peergrad.p2p._errors import (
    AdmissionError,
    BrokenStreamError,
    IdentityInUseError,
    RefusedError,
    RemoteError,
    UnreachableError,
    UnsupportedProtocolError,
)
from peergrad.p2p._flags import add_node_flags, node_options_from
from peergrad.p2p._identify import PeerInfo
from peergrad.p2p._identity import Identity, verify_signature
from peergrad.p2p._nat._presence import Reachability
from peergrad.p2p._nat._relay_limits import RelayLimits, RelayUsage
from peergrad.p2p._network import Listener, Network
from peergrad.p2p._node import AsyncNode
from peergrad.p2p._options import NodeOptions
from peergrad.p2p._peer_id import PeerId
from peergrad.p2p._perf import Bandwidth
from peergrad.p2p._service import Service, rpc
from peergrad.p2p._stream import Stream
from peergrad.p2p._token import Token
from peergrad.p2p._token_admission import TokenAdmission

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
    "rpc",
    "verify_signature",
]
