"""What the parts of one download share."""

from collections import Counter
from dataclasses import dataclass, field

from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._transfer._concurrency import Changes
from peergrad.averaging._transfer._messages import Ask
from peergrad.averaging._transfer._pacing import RightOfWay
from peergrad.p2p import AsyncNode, PeerId


@dataclass(frozen=True, kw_only=True)
class Job:
    node: AsyncNode
    protocol: str
    ask: Ask
    max_bytes: int
    codec: CodecChoice
    background: bool
    right_of_way: RightOfWay
    changes: Changes = field(default_factory=Changes)
    received: Counter[PeerId] = field(default_factory=Counter)
    """The bytes that each donor was first to send."""
