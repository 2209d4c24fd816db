"""This module defines the peers' work, and the log that each peer keeps of it.

Times are of `time.monotonic`, which on Linux is one clock for all processes.
"""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

PEERS = 4
MODEL_VALUES = 2_500_000
BATCH_SIZE = 8
BATCH_SECONDS = 0.05
STEP_SECONDS = 2.0
TARGET_BATCH_SIZE = BATCH_SIZE * PEERS * round(STEP_SECONDS / BATCH_SECONDS)
# Training goes on after the timed part, until its last batches have had their chance to count.
# Delayed updates take two steps, and hivemind counts a step before it has applied it.
SETTLING_STEPS = 3
SETTLING_SECONDS = 120.0


@dataclass(frozen=True, kw_only=True)
class Job:
    """Tells one process which system to run, and where to log."""

    system: str
    seconds: float
    processes: int
    """The first peers and all the replacements."""
    number: int
    log_path: str

    @property
    def max_batches(self) -> int:
        """Of one peer."""
        return math.ceil((self.seconds + SETTLING_SECONDS) / BATCH_SECONDS)

    @property
    def batch_ids(self) -> range:
        return range(self.number * self.max_batches, (self.number + 1) * self.max_batches)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Records one batch that a peer has computed."""

    id: int
    step: int
    """What the peer's step counter showed."""
    ended_at: float


@dataclass(frozen=True, kw_only=True)
class State:
    """Records the weights after a step. The timed part leaves out the last two, costly fields."""

    step: int
    batch_ids: list[int]
    """The batches that have moved these weights."""
    digest: str | None = None
    samples: int | None = None
    """The system's own count of the samples behind the weights, if it keeps one."""


def encode(entry: Batch | State) -> str:
    return json.dumps([type(entry).__name__, vars(entry)]) + "\n"


@dataclass(frozen=True)
class Log:
    """Holds all the batches and states that one peer has recorded."""

    batches: list[Batch] = field(default_factory=list)
    states: list[State] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        log = cls()
        for line in path.read_text().split("\n")[:-1]:  # A kill may cut the last one short.
            kind, fields = json.loads(line)
            if kind == Batch.__name__:
                log.batches.append(Batch(**fields))
            else:
                log.states.append(State(**fields))
        return log
