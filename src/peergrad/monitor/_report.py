"""`/status.json` has this form. The fields in docs/reference/monitor-routes.md must stay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum


class RunState(StrEnum):
    """A run is in one of these."""

    NOT_BEGUN = "not_begun"
    TRAINING = "training"
    WAITING_FOR_PEERS = "waiting_for_peers"
    STALLED = "stalled"
    TRAINERS_GONE = "trainers_gone"
    FINISHED = "finished"
    UNKNOWN = "unknown"


@dataclass(frozen=True, kw_only=True)
class PeerEntry:
    """Describes a trainer or a helper, which may have gone."""

    id: str
    name: str | None
    activity: str
    step: int
    samples: int
    samples_per_second: float
    contributed_samples: int
    relayed: bool
    relayed_links: int
    values: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class StageEntry:
    """Describes one stage of a pipeline. Peers go by their ids."""

    index: int
    replicas: Sequence[str]
    loading: Sequence[str]
    is_vacant: bool
    is_paused: bool
    queued: int
    batches_per_second: float | None
    utilization: float | None


@dataclass(frozen=True, kw_only=True)
class RoundEntry:
    """Describes one round, from the reports of all its members."""

    step: int
    id: str
    samples: int
    contributors: int
    attempts: int
    seconds: Mapping[str, float]
    bytes_sent: int
    excluded: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class ExclusionEntry:
    """Counts the rounds that left one peer out for one reason."""

    id: str
    name: str | None
    reason: str
    rounds: int
    last_step: int


@dataclass(frozen=True, kw_only=True)
class RoundTotals:
    """Sums over all the rounds that the monitor has heard of."""

    rounds: int = 0
    bytes_sent: int = 0
    exclusions: int = 0


@dataclass(frozen=True, kw_only=True)
class CheckpointStatus:
    """Says which checkpoint is the latest, and why the last try failed, if it did."""

    step: int | None
    saved_at: float | None
    error: str | None


@dataclass(frozen=True, kw_only=True)
class RunReport:
    """Describes the whole run at one moment."""

    run_id: str
    state: RunState
    state_text: str
    state_since: float
    stalled_on: Sequence[str]
    other_runs: Sequence[str]
    global_step: int
    total_samples: int
    samples: int
    target_samples: int
    seconds_to_next_step: float | None
    samples_per_second: float
    counted_samples_per_second: float | None
    values: Mapping[str, float]
    peers: Sequence[PeerEntry]
    rounds: Sequence[RoundEntry]
    exclusions: Sequence[ExclusionEntry]
    totals: RoundTotals
    stages: Sequence[StageEntry] = ()
    bottleneck: int | None = None
    checkpoints: CheckpointStatus | None = None
