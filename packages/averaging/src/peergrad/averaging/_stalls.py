"""A live peer is not always one that makes progress, so a peer that owes data must send some."""

from peergrad.p2p import Stream

TICK_SECONDS = 1


class StallCounter:
    """Counts for how long one stream has owed data and brought none.

    Its owner sleeps for `TICK_SECONDS`, and then calls `take_progress` and `tick`. Ticks are
    counted, and the clock is not read, so that a stall of our own loop is blamed on nobody.
    """

    def __init__(self, stream: Stream, limit_seconds: float) -> None:
        self.limit_seconds = limit_seconds
        self._stream = stream
        self._bytes_seen = stream.bytes_received
        self._silent_ticks = 0

    @property
    def has_stalled(self) -> bool:
        return self._silent_ticks * TICK_SECONDS >= self.limit_seconds

    def take_progress(self) -> int:
        """Returns how many bytes have arrived since the last call."""
        seen, self._bytes_seen = self._bytes_seen, self._stream.bytes_received
        return self._bytes_seen - seen

    def tick(self, *, is_silent: bool) -> None:
        self._silent_ticks = self._silent_ticks + 1 if is_silent else 0
