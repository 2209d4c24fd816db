"""An averager takes its limits, and those of its parts, as one object."""

from dataclasses import dataclass, field

from peergrad.averaging._allreduce._limits import AllReduceLimits
from peergrad.averaging._commit._table import CommitLimits
from peergrad.averaging._matchmaking._limits import MatchmakingLimits
from peergrad.averaging._membership._limits import MembershipLimits


@dataclass(frozen=True, kw_only=True)
class AveragerLimits:
    """These say how often a call tries, and how long a group lasts."""

    max_attempts: int = 30
    """Each fault costs one attempt, so only a fault that keeps coming back uses them all."""
    attempts_without_pause: int = 3
    """Most aborts have a cause that is gone at once, such as a member that died."""
    max_pause_seconds: float = 2.0
    """Later attempts wait a random time that grows to this, so that leaders stop colliding."""
    wait_notice_seconds: float = 30.0
    """A call that lasts this long logs what it is waiting for, and then does so again."""
    hold_group_seconds: float = 120.0
    """A group that was formed ahead keeps its members from other rounds, so it must end."""
    meet_seconds: float = 30.0
    """The members of a group that was made by hand may start their averagers this far apart."""

    membership: MembershipLimits = field(default_factory=MembershipLimits)
    """It is not used if the averager is given a `Membership`."""
    matchmaking: MatchmakingLimits = field(default_factory=MatchmakingLimits)
    all_reduce: AllReduceLimits = field(default_factory=AllReduceLimits)
    commit: CommitLimits = field(default_factory=CommitLimits)
