"""Defines the bounds and timeouts of streams and sessions."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MuxerLimits:
    """These are one node's own choice. What yamux specifies stays a constant."""

    max_outbound_streams: int = 256
    """It holds for each session. Callers past it wait."""
    max_inbound_streams: int = 512
    """It leaves room beyond the peer's own limit, for streams that are winding down."""
    linger_seconds: float = 60.0
    """A stream that we have closed is reset if the peer has not finished with it by then."""
    max_window_bytes: int = 16 * 2**20
    """It is enough for 1.3 Gbit/s over a round trip of 100 ms."""
    window_budget_bytes: int = 256 * 2**20
    """It bounds what all of a node's windows add up to, beyond their initial size."""
    max_head_start_bytes: int = 2 * 2**20
    """With the initial window, it lasts a round trip of 100 ms at about 190 Mbit/s."""

    tick_seconds: float = 0.5
    """The watchdog counts ticks, not seconds, so a stall of our loop is blamed on nobody."""
    ping_after_ticks: int = 2
    """The peer is pinged after so many ticks with nothing received, or nothing sent."""
    silent_ticks: int = 10
    """A peer that is silent for so many ticks, and `extra_round_trips`, is dropped."""
    extra_round_trips: int = 6
    """A packet that is lost twice in a full queue holds up all behind it about this long."""
    max_silent_ticks: int = 60
    """A circuit always gets so many: it shares its way, and the relay reports a lost end."""
