"""Defines the bounds and timeouts of subflows."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BulkLimits:
    """Bounds a node's subflows, and says how they are tried out."""

    max_subflows: int = 96
    """It is for the whole node. With its connections, that fits 1,024 descriptors."""
    widths: tuple[int, ...] = (0, 4, 16, 32)
    """A channel uses one of these numbers of subflows. Large steps stand out from the noise."""
    min_round_trip_seconds: float = 0.008
    """On a shorter path, one connection recovers from a loss fast enough."""
    min_bytes_per_round_trip: int = 6000
    """One connection keeps four packets under way through any loss that a path can bear."""
    max_unacknowledged_bytes: int = 12 * 2**20
    """All of it may have to fit the control connection's backlog, when that closes."""
    max_early_bytes: int = 2**25
    """It bounds the chunks that have overtaken their announcement on the control connection."""
    max_pending_chunks: int = 2**14
    """It bounds their number, and that of the chunks which are announced and have not come."""

    tick_seconds: float = 0.25
    """Times below are counted in ticks, so that a stall of our loop is blamed on nobody."""
    silent_seconds: float = 3.0
    """A subflow that owes an acknowledgement is dropped after this, and `extra_round_trips`."""
    extra_round_trips: int = 10
    idle_seconds: float = 120.0
    """A subflow that neither side has used for this long is closed."""
    open_seconds: float = 15.0
    """Subflows have this long to open. A request for them may wait behind bulk data."""
    drain_seconds: float = 5.0
    """A node that closes waits this long for what is on its subflows to arrive."""

    warm_up_round_trips: int = 6
    """A sample leaves these out, since TCP's slow start takes about as many."""
    sample_round_trips: int = 10
    min_sample_seconds: float = 0.5
    min_sample_bytes: int = 2**19
    """Less than this would measure the kernel's buffers."""
    min_samples: int = 2
    recent_samples: int = 12
    """A trial is compared with the best of the samples before it, which are so many."""
    wider_gain: float = 1.2
    narrower_gain: float = 0.95
    """A trial is kept only if the node sends so many times as fast with it."""
    drop_factor: float = 2.0
    """If the node's rate falls by this much, the next trial comes at once."""
    first_pause_seconds: float = 4.0
    """After a trial that was undone, the next waits for this much sending."""
    first_clean_pause_seconds: float = 60.0
    """It waits longer on a link that needs no subflows, which each trial slows for a moment."""
    pause_factor: float = 4.0
    max_pause_seconds: float = 600.0
    narrow_after_seconds: float = 60.0
    """Once pauses are this long, every other trial is of fewer subflows."""
