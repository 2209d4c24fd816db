"""Holds what a stream has received, and keeps its flow-control window. It does no I/O."""

from collections import deque
from dataclasses import dataclass

from peergrad.p2p._muxer._frames import INITIAL_WINDOW_BYTES
from peergrad.utils import Clock, ProtocolError

# A stream takes at most this part of what is left at a time, so that later ones can grow too.
BUDGET_PARTS = 16
# Pieces under this size are joined, since each costs an object and pins the message it came in.
SMALL_PIECE_BYTES = 2**14
NO_SPACE = memoryview(b"")


@dataclass
class WindowBudget:
    """Counts the bytes by which the windows of one node's streams may still grow."""

    left: int
    reserve: int = 0
    """Head starts leave this much, since they may lie unused for long."""


class ReceiveBuffer:
    """Bytes go straight to the reader's memory (`space`) if it is waiting, and queue otherwise."""

    def __init__(self, budget: WindowBudget, clock: Clock, max_window: int) -> None:
        self._budget = budget
        self._clock = clock
        self._pieces: deque[memoryview] = deque()
        self._small_tail = bytearray()
        self._window = INITIAL_WINDOW_BYTES
        self._unacknowledged = 0  # The peer has announced these, and has no credit for them yet.
        self._consumed = 0  # The reader has taken this many of them.
        self._last_credit_at = clock()
        self.max_window = max_window
        self.taken = 0
        self.buffered = 0
        self.space = NO_SPACE

    @property
    def received(self) -> int:
        return self.taken + self.buffered

    def expect(self, size: int) -> None:
        """Accounts for a frame before its payload arrives."""
        self._unacknowledged += size
        if self._unacknowledged > self._window:
            raise ProtocolError("the peer sent more than its window allows")

    def put(self, data: memoryview) -> None:
        if direct := min(len(data), len(self.space)):
            self.space[:direct] = data[:direct]
            self.filled(direct)
            data = data[direct:]
        self.buffered += len(data)
        if len(data) < SMALL_PIECE_BYTES:
            self._small_tail += data
        else:
            self._seal_tail()
            self._pieces.append(data)

    def filled(self, size: int) -> None:
        """Accounts for `size` bytes that were written to the start of `space`."""
        self.space = self.space[size:]
        self.taken += size
        self._consumed += size

    def discard(self, size: int) -> None:
        """Accounts for `size` bytes that were not meant for the reader."""
        self._consumed += size

    def fill(self, space: memoryview) -> None:
        """Moves queued bytes into `space`, and keeps the rest of it for bytes to come."""
        self.space = space
        while self.space and self.buffered:
            piece = self.peek()[: len(self.space)]
            self.space[: len(piece)] = piece
            self.space = self.space[len(piece) :]
            self.skip(len(piece))

    def peek(self) -> memoryview:
        """Returns the start of the queue, as far as it lies in one piece."""
        if not self._pieces:
            self._seal_tail()
        return self._pieces[0] if self._pieces else memoryview(b"")

    def skip(self, size: int) -> None:
        """Takes the first `size` bytes of what `peek` returned."""
        piece = self._pieces.popleft()
        if size < len(piece):
            self._pieces.appendleft(piece[size:])
        self.buffered -= size
        self.taken += size
        self._consumed += size

    def take_credit(self, round_trip: float) -> int:
        """Returns the window update that is due, or 0. A window doubles if the reader keeps up."""
        if self._consumed < self._window // 2:
            return 0
        credit, self._consumed = self._consumed, 0
        self._unacknowledged -= credit
        now = self._clock()
        # If half a window lasts two round trips, the window is not what limits the stream.
        if not self.buffered and now - self._last_credit_at < 2 * round_trip:
            credit += self.widen(2 * self._window)
        self._last_credit_at = now
        return credit

    def widen(self, size: int) -> int:
        """Grows the window toward `size`, and returns by how much."""
        wanted = max(min(size, self.max_window) - self._window, 0)
        growth = min(wanted, self._budget.left // BUDGET_PARTS)
        self._window += growth
        self._budget.left -= growth
        return growth

    def add_head_start(self, size: int) -> None:
        """Grows the window by bytes that have been taken from the budget already."""
        self._window += size

    def release(self) -> int:
        """Gives the window's growth back to the budget, and returns what of it was put to use."""
        used = min(self._window, self.max_window, self.received) - INITIAL_WINDOW_BYTES
        self._budget.left += self._window - INITIAL_WINDOW_BYTES
        self._window = INITIAL_WINDOW_BYTES
        return max(used, 0)

    def clear(self) -> None:
        """Drops the bytes that nobody will read."""
        self._pieces.clear()
        self._small_tail = bytearray()
        self.buffered = 0

    def _seal_tail(self) -> None:
        if self._small_tail:
            self._pieces.append(memoryview(self._small_tail))
            self._small_tail = bytearray()
