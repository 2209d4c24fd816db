"""What a demo tells its peer processes and other demos, and they it, as lines of JSON."""

import json
from dataclasses import asdict, dataclass, field
from typing import TypeAlias, get_args


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What all the demos in a run have in common, but for `guest`."""

    steps: int
    strategy: str
    codec: str
    target_batch_size: int
    guest: int = 0
    """Counts from 1. The host has 0."""


@dataclass(frozen=True, kw_only=True)
class Job:
    terms: Terms
    number: int
    """Counts from 1. A replacement gets a new one."""
    peers: int
    min_peers: int
    seeds: list[str]
    secret: str | None = field(repr=False)
    is_open: bool = False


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
    loss_before: float
    """On the held-out text, of the weights that this peer drew."""
    loss_after: float
    sample: str
    bytes_sent: int
    """Of tensor data, in rounds."""


@dataclass(frozen=True, kw_only=True)
class Logged:
    text: str


@dataclass(frozen=True)
class Ready:
    """All of a guest's peers have joined."""


@dataclass(frozen=True)
class Begin:
    """The host has all the guests that it waited for."""


@dataclass(frozen=True, kw_only=True)
class Finished:
    digest: str


Message: TypeAlias = Terms | Job | Joined | Progress | Outcome | Logged | Ready | Begin | Finished


def encode(message: Message) -> str:
    return json.dumps([type(message).__name__, asdict(message)])


def decode(line: str | bytes) -> Message:
    kinds: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}
    name, fields = json.loads(line)
    if name == "Job":
        fields["terms"] = Terms(**fields["terms"])
    return kinds[name](**fields)
