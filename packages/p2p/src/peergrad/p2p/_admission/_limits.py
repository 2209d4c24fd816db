"""Defines the bounds and timeouts of admission."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class AdmissionLimits:
    """Bounds how long a rule and an update of credentials may take, and what is remembered."""

    check_seconds: float = 10.0
    """A rule that has given no verdict by then counts as a refusal."""
    min_recheck_seconds: float = 0.01
    """A rule that grants less would keep the loop busy."""
    update_seconds: float = 60.0
    """New credentials may be large, and wait behind bulk data."""
    update_retry_seconds: float = 5.0
    flush_seconds: float = 5.0
    """It bounds how long closing waits to hand new credentials on."""
    max_vouched_addresses: int = 40_000
    """It bounds the memory of the private addresses that a node of an open swarm may dial."""
    vouched_seconds: float = 24 * 3600.0
