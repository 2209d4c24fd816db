"""Chooses the history that the run goes on from, and who takes a stage that has no replica.

No peer holds a whole model, so a history is of use only if it is *covered*: each stage has a live
replica there, or a peer that can load it from a file or from a peer that is closing.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from peergrad.optim import History
from peergrad.p2p import PeerId
from peergrad.remote._pipeline._rules._status import Statuses, generation_of


@dataclass(frozen=True, kw_only=True)
class Target:
    """All peers that see the same statuses choose the same."""

    history: History | None
    """It is None if nobody has any state, so that the run may have yet to begin."""
    holders: Mapping[int, list[PeerId]]
    """These hold each stage at `history`, or are about to. Some may be closing."""
    takers: Mapping[PeerId, int] = field(default_factory=dict)
    """These are to load the stages that no staying peer holds."""
    vacant: tuple[int, ...] = ()
    """Nobody can take these."""
    is_live: bool = False
    """Each stage has a staying holder."""
    fallback: History | None = None
    """The run could go back to this one, so it must not be given up meanwhile."""
    abandoned: History | None = None
    """The run is going back from this one."""


def choose_target(statuses: Statuses, stages: int, *, may_go_back: bool) -> Target:
    held = _holders_by_history(statuses)
    saved = [history for each in statuses.values() for _, history in each.checkpoints]
    if not (held or saved):
        return _cover(None, {}, statuses, stages)
    targets = [_cover(each, held[each], statuses, stages) for each in held]
    # Of two sides of a partition, the one that has trained more wins, even if the other went back.
    running = max((each for each in targets if each.is_live), key=_work_of, default=None)
    for history in dict.fromkeys(each for each in saved if each not in held):
        if running is None or _outranks(history, running):
            target = _cover(history, {}, statuses, stages)
            targets += [target] if not (held and target.vacant) else []
    if running is not None:
        targets = [each for each in targets if each is running or _outranks(_of(each), running)]
    best, *others = sorted(targets, key=_rank_of, reverse=True)
    if not best.vacant:
        return best
    # A member that was cut off in a commit may have taken a step that the others have not.
    if running is not None and _of(running).rounds + 1 >= _of(best).rounds:
        return running
    fallback = next((each for each in others if not each.vacant), None)
    if fallback is None or _of(best).is_final:
        return best
    if may_go_back or any(each.generation > generation_of(_of(best)) for each in statuses.values()):
        return replace(fallback, abandoned=best.history)
    return replace(best, fallback=fallback.history)


def _holders_by_history(statuses: Statuses) -> dict[History, dict[int, list[PeerId]]]:
    """A peer that has prepared a round counts for its result, once anybody has committed that."""
    results = {e.round_id: e.history for e in statuses.values() if e.round_id and e.history}
    held: dict[History, dict[int, list[PeerId]]] = {}
    for peer, each in statuses.items():
        history = results.get(each.prepared_id, each.history)
        if history is not None and each.stage is not None:
            held.setdefault(history, defaultdict(list))[each.stage].append(peer)
    return held


def _cover(
    history: History | None, holders: Mapping[int, list[PeerId]], statuses: Statuses, stages: int
) -> Target:
    # Whatever each peer has heard, the first of a stage's replicas sees no reason to leave it.
    keepers = {
        stage: min(staying, key=lambda peer: (not statuses[peer].is_pinned, peer))
        for stage, peers in holders.items()
        if (staying := [each for each in peers if not statuses[each].is_closing])
    }
    lacking = [stage for stage in range(stages) if stage not in keepers]
    able = {stage: _able_to_take(stage, history, holders, statuses) for stage in lacking}
    free = {stage: [each for each in able[stage] if each not in keepers.values()] for stage in able}
    takers = _match(free, statuses)
    return Target(
        history=history,
        holders=dict(holders),
        takers=takers,
        vacant=tuple(stage for stage in lacking if stage not in takers.values()),
        is_live=not lacking,
    )


def _able_to_take(
    stage: int, history: History | None, holders: Mapping[int, list[PeerId]], statuses: Statuses
) -> list[PeerId]:
    is_for_all = history is None or stage in holders
    return [
        peer
        for peer, each in statuses.items()
        if not each.is_closing and (each.stage == stage or not each.is_pinned)
        if is_for_all or (stage, history) in each.checkpoints
    ]


def _match(able: Mapping[int, list[PeerId]], statuses: Statuses) -> dict[PeerId, int]:
    """Gives as many stages as possible a peer each, and leaves peers where they are if it can."""
    takers: dict[PeerId, int] = {}

    def place(stage: int, tried: set[PeerId]) -> bool:
        """It looks for an augmenting path."""
        for peer in sorted(able[stage], key=lambda p: (p in takers, statuses[p].stage is not None)):
            if peer not in tried:
                tried.add(peer)
                if peer not in takers or place(takers[peer], tried):
                    takers[peer] = stage
                    return True
        return False

    for stage, peers in able.items():
        if there := [peer for peer in peers if statuses[peer].stage == stage]:
            takers[min(there, key=lambda peer: not statuses[peer].is_pinned)] = stage
    # A stage is not emptied to fill another, unless somebody else can then fill the first.
    for stage in [each for each in able if each not in takers.values()]:
        place(stage, set())
    return takers


def _of(target: Target) -> History:
    assert target.history is not None
    return target.history


def _outranks(history: History, running: Target) -> bool:
    ours = _of(running)
    return history.progress > ours.progress and (
        history.is_final or history.samples >= ours.samples
    )


def _work_of(target: Target) -> tuple[object, ...]:
    return _of(target).samples, *_rank_of(target)


def _rank_of(target: Target) -> tuple[object, ...]:
    holders = sum(map(len, target.holders.values()))
    return _of(target).progress, not target.vacant, holders, _of(target).digest
