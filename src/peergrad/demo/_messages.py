"""What the demo and its peer processes tell each other, a line of JSON at a time."""

import json
from dataclasses import asdict, dataclass
from typing import TypeAlias


@dataclass(frozen=True, kw_only=True)
class Job:
    index: int
    peers: int
    steps: int
    seed_address: str


@dataclass(frozen=True, kw_only=True)
class Progress:
    index: int
    step: int
    loss: float
    samples: int


@dataclass(frozen=True, kw_only=True)
class Outcome:
    peer_id: str
    digest: str
    loss_before: float
    loss_after: float
    sample: str


Message: TypeAlias = Job | Progress | Outcome


def encode(message: Message) -> str:
    return json.dumps([type(message).__name__, asdict(message)])


def decode(line: str | bytes) -> Message:
    kinds: dict[str, type[Message]] = {"Job": Job, "Progress": Progress, "Outcome": Outcome}
    name, fields = json.loads(line)
    return kinds[name](**fields)
