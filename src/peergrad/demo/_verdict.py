"""This module checks that the demo did what it claims."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from peergrad.demo._messages import PeerOutcome
from peergrad.utils import PeergradError


class DemoFailedError(PeergradError):
    """The peers' weights differ, or the loss did not fall."""


@dataclass(frozen=True, kw_only=True)
class DemoResult:
    """Holds all that the checks and the closing lines need."""

    outcomes: Mapping[int, PeerOutcome]
    """The keys are the peers' numbers."""
    kills: int
    other_digests: Mapping[str, str] = field(default_factory=dict)
    """They come from the other demos in the run, and the keys are what we call those."""


def conclude(result: DemoResult) -> str:
    """Returns the closing line, or raises if the run failed a check."""
    outcomes = result.outcomes.values()
    if len({*(outcome.digest for outcome in outcomes), *result.other_digests.values()}) > 1:
        raise DemoFailedError("the peers ended with different weights")
    if not all(outcome.loss_after < outcome.loss_before for outcome in outcomes):
        raise DemoFailedError("the held-out loss did not fall")
    if not result.kills:
        return "All peers hold the same weights, and the loss fell."
    killed = "1 peer was" if result.kills == 1 else f"{result.kills} peers were"
    return f"{killed} killed and replaced. All peers hold the same weights, and the loss fell."
