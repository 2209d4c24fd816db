"""The membership service takes its limits and timeouts as one object."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MembershipLimits:
    """These bound what the membership keeps, and how long it waits."""

    max_frame_bytes: int = 12 * 2**20
    """An invitation holds the metadata of the largest group."""
    max_queued_frames: int = 1024
    """A link that falls this far behind is taken down, since no frame may be dropped."""
    max_attributes: int = 16
    """With the next, it bounds what we keep of attributes that we do not read."""
    max_attribute_name_characters: int = 64
    link_seconds: float = 20.0
    """It leaves time for a dial through a relay, and for both greetings."""
    flush_seconds: float = 1.0
    """Closing waits this long for the last frames to leave."""
    max_fully_linked_peers: int = 64
    """Past this, a partial membership links only to the peers that it is asked for."""
    max_unpaced_peers: int = 8
    notice_seconds_per_peer: float = 0.0005
    """Each peer beyond those adds this to the time between two notices of new values."""

    listing_seconds: float = 90.0
    """A peer stays in the DHT's list this long after its last announcement."""
    withdraw_seconds: float = 1.0
    """Closing must be quick, and a listing expires by itself."""
    first_refresh_seconds: float = 1.0
    """Refreshes come quickly at first, while the DHT itself may still be settling."""
    last_refresh_seconds: float = 30.0
    """Each refresh renews our listing, which therefore outlasts one that fails."""
    readers_per_refresh: int = 8
    """In a swarm that is not changing, about so many peers read the list when they renew it."""
    first_retry_seconds: float = 0.1
    """A link that is down is tried after this long, and twice as long each further time."""
    retry_seconds_per_peer: float = 0.05
    """Later tries are this far apart for each peer, since all look for one that has died."""
    last_retry_seconds: float = 10.0
    """It bounds how late a healed partition is noticed."""
    detour_after_seconds: float = 2.0
    """A new dial to a peer that was lost gets this head start over a circuit."""
    relink_seconds: float = 15.0
    """No group forms for up to this long without a peer whose relay has died."""
    start_seconds: float = 5.0
    """Listings outlive their peers, so starting must not wait for all of them to answer."""
