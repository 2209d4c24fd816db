"""Defines the bounds and timeouts of one node of the table."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DHTLimits:
    """These are this node's own choice. What all nodes must agree on stays a constant."""

    max_stored_bytes: int = 256 * 2**20
    """It bounds the memory that the replicas of others' records take."""
    max_bytes_per_account: int = 64 * 2**20
    """One peer must not be able to fill the node."""
    max_cached_bytes: int = 32 * 2**20
    """It bounds the memory that the results of earlier reads take."""
    max_remembered_writes: int = 10_000
    """It bounds the memory of our own writes, whose versions the next ones must beat."""
    min_remembered_write_seconds: float = 300.0
    """It is longer than a write can be on its way."""

    request_seconds: float = 60.0
    """A dead peer is noticed long before. This is for one that is alive, and slow or stuck."""
    quick_break_seconds: float = 2.0
    """A stream that breaks sooner met a connection that had just closed, so it is retried."""
    slow_answer_seconds: float = 1.0
    """After this long a lookup asks more nodes, and gives up those that have failed before."""
    max_requests_per_lookup: int = 512
    """A million nodes need under a hundred. Broken peers could feed a lookup for ever."""

    first_backoff_seconds: float = 5.0
    """A contact that fails is left alone this long, and twice as long each further time."""
    last_backoff_seconds: float = 60.0
    """It bounds how late a healed partition is noticed."""
    max_backoffs: int = 1024
    """It bounds the memory of failed contacts."""
    lost_member_seconds: float = 24 * 3600.0
    """A lost member of the table may be the way back to the other side of a partition."""
    lost_stranger_seconds: float = 1800.0
    """Any other contact matters only while others go on suggesting it."""
    recent_loss_seconds: float = 600.0
    """A node that is left alone tries those lost within this time before it answers itself."""

    join_attempts: int = 40
    """A seed's node accepts connections a moment before its DHT does."""
    join_retry_seconds: float = 0.25
    first_refresh_seconds: float = 2.0
    """Peers that started together may have missed each other. Later refreshes grow rarer."""
    last_refresh_seconds: float = 600.0
    reconnect_seconds: float = 5.0
    """One lost peer is tried this often, however many there are."""

    replica_check_seconds: float = 30.0
    """A lost replica is noticed within about twice this time."""
    checks_per_comparison: int = 20
    """After so many checks all replicas are compared, in case one has missed a write."""
    forward_seconds: float = 1.0
    """A write that missed a replica waits this long, so that a busy key is passed on once."""
    hand_over_seconds: float = 2.0
    """It bounds how long closing waits to hand the keys on."""
    max_stagger_seconds: float = 10.0
    """It bounds how long a holder waits for another to send a large key first."""
    first_resend_seconds: float = 1.0
    """A node that answers lookups and fails stores keeps coming back into the table."""
    last_resend_seconds: float = 600.0
    failed_send_seconds: float = 3600.0
    """A key that a node has refused is not offered to it again within this time."""
    max_failed_sends: int = 10_000

    relay_addresses_ttl_seconds: float = 900.0
    """The record of a relayed node's addresses lives this long, and is renewed thrice in it."""
    relay_addresses_retry_seconds: float = 1.0
    """The pause doubles with each failure to publish that record."""
