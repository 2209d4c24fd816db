"""Defines what goes into `StepMachine`, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from peergrad.optim._progress._absentees import Absences
from peergrad.optim._progress._end import End
from peergrad.optim._progress._status import Pace, Status
from peergrad.optim._state._history import History
from peergrad.p2p import PeerId
from peergrad.utils import PeergradError

# The training thread makes one request at a time. Each ends with `Finish`, `Fail` or `Withdrawn`.


@dataclass(frozen=True)
class CatchUp:
    """Join the run, or get closer to its latest step."""

    refusal: PeergradError | None = None
    """If we would have to begin the run, fail with this instead."""


@dataclass(frozen=True, kw_only=True)
class TakeStep:
    """Take the next step with the others, or catch up if the run has gone on without us."""

    samples: int
    needs_round: bool = False
    """If so, take the round even if nobody has samples."""
    is_stale: bool = False
    dense_bytes: int = 0
    """Every peer must go over this much to prepare its tensors."""


@dataclass(frozen=True)
class WaitUntilNeeded:
    """Return once we are behind, or another peer has called the next step."""

    lease_holders: frozenset[str] | None = None
    """A peer that waits for a lease gives these, and returns too once none of them is at work."""


@dataclass(frozen=True)
class Restart:
    """The model has got to `history` by other means than a step or a download."""

    history: History
    is_restored: bool = False


@dataclass(frozen=True)
class Heal:
    """Our state is of no more use, so load another peer's. Until we have, we hold no state."""


Request: TypeAlias = CatchUp | TakeStep | WaitUntilNeeded | Restart | Heal


@dataclass(frozen=True)
class Withdrawn:
    """The request was cancelled, or has met an error."""


@dataclass(frozen=True)
class Paced:
    """The training thread has new figures, which the others need not hear unless `is_due`."""

    pace: Pace
    is_due: bool = True


@dataclass(frozen=True)
class Surveyed:
    """A newcomer has looked at the peers that it cannot hear. It does so before each event."""

    absences: Absences


@dataclass(frozen=True)
class Ended:
    """We have learned that the run has finished. `News` follows, if a request is open."""

    end: End
    is_passed: bool = False
    """Our `total_steps` are more than those at that end."""


@dataclass(frozen=True)
class News:
    """The view has changed, or time has passed."""


# These tell how the operation that is under way is going.


@dataclass(frozen=True)
class GroupFormed:
    """Our collective has found its group."""


@dataclass(frozen=True)
class GroupAborted:
    """That group's round has aborted, and the collective is looking for another."""


@dataclass(frozen=True)
class Reduced:
    """A collective other than the step's last has completed among `members`."""

    id: str
    members: frozenset[PeerId]


@dataclass(frozen=True)
class Committed:
    """The step's last collective has committed, and leads to `history`."""

    history: History
    exchange_seconds: float = 0.0
    realign_with: Sequence[PeerId] = ()
    """If our weights differed from the majority's, these peers are that majority."""


@dataclass(frozen=True)
class Outvoted:
    """The group has found that the run's weights are not ours, so its round is not ours either."""


@dataclass(frozen=True)
class RoundFailed:
    """The averager has given up after many aborted rounds."""

    reason: str


@dataclass(frozen=True)
class NothingToAverage:
    """No member of the group had any samples that counted."""

    error: PeergradError


@dataclass(frozen=True)
class Downloaded:
    """The rounds or the snapshot have come, and lead to `history`."""

    history: History


@dataclass(frozen=True)
class DownloadFailed:
    """No donor has answered soundly, or has shown a difference that we asked for."""

    reason: str
    too_slow: PeergradError | None = None
    """If the run outran the download, this says what link it would take."""
    declined: Mapping[PeerId, str] = field(default_factory=dict)
    """These donors have not failed, but cannot give the state just now."""


Outcome: TypeAlias = (
    Reduced | Committed | Outvoted | RoundFailed | NothingToAverage | Downloaded | DownloadFailed
)
GroupChange: TypeAlias = GroupFormed | GroupAborted
Event: TypeAlias = Request | Withdrawn | Paced | Surveyed | Ended | News | GroupChange | Outcome


# The machine starts one operation at a time. Each ends with an `Outcome`, or with `Cancel`.


@dataclass(frozen=True)
class Average:
    """Run the step's first collective, or the one after the collective that it `follows`."""

    deadlines: Mapping[PeerId, float]
    patience: float
    follows: str = ""


@dataclass(frozen=True)
class Replay:
    """Download the rounds that come after our history."""

    donors: Sequence[PeerId]


@dataclass(frozen=True)
class Load:
    """Download a snapshot, and the rounds that commit meanwhile."""

    donors: Sequence[PeerId]


@dataclass(frozen=True)
class Compare:
    """Ask these peers what they train, and fail the request with the difference."""

    donors: Sequence[PeerId]


Operation: TypeAlias = Average | Replay | Load | Compare


@dataclass(frozen=True)
class Cancel:
    """End the operation. It is never a collective that has a group."""


@dataclass(frozen=True)
class Await:
    """From now on, the collective waits for these peers until these times."""

    deadlines: Mapping[PeerId, float]


@dataclass(frozen=True)
class Announce:
    """Tell the other peers."""

    status: Status


@dataclass(frozen=True)
class Ignore:
    """Leave this donor's history out of the view for a while."""

    donor: PeerId
    seconds: float


@dataclass(frozen=True)
class Warn:
    """Tell the user."""

    text: str


@dataclass(frozen=True)
class Finish:
    """Answer the request. If the head `has_moved`, the last outcome's updates lead there."""

    has_moved: bool = False


@dataclass(frozen=True)
class Fail:
    """Answer the request with an error."""

    error: PeergradError


Action: TypeAlias = Operation | Cancel | Await | Announce | Ignore | Warn | Finish | Fail
