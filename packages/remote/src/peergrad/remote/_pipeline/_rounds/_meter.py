"""Times this peer's rounds, for the leader's routing and for the monitor."""

import math
from collections import defaultdict
from collections.abc import Collection

from peergrad.averaging import RoundResult
from peergrad.optim import RoundReport
from peergrad.remote._pipeline._roster import Roster
from peergrad.remote._pipeline._rounds._attempt import Attempt
from peergrad.remote._pipeline._rounds._neighbours import NeighbourStreams
from peergrad.remote._pipeline._rules._record import Reports

_NEW_TIMING_WEIGHT = 0.3
_LEAST_SECONDS = 1e-6


class RoundMeter:
    """Its phases have the names of an averager's, with the passes as `prepare`."""

    def __init__(self, roster: Roster, neighbours: NeighbourStreams) -> None:
        self._roster, self._neighbours = roster, neighbours
        self._seconds = defaultdict[str, float](float)
        self._phase_began = self._plan_began = 0.0
        self._plans = 0
        # These are all of the last step.
        self.plan_seconds = self.round_trip = 0.0
        self.share = 0
        """We have read so many of its samples."""
        self.rate = self.utilization = 0.0

    def begin_waiting(self) -> None:
        if self._plans:
            self.end_phase("prepare")
        else:
            self._phase_began = self._roster.clock()

    def begin_plan(self) -> None:
        self.end_phase("matchmaking")
        self._plans, self._plan_began = self._plans + 1, self._phase_began

    def end_phase(self, phase: str) -> None:
        began, self._phase_began = self._phase_began, self._roster.clock()
        self._seconds[phase] += self._phase_began - began

    def forget_round(self) -> None:
        self._seconds.clear()
        self._plans = self._neighbours.bytes_sent = self._neighbours.bytes_received = 0

    def end_step(
        self, attempt: Attempt, reports: Reports, averaged: Collection[RoundResult], step: int
    ) -> None:
        roster, plan, neighbours = self._roster, attempt.plan, self._neighbours
        self.end_phase("apply")
        if attempt.counted:
            stage = plan.members[roster.us].stage
            timed = max(attempt.busy_seconds / len(attempt.counted), _LEAST_SECONDS)
            usual = roster.ours.seconds.get(stage, timed)
            # If this peer has become slower, it would be so in the stages that it has left too.
            change = 1 + _NEW_TIMING_WEIGHT * (timed / usual - 1)
            seconds = {stage: usual, **roster.ours.seconds}
            roster.update(seconds={at: change * each for at, each in seconds.items()})
        if attempt.round_trip < math.inf:
            self.round_trip = attempt.round_trip
        lasted = max(sum(self._seconds.values()), _LEAST_SECONDS)
        self.plan_seconds, self.share = (
            roster.clock() - self._plan_began,
            reports[roster.us].samples,
        )
        self.rate, self.utilization = self.share / lasted, min(attempt.busy_seconds / lasted, 1)
        samples = sum(each.samples for each in reports.values())
        counted = sum(len(reports[peer].counted) for peer in plan.replicas[0])
        report = RoundReport(
            step=step,
            id=plan.id.hex(),
            samples=samples,
            contributors=sum(bool(each.counted) for each in reports.values()),
            excluded={},
            own_samples=samples * len(attempt.counted) // counted,
            attempts=self._plans,
            seconds=dict(self._seconds),
            bytes_sent=neighbours.bytes_sent + sum(each.bytes_sent for each in averaged),
            bytes_received=neighbours.bytes_received + sum(e.bytes_received for e in averaged),
        )
        roster.presence.add_round(report)
