"""Encrypted, multiplexed connections between peers, and typed remote calls over them."""

from peergrad.p2p._address import Address, Addresses
from peergrad.p2p._blocking import Node
from peergrad.p2p._errors import (
    BrokenStreamError,
    RemoteError,
    UnreachableError,
    UnsupportedProtocolError,
)
from peergrad.p2p._identify import PeerInfo
from peergrad.p2p._identity import Identity
from peergrad.p2p._network import Listener, Network
from peergrad.p2p._node import AsyncNode, NodeOptions
from peergrad.p2p._peer_id import PeerId
from peergrad.p2p._service import Service, rpc
from peergrad.p2p._stream import Stream

__all__ = [
    "Address",
    "Addresses",
    "AsyncNode",
    "BrokenStreamError",
    "Identity",
    "Listener",
    "Network",
    "Node",
    "NodeOptions",
    "PeerId",
    "PeerInfo",
    "RemoteError",
    "Service",
    "Stream",
    "UnreachableError",
    "UnsupportedProtocolError",
    "rpc",
]
