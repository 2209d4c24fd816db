"""The limits and timeouts of the membership service."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MembershipLimits:
    """These bound what the membership keeps, and how long it waits."""

    max_frame_bytes: int = 8 * 2**20
    """An invitation holds the metadata of the largest group."""
    max_queued_frames: int = 1024
    """A link that falls this far behind is taken down, since no frame may be dropped."""
    max_attributes: int = 16
    max_attribute_name_characters: int = 64
    link_seconds: float = 20.0
    flush_seconds: float = 1.0
    """Closing waits this long for the last frames to leave."""
    max_fully_linked_peers: int = 64
    """Past this, a partial membership links only to the peers that it is asked for."""

    listing_seconds: float = 90.0
    """A peer stays in the DHT's list this long after its last announcement."""
    withdraw_seconds: float = 1.0
    first_refresh_seconds: float = 1.0
    """Refreshes come quickly at first, while the DHT itself may still be settling."""
    last_refresh_seconds: float = 30.0
    first_retry_seconds: float = 0.1
    last_retry_seconds: float = 10.0
    start_seconds: float = 5.0
    """Listings outlive their peers, so starting must not wait for all of them to answer."""
