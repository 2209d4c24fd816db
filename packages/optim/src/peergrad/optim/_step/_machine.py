"""The protocol of a global step is this state machine, which does no I/O.

It guarantees that a healthy swarm never forks, and that a forked one comes together again. The
averager makes each round all-or-nothing, and only peers with one history share a round's topic. So
a fork takes two groups for the same step, and these rules prevent that:

1. A peer that calls a step waits for every peer that can still make it, each for a bounded time.
2. It waits with no bound for a peer that is in a collective of that step, or between two.
3. It gives its call up as soon as a better history appears, and gets to that one instead: by
   replaying the rounds that it missed, or failing that by loading a snapshot.
4. It never gives up a group that it is in, since the better history may be that group's result.
5. A newcomer's weights never compete. It adopts any history that it finds, and begins the run only
   as `Beginning` allows.
6. A peer whose weights have left the run's holds no history until it has loaded another's.
7. A peer that knows of the run's end takes no step before it. It gets the final state, or fails.

It assumes that each peer's statuses arrive in order, and that a peer whose link is down leaves the
view. Peers that cannot hear each other may fork, and `ForkChoice` picks the winner once they can.

Give `handle` each event with the latest view, and `News` at `wake_at`. Carry out the actions in
their order.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, assert_never

from peergrad.optim._progress._fork_choice import Standing
from peergrad.optim._progress._phases import SUCCESSORS, Phase
from peergrad.optim._progress._status import Report, Status
from peergrad.optim._progress._view import RunView, is_in_step
from peergrad.optim._state._history import History
from peergrad.optim._step import _messages as m
from peergrad.optim._step._beginning import Beginning
from peergrad.optim._step._limits import StepLimits
from peergrad.optim._step._patience import patience_for, working_until
from peergrad.p2p import PeerId
from peergrad.utils import NetworkError, PeergradError


@dataclass(frozen=True)
class Position:
    """It says where the run stands for this peer. It never changes, so any thread may read it."""

    standing: Standing
    realign_with: Sequence[PeerId] = ()
    """Our weights have left those of these peers, whose state we have yet to load."""
    needs_healing: bool = False
    ended: m.Ended | None = None
    """This is the latest end of the run that we know of."""

    @property
    def status(self) -> Status:
        return self.standing.status

    @property
    def head(self) -> History:
        """This is our latest committed step. The model may have yet to take it."""
        return self.standing.status.history

    @property
    def has_missed_end(self) -> bool:
        """A peer with more steps to take may go on from an earlier state, but not from nothing."""
        ended, head = self.ended, self.head
        if ended is None or ended.end.stage <= head.stage or head.is_final:
            return False
        return not (ended.is_passed and head.step)

    def better_history(self, view: RunView, now: float) -> History | None:
        best = view.forks.best
        return best if best is not None and view.forks.wins_over(best, self.standing, now) else None

    def is_behind(self, view: RunView, now: float) -> bool:
        has_reason = bool(self.realign_with) or self.has_missed_end
        return has_reason or self.better_history(view, now) is not None

    def must_catch_up(self, view: RunView, now: float) -> bool:
        """Tells whether a batch would be wasted now. The answer holds only between requests."""
        return self.status.phase is not Phase.ACCUMULATING or self.is_behind(view, now)


class StepMachine:
    """It takes one peer from each committed step to the next."""

    def __init__(
        self,
        us: PeerId,
        run_id: str,
        status: Status,
        *,
        min_peers: int,
        takes_local_steps: bool,
        limits: StepLimits,
    ) -> None:
        """With `takes_local_steps`, work that no round has counted weighs in the fork choice."""
        assert status.phase in (Phase.ARRIVING, Phase.WATCHING)
        self._run_id = run_id
        self._min_peers = min_peers
        self._takes_local_steps = takes_local_steps
        self._limits = limits
        self.position = Position(Standing(status, None))
        self.wake_at: float | None = None
        self._beginning: Beginning | None = Beginning(us, limits)
        """It is None once we hold a state of the run."""
        self._first_phase = status.phase
        self._request: m.Request | None = None
        self._operation: m.Operation | None = None
        self._since = self._retry_at = -math.inf
        self._noticed_at: float | None = None
        self._members: frozenset[PeerId] | None = None
        """Between the collectives of a step, only these were in the one before."""
        self._exchange_seconds = 0.0
        self._is_realigning = self._has_replay_failed = False
        self._failures: Counter[PeerId] = Counter()
        self._lost_races = 0
        self._last_failure = ""
        self._view, self._now = RunView(config_digest=status.config_digest), 0.0
        self._actions: list[m.Action] = []

    @property
    def has_joined(self) -> bool:
        return self._beginning is None

    def handle(self, event: m.Event, view: RunView, now: float) -> list[m.Action]:
        self._view, self._now, self._actions = view, now, []
        before = self._status
        if isinstance(event, m.Paced):  # It comes between a request's events, and starts nothing.
            self._note_pace(event)
        elif isinstance(event, m.Surveyed):
            assert self._beginning is not None
            self._beginning.observe(event.absences, now)
        elif isinstance(event, m.Ended):
            self.position = replace(self.position, ended=event)
        else:
            self.wake_at = None
            self._take(event)
            self._advance()
        assert self._request is not None or self._operation is None
        assert self._request is not None or not self._status.phase.has_called_step
        # The others must hear of a call before they get its offer.
        return [m.Announce(self._status)] * (self._status != before) + self._actions

    # Each event changes what we know.

    def _take(self, event: m.Request | m.Withdrawn | m.News | m.GroupChange | m.Outcome) -> None:
        match event:
            case m.CatchUp() | m.TakeStep() | m.WaitUntilNeeded() | m.Restart() | m.Heal():
                assert self._request is None, "requests come one at a time"
                assert self.has_joined or isinstance(event, m.CatchUp | m.Restart)
                self._request, self._since = event, self._now
                self._noticed_at = None
            case m.Withdrawn():
                self._end_request()
            case m.News():
                pass
            case m.GroupFormed():
                self._enter(Phase.AVERAGING)
            case m.GroupAborted():
                self._enter(Phase.READY)
            case _:
                operation, self._operation = self._operation, None
                assert operation is not None, "each outcome ends an operation"
                self._conclude(operation, event)

    def _conclude(self, operation: m.Operation, outcome: m.Outcome) -> None:
        match outcome:
            case m.Reduced(id, members):
                self._members, self._since = members, self._now
                self._enter(Phase.READY, follows=id)
            case m.Committed(history, exchange_seconds, realign_with):
                assert history.rounds == self.position.head.rounds + 1
                self._exchange_seconds = exchange_seconds
                if realign_with:
                    self._warn(
                        f"our weights at step {history.step - 1} differ from most peers', so we "
                        "load theirs; other hardware may round differently, or `on_step` or the "
                        "strategy may not do the same on all peers"
                    )
                self.position = replace(self.position, realign_with=realign_with)
                self._move_to(history, Phase.ACCUMULATING)
            case m.Outvoted():
                self._finish()
            case m.RoundFailed(reason):
                step = self.position.head.step + 1
                self._warn(f"step {step} has failed, and is tried again: {reason}")
                self._start_step_over()
            case m.NothingToAverage(error) if self._status.ready_samples:
                self._fail(error)
            case m.NothingToAverage():  # The peer that has called may be waiting for more peers.
                self._start_step_over()
                self._pause()
            case m.Downloaded(history):
                self._failures.clear()
                self._lost_races = 0
                if isinstance(operation, m.Replay) or self._is_worth_loading(history):
                    self._move_to(history, Phase.REPLAYING)
                self._is_realigning = False
            case m.DownloadFailed() if isinstance(operation, m.Replay):
                self._has_replay_failed = True  # We have missed too many, or we have forked.
            case m.DownloadFailed():
                if self._is_realigning:
                    self.position = replace(self.position, realign_with=list(outcome.declined))
                self._is_realigning = False
                self._pause()
                if isinstance(operation, m.Load):
                    self._note_failed_load(operation.donors, outcome)
            case _:
                assert_never(outcome)

    def _is_worth_loading(self, history: History) -> bool:
        """The run may have changed while the snapshot was on its way, so we compare again."""
        if not self.has_joined:
            return True
        if self.position.needs_healing:
            return self._can_heal_with(history)
        if self._is_realigning:
            return history.samples >= self.position.head.samples
        return self._view.forks.wins_over(history, self.position.standing, self._now)

    def _can_heal_with(self, history: History) -> bool:
        """An earlier step of our run will do, but not a run that a newcomer has begun afresh."""
        head = self.position.head
        return history.lineage == head.lineage or history.samples >= head.samples

    def _note_failed_load(self, donors: Sequence[PeerId], failure: m.DownloadFailed) -> None:
        self._last_failure = failure.reason
        if failure.too_slow is not None:
            self._lost_races += 1
            if self._lost_races == self._limits.max_lost_races:
                self._lost_races = 0
                self._fail(failure.too_slow)
            return
        if failure.declined:
            self._retry_at = self._now + self._limits.declined_retry_seconds
            donor, reason = min(failure.declined.items())
            self._say_why(f"{donor} cannot give its state yet, since {reason}")
        for donor in (each for each in donors if each not in failure.declined):
            self._failures[donor] += 1
            if self._failures[donor] == self._limits.attempts_per_donor:
                del self._failures[donor]
                self._actions.append(m.Ignore(donor, self._limits.ignore_donor_seconds))

    def _note_pace(self, event: m.Paced) -> None:
        if self._takes_local_steps:
            self.position = replace(self.position, standing=Standing(self._status, event.pace))
        if self._claim() or event.is_due:
            self._set_status(pace=event.pace)

    def _claim(self) -> bool:
        """Tells the holders of a rival history if our side has done more work than theirs."""
        if not self._takes_local_steps or self._status.phase is Phase.AVERAGING:
            return False  # In a group, the rival may be our own result.
        rival = self._view.forks.outworked_by(self.position.standing, self._now)
        if rival is None or rival.digest == self._status.outworked:
            return False
        self._set_status(outworked=rival.digest)
        return True

    # Then the request gets as far as that allows.

    def _advance(self) -> None:
        if self._request is None or not isinstance(self._operation, m.Average | None):
            return
        if self._now < self._retry_at:
            self._wake_by(self._retry_at)
            return
        match self._request:
            case m.Restart(history, is_restored):
                self._restart(history, is_restored=is_restored)
            case m.CatchUp(refusal) if self._beginning is not None:
                self._join(self._beginning, refusal)
            case m.CatchUp():
                self._catch_up()
            case m.TakeStep() as request:
                self._take_step(request)
            case m.WaitUntilNeeded(lease_holders):
                self._wait_until_needed(lease_holders)
            case m.Heal():
                self._heal()

    def _wait_until_needed(self, lease_holders: frozenset[str] | None) -> None:
        view = self._view
        if self.position.is_behind(view, self._now) or view.callers(self.position.head):
            self._finish()
        elif lease_holders is not None:
            self._wait_for_lease(lease_holders)
        elif self.position.head.is_final:
            pass  # A helper waits here only for as long as its caller allows.
        elif all(each.pace.is_helper for each in view.compatible.values()):
            self._say_why("it has no trainer", after=self._limits.notice_seconds)
        else:
            limit = self._limits.max_patience_seconds
            self._say_why("no trainer has called the next step", after=limit, every=limit)

    def _wait_for_lease(self, holders: frozenset[str]) -> None:
        until = working_until(self._view, holders, self.position.head, self._limits)
        if until <= self._now:
            self._finish()
        else:
            self._wake_by(until)
            why = "its loader has nothing to deal until the others have done the next round"
            self._say_why(why, after=self._limits.notice_seconds)

    def _heal(self) -> None:
        self.position = replace(self.position, realign_with=(), needs_healing=True)
        view = self._view
        self._enter(Phase.WATCHING)
        if (best := view.forks.best) is not None and self._can_heal_with(best):
            self._start(m.Load(view.forks.holders_of(best)), Phase.LOADING)
        elif any(each.phase is Phase.REPLAYING for each in view.compatible.values()):
            self._say_why("the peers that may hold a sound state are still catching up")
        else:
            self._finish()

    def _restart(self, history: History, *, is_restored: bool) -> None:
        # Frameworks reload the state that we have, which makes it no more than it was.
        is_new = history != self.position.head or not self.has_joined
        self._beginning, self.position = (
            None,
            Position(self.position.standing, ended=self.position.ended),
        )
        self._set_history(history)
        if is_restored and is_new:
            self._set_status(is_restored=True)
        self._finish()

    def _join(self, beginning: Beginning, refusal: PeergradError | None) -> None:
        view = self._view
        if (best := view.forks.best) == self.position.head:
            self._begin()
        elif best is not None:
            self._start(m.Load(view.forks.holders_of(best)), Phase.LOADING)
        elif any(report.phase.is_settled for report in view.compatible.values()):
            text = f"the peers of {self._run_id!r} fail to send its state: {self._last_failure}"
            self._fail(NetworkError(text))
        else:
            self._enter(self._first_phase)
            self._begin_or_wait(beginning, refusal)

    def _begin_or_wait(self, beginning: Beginning, refusal: PeergradError | None) -> None:
        view, now = self._view, self._now
        if not view.incompatible and (error := beginning.version_error(waited=now - self._since)):
            self._fail(error)
            return
        reason, ended = beginning.reason_to_wait(view, now), self.position.ended
        is_watching = self._status.phase is Phase.WATCHING
        if reason is None and ended is not None and not (ended.is_passed and is_watching):
            self._fail(ended.end.error(self._run_id))
            return
        if (reason := reason or beginning.reason_not_to_begin(self._status, view)) is None:
            if refusal is None:
                self._begin()
            else:
                self._fail(refusal)
            return
        self._say_why(reason)
        if view.incompatible:
            self._start(m.Compare(max(view.incompatible.values(), key=len)), self._first_phase)

    def _begin(self) -> None:
        """Takes our own state for the run's."""
        self._beginning = None
        self._finish()

    def _catch_up(self) -> None:
        if donors := self.position.realign_with:
            self.position, self._is_realigning = replace(self.position, realign_with=()), True
            self._start(m.Load(donors), Phase.LOADING)
        elif (better := self.position.better_history(self._view, self._now)) is not None:
            self._switch_to(better)
        elif self.position.has_missed_end:
            self._wait_for_final_state()
        # A batch begun during a step would be for one that is gone by the time it is done.
        elif not self._view.is_under_way(self.position.head):
            self._finish()
        else:
            why = f"the others are taking step {self.position.head.step + 1} without it"
            self._say_why(why, after=self._limits.notice_seconds)

    def _wait_for_final_state(self) -> None:
        assert self.position.ended is not None
        end, reports = self.position.ended.end, self._view.compatible.values()
        if any(each.history.stage >= end.stage for each in reports):
            self._say_why("the run has finished, and no holder has given its final state yet")
        elif self._now >= (deadline := self._since + self._limits.end_patience_seconds):
            self._fail(end.error(self._run_id))
        else:
            self._wake_by(deadline)

    def _switch_to(self, better: History) -> None:
        donors = self._view.forks.holders_of(better)
        has_replay_failed, self._has_replay_failed = self._has_replay_failed, False
        if better.rounds > self.position.head.rounds and not has_replay_failed:
            self._start(m.Replay(donors), Phase.REPLAYING)
        else:
            self._start(m.Load(donors), Phase.LOADING)

    def _take_step(self, request: m.TakeStep) -> None:
        if self._status.phase is Phase.AVERAGING:
            return
        if self._status.phase is Phase.READY:
            self._claim()  # We may be waiting for the very peers that must give way.
        if (better := self.position.better_history(self._view, self._now)) is not None:
            self._cancel()
            self._switch_to(better)
        elif self.position.has_missed_end or not (
            request.samples or request.needs_round or self._view.callers(self.position.head)
        ):
            self._cancel()
            self._finish()
        else:
            self._call_step(request)

    def _call_step(self, request: m.TakeStep) -> None:
        if self._status.phase is not Phase.READY:
            self._start_step_over()
            call = {"needs_round": request.needs_round, "is_stale": request.is_stale}
            self._set_status(ready_samples=request.samples, **call)
        grace = request.dense_bytes / self._limits.prepared_bytes_per_second
        if self._members is not None and not self._can_complete_step(grace):
            self._cancel()
            self._start_step_over()  # Newcomers can help only if we all begin again.
        deadlines = self._deadlines(grace)
        if self._operation is None:
            patience = self._limits.min_patience_seconds + grace
            self._start(m.Average(deadlines, patience, self._status.follows), Phase.READY)
        elif isinstance(self._operation, m.Average) and deadlines != self._operation.deadlines:
            self._operation = replace(self._operation, deadlines=deadlines)
            self._actions.append(m.Await(deadlines))

    def _start_step_over(self) -> None:
        self._members, self._since, self._has_replay_failed = None, self._now, False
        self._enter(Phase.READY, follows="")

    def _can_complete_step(self, grace: float) -> bool:
        """Tells whether enough members of the last collective may still come to the next."""
        count, ours = 1, self._status
        for peer, deadline in self._deadlines(grace).items():
            theirs = self._view.reports[peer].status
            if (theirs.history, theirs.follows) == (ours.history, ours.follows):
                count += 1
            elif deadline > self._now:
                count += 1
                self._wake_by(deadline)
        return count >= self._min_peers

    def _deadlines(self, grace: float) -> Mapping[PeerId, float]:
        """Returns the peers that our call waits for, and until when."""
        deadlines = {
            peer: self._deadline_for(report, grace)
            for peer, report in self._view.compatible.items()
            if self._members is None or peer in self._members
        }
        return {peer: deadline for peer, deadline in deadlines.items() if deadline > self._since}

    def _deadline_for(self, report: Report, grace: float) -> float:
        head, limits = self.position.head, self._limits
        # Its time runs from our own call. From an earlier one's, two late peers would each find
        # that the other's had run out.
        since, is_replaying = max(self._since, report.since), report.phase is Phase.REPLAYING
        if not report.can_make_step_after(head):
            # It would never catch up with steps that come faster than it can ask for them.
            is_catching_up = is_replaying and report.history.rounds < head.rounds
            return report.since + limits.min_patience_seconds if is_catching_up else -math.inf
        if not (report.phase.has_called_step and report.history == head):
            replay = limits.replay_exchanges * self._exchange_seconds if is_replaying else 0
            return since + patience_for(report, limits) + grace + replay
        # To go on without a peer that is further into the step would fork the run.
        if report.phase is Phase.AVERAGING or (is_in_step(report) and self._members is None):
            return math.inf
        return since + limits.min_patience_seconds + grace

    # These are the only ways in which the status, the request and the operation change.

    @property
    def _status(self) -> Status:
        return self.position.status

    def _set_status(self, **changes: Any) -> None:
        standing = self.position.standing._replace(status=replace(self._status, **changes))
        self.position = replace(self.position, standing=standing)

    def _enter(self, phase: Phase, **changes: Any) -> None:
        last = self._status.phase
        assert phase is last or phase in SUCCESSORS[last], f"{last.name} to {phase.name}"
        if not phase.has_called_step:
            changes |= {"ready_samples": 0, "needs_round": False, "is_stale": False, "follows": ""}
        if phase is not last or changes:
            self._set_status(phase=phase, **changes)

    def _set_history(self, history: History) -> None:
        if history != self.position.head:  # A restoration and a claim are about one history.
            self._set_status(history=history, is_restored=False, outworked=b"")

    def _move_to(self, history: History, phase: Phase) -> None:
        self._beginning, self.position = None, replace(self.position, needs_healing=False)
        self._set_history(history)
        self._end_request(phase)
        self._actions.append(m.Finish(has_moved=True))

    def _start(self, operation: m.Operation, phase: Phase) -> None:
        assert self._operation is None
        self._enter(phase)
        self._operation = operation
        self._actions.append(operation)

    def _cancel(self) -> None:
        assert self._status.phase is not Phase.AVERAGING
        if self._operation is not None:
            self._operation = None
            self._actions.append(m.Cancel())

    def _finish(self) -> None:
        self._end_request()
        self._actions.append(m.Finish())

    def _fail(self, error: PeergradError) -> None:
        self._end_request()
        self._actions.append(m.Fail(error))

    def _end_request(self, phase: Phase = Phase.ACCUMULATING) -> None:
        self._request = self._operation = self._members = self.wake_at = None
        self._is_realigning = self._has_replay_failed = False
        self._retry_at = -math.inf
        if not self.has_joined:
            phase = self._first_phase
        self._enter(Phase.WATCHING if self.position.needs_healing else phase)

    def _pause(self) -> None:
        self._retry_at = self._now + self._limits.retry_seconds

    def _wake_by(self, time: float) -> None:
        if time < (math.inf if self.wake_at is None else self.wake_at):
            self.wake_at = time

    def _say_why(self, reason: str, after: float | None = None, every: float | None = None) -> None:
        """Tells the user at intervals what the request is waiting for."""
        every, last = every or self._limits.notice_seconds, self._noticed_at
        due = (
            self._since + (after or self._limits.first_notice_seconds)
            if last is None
            else last + every
        )
        if self._now >= due:
            what = "this peer waits in" if self.has_joined else "this peer waits to join"
            self._warn(f"{what} the run {self._run_id!r}: {reason}")
            self._noticed_at, due = self._now, self._now + every
        self._wake_by(due)

    def _warn(self, text: str) -> None:
        self._actions.append(m.Warn(text))
