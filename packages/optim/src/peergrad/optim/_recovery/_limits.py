"""Defines the limits of what a donor keeps, and of what a joiner will collect."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RecoveryLimits:
    """These bound the memory and the disk space that catching up takes on both sides."""

    memory_allowance_bytes: int = 2**24
    """Past rounds may take this much memory. More go to disk."""
    max_disk_bytes: int = 2**36
    """A peer's temporary files take at most this much, and at most half of the free space."""

    max_logged_rounds: int = 16
    """A peer that has paused for longer loads a snapshot, as it does if that is smaller."""
    max_logged_rounds_for_joiner: int = 1024
    spare_bytes: int = 2**20
    """As many of those as fit in this are always kept, for a peer that we have yet to hear of."""
    absence_seconds: float = 60.0
    """Rounds are kept this long for a peer whose link has dropped."""
    min_logged_rounds: int = 2
    """A snapshot may be a round behind, and one more may commit before it is on its way."""
    max_logged_bytes: int = 2**28
    """Rounds that the disk does not take are dropped once they are past both this and the last."""

    asking_seconds: float = 5.0
    """A declined joiner that has not asked again for this long has been served, or has gone."""
    holding_seconds: float = 10.0
    """A snapshot that was taken inside `step()` waits this long for its joiner."""
    spooled_bytes_per_call: int = 2**28
    """If only `step()` may read the frozen weights, each call writes about this much to disk."""
    spooling_seconds: float = 100.0
    """A request waits this long for those calls, which is less than a transfer allows it."""
    spooling_poll_seconds: float = 0.1
    spooled_seconds: float = 600.0
    """What they have written is kept this long after the last request."""

    max_backlog_rounds: int = 2
    """A joiner gives up once the rounds that its disk does not take are past this and the next."""
    max_backlog_bytes: int = 2**30
    backlog_attempts: int = 3
    backlog_retry_seconds: float = 0.25
    max_setbacks: int = 3
    """So many runs of rounds in a row that leave us further behind show that the link is slow."""
    setback_seconds: float = 60.0
    """Such a run has as many rounds as one request may ask for, or lasts this long."""
    notice_seconds: float = 10.0
    """A long download says this often how it is going, or it would look like a hang."""
