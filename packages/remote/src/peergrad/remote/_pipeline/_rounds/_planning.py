"""Waits for the next plan, and makes it if this peer is the leader."""

from collections.abc import Callable
from dataclasses import replace
from random import Random

from peergrad.p2p import PeerId
from peergrad.remote._pipeline._limits import PATIENCE_SECONDS
from peergrad.remote._pipeline._roster import Roster
from peergrad.remote._pipeline._rules import _planner as planner
from peergrad.remote._pipeline._rules._placement import MovePolicy, SpeedModel
from peergrad.remote._pipeline._rules._plan import ID_BYTES, Plan
from peergrad.remote._pipeline._rules._status import ReplicaActivity

CHANNEL = "plan"


class Planning:
    """If two peers lead at once, a member enters one plan, and that breaks the other."""

    def __init__(self, roster: Roster, target: int, random: Random) -> None:
        self._roster, self._target, self._random = roster, target, random
        self._offered: Plan | None = None
        self._last: Plan | None = None
        self._could_lead_since: float | None = None
        self._moves = MovePolicy()
        self.lost: set[PeerId] = set()
        """Our link to these has gone down since the last plan came, if only for a moment."""
        roster.membership.add_channel(CHANNEL, self._receive, on_loss=self.lost.add)

    async def next_plan(self, should_stop: Callable[[], bool], last_seconds: float) -> Plan | None:
        """Call it once we are ready, with the time of the last plan. It enters the next."""
        self._could_lead_since = None

        def is_over() -> bool:
            if should_stop():
                self._offered = None
                return True
            self._report_unlinked()
            if not self._is_for_us(self._offered):
                self._offered = self._lead(patience=max(PATIENCE_SECONDS, last_seconds))
            return self._offered is not None

        await self._roster.wait_until(is_over, self._describe_wait)
        plan, self._offered = self._offered, None
        if plan is not None:
            self._last = plan
            self.lost.clear()
            self._roster.enter(ReplicaActivity.WORKING, plan_id=plan.id, reductions=0, unstarted=())
        return plan

    def _receive(self, sender: PeerId, message: bytes) -> None:
        if sender in self._roster.statuses and not self._is_for_us(self._offered):
            self._offered = Plan.decode(message, self._roster.stages)
            self._roster.changes.notify()

    def _is_for_us(self, plan: Plan | None) -> bool:
        ours, member = self._roster.ours, plan.members.get(self._roster.us) if plan else None
        return (
            plan is not None
            and member is not None
            and ours.activity is ReplicaActivity.READY
            and (member.serial, member.stage, plan.history)
            == (ours.serial, ours.stage, ours.history)
        )

    def _report_unlinked(self) -> None:
        """The leader may hear two peers that cannot hear each other."""
        roster = self._roster
        known = roster.ours.unlinked & roster.membership.table.listed
        unlinked = known.union(self._last.members if self._last else ()).difference(roster.statuses)
        if unlinked != roster.ours.unlinked:
            roster.update(unlinked=unlinked)

    def _lead(self, *, patience: float) -> Plan | None:
        roster, statuses, history = self._roster, self._roster.statuses, self._roster.ours.history
        ready, members = planner.ready_at(history, statuses), None
        if planner.leader_of(ready) == roster.us and not planner.busy_at(history, statuses):
            members = planner.choose_members(ready, roster.us, roster.stages)
        if members is None:
            self._could_lead_since = None
            return None
        if self._could_lead_since is None:
            self._could_lead_since = roster.clock()
        is_patient = roster.clock() - self._could_lead_since < patience
        if is_patient and planner.expected_at(history, statuses):
            return None
        speeds = SpeedModel(statuses, roster.stages)
        plan = planner.make_plan(self._random.randbytes(ID_BYTES), members, speeds, self._target)
        if self._last is not None:
            plan = planner.revise(self._last, plan, members, speeds)
        # A check of the weights may send another replica away.
        is_settled = not (plan.checks_weights or any(e.is_loading for e in statuses.values()))
        if plan.trains and is_settled:
            plan = replace(plan, move=self._moves.next_move(members, speeds))
        encoded = plan.encode()
        for peer in (each for each in plan.members if each != roster.us):
            roster.membership.send(peer, CHANNEL, encoded)
        return plan

    def _describe_wait(self) -> str:
        roster, history = self._roster, self._roster.ours.history
        if (target := roster.target()).vacant:
            return roster.describe_vacancy(target)
        if busy := planner.busy_at(history, roster.statuses):
            is_gathering = roster.statuses[busy[0]].is_gathering
            return f"{busy[0]} is {'gathering the weights' if is_gathering else 'in a round'}"
        ready = {each.stage for each in planner.ready_at(history, roster.statuses).values()}
        if idle := [str(stage) for stage in range(roster.stages) if stage not in ready]:
            return f"the replicas of stage {' and '.join(idle)} are loading, or outside step()"
        return "its ready peers cannot all reach each other, or expect another"
