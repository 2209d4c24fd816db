"""Defines the bounds and timeouts of identify, ping and perf."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ProtocolLimits:
    """Bounds how long these protocols may take, and what a peer can make them cost."""

    query_seconds: float = 30.0
    """It is for ping and identify, which a live peer answers at once."""
    ping_idle_seconds: float = 60.0
    """A peer may keep its ping stream open this long between pings."""
    perf_sample_seconds: float = 3.0
    """A measurement sends for this long in each direction, unless it runs out of bytes."""
    perf_seconds: float = 60.0
    """It bounds a whole measurement, with the wait for its turn."""
    max_perfs_at_once: int = 4
    """Further measurements wait, since each takes the whole link."""
