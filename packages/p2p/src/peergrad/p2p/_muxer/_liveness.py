"""Measures a session's round trip, and notices a peer that has gone silent.

TCP would wait for minutes. Here any byte received counts as life, so a peer whose answer is stuck
behind its own upload is kept. A peer that sends nothing though it is pinged loses its socket.
"""

import asyncio
from collections.abc import Callable
from contextvars import copy_context

from peergrad.p2p._bulk._channel import BulkChannel
from peergrad.p2p._muxer._frames import ACK, SYN, FrameType, Header
from peergrad.p2p._muxer._limits import MuxerLimits
from peergrad.p2p._muxer._writer import FrameWriter
from peergrad.p2p._transport._socket import Socket
from peergrad.utils import Clock, wait_at_most

# On a short path, it is the peers' scheduling that delays a window update.
MIN_ROUND_TRIP_SECONDS = 0.005
# The peer echoes a ping's value, which tells us what the ping was for.
_PLAIN_PING, _TIMED_PING, _AWAITED_PING = range(3)


class Pinger:
    """Sends and answers the ping frames of one session."""

    def __init__(
        self, writer: FrameWriter, socket: Socket, clock: Clock, round_trip: float
    ) -> None:
        self._writer = writer
        self._socket = socket
        self._clock = clock
        self._timed_ping_sent_at: float | None = None
        self._answered = asyncio.Event()
        self._is_stopped = False
        self.round_trip = max(round_trip, MIN_ROUND_TRIP_SECONDS)
        """Under load it is many times the idle one, since pings queue behind data."""
        self.min_round_trip = self.round_trip

    @property
    def is_path_long(self) -> bool:
        return self.min_round_trip > MIN_ROUND_TRIP_SECONDS

    def measure(self) -> None:
        """Starts to measure `round_trip`, unless a measurement is under way."""
        if self._timed_ping_sent_at is None:
            self._timed_ping_sent_at = self._clock()
            self._send(_TIMED_PING)

    def ping(self) -> None:
        """Gives the peer a reason to send something."""
        if self._timed_ping_sent_at is None:
            self.measure()
        else:
            self._send(_PLAIN_PING)

    async def is_alive(self, seconds: float) -> bool:
        """Tells whether the peer answers a ping within `seconds`, or is still sending by then."""
        self._answered.clear()
        self._send(_AWAITED_PING)
        for _ in range(2):  # What arrives in the first half may have been a dead peer's last bytes.
            received = self._socket.bytes_received
            if self._is_stopped or await wait_at_most(seconds / 2, self._answered.wait()):
                return not self._is_stopped
        return self._socket.bytes_received > received

    def receive(self, header: Header) -> None:
        if header.flags & SYN:
            self._writer.send(header._replace(flags=ACK))
        elif header.length == _AWAITED_PING:
            self._answered.set()
        elif header.length == _TIMED_PING and self._timed_ping_sent_at is not None:
            self.round_trip = max(self._clock() - self._timed_ping_sent_at, MIN_ROUND_TRIP_SECONDS)
            self.min_round_trip = min(self.min_round_trip, self.round_trip)
            self._timed_ping_sent_at = None

    def stop(self) -> None:
        self._is_stopped = True
        self._answered.set()

    def _send(self, value: int) -> None:
        self._writer.send(Header(FrameType.PING, SYN, 0, value))


class Watchdog:
    """Aborts the socket of a silent peer. It runs only while the session is in use.

    It also pings when we have sent nothing: the peer's own pings may be stuck behind its upload.
    """

    def __init__(
        self,
        socket: Socket,
        pinger: Pinger,
        bulk: BulkChannel | None,
        limits: MuxerLimits,
        *,
        in_use: Callable[[], bool],
    ) -> None:
        self._socket = socket
        self._pinger = pinger
        self._bulk = bulk
        self._limits = limits
        self._in_use = in_use
        self._context = copy_context()  # It is the node's, whoever opens the stream that starts us.
        self._timer: asyncio.TimerHandle | None = None
        self._received = self._sent = 0
        self._silent_ticks = self._quiet_ticks = 0

    def start(self) -> None:
        if self._timer is None:
            self._received, self._sent = self._bytes_received, self._socket.bytes_sent
            self._timer = asyncio.get_running_loop().call_later(
                self._limits.tick_seconds,
                self._socket.call_or_abort,
                self._tick,
                context=self._context,
            )

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    @property
    def _bytes_received(self) -> int:
        return self._socket.bytes_received + (self._bulk.bytes_arrived if self._bulk else 0)

    def _tick(self) -> None:
        self._timer = None
        socket, limits = self._socket, self._limits
        self._silent_ticks = 0 if self._bytes_received > self._received else self._silent_ticks + 1
        self._quiet_ticks = 0 if socket.bytes_sent > self._sent else self._quiet_ticks + 1
        if self._silent_ticks >= self._allowed_ticks():
            socket.abort(f"the peer was silent for {self._silent_ticks * limits.tick_seconds:g} s")
            return
        # A suspicion is followed up even if the callers have given up, or they would be sent
        # to a dead connection for ever.
        if self._in_use() or self._silent_ticks:
            self.start()
            if limits.ping_after_ticks in (self._silent_ticks, self._quiet_ticks):
                self._pinger.ping()

    def _allowed_ticks(self) -> int:
        limits = self._limits
        if self._socket.relay:
            return limits.max_silent_ticks
        extra = int(limits.extra_round_trips * self._pinger.round_trip / limits.tick_seconds)
        return min(limits.silent_ticks + extra, limits.max_silent_ticks)
