"""The peers that a search for a group waits for."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Self

from peergrad.p2p import PeerId


class WaitList:
    """A `wait_for` that its owner may revise while the call is under way.

    Each peer has a deadline on the node's clock, which may be infinite. The search waits for the
    peer until then, and for at least the call's `patience`.
    """

    def __init__(self, deadlines: Mapping[PeerId, float]) -> None:
        self.deadlines = deadlines
        self.on_revision: Callable[[], None] | None = None
        """The search that is using the list sets it."""

    @classmethod
    def of(cls, peers: Collection[PeerId]) -> Self:
        """Returns a list whose peers get the call's `patience` and no more."""
        return cls(dict.fromkeys(peers, -math.inf))

    def revise(self, deadlines: Mapping[PeerId, float]) -> None:
        self.deadlines = deadlines
        if self.on_revision is not None:
            self.on_revision()
