"""An algorithm declares with these when a round is due, and what a peer does until then."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from peergrad.utils import require_int, require_number


class Estimates(NamedTuple):
    """A strategy may show these figures to users. `RunStatus` has the same, and describes them."""

    noise_scale: float | None = None
    efficiency: float | None = None
    progress: float | None = None


@dataclass(frozen=True)
class SampleTrigger:
    """A round is due when the peers have taken this many samples together."""

    samples: int
    _: KW_ONLY
    micro_batches: int = 1
    """An `AdaptiveDataLoader` splits this peer's part into at least this many batches."""
    estimates: Estimates = Estimates()  # noqa: RUF009

    def __post_init__(self) -> None:
        object.__setattr__(self, "samples", require_int("samples", self.samples, minimum=1))
        require_int("micro_batches", self.micro_batches, minimum=1)


@dataclass(frozen=True)
class BatchTrigger:
    """A round is due when the peers have taken this many batches each, on average."""

    batches: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "batches", require_int("batches", self.batches, minimum=1))


@dataclass(frozen=True, kw_only=True)
class LocalSteps:
    """An algorithm declares with this that each batch is a step of this peer's own weights.

    A round then starts from pseudo-gradients: the agreed weights less our own.
    """

    per_round: int
    """The scheduler advances by this many steps in each round."""
    moments: Sequence[str] = ()
    """These keys of the inner optimizer's state take part in rounds. The rest is a peer's own."""
    mixing: float | None = None
    """After a round, our weights are this part our own and the rest the agreed ones. With None,
    they are the agreed ones plus the steps that we took during the round."""

    def __post_init__(self) -> None:
        require_int("per_round", self.per_round, minimum=1)
        if self.mixing is not None:
            require_number("mixing", self.mixing, allow_zero=True, maximum=1)
