"""Carries some of a finished stream's window over to a later stream of its session.

A new stream stalls after its initial window, until the peer's first update comes. On a long path
that wastes most of a round trip for each stream. So when a stream that had grown ends, its receiver
grants the session a *head start*, which the sender may claim for a later stream. Only two of our
own peers do this, since yamux has no such frame.
"""

from collections.abc import Callable

from peergrad.p2p._muxer._frames import FrameType, Header
from peergrad.p2p._muxer._receive_buffer import WindowBudget
from peergrad.utils import ProtocolError

# A grant is for the whole session. A claim names its stream.
SESSION_ID = 0


class HeadStart:
    """Keeps the accounts of both directions. What we have granted counts against the budget."""

    def __init__(
        self, budget: WindowBudget, max_bytes: int, send: Callable[[Header], None]
    ) -> None:
        self._budget = budget
        self._max_bytes = max_bytes
        self._send = send
        self._ours = self._theirs = 0

    def grant(self, size: int) -> None:
        """Brings what the peer may claim up to `size` bytes, as far as the limits allow."""
        wanted = min(size, self._max_bytes) - self._theirs
        if (growth := min(wanted, self._budget.left - self._budget.reserve)) > 0:
            self._theirs += growth
            self._budget.left -= growth
            self._send(Header(FrameType.HEAD_START, 0, SESSION_ID, growth))

    def claim(self, stream_id: int) -> int:
        """Returns by how much that stream's window has grown for us."""
        if size := min(self._ours, self._max_bytes):
            self._ours -= size
            self._send(Header(FrameType.HEAD_START, 0, stream_id, size))
        return size

    def receive(self, header: Header, widen: Callable[[int], None] | None) -> None:
        """`widen` takes over a claim and its part of the budget, unless its stream has ended."""
        if header.stream_id == SESSION_ID:
            self._ours += header.length
            return
        if header.length > self._theirs:
            raise ProtocolError("the peer claimed a head start that it was not granted")
        self._theirs -= header.length
        if widen is None:
            self._budget.left += header.length
        else:
            widen(header.length)

    def close(self) -> None:
        self._budget.left += self._theirs
        self._ours = self._theirs = self._max_bytes = 0
