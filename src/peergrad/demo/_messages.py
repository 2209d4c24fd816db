"""A demo talks to its peer processes and to other demos in these lines of JSON."""

import json
from dataclasses import asdict, dataclass, field
from typing import TypeAlias, get_args


@dataclass(frozen=True, kw_only=True)
class DemoConfig:
    """Holds the settings that all the demos in a run share, and this demo's number."""

    steps: int
    strategy: str
    codec: str
    target_batch_size: int
    stages: int = 0
    """With 0, each peer holds the whole model."""
    guest: int = 0
    """Guests count from 1. The host has 0."""


@dataclass(frozen=True, kw_only=True)
class PeerJob:
    """Tells one peer process what to train, and how to join."""

    config: DemoConfig
    number: int
    """It counts from 1. A replacement gets a new one."""
    peers: int
    min_peers: int
    seeds: list[str]
    secret: str | None = field(repr=False)
    is_open: bool = False
    checkpoint_dir: str | None = None
    stage: int | None = None

    @property
    def name(self) -> str:
        return f"guest {self.config.guest}, " * bool(self.config.guest) + f"peer {self.number}"


@dataclass(frozen=True, kw_only=True)
class PeerJoined:
    """The peer holds the run's state, and waits to be told to begin."""

    step: int
    held_out_loss: float | None
    """One stage cannot tell it."""


@dataclass(frozen=True, kw_only=True)
class PeerProgress:
    """A peer has finished a step."""

    step: int
    loss: float
    samples: int | None
    """The peer has read so many, if it holds the whole model."""


@dataclass(frozen=True, kw_only=True)
class PeerOutcome:
    """A peer has finished training, with these results."""

    peer_id: str
    digest: str
    loss_before: float
    """This is the held-out loss of the weights that this peer drew."""
    loss_after: float
    sample: str
    bytes_sent: int | None
    """It counts the tensor data of rounds."""


@dataclass(frozen=True, kw_only=True)
class PeerLogged:
    """A peer has logged a warning or an error."""

    text: str


@dataclass(frozen=True)
class GuestReady:
    """All of a guest's peers have joined."""


@dataclass(frozen=True)
class BeginTraining:
    """The host has all the guests that it waited for."""


@dataclass(frozen=True, kw_only=True)
class DemoFinished:
    """A demo has finished training, and its weights have this digest."""

    digest: str


Message: TypeAlias = (
    DemoConfig
    | PeerJob
    | PeerJoined
    | PeerProgress
    | PeerOutcome
    | PeerLogged
    | GuestReady
    | BeginTraining
    | DemoFinished
)


def encode(message: Message) -> str:
    return json.dumps([type(message).__name__, asdict(message)])


def decode(line: str | bytes) -> Message:
    kinds: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}
    name, fields = json.loads(line)
    if name == "PeerJob":
        fields["config"] = DemoConfig(**fields["config"])
    return kinds[name](**fields)
