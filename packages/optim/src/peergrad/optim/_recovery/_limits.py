"""Defines the limits of what a donor keeps, and of what a joiner will collect."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RecoveryLimits:
    """These bound the memory that catching up takes on both sides."""

    min_logged_rounds: int = 2
    """A snapshot may be a round behind, and one more may commit before it is on its way."""
    max_logged_rounds: int = 16
    max_logged_rounds_for_joiner: int = 1024
    max_logged_bytes: int = 2**28
    max_snapshots: int = 3
    """Joiners that come at different steps need one each. Past both limits, they share or wait."""
    max_snapshot_bytes: int = 2**31
    snapshot_wait_seconds: float = 1.0
    """A joiner that must wait for an upload to end looks again this often."""
    asking_seconds: float = 5.0
    """A declined joiner that has not asked again for this long has been served, or has gone."""
    holding_seconds: float = 10.0
    """A snapshot that was taken inside `step()` waits this long for its joiner."""

    max_backlog_rounds: int = 16
    """A backlog is too long once it is past both this and the next."""
    max_backlog_bytes: int = 2**30
    backlog_attempts: int = 3
    backlog_retry_seconds: float = 0.25
    max_setbacks: int = 3
    """So many full requests in a row that leave us further behind show that the link is slow."""
    notice_seconds: float = 10.0
    """A long download says this often how it is going, or it would look like a hang."""
