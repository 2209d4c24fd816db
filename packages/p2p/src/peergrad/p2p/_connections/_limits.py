"""Defines the bounds and timeouts of dialling, accepting and keeping connections."""

from dataclasses import dataclass, replace
from typing import Any, Self

USUAL_DESCRIPTORS = 1024


@dataclass(frozen=True, kw_only=True)
class ConnectionLimits:
    """Bounds a node's connections, and the time that making one may take."""

    max_connections: int = 640
    """With the unfinished handshakes, it fits the 1,024 descriptors that a process gets."""
    high_water_connections: int = 512
    """Past this, each new connection retires those that have been idle for longest."""
    max_connections_per_peer: int = 4
    """Dials that cross make two, and each may have a dead predecessor that nobody noticed."""
    max_inbound_handshakes: int = 256
    """Past this, the host with the most unfinished handshakes loses its oldest."""
    handshake_seconds: float = 10.0
    duplicate_key_seconds: float = 1.0
    """A node that restarts after its machine hung waits this long, beyond two round trips."""
    negotiation_seconds: float = 30.0
    """A peer that opens a stream must propose a protocol within this time."""

    connect_seconds: float = 5.0
    """It bounds the wait for one address to accept."""
    stagger_seconds: float = 0.25
    """An address gets this head start over the next, as in RFC 8305."""
    greeting_seconds: float = 5.0
    """Most listeners speak first, but the specification lets them wait for us."""
    limited_circuit_seconds: float = 2.0
    """A circuit that its relay will cut waits this long for one that has no limit."""
    punch_retries: int = 10
    """A host with no firewall refuses a hole punch that comes before its own."""
    punch_retry_seconds: float = 0.05
    refusal_warning_seconds: float = 600.0
    """Refusals by peers are logged at most this often."""

    max_known_peers: int = 10_000
    """It bounds the memory of the address book."""
    max_addresses_per_peer: int = 16
    address_seconds: float = 24 * 3600.0
    """An address is forgotten after this time, unless it is added again."""

    join_seconds: float = 10.0
    """It is long enough for a seed that is started at the same moment."""
    join_retry_seconds: float = 0.25

    def within(self, descriptors: int) -> Self:
        """With fewer descriptors than usual, a node must still leave some for the user's files."""
        names = "max_connections", "high_water_connections", "max_inbound_handshakes"
        part = min(descriptors / USUAL_DESCRIPTORS, 1)
        scaled: dict[str, Any] = {name: max(int(part * getattr(self, name)), 1) for name in names}
        return replace(self, **scaled)
