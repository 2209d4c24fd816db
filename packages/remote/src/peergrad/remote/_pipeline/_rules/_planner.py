"""The leader of a round picks its members, and routes its micro-batches by their speeds."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

from peergrad.optim import History
from peergrad.p2p import PeerId
from peergrad.remote._pipeline._limits import MAX_MEMBERS, MAX_MICRO_BATCHES
from peergrad.remote._pipeline._rules._placement import SpeedModel
from peergrad.remote._pipeline._rules._plan import Plan, PlanMember
from peergrad.remote._pipeline._rules._status import Goal, ReplicaActivity, Statuses


def ready_at(history: History | None, statuses: Statuses) -> Statuses:
    return {
        peer: each
        for peer, each in statuses.items()
        if each.activity is ReplicaActivity.READY and each.history == history and not each.is_stuck
    }


def leader_of(ready: Statuses) -> PeerId:
    """A member of the last plan comes first, since only it can revise that."""
    return min(ready, key=lambda peer: (not ready[peer].plan_id, peer))


def busy_at(history: History | None, statuses: Statuses) -> list[PeerId]:
    """Returns the peers that no plan may be made without, however long they take."""
    return [
        peer
        for peer, each in statuses.items()
        if each.is_gathering or (each.is_in_plan and each.history == history and not each.is_stuck)
    ]


def expected_at(history: History | None, statuses: Statuses) -> list[PeerId]:
    """Returns the peers that should be ready soon, and are worth a bounded wait."""
    expected = []
    for peer, each in statuses.items():
        if history is None or each.history is None or each.is_closing or each.is_stuck:
            continue
        if each.history == history:
            is_expected = each.activity is not ReplicaActivity.READY
        elif each.activity is ReplicaActivity.ARRIVING:
            is_expected = True
        else:
            is_idle = each.activity in (ReplicaActivity.AWAY, ReplicaActivity.LOADING)
            is_expected = each.history.rounds + 1 == history.rounds and not is_idle
        expected += [peer] * is_expected
    return expected


def choose_members(ready: Statuses, leader: PeerId, stages: int) -> Statuses | None:
    """Returns peers that all have links to each other, or None if those lack a stage."""
    replicas = [[p for p, each in ready.items() if each.stage == s] for s in range(stages)]
    if not all(replicas):
        return None
    # A stage's first replica comes before any stage's second, and rare stages before others.
    ranks = {peer: (rank, len(each)) for each in replicas for rank, peer in enumerate(each)}
    chosen = {leader: ready[leader]}
    for peer in sorted(ranks, key=ranks.__getitem__):
        status = ready[peer]
        is_apart = any(p in status.unlinked or peer in each.unlinked for p, each in chosen.items())
        # Before the run, replicas have built different weights, and only one's can be its start.
        is_rival = status.history is None and status.stage in (e.stage for e in chosen.values())
        if not (is_apart or is_rival) and len(chosen) < MAX_MEMBERS:
            chosen[peer] = status
    if len({each.stage for each in chosen.values()}) < stages:
        return None
    return dict(sorted(chosen.items()))


def make_plan(plan_id: bytes, members: Statuses, speeds: SpeedModel, target: int) -> Plan:
    """Returns the plan of a new attempt at about `target` samples."""
    history, goal = next(iter(members.values())).history, _goal_of(members)
    first = {peer: each for peer, each in members.items() if each.stage == 0}
    sources: list[PeerId] = []
    if history is not None and goal is Goal.EVALUATE:
        evaluator = next(peer for peer, each in first.items() if each.goal is goal)
        sources = [evaluator] * first[evaluator].evaluation_batches
    elif history is not None and goal is Goal.STEP:
        sources = _sources_for(target, first, speeds)
    routes, longest = [sources], 0.0
    for stage in range(1, speeds.stages):
        seconds = {p: speeds.seconds(p, stage) for p, e in members.items() if e.stage == stage}
        routes.append(list(islice(_in_order_of_finishing(seconds), len(sources))))
    for peer, each in members.items():
        assert each.stage is not None
        longest = max(longest, routes[each.stage].count(peer) * speeds.seconds(peer, each.stage))
    return Plan(
        id=plan_id,
        attempt=plan_id,
        history=history,
        goal=goal if history else Goal.STEP,
        generation=max(each.generation for each in members.values()),
        members={p: PlanMember(e.stage or 0, e.serial, e.generator) for p, e in members.items()},
        routes=routes,
        seconds=longest,
    )


def revise(broken: Plan, fresh: Plan, members: Statuses, speeds: SpeedModel) -> Plan:
    """Returns a plan in which only the lost members' passes are done again, or else `fresh`.

    Each survivor keeps the micro-batches that it has begun, so none counts twice in a stage. Those
    of a lost first stage cannot be repeated: their data is gone, and later stages have summed them.
    """
    survivors = broken.members.keys() & members.keys()
    if (broken.history, broken.goal) != (fresh.history, fresh.goal):
        return fresh
    if any(members[each].plan_id != broken.id for each in survivors):
        return fresh
    if not (broken.routes[0] and survivors >= set(broken.routes[0])):
        return fresh
    routes = [list(each) for each in broken.routes]
    for (stage, generator), indices in _open_micro_batches(broken, fresh, members).items():
        able = {
            peer: speeds.seconds(peer, stage)
            for peer in fresh.replicas[stage]
            if members[peer].generator == generator and (stage > 0 or members[peer].batch_rows)
        }
        if not able:
            return fresh
        for index, peer in zip(sorted(indices), _in_order_of_finishing(able), strict=False):
            routes[stage][index] = peer
    return replace(fresh, attempt=broken.attempt, revises=broken.id, routes=routes)


def _open_micro_batches(
    broken: Plan, fresh: Plan, members: Statuses
) -> dict[tuple[int, str], list[int]]:
    """Returns those to deal anew, by their stage and the generator that a repeat must have."""
    found = defaultdict[tuple[int, str], list[int]](list)
    for peer, (stage, _, generator) in broken.members.items():
        indices = broken.micro_batches_of(peer)
        if peer in members:
            is_dealt_anew = broken.trains and broken.replicas[stage] != fresh.replicas[stage]
            indices = [*{*indices} & {*members[peer].unstarted}] if is_dealt_anew else []
        if indices:
            found[stage, generator] += indices
    return found


def _goal_of(members: Statuses) -> Goal:
    """Only the first stage has anything to evaluate."""
    wishes = (e.goal for e in members.values() if e.goal is not Goal.EVALUATE or e.stage == 0)
    return max(wishes)


def _sources_for(target: int, first: Statuses, speeds: SpeedModel) -> list[PeerId]:
    sources: list[PeerId] = []
    seconds = {peer: speeds.seconds(peer, 0) for peer, each in first.items() if each.batch_rows}
    samples = 0.0
    for peer in islice(_in_order_of_finishing(seconds), MAX_MICRO_BATCHES):
        if sources and samples + first[peer].batch_rows / 2 > target:
            break
        sources.append(peer)
        samples += first[peer].batch_rows
    return sources


def _in_order_of_finishing(seconds: Mapping[PeerId, float]) -> Iterator[PeerId]:
    """Yields the peer that would finish each further micro-batch soonest."""
    heap = sorted((each, peer) for peer, each in seconds.items())
    while heap:
        finish, peer = heap[0]
        heapq.heapreplace(heap, (finish + seconds[peer], peer))
        yield peer
