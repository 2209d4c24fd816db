"""Decides which stage a newcomer takes, and which peer should move to the bottleneck.

A stage's *capacity* is the micro-batches that its replicas pass in a second, and the run goes at
the least capacity.
"""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping
from typing import TypeAlias

from peergrad.p2p import PeerId
from peergrad.remote._pipeline._rules._plan import StageMove
from peergrad.remote._pipeline._rules._status import Statuses

MIN_GAIN, MAX_GAIN = 0.08, 0.6
PLANS_BEFORE_MOVE, PLANS_TO_FORGET = 3, 200
# A lone slow replica may be a slow peer or a costly stage. This small pull says that it is the
# peer, until a peer that has held two stages tells them apart.
_PULL_TO_EQUAL_COSTS = 0.01
_FITTING_ROUNDS = 50
_SEARCH_STEPS = 8

Placement: TypeAlias = dict[PeerId, int]


class SpeedModel:
    """Takes a micro-batch's time for the product of a stage's cost and a peer's slowness."""

    def __init__(self, statuses: Statuses, stages: int) -> None:
        self.stages = stages
        self._measured = {peer: each.seconds for peer, each in statuses.items() if each.seconds}
        logs = {
            peer: {stage: math.log(each) for stage, each in times.items()}
            for peer, times in self._measured.items()
        }
        self._costs, self._slowness = _fit(logs, stages)
        self._typical = statistics.median(self._slowness.values() or [0.0])

    def seconds(self, peer: PeerId, stage: int) -> float:
        if (measured := self._measured.get(peer, {}).get(stage)) is not None:
            return measured
        if peer not in self._slowness and (others := self._times_in(stage)):
            return statistics.median(others)
        return math.exp(self._slowness.get(peer, self._typical) + self._costs[stage])

    def capacities(self, placement: Placement) -> list[float]:
        capacities = [0.0] * self.stages
        for peer, stage in placement.items():
            capacities[stage] += 1 / self.seconds(peer, stage)
        return capacities

    def _times_in(self, stage: int) -> list[float]:
        return [times[stage] for times in self._measured.values() if stage in times]


def neediest_stage(us: PeerId, statuses: Statuses, stages: int, possible: Collection[int]) -> int:
    """Peers that come together choose in the order of their ids, so that they spread out."""
    speeds = SpeedModel(statuses, stages)
    present = {peer: each.stage for peer, each in statuses.items() if not each.is_closing}
    placement = {peer: at for peer, at in present.items() if at is not None and peer != us}
    for peer in [*(each for each, at in present.items() if at is None and each < us), us]:
        placement[peer] = min(sorted(possible), key=speeds.capacities(placement).__getitem__)
    return placement[us]


class MovePolicy:
    """A move costs a download and timings are noisy, so the leader is slow to ask for one."""

    def __init__(self) -> None:
        self._wanted: StageMove | None = None
        self._plans_for_it = self._plans_since_move = 0
        self._left: dict[PeerId, int | None] = {}
        """Each peer that we have moved of late came from this stage."""
        self._min_gain = MIN_GAIN

    def next_move(self, members: Statuses, speeds: SpeedModel) -> StageMove | None:
        """Call it once for each plan."""
        self._plans_since_move += 1
        if self._plans_since_move == PLANS_TO_FORGET:
            self._left, self._min_gain = {}, MIN_GAIN
        move, wanted = best_move(members, speeds, self._min_gain), self._wanted
        # Peers of like speeds take turns at being the best to move, so only the stage is compared.
        is_same = move is not None and wanted is not None and move.stage == wanted.stage
        self._wanted, self._plans_for_it = move, self._plans_for_it + 1 if is_same else 1
        if move is None or self._plans_for_it < PLANS_BEFORE_MOVE:
            return None
        if self._left.get(move.peer) == move.stage:  # The timings are too noisy for that margin.
            self._min_gain = min(4 * self._min_gain, MAX_GAIN)
        self._left = {peer: each for peer, each in self._left.items() if peer in members}
        self._left[move.peer] = members[move.peer].stage
        self._wanted, self._plans_since_move = None, 0
        return move


def best_move(members: Statuses, speeds: SpeedModel, min_gain: float) -> StageMove | None:
    """Returns the first move toward a placement that gains so much. It never empties a stage."""
    placement = {peer: each.stage or 0 for peer, each in members.items()}
    if any(stage not in members[peer].seconds for peer, stage in placement.items()):
        return None
    movable = [peer for peer, each in members.items() if not each.is_pinned]
    present, first = min(speeds.capacities(placement)), None
    for _ in range(_SEARCH_STEPS):
        capacities = speeds.capacities(placement)
        # Sorted lists compare by the bottleneck first, and then by the next slowest stage.
        outcomes = {
            moves: sorted(_after(moves, capacities, placement, speeds))
            for moves in _changes(placement, movable, capacities.index(min(capacities)))
        }
        moves = max(outcomes, key=outcomes.__getitem__, default=None)
        if moves is None or outcomes[moves] <= sorted(capacities):
            return None
        first = first or moves[0]
        if outcomes[moves][0] >= (1 + min_gain) * present:
            return first
        placement |= dict(moves)
    return None


def _changes(
    placement: Placement, movable: Collection[PeerId], bottleneck: int
) -> Iterator[tuple[StageMove, ...]]:
    """Yields the moves to the bottleneck, and the swaps with it, each in an order that is safe."""
    stages = list(placement.values())
    inside = [peer for peer in movable if placement[peer] == bottleneck]
    for peer in (each for each in movable if placement[each] != bottleneck):
        move, is_spare = StageMove(peer, bottleneck), stages.count(placement[peer]) > 1
        if is_spare:
            yield (move,)
        for other in inside if is_spare or stages.count(bottleneck) > 1 else ():
            back = StageMove(other, placement[peer])
            yield (move, back) if is_spare else (back, move)


def _after(
    moves: Collection[StageMove], capacities: list[float], placement: Placement, speeds: SpeedModel
) -> list[float]:
    after = list(capacities)
    for peer, stage in moves:
        after[placement[peer]] -= 1 / speeds.seconds(peer, placement[peer])
        after[stage] += 1 / speeds.seconds(peer, stage)
    return after


def _fit(
    logs: Mapping[PeerId, Mapping[int, float]], stages: int
) -> tuple[list[float], dict[PeerId, float]]:
    """Returns the logarithms of the costs and the slownesses, by alternating least squares."""
    costs = [0.0] * stages

    def slowness_of(times: Mapping[int, float]) -> float:
        return statistics.fmean([each - costs[stage] for stage, each in times.items()])

    movers = [times for times in logs.values() if len(times) > 1]
    for _ in range(_FITTING_ROUNDS if movers else 0):
        rests: list[list[float]] = [[] for _ in costs]
        for times in movers:
            slowness = slowness_of(times)
            for stage, each in times.items():
                rests[stage].append(each - slowness)
        costs = [sum(each) / (len(each) + _PULL_TO_EQUAL_COSTS) for each in rests]
    return costs, {peer: slowness_of(times) for peer, times in logs.items()}
