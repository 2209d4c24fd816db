"""Decides, on the training thread, when to take a step and when to apply what has come.

A call that may wait is a generator of the futures that it waits for. Its driver resumes it when the
future is done, or sooner. So real threads and simulations run the same code, and a driver that is
interrupted just drops the generator: the next call picks the request up.
"""

import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from peergrad.averaging import is_out_of_memory
from peergrad.dht import AsyncDHT
from peergrad.optim._local._duplicates import DuplicateBatches
from peergrad.optim._local._local_state import Batch, LocalState
from peergrad.optim._local._quota import Quota
from peergrad.optim._local._round_metadata import Voter
from peergrad.optim._local._updates import Round, Snapshot, Update
from peergrad.optim._progress._phases import Phase
from peergrad.optim._progress._status import Pace, Report
from peergrad.optim._progress._summary import RunStatus, summarize
from peergrad.optim._progress._throttle import ReportThrottle
from peergrad.optim._recovery._round_log import PendingUpdate, SpilledRound
from peergrad.optim._runner._rounds import Counts, estimates_of, in_samples, is_reached
from peergrad.optim._state._history import History
from peergrad.optim._step._client import RunClient, Updates
from peergrad.optim._step._healing import Healing
from peergrad.optim._step._options import MemberOptions
from peergrad.optim._step._proposals import Proposals
from peergrad.optim._telemetry._publisher import BulletinDraft
from peergrad.optim._telemetry._step_logger import StepLogger
from peergrad.optim.strategy import Timing
from peergrad.utils import AsyncResource, PeergradError, deferring_signals

logger = logging.getLogger("peergrad.optim")

ClientCall: TypeAlias = Coroutine[Any, Any, Any]
Waits: TypeAlias = Iterator[Future[Any]]


@dataclass(frozen=True)
class _OpenRequest:
    """We have made this request of the client, and have yet to take its updates."""

    future: Future[Updates]
    head: History
    """This was our latest committed step when we made the request."""
    samples: int | None = None
    """If it is for a step, we have these in the round."""
    voter: Voter | None = None
    is_healing: bool = False
    is_waiting: bool = False
    """It only waits for others, and so may be given up at any time."""
    may_overlap: bool = False

    @property
    def is_round_under_way(self) -> bool:
        return self.samples is not None and not self.future.done()

    @property
    def is_overlapping(self) -> bool:
        return self.may_overlap and self.is_round_under_way


class StepDriver:
    """It passes batches to the local state, and updates from the client to the local state."""

    def __init__(
        self,
        local: LocalState,
        dht: AsyncDHT,
        submit: Callable[[ClientCall], Future[Any]],
        options: MemberOptions,
    ) -> None:
        """`submit` runs a coroutine on the node's loop."""
        self._local = local
        self._submit = submit
        self.run_id = options.run_id
        self._us, self._clock = dht.peer_id, dht.node.runtime.clock
        self._is_helper = options.is_helper
        self._overlaps = local.config.overlap and not options.is_helper
        self._takes_local_steps = local.takes_local_steps
        self._throttle = ReportThrottle(self._clock, is_helper=options.is_helper)
        self._logger = StepLogger(self._us, verbose=options.verbose)
        self._duplicates = DuplicateBatches(self._us)
        self._bulletin = BulletinDraft(self._us, options.name, options.min_peers)
        self._healing = Healing(local, is_helper=options.is_helper)
        self._options = options
        self._proposals = Proposals(local, self._us)
        self._client = RunClient(
            dht,
            options,
            local.source,
            self._bulletin,
            takes_local_steps=self._takes_local_steps,
            total_steps=local.config.total_steps,
        )
        self._donor = self._client.donor
        self._request: _OpenRequest | None = None
        self._pending: list[PendingUpdate] = []
        """These lead from the local state's history to the client's head."""
        self._called_at = 0.0
        self._overhead: float | None = None
        self._is_idle = self._is_calling = self._has_trained = False
        self.has_joined = False

    @property
    def service(self) -> AsyncResource:
        """The caller starts this before any other call, and closes it to leave the run."""
        return self._client

    @property
    def seconds_without_group(self) -> float | None:
        """If we have called a step and wait for the others to come, it says since how long."""
        request, phase = self._request, self._client.position.status.phase
        is_waiting = request is not None and request.is_round_under_way and phase is Phase.READY
        return self._clock() - self._called_at if is_waiting else None

    @property
    def is_on_this_thread(self) -> bool:
        return self._local.owner.is_current()

    @property
    def has_finished_round(self) -> bool:
        request = self._request
        return request is not None and request.future.done() and not self._overlaps

    @property
    def is_awaited(self) -> bool:
        """Tells whether another peer waits for our next `step`, for a round or for a snapshot."""
        if self._donor.is_awaited:
            return True
        if self._request is not None and self._request.is_round_under_way:
            return False
        reports, rounds = self._client.view.compatible.values(), self._head.rounds
        return any(each.phase is Phase.READY and each.history.rounds >= rounds for each in reports)

    def step(self, batch: Batch | None) -> Waits:
        try:
            yield from self._step(batch)
        except RuntimeError as error:
            if is_out_of_memory(error):  # The others must not count on the samples that we lost.
                self._report()
            raise

    def _step(self, batch: Batch | None) -> Waits:
        before = self._local.history
        self._local.source.note_stream()
        if batch is None:
            self._local.watch.note_user_code()
        else:
            self._has_trained = True
            self._throttle.count(self._local.add_batch(batch))
            if self._throttle.is_report_due(self._local.counts.samples):
                self._report()
            elif self._takes_local_steps:  # Each batch may decide which of two histories wins.
                self._client.report(self._pace(), is_due=False)
        if self._local.watch.fault is not None:  # The user may have put the weights right since.
            self._local.inspect(self._local.replica.trainable)
        yield from self._keep_up()
        if self._is_due() and self._is_still_due():
            yield from self._keep_up(finish_round=True)
            # At new weights, the others will wait for a batch of ours.
            has_batches = self._overlaps and self._local.counts.samples
            if self._local.history is before or (has_batches and self._is_due()):
                self._call_step()
                yield from self._keep_up()

    def submit_metric(self, value: float) -> None:
        self._proposals.submit_metric(value)

    def publish(self, values: Mapping[str, float]) -> None:
        self._bulletin.add_values(values, self._local.history.step)

    def status(self) -> RunStatus:
        """Any thread may ask."""
        now, ours = self._clock(), replace(self._client.position.status, pace=self._pace())
        reports = {self._us: Report.of(ours, now), **self._client.view.compatible}
        step, last_round = self._local.history.step, self._local.last_round
        head, target = reports[self._us].history, ours.pace.target_samples
        status = summarize(reports, head, now, step=step, target=target, last_round=last_round)
        return replace(status, **estimates_of(self._local.trigger)._asdict())

    def quota(self, ranks: int) -> Quota:
        part = self._client.view.part_of(self._throttle.rate) / ranks
        return Quota.of(self._local.trigger, bytes(self._us), part)

    @property
    def _head(self) -> History:
        return self._client.position.head

    @property
    def _toward(self) -> int:
        """A batch at the present weights counts toward this step."""
        request = self._request
        is_taken = bool(self._pending) or (request is not None and request.samples is not None)
        return self._local.history.rounds + 1 + is_taken

    def _is_due(self) -> bool:
        view, local = self._client.view, self._local
        if self._request is None and view.callers(self._head):
            return True
        return local.counts.samples > 0 and is_reached(
            local.trigger, [local.counts, *self._others()]
        )

    def _is_still_due(self) -> bool:
        """Only here does a call wait for the device, to learn which batches were finite."""
        hoped_for = self._local.counts
        self._local.check_batches()
        if self._local.counts == hoped_for or self._local.watch.fault is not None:
            return True
        self._report()
        return self._is_due()

    def _others(self) -> list[Counts]:
        return self._client.view.forecast(self._head, self._toward, self._clock())

    def _call_step(self, *, needs_round: bool = False) -> None:
        local, is_stale = self._local, bool(self._pending)
        if local.history.is_final:
            return
        self._called_at = self._clock()
        callers = self._client.view.callers(self._head)
        # We have joined with weights a step newer than theirs, so our batches are for the next.
        is_early = not is_stale and any(each.status.is_stale for each in callers)
        if not is_early:
            local.inspect(local.replica.trainable)
        if self._healing.is_needed:
            return
        self._is_calling = True
        contribution = local.abstain() if is_early else local.contribute()
        self._apply(len(self._pending))
        if self._healing.is_needed:
            return
        timing = Timing(self._throttle.rate, self._overhead, self._overlaps)
        proposal = self._proposals.make(
            self._client.view, self._throttle.rate, needs_round=needs_round, is_idle=self._is_idle
        )
        proposal = replace(proposal, repeated_samples=contribution.repeated_samples)
        local.add_metadata(
            contribution, timing, proposal, is_early=is_early, is_helper=self._is_helper
        )
        samples, is_last = contribution.samples, proposal.ends_run or contribution.is_last
        # No batch that we took during the run's last round could count.
        is_last |= any(each.status.needs_round for each in callers)
        may_overlap = self._overlaps and not is_last
        call = self._client.take_step(
            contribution, needs_round=proposal.needs_round, is_stale=is_stale and samples > 0
        )
        self._start(call, samples=samples, voter=contribution.voter, may_overlap=may_overlap)
        self._throttle.count(0)
        self._report(will_wait=not may_overlap)

    def _keep_up(
        self, *, finish_round: bool = False, refusal: PeergradError | None = None
    ) -> Waits:
        """Returns with no open request, or with a round that may overlap with the next batches."""
        if self._is_calling and self._local.lease.terms is not None:
            # An error has cut our call short, so we cannot tell what is left of those samples.
            self._local.drop_batches()
            self._local.withdraw_offer()
        self._is_calling = False
        while True:
            if self._request is None:
                self._apply_what_is_due()
            self._donor.serve()
            if self._request is None:
                position = self._client.position
                if self._healing.is_needed:
                    self._heal()
                elif position.needs_healing:  # Our state has turned out to be of use after all.
                    self._restart()
                elif position.must_catch_up(self._client.view, self._clock()):
                    self._start(self._client.catch_up(refusal))
                else:
                    return
            elif self._request.is_overlapping and not finish_round:
                return
            yield from self._finish_request()

    def _heal(self) -> None:
        self._healing.begin(is_first_attempt=not self._client.position.needs_healing)
        self._local.drop_batches()
        self._pending = []
        self._start(self._client.heal(), is_healing=True)

    def _start(self, call: ClientCall, **about: Any) -> None:
        head = self._head  # Once the call is submitted, the loop may move it.
        with deferring_signals():  # A request that we had lost track of would skip a step.
            self._request = _OpenRequest(self._submit(call), head, **about)
            self._is_calling = False

    def _finish_request(self) -> Waits:
        request = self._request
        assert request is not None
        while not request.future.done():
            if request.is_waiting and self._proposals.must_end:
                request.future.cancel()
                self._request = None
                return
            yield request.future
            self._donor.serve(needs_joiner=self._needs_joiner())
            self._throttle.count(0)
        if request.future.cancelled() or request.future.exception():
            self._request = None
            self._report()
        is_fruitless = self._request is None or not request.future.result()
        if is_fruitless and request.samples is not None and self._local.lease.terms is not None:
            self._local.withdraw_offer()
        updates = request.future.result()
        earlier = [] if updates and isinstance(updates[0], Snapshot) else self._pending
        # It is one statement, so that Ctrl-C cannot split it.
        self._request, self._pending = None, [*earlier, *updates]
        assert not updates or updates[-1].history == self._head
        dropped = self._apply_what_is_due()
        is_holding = updates and self._pending and not self._healing.is_needed
        if isinstance(
            held := self._at_hand(-1) if is_holding else None, Round
        ) and self._healing.can_take(held):
            self._local.expect(held)
        were_downloaded = any(update.is_replayed for update in updates)
        if request.samples is not None:
            self._overhead = None if were_downloaded else self._overhead_of(updates)
        if not self.has_joined:
            self.has_joined = True
            self._logger.joined(self._head, has_company=bool(updates))
        elif were_downloaded and self._has_trained and not request.is_healing:
            first, step, offered = updates[0], updates[-1].history.step, request.samples or 0
            assert not isinstance(first, SpilledRound), "those follow a snapshot"
            self._logger.fell_behind(request.head, first, step, offered=offered, dropped=dropped)
        self._report()
        if request.is_healing:
            self._healing.end(has_loaded=bool(updates))
        elif request.voter is not None and not were_downloaded:
            self._healing.note_vote(request.voter)
            if request.voter.is_outvoted and not self._healing.is_needed:
                # The others have made an edit that we lack, and their round has it.
                self._start(self._client.catch_up())
                yield from self._finish_request()

    def _needs_joiner(self) -> bool:
        if not self._donor.is_awaited or self.seconds_without_group is None:
            return False
        reports = self._client.view.compatible.values()
        return 1 + sum(each.phase.is_settled for each in reports) < self._options.min_peers

    def _overhead_of(self, updates: Updates) -> float | None:
        match updates:
            case [Round(is_empty=True)]:
                return None
            case [Round(result=result)] if self._overlaps:
                # We notice its end only after a batch, which would keep large batches large.
                return sum(result.seconds.values())
        return self._clock() - self._called_at

    def _apply_what_is_due(self) -> int:
        """Returns the samples that it has dropped."""
        count, dropped = len(self._pending), 0
        # All the gradients of a step are taken at one set of weights, so the latest round waits.
        holds_back = self._overlaps and not self._takes_local_steps
        if count and holds_back and _is_followed_by_stale_step(self._pending[-1]):
            count -= 1
        if not count:
            return 0
        if not (self._takes_local_steps and all(map(_keeps_local_work, self._pending))):
            dropped = self._local.counts.samples
            self._local.drop_batches()
        self._apply(count)
        self._throttle.count(0)
        return dropped

    def _apply(self, count: int) -> None:
        for _ in range(count):
            if not self._apply_next():
                return

    def _apply_next(self) -> bool:
        """Tells whether it could."""
        before, update = self._local.history, self._at_hand(0)
        if isinstance(update, Round):
            self._local.inspect(update.trainable)
            if not self._healing.can_take(update):
                return False
        elif update is None or not self._healing.can_load(update):
            return False
        try:
            self._local.apply(update)
        finally:
            if self._local.history is update.history:
                del self._pending[0]
            elif self._local.history is not before:  # It was cut short.
                self._restart()
        if isinstance(update, Round) and not update.is_empty:
            self._duplicates.add_round(update)
            self._bulletin.add_round(update)
            self._logger.stepped(update, lambda: self.status().samples_per_second)
        return True

    def _at_hand(self, position: int) -> Update | None:
        """Reads a pending update back if it is on disk. If that fails, we catch up afresh."""
        if isinstance(update := self._pending[position], SpilledRound):
            try:
                update = self._pending[position] = update.read()
            except OSError as error:
                logger.warning("the rounds that this peer has collected are lost: %s", error)
                self._restart()
                return None
        return update

    def _restart(self, *, is_restored: bool = False) -> None:
        self._pending = []
        self._healing.cancel()
        self._start(self._client.restart_from(self._local.history, is_restored=is_restored))

    def _report(self, *, will_wait: bool = False) -> None:
        # While we wait, the others must not forecast batches of ours.
        target = 0 if will_wait else self._target_samples()
        self._throttle.plan_next_report(self._local.counts.samples, target, self._client.view)
        self._client.report(self._pace(), is_due=True)

    def _pace(self) -> Pace:
        (samples, batches), target = self._local.counts, self._target_samples()
        request = self._request  # The training thread may replace it meanwhile.
        return self._throttle.pace(
            toward=self._toward,
            samples=samples,
            batches=batches,
            target_samples=target,
            offered=(request and request.samples) or 0,
            is_idle=self._is_idle and not self._local.lease.can_draw,
        )

    def _target_samples(self) -> int:
        ours = [] if self._is_helper else [self._local.counts.plus_batch(self._throttle.batch_size)]
        return in_samples(self._local.trigger, [*ours, *self._others()])


def _keeps_local_work(update: PendingUpdate) -> bool:
    return isinstance(update, Round) and not (update.is_replayed or update.is_empty)


def _is_followed_by_stale_step(update: PendingUpdate) -> bool:
    if isinstance(update, Snapshot):
        return False
    return update.history.step > update.parent.step and not update.history.is_final
