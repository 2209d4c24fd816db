"""Notices a peer that has gone silent, since TCP would wait for minutes."""

import asyncio
from collections.abc import Callable
from contextvars import copy_context

from peergrad.p2p._transport._socket import Socket

TICK_SECONDS = 0.5
PING_AFTER_TICKS = 2
# Ticks are counted, not seconds, so that a stall of our own loop is blamed on nobody.
SILENT_TICKS = 10
# A packet that is lost twice in a full queue holds up all behind it for about this long.
EXTRA_ROUND_TRIPS = 6
# A circuit always gets this many, since it shares its way with others, and since the relay resets
# it as soon as the far end is lost.
MAX_SILENT_TICKS = 60


class Watchdog:
    """Runs while the connection is in use. Any byte received counts as life.

    It also pings when we have sent nothing: the peer's own pings may be stuck behind its upload.
    """

    def __init__(
        self,
        socket: Socket,
        *,
        in_use: Callable[[], bool],
        round_trip: Callable[[], float],
        send_ping: Callable[[], None],
    ) -> None:
        self._socket = socket
        self._context = copy_context()  # The node's, whoever opens the stream that starts us.
        self._in_use = in_use
        self._round_trip = round_trip
        self._send_ping = send_ping
        self._timer: asyncio.TimerHandle | None = None
        self._received = self._sent = 0
        self._silent_ticks = self._quiet_ticks = 0

    def start(self) -> None:
        if self._timer is None:
            self._received, self._sent = self._socket.bytes_received, self._socket.bytes_sent
            self._timer = asyncio.get_running_loop().call_later(
                TICK_SECONDS, self._tick, context=self._context
            )

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _tick(self) -> None:
        self._timer = None
        socket = self._socket
        self._silent_ticks = 0 if socket.bytes_received > self._received else self._silent_ticks + 1
        self._quiet_ticks = 0 if socket.bytes_sent > self._sent else self._quiet_ticks + 1
        if self._silent_ticks >= self._patience():
            socket.abort(f"the peer was silent for {self._silent_ticks * TICK_SECONDS:g} s")
            return
        # A suspicion is followed up even if the callers have given up, or they would be sent
        # to a dead connection for ever.
        if self._in_use() or self._silent_ticks:
            self.start()
            if PING_AFTER_TICKS in (self._silent_ticks, self._quiet_ticks):
                self._send_ping()

    def _patience(self) -> int:
        extra = int(EXTRA_ROUND_TRIPS * self._round_trip() / TICK_SECONDS)
        return (
            MAX_SILENT_TICKS if self._socket.relay else min(SILENT_TICKS + extra, MAX_SILENT_TICKS)
        )
