"""Says how long a peer that closes is still of use to those that stay."""

from peergrad.p2p import PeerId
from peergrad.remote._pipeline._rules._status import Goal, ReplicaActivity, Statuses
from peergrad.remote._pipeline._rules._target import Target


def is_last_holder(us: PeerId, statuses: Statuses) -> bool:
    """Tells whether some peers stay, and could get our stage from nobody else."""
    ours, staying = statuses[us], [each for each in statuses.values() if not each.is_closing]
    # Two holders that close at the same moment must not each rely on the other.
    held = {(each.stage, each.history) for each in staying if us in each.acknowledged}
    return bool(staying and ours.history) and (ours.stage, ours.history) not in held


def is_being_downloaded(us: PeerId, statuses: Statuses, target: Target, stages: int) -> bool:
    """A gathering counts only while it can finish."""
    return any(
        (each.is_gathering and len(target.holders) == stages)
        or (each.is_loading and each.stage == statuses[us].stage)
        for each in statuses.values()
    )


def is_asked_to_evaluate(us: PeerId, statuses: Statuses) -> bool:
    """A script may evaluate on the first stage alone, after the others have left their loop."""
    return statuses[us].stage != 0 and any(
        (each.stage, each.goal, each.history) == (0, Goal.EVALUATE, statuses[us].history)
        for each in statuses.values()
        if each.activity is ReplicaActivity.READY or each.is_in_plan
    )
