"""The run as `/status.json` gives it. docs/monitor.md explains the fields, which must stay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Peer:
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
class Round:
    step: int
    id: str
    samples: int
    contributors: int
    attempts: int
    seconds: Mapping[str, float]
    bytes_sent: int
    excluded: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Exclusion:
    id: str
    name: str | None
    reason: str
    rounds: int
    last_step: int


@dataclass(frozen=True, kw_only=True)
class Totals:
    rounds: int = 0
    bytes_sent: int = 0
    exclusions: int = 0


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    step: int | None
    saved_at: float | None
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Report:
    run_id: str
    global_step: int
    total_samples: int
    samples: int
    target_samples: int
    seconds_to_next_step: float | None
    samples_per_second: float
    counted_samples_per_second: float | None
    values: Mapping[str, float]
    peers: Sequence[Peer]
    rounds: Sequence[Round]
    exclusions: Sequence[Exclusion]
    totals: Totals
    checkpoints: Checkpoints | None = None
