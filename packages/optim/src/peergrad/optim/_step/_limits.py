"""Defines the limits and timeouts of the step's protocol."""

from dataclasses import dataclass, field

from peergrad.optim._recovery._limits import RecoveryLimits


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    """These say how long a step waits for each peer, and how it treats donors that fail."""

    patience_batches: int = 3
    """A step waits for a peer for this many of its batches, within the next two bounds."""
    min_patience_seconds: float = 5.0
    max_patience_seconds: float = 600.0
    joining_patience_seconds: float = 30.0
    """A peer gets this much more while it replays, and for its first batch of a new run."""
    prepared_bytes_per_second: int = 2**25
    """The others get time to copy and encode their tensors at this rate, which suits a slow CPU."""
    replay_exchanges: int = 2
    """A peer gets the time of this many exchanges to download a round, as its link may be slow."""
    max_inline_bytes: int = 2**18
    """A contribution up to this size is handled on the loop, as a thread would take longer."""

    retry_seconds: float = 0.25
    """We pause this long after an attempt that came to nothing, so that we cannot spin."""
    declined_retry_seconds: float = 0.5
    """A donor that has declined is asked again this often, which tells it that we still wait."""
    attempts_per_donor: int = 3
    """A history competes only while it is served, so a donor that fails this often is ignored."""
    ignore_donor_seconds: float = 30.0
    max_lost_races: int = 3
    """A joiner gives up once the run has outrun this many of its downloads in a row."""

    first_notice_seconds: float = 5.0
    """A peer that waits for a state says why after this long, and then at the next interval."""
    notice_seconds: float = 30.0
    inquiry_seconds: float = 2.0
    """A newcomer asks this often after the listed peers that do not answer."""
    other_version_seconds: float = 10.0
    """When some peers speak another wire version, the silent rest have this long to answer."""
    relisting_seconds: float = 65.0
    """After an outage, peers take this long to renew their listings, and we to read them."""

    end_patience_seconds: float = 5.0
    """A peer that has missed the run's end waits this long for a holder of the final state."""

    recovery: RecoveryLimits = field(default_factory=RecoveryLimits)
