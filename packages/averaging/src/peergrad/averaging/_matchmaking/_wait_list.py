"""A wait list names the peers that a search for a group waits for."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Self

from peergrad.p2p import PeerId


class WaitList:
    """It is a `wait_for` that its owner may revise while the call is under way.

    Each peer has a deadline on the node's clock, which may be infinite. The search waits for the
    peer until then, and for at least the call's `patience`.
    """

    def __init__(self, deadlines: Mapping[PeerId, float]) -> None:
        self.deadlines = deadlines
        self._listeners: list[Callable[[], None]] = []

    @classmethod
    def of(cls, peers: Collection[PeerId]) -> Self:
        """Returns a list whose peers get the call's `patience` and no more."""
        return cls(dict.fromkeys(peers, -math.inf))

    def revise(self, deadlines: Mapping[PeerId, float]) -> None:
        self.deadlines = deadlines
        for listener in self._listeners:
            listener()

    @contextmanager
    def reporting_revisions(self, listener: Callable[[], None]) -> Iterator[None]:
        """Calls `listener` after each revision within the block."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)
