"""Gathers the bounds and timeouts of all of a node's subsystems."""

from dataclasses import dataclass, field
from typing import Self

from peergrad.p2p._admission._limits import AdmissionLimits
from peergrad.p2p._bulk._limits import BulkLimits
from peergrad.p2p._connections._limits import USUAL_DESCRIPTORS, ConnectionLimits
from peergrad.p2p._muxer._limits import MuxerLimits
from peergrad.p2p._nat._limits import NatLimits
from peergrad.p2p._protocols._limits import ProtocolLimits
from peergrad.p2p._rpc._server import RpcLimits
from peergrad.p2p._transport._descriptors import ask_for_descriptors
from peergrad.p2p._transport._socket import SocketLimits


@dataclass(frozen=True, kw_only=True)
class NodeLimits:
    """Tests pass it as a node's `limits`. It is no part of the documented interface."""

    socket: SocketLimits = field(default_factory=SocketLimits)
    bulk: BulkLimits = field(default_factory=BulkLimits)
    muxer: MuxerLimits = field(default_factory=MuxerLimits)
    admission: AdmissionLimits = field(default_factory=AdmissionLimits)
    connections: ConnectionLimits = field(default_factory=ConnectionLimits)
    protocols: ProtocolLimits = field(default_factory=ProtocolLimits)
    nat: NatLimits = field(default_factory=NatLimits)
    rpc: RpcLimits = field(default_factory=RpcLimits)

    @classmethod
    def for_this_process(cls) -> Self:
        return cls(connections=ConnectionLimits().within(ask_for_descriptors(USUAL_DESCRIPTORS)))
