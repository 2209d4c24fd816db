"""The training thread's side of a peer: when to take a step, and when to apply what has come.

A call that may wait is a generator of the futures that it waits for. Its driver resumes it when the
future is done, or sooner. So real threads and simulations run the same code, and a driver that is
interrupted just drops the generator: the next call picks the job up.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from peergrad.dht import AsyncDHT
from peergrad.optim._local._duplicates import DuplicateBatches
from peergrad.optim._local._local_state import Batch, LocalState
from peergrad.optim._local._quota import Quota
from peergrad.optim._local._updates import Round, Snapshot, Update
from peergrad.optim._progress._report import Report, with_pace
from peergrad.optim._progress._status import RunStatus, summarize
from peergrad.optim._progress._throttle import ReportThrottle
from peergrad.optim._state._history import History
from peergrad.optim._step._client import RunClient
from peergrad.optim._strategy._trigger import Counts, Timing
from peergrad.optim._telemetry._step_logger import StepLogger
from peergrad.optim._wire_pb2 import Pace

Job: TypeAlias = Coroutine[Any, Any, list[Update]]
Waits: TypeAlias = Iterator[Future[Any]]


@dataclass(frozen=True)
class _Running:
    future: Future[list[Update]]
    samples: int | None
    """Ours in the round, if the job is one."""

    @property
    def is_round_under_way(self) -> bool:
        return self.samples is not None and not self.future.done()


class StepDriver:
    def __init__(
        self,
        local: LocalState,
        dht: AsyncDHT,
        submit: Callable[[Job], Future[list[Update]]],
        *,
        run_id: str,
        name: str | None = None,
        min_peers: int = 1,
        is_helper: bool = False,
        begins_run: bool = True,
        verbose: bool = False,
    ) -> None:
        self._local = local
        self._submit = submit
        self._us, self._runtime = dht.peer_id, dht.node.runtime
        self._is_helper = is_helper
        self._overlaps = local.config.overlap and not is_helper
        self._throttle = ReportThrottle(self._runtime.clock, is_helper=is_helper)
        self._logger = StepLogger(self._us, verbose=verbose)
        self._duplicates = DuplicateBatches(self._us)
        self._job: _Running | None = None
        self._pending: list[Update] = []
        self._is_settled = False
        self._called_at = 0.0
        self._overhead: float | None = None
        self._wanted_snapshots: deque[Future[Snapshot]] = deque()
        self.has_joined = False
        self.client = RunClient(
            dht,
            local.source,
            self._snapshot,
            run_id=run_id,
            name=name,
            min_peers=min_peers,
            is_helper=is_helper,
            begins_run=begins_run and not is_helper,
        )
        """The caller starts and closes it."""

    def arrive(self) -> Waits:
        return self._keep_up()

    def step(self, batch: Batch | None) -> Waits:
        before = self._local.history
        if batch is not None:
            self._throttle.count(self._local.add_batch(batch))
            is_report_due = self._throttle.is_report_due(self._local.counts.samples)
            if is_report_due or self._note_local_steps():
                self._report()
        yield from self._keep_up()
        if self._is_due() and self._is_still_due():
            yield from self._keep_up(finish_round=True)
            # At new weights, the others will wait for a batch of ours.
            if self._local.history is before or (self._local.counts.samples and self._is_due()):
                self._call_step()
                yield from self._keep_up()
        # Only now, so that the step is whole and the others are not left waiting.
        self._duplicates.require_none()
        self._local.idle_batches.require_progress()

    def help(self) -> Waits:
        """Takes part with no samples, until the state has moved on."""
        before = self._local.history
        yield from self.step(None)
        while self._local.history is before:
            self._start(self.client.wait_until_needed())
            yield from self.step(None)

    def load(self, snapshot: Snapshot) -> Waits:
        self._local.drop_batches()
        self._cancel_job()
        try:
            self._local.apply(snapshot)
        finally:
            self._restart(is_restored=self._local.history is snapshot.history)
        self.has_joined = True
        self._report()  # The batches that we have dropped must not count for the new history.
        yield from self._finish_job()

    def publish(self, values: Mapping[str, float]) -> None:
        self.client.publisher.add_values(values, self._local.history.step)

    def status(self) -> RunStatus:
        """Any thread may ask."""
        now, ours = self._runtime.clock(), with_pace(self.client.status, self._pace())
        reports = {self._us: Report.of(ours, now), **self.client.progress.allies}
        step, last_round = self._local.history.step, self._local.last_round
        head, target = reports[self._us].history, ours.pace.target_samples
        status = summarize(reports, head, now, step=step, target=target, last_round=last_round)
        return replace(status, **self._local.trigger.estimates._asdict())

    def quota(self, ranks: int) -> Quota:
        part = self.client.progress.part_of(self._throttle.rate) / ranks
        return Quota.of(self._local.trigger, bytes(self._us), part)

    @property
    def _head(self) -> History:
        return self._pending[-1].history if self._pending else self._local.history

    @property
    def _toward(self) -> int:
        """The step that a batch at the present weights counts toward."""
        job = self._job
        is_taken = bool(self._pending) or (job is not None and job.samples is not None)
        return self._local.history.step + 1 + is_taken

    def _is_due(self) -> bool:
        progress, local = self.client.progress, self._local
        if self._job is None and progress.callers(self._head):
            return True
        return local.counts.samples > 0 and local.trigger.is_reached(
            [local.counts, *self._others()]
        )

    def _is_still_due(self) -> bool:
        """Only here does a call wait for the device, to learn which batches were finite."""
        hoped_for = self._local.counts
        self._local.check_batches()
        if self._local.counts == hoped_for:
            return True
        self._report()
        return self._is_due()

    def _others(self) -> list[Counts]:
        return self.client.progress.forecast(self._head, self._toward, self._runtime.clock())

    def _call_step(self) -> None:
        local, is_stale = self._local, bool(self._pending)
        self._called_at = self._runtime.clock()
        callers = self.client.progress.callers(self._head).values()
        # We have joined with weights a step newer than theirs, so our batches are for the next.
        is_early = not is_stale and any(each.status.is_stale for each in callers)
        contribution = local.abstain() if is_early else local.contribute()
        self._apply(len(self._pending))
        timing = Timing(self._throttle.rate, self._overhead, self._overlaps)
        local.add_metadata(contribution, timing)
        job = self.client.take_step(contribution, is_stale=is_stale)
        self._start(job, contribution.samples)
        self._throttle.count(0)
        self._report(will_wait=not self._overlaps)

    def _keep_up(self, *, finish_round: bool = False) -> Waits:
        """Returns with no job, or with a round that may overlap with the next batches."""
        while True:
            self._take_wanted_snapshots()
            if self._job is None:
                self._apply_what_is_due()
                if self._is_settled and not self.client.is_behind():
                    return
                self._start(self.client.catch_up())
            elif self._overlaps and self._job.is_round_under_way and not finish_round:
                return
            yield from self._finish_job()

    def _start(self, job: Job, samples: int | None = None) -> None:
        self._job = _Running(self._submit(job), samples)

    def _finish_job(self) -> Waits:
        job, head = self._job, self._head
        assert job is not None
        while not job.future.done():
            yield job.future
            self._take_wanted_snapshots()
            self._throttle.count(0)
        if job.future.cancelled() or job.future.exception():
            self._job = None
            self._report()
        updates = job.future.result()
        is_settled = not any(update.is_replayed for update in updates)
        # In one statement, which Ctrl-C cannot split.
        self._job, self._pending, self._is_settled = None, self._pending + updates, is_settled
        dropped = self._apply_what_is_due()
        if updates and self._pending and isinstance(held := self._pending[-1], Round):
            self._local.expect(held)
        if job.samples is not None:
            self._overhead = self._overhead_of(updates) if is_settled else None
        if not self.has_joined:
            self.has_joined = True
            self._logger.joined(self._head, has_company=bool(updates))
        elif not is_settled:
            self._logger.fell_behind(head, updates, offered=job.samples or 0, dropped=dropped)
        self._report()

    def _overhead_of(self, updates: list[Update]) -> float:
        match updates:
            case [Round(result=result)] if self._overlaps:
                # We notice its end only after a batch, which would keep large batches large.
                return sum(result.seconds.values())
        return self._runtime.clock() - self._called_at

    def _apply_what_is_due(self) -> int:
        """Returns the samples dropped."""
        local, count, dropped = self._local, len(self._pending), 0
        # All the gradients of a step are taken at one set of weights, so the latest round waits.
        holds_back = self._overlaps and not local.takes_local_steps
        if count and holds_back and isinstance(self._pending[-1], Round):
            count -= 1
        if not count:
            return 0
        if not local.takes_local_steps or any(each.is_replayed for each in self._pending):
            dropped = local.counts.samples
            local.drop_batches()
        self._apply(count)
        self._throttle.count(0)
        return dropped

    def _apply(self, count: int) -> None:
        for update in self._pending[:count]:
            before = self._local.history
            try:
                self._local.apply(update)
            finally:
                if self._local.history is update.history:
                    del self._pending[0]
                elif self._local.history is not before:  # It was cut short.
                    self._restart()
            if isinstance(update, Round):
                self._duplicates.add_round(update)
                self.client.publisher.add_round(update)
                self._logger.stepped(update, lambda: self.status().samples_per_second)

    def _restart(self, *, is_restored: bool = False) -> None:
        self._pending = []
        self._start(self.client.restart_from(self._local.history, is_restored=is_restored))

    def _cancel_job(self) -> None:
        if self._job is not None:
            self._job.future.cancel()

    def _report(self, *, will_wait: bool = False) -> None:
        # While we wait, the others must not forecast batches of ours.
        target = 0 if will_wait else self._target_samples()
        self._throttle.plan_next_report(self._local.counts.samples, target, self.client.progress)
        self._note_local_steps()
        self.client.report(self._pace())

    def _note_local_steps(self) -> bool:
        return self._local.takes_local_steps and self.client.note_local_steps(self._pace())

    def _pace(self) -> Pace:
        (samples, batches), target = self._local.counts, self._target_samples()
        job = self._job  # The training thread may replace it meanwhile.
        return self._throttle.pace(
            toward=self._toward,
            samples=samples,
            batches=batches,
            target_samples=target,
            offered=(job and job.samples) or 0,
        )

    def _target_samples(self) -> int:
        ours = [] if self._is_helper else [self._local.counts.plus_batch(self._throttle.batch_size)]
        return self._local.trigger.in_samples([*ours, *self._others()])

    def _take_wanted_snapshots(self) -> None:
        if wanted := [self._wanted_snapshots.popleft() for _ in range(len(self._wanted_snapshots))]:
            snapshot = self._local.source.snapshot()
            for future in wanted:
                if future.set_running_or_notify_cancel():
                    future.set_result(snapshot)

    async def _snapshot(self) -> Snapshot:
        """On the node's loop."""
        if not self._local.source.is_sharded:
            return await self._runtime.offload(self._local.source.snapshot)
        self._wanted_snapshots.append(future := Future[Snapshot]())
        return await asyncio.wrap_future(future)
