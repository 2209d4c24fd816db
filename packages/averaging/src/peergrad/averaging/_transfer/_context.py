"""The parts of one download share its arguments and its counts."""

from collections import Counter
from dataclasses import dataclass, field

from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._transfer._limits import TransferLimits
from peergrad.averaging._transfer._messages import StateQuery
from peergrad.averaging._transfer._pacing import DownloadPriority
from peergrad.p2p import AsyncNode, PeerId
from peergrad.utils import ChangeNotifier


@dataclass(frozen=True, kw_only=True)
class DownloadContext:
    """Holds what the parts of one download share."""

    node: AsyncNode
    protocol: str
    limits: TransferLimits
    query: StateQuery
    max_bytes: int
    codec: CodecChoice
    background: bool
    priority: DownloadPriority
    changes: ChangeNotifier = field(default_factory=ChangeNotifier)
    received: Counter[PeerId] = field(default_factory=Counter)
    """It has the bytes that each donor was first to send."""
