"""State transfer takes its limits and timeouts as one object."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TransferLimits:
    """These bound the memory and the waits of a donor, and of a download."""

    max_uploads: int = 64
    """Those that linger count too, since each may hold a state."""
    provide_seconds: float = 120
    """A donor's `provide` may have to wait for a training step."""
    send_seconds: float = 600
    """It is for one chunk or manifest. Only a downloader that has stopped reading takes so long."""
    silence_seconds: float = 60
    """A donor gives up a downloader that has missed several keepalives."""
    linger_seconds: float = 30
    """A donor keeps its state this long after a stream breaks, and a downloader redials as long."""

    connect_seconds: float = 60
    """It leaves time for a dial, a lookup of the donor's addresses, and a second dial."""
    answer_seconds: float = 180
    """It leaves time for `provide`, and then to hash the state and send the manifest."""
    keepalive_seconds: float = 10
    """A download that has paused says this often that it still wants the state."""
    stall_seconds: float = 30
    """A donor that owes chunks, and sends nothing for this long, is dropped."""
    redial_seconds: float = 1
    """It keeps a donor whose dials fail at once from being dialled without a pause."""
    max_fruitless_streams: int = 3
    """A donor is dropped once this many streams in a row break before they bring a chunk."""

    patience_bytes_per_second: int = 16 * 2**20
    """After the first manifest, others are awaited for as long as its state would take at this
    speed, since the less there is to fetch, the less a better choice is worth."""
    min_patience_seconds: float = 0.05
    max_patience_seconds: float = 1.0
    max_manifests: int = 16
    """Donors that keep breaking off and coming back with a newer state must not hold us up."""

    max_donors: int = 4
    """So many are asked at once, and the rest are spares."""
    max_slow_replacements: int = 8
    """If it is our own link that is slow, no donor will do better."""
    speed_seconds: int = 10
    """A donor is judged once it has had something to send for this long."""
    min_donor_bytes_per_second: int = 2**14
    """Below this, even starting again with another state is better."""
    lag_factor: float = 10
    """A donor that is this many times slower than another makes way for a spare."""

    max_owed_bytes: int = 32 * 2**20
    """It is as large as a stream's window can grow, and as much again."""
    min_owed_bytes: int = 2**18
    """A donor may owe this much before anything is known of its speed."""
    slack_seconds: float = 0.25
    """It may owe this long's worth beyond two round trips', to bridge delays on either side."""
    background_min_owed_bytes: int = 2**15
    background_slack_seconds: float = 0.03
    """What a background download has requested is what a foreground one must wait behind."""
    max_round_trip_seconds: float = 1.0
    """An answer that took longer than this says more about `provide` than about the path."""
