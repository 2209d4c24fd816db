"""What the demo and its peer processes tell each other, a line of JSON at a time."""

import json
from dataclasses import asdict, dataclass
from typing import TypeAlias, get_args


@dataclass(frozen=True, kw_only=True)
class Job:
    number: int
    """Counts from 1. A replacement gets a new one."""
    peers: int
    min_peers: int
    steps: int
    strategy: str
    codec: str
    seed_address: str


@dataclass(frozen=True, kw_only=True)
class Joined:
    """The peer holds the run's state, and waits to be told to begin."""

    step: int
    held_out_loss: float


@dataclass(frozen=True, kw_only=True)
class Progress:
    step: int
    loss: float
    samples: int


@dataclass(frozen=True, kw_only=True)
class Outcome:
    peer_id: str
    digest: str
    held_out_loss: float
    sample: str
    bytes_sent: int
    """Of tensor data, in rounds."""


@dataclass(frozen=True, kw_only=True)
class Logged:
    text: str


Message: TypeAlias = Job | Joined | Progress | Outcome | Logged


def encode(message: Message) -> str:
    return json.dumps([type(message).__name__, asdict(message)])


def decode(line: str | bytes) -> Message:
    kinds: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}
    name, fields = json.loads(line)
    return kinds[name](**fields)
