"""Runs `StepMachine` on the node's loop, and does the I/O that it asks for.

The training thread makes one request at a time. A request returns the updates by which the head
has moved, and the training thread applies them in order. Nothing here changes the model, or calls
back into the training thread.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NoReturn, TypeAlias, assert_never

from peergrad.averaging import AsyncAverager, AsyncStateTransfer, NoStateError
from peergrad.dht import AsyncDHT
from peergrad.optim._edits._drift import Drift
from peergrad.optim._local._contribution import Contribution
from peergrad.optim._local._source import StateSource
from peergrad.optim._progress._absentees import Absentees, Role
from peergrad.optim._progress._directory import RunLister
from peergrad.optim._progress._end import End, EndRecord
from peergrad.optim._progress._membership import RunMembership, name_of_run
from peergrad.optim._progress._phases import Phase
from peergrad.optim._progress._status import Pace, Status
from peergrad.optim._progress._view import RunView
from peergrad.optim._recovery._backlog import Backlog
from peergrad.optim._recovery._demand import RoundDemand
from peergrad.optim._recovery._donor import Donor
from peergrad.optim._recovery._downloads import Downloads
from peergrad.optim._recovery._round_log import PendingUpdate
from peergrad.optim._recovery._spool import Spool
from peergrad.optim._state._history import History
from peergrad.optim._step import _messages as m
from peergrad.optim._step._collectives import Collectives
from peergrad.optim._step._departure import Departure
from peergrad.optim._step._machine import Position, StepMachine
from peergrad.optim._step._notices import PeerNotices
from peergrad.optim._step._options import MemberOptions
from peergrad.optim._telemetry._publisher import BulletinDraft, Publisher
from peergrad.utils import AsyncResource, PeergradError, ThreadOwner

logger = logging.getLogger("peergrad.optim")

Updates: TypeAlias = Sequence[PendingUpdate]
_Result: TypeAlias = tuple[m.Outcome, Updates]


class RunClient(AsyncResource):
    """It belongs to the node's loop, but any thread may use `position`, `view` and `report`."""

    _machine: StepMachine
    """It is made on opening, when we have a ticket."""

    def __init__(
        self,
        dht: AsyncDHT,
        options: MemberOptions,
        source: StateSource,
        bulletin: BulletinDraft,
        *,
        takes_local_steps: bool,
        total_steps: int | None,
    ) -> None:
        self._options = options
        super().__init__(parent=dht)
        self._node, self._clock = dht.node, dht.node.runtime.clock
        self._source = source
        self._takes_local_steps = takes_local_steps
        self._total_steps = total_steps
        self._may_begin = options.begins_run and not options.is_helper
        run_id, run, limits = options.run_id, name_of_run(options.run_id), options.limits.recovery
        self._membership = membership = RunMembership(dht, run_id, source.description.digest())
        self._averager = AsyncAverager(membership.service, run, min_peers=options.min_peers)
        self._demand = RoundDemand(membership, self._clock, limits)
        self._spool = Spool(limits.max_disk_bytes)
        self.donor = Donor(source, self._demand, self._spool, dht.node.runtime, limits)
        self._transfer = AsyncStateTransfer(dht, run, provide=self.donor.provide)
        self._downloads = Downloads(
            self._transfer, membership, source, dht.node.runtime, run_id, limits
        )
        role = Role.NEWCOMER if self._may_begin else Role.WATCHER
        self._absentees = Absentees(dht, run_id, membership, role)
        self._notices = PeerNotices(membership, self._absentees, self._downloads, self._tasks)
        self._publisher = Publisher(dht.node, run_id, membership, bulletin)
        self._end = EndRecord(dht, run_id, membership, self._note_end)
        self._lister = RunLister(dht, run_id, membership, lambda: self.position.status)
        self._departure = Departure(
            dht.peer_id, membership, lambda: self.position.status, self._clock
        )
        self._drift = Drift()
        self._one_request = asyncio.Lock()
        self._operation: asyncio.Task[_Result] | None = None
        self._owner = ThreadOwner()

    @property
    def position(self) -> Position:
        return self._machine.position

    @property
    def view(self) -> RunView:
        return self._membership.view

    def report(self, pace: Pace, *, is_due: bool) -> None:
        if self._loop is not None and not self.closed:
            self._loop.call_soon_threadsafe(
                self._tasks.call_vital, self._handle, m.Paced(pace, is_due)
            )

    async def catch_up(self, refusal: PeergradError | None = None) -> Updates:
        """Gets closer to the run's latest step. Call it again while `must_catch_up`."""
        return await self._request(m.CatchUp(refusal))

    async def take_step(
        self, contribution: Contribution, *, needs_round: bool, is_stale: bool
    ) -> Updates:
        """Returns the step's round, or what `catch_up` would if the run has gone on without us.

        It returns nothing if we have no samples, and those who called the step for theirs are gone.
        """
        request = m.TakeStep(
            samples=contribution.samples,
            needs_round=needs_round,
            is_stale=is_stale,
            dense_bytes=contribution.dense_bytes,
        )
        return await self._request(request, contribution)

    async def wait_until_needed(self, lease_holders: frozenset[str] | None = None) -> Updates:
        return await self._request(m.WaitUntilNeeded(lease_holders))

    async def heal(self) -> Updates:
        """Returns another peer's state, or nothing if no peer holds one of our run."""
        return await self._request(m.Heal())

    async def restart_from(self, history: History, *, is_restored: bool) -> Updates:
        """Call it when the model has got to `history` by other means than our updates."""
        return await self._request(m.Restart(history, is_restored))

    # These three are no requests, and may run beside one.

    async def announce_end(self, end: End) -> None:
        await asyncio.gather(self._call(self._end.announce(end)), self._call(self._lister.store()))

    async def linger(self, seconds: float) -> None:
        await self._call(self._departure.linger(seconds))

    async def in_background(self, work: Callable[[], None]) -> None:
        await self._node.runtime.offload(work)

    @property
    def _kind(self) -> str:
        """Errors name what the user holds."""
        return "Helper" if self._options.is_helper else "Optimizer"

    async def _open(self) -> None:
        options = self._options
        status = Status(
            phase=Phase.ARRIVING if self._may_begin else Phase.WATCHING,
            history=self._source.history,
            pace=Pace(is_helper=options.is_helper),
            config_digest=self._membership.view.config_digest,
            ticket=await self._absentees.take_ticket(),
        )
        self._machine = StepMachine(
            self._node.peer_id,
            options.run_id,
            status,
            min_peers=options.min_peers,
            takes_local_steps=self._takes_local_steps,
            limits=options.limits,
        )
        self._tasks.spawn_vital(self._absentees.keep_recorded())
        self._tasks.spawn_vital(self._end.keep_reading())
        self._tasks.spawn_vital(self._lister.keep_listed())
        self._tasks.spawn_vital(self._departure.keep_acknowledging())
        self._publisher.open()
        self.donor.open(self._membership.changes, self._tasks)
        await self._transfer.start()
        await self._averager.start()
        self._depend_on(self._transfer)
        self._depend_on(self._averager)
        await self._membership.open(status, self._tasks)
        await self._end.read()  # Only now can no holder leave unseen, and without a record.

    async def _close(self) -> None:
        await self._averager.close()
        await self._transfer.close()
        await self._membership.close()
        await self._publisher.close()
        self.donor.close()

    async def _request(self, request: m.Request, ours: Contribution | None = None) -> Updates:
        async with self._one_request:
            return await self._call(self._serve(request, ours))

    async def _serve(self, request: m.Request, ours: Contribution | None) -> Updates:
        collectives = inquiries = None
        if ours is not None:
            status, limits = self.position.status, self._options.limits
            collectives = Collectives(self._node, self._averager, status, ours, self._drift, limits)
            self._notices.before_step(
                self.position.head.step + 1, min_peers=self._options.min_peers
            )
        elif isinstance(request, m.Restart | m.Heal):
            self.donor.forget()
        elif not self._machine.has_joined:
            inquiries = self._tasks.spawn_vital(self._keep_inquiring())
        try:
            return await self._run_machine(request, collectives)
        except BaseException:
            self._handle(m.Withdrawn())
            await self._end_operation()
            raise
        finally:
            if inquiries is not None:
                self._tasks.cancel(inquiries)

    async def _run_machine(self, event: m.Event, collectives: Collectives | None) -> Updates:
        updates: Updates = []
        while True:
            view, ended = self.view, self.position.ended
            for action in self._handle(event):
                match action:
                    case m.Average():
                        assert collectives is not None
                        self._start(collectives.start(action))
                    case m.Await(deadlines):
                        assert collectives is not None
                        collectives.revise(deadlines)
                    case m.Replay() | m.Load() | m.Compare():
                        self._start(self._download(action))
                    case m.Cancel():
                        await self._end_operation()
                    case m.Ignore(donor, seconds):
                        self._tasks.spawn(self._membership.ignore(donor, seconds))
                    case m.Warn(text):
                        logger.warning("%s", text)
                    case m.Announce():
                        pass  # `_handle` has done that, since it may come outside a request too.
                    case m.Finish(has_moved):
                        if not has_moved:
                            return []
                        self.donor.record(updates)
                        return updates
                    case m.Fail(error):
                        raise error
                    case _:
                        assert_never(action)
            updates = []  # A snapshot that was not wanted must not wait for the next one.
            has_news = self.view is not view or self.position.ended is not ended
            if not (has_news or self._has_operation_changed(collectives)):
                await self._membership.service.wait_for_change(self._machine.wake_at)
            event, updates = self._next_event(collectives)

    def _handle(self, event: m.Event) -> list[m.Action]:
        assert self._owner.is_current()
        view, now = self.view, self._clock()
        if not self._machine.has_joined:
            self._machine.handle(m.Surveyed(self._absentees.survey()), view, now)
        actions = self._machine.handle(event, view, now)
        if actions and isinstance(first := actions[0], m.Announce):
            self._membership.publish(first.status)
            self.donor.is_settled = first.status.phase.is_settled
            if self._machine.has_joined:
                self._absentees.set_role(Role.HOLDER)
                self._lister.note_held(first.status.history)
        if actions or not isinstance(event, m.News):  # The donor hears the news by itself.
            self.donor.trim()
        return actions

    def _note_end(self, end: End) -> None:
        is_passed = self._total_steps is not None and self._total_steps > end.total_steps
        self._handle(m.Ended(end, is_passed))
        self._membership.changes.notify()

    def _has_operation_changed(self, collectives: Collectives | None) -> bool:
        if self._operation is None:
            return False
        is_in_group = collectives is not None and collectives.is_in_group
        is_averaging = self.position.status.phase is Phase.AVERAGING
        return self._operation.done() or is_in_group != is_averaging

    def _next_event(self, collectives: Collectives | None) -> tuple[m.Event, Updates]:
        """The machine hears of our own group before any news, which may be that group's result."""
        if not self._has_operation_changed(collectives):
            return m.News(), []
        assert self._operation is not None
        if self._operation.done():
            operation, self._operation = self._operation, None
            return operation.result()
        is_averaging = self.position.status.phase is Phase.AVERAGING
        return m.GroupAborted() if is_averaging else m.GroupFormed(), []

    def _start(self, operation: Coroutine[Any, Any, _Result]) -> None:
        assert self._operation is None
        self._operation = asyncio.create_task(operation)
        self._operation.add_done_callback(lambda _: self._membership.changes.notify())

    async def _end_operation(self) -> None:
        if (operation := self._operation) is not None:
            self._operation = None
            operation.cancel()
            # If we are cancelled meanwhile, `gather` still waits until the operation has ended.
            await asyncio.gather(operation, return_exceptions=True)
            # Until it is asked, the task keeps its traceback, and so the tensors, in a cycle.
            with contextlib.suppress(asyncio.CancelledError):
                operation.exception()

    async def _download(self, action: m.Replay | m.Load | m.Compare) -> _Result:
        runtime, limits = self._node.runtime, self._options.limits.recovery
        backlog = Backlog(
            self._membership, self._downloads, self._demand, self._spool, runtime, limits
        )
        updates: Updates
        try:
            match action:
                case m.Replay(donors):
                    updates = await self._downloads.rounds(donors, after=self.position.head)
                case m.Load(donors):
                    updates = await backlog.load(donors)
                case m.Compare(donors):
                    await self._downloads.require_like_ours(donors)
                    return m.DownloadFailed("they describe the model that we have"), []
        except NoStateError as error:
            level = logging.DEBUG if error.declined else logging.INFO
            logger.log(level, "a download from the run has failed: %s", error)
            too_slow = backlog.too_slow() if backlog.has_broken_off else None
            return m.DownloadFailed(str(error), too_slow, error.declined), []
        return m.Downloaded(updates[-1].history), updates

    async def _keep_inquiring(self) -> NoReturn:
        while True:
            await self._absentees.inquire()
            await asyncio.sleep(self._options.limits.inquiry_seconds)
