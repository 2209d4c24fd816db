"""Takes a peer through a whole run: it arrives or resumes, waits for data, ends, and leaves."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from peergrad.dht import AsyncDHT
from peergrad.optim._checkpoint._damage import DamagedCheckpointError
from peergrad.optim._checkpoint._directory import CheckpointDirectory, best_to_resume
from peergrad.optim._ledger._lease import LeaseTerms
from peergrad.optim._local._local_state import Batch, LocalState
from peergrad.optim._local._updates import Snapshot
from peergrad.optim._progress._end import End
from peergrad.optim._progress._phases import Phase
from peergrad.optim._state._history import History
from peergrad.optim._step._autosave import Autosave
from peergrad.optim._step._driver import ClientCall, StepDriver, Waits
from peergrad.optim._step._options import MemberOptions
from peergrad.optim._step._patience import working_until

logger = logging.getLogger("peergrad.optim")


class RunDriver(StepDriver):
    """This adds all that comes before, between and after the steps."""

    def __init__(
        self,
        local: LocalState,
        dht: AsyncDHT,
        submit: Callable[[ClientCall], Future[Any]],
        options: MemberOptions,
    ) -> None:
        self._autosave: Autosave | None = None
        if options.checkpoint_dir is not None:
            directory = CheckpointDirectory(options.checkpoint_dir)
            self._autosave = Autosave(directory, local, dht.node.runtime.clock)
        self._concluded: History | None = None
        """We have saved and announced this final history."""
        super().__init__(local, dht, submit, options)

    # The peer gets a state.

    def arrive(self, given: object = None) -> Waits:
        """Takes the best of the live run's state, the checkpoint `given`, and our folder's."""
        saved, refusal, view = None, None, self._client.view
        try:
            saved = self._autosave and self._autosave.directory.latest()
        except DamagedCheckpointError as error:
            refusal = error
        if (given or saved) and view.incompatible and view.forks.best is None:
            yield from self._keep_up()  # It says how we differ from the run.
        if (checkpoint := best_to_resume([saved, given], view.forks.best)) is not None:
            snapshot = self._local.read_own_checkpoint(checkpoint)
            if self._autosave and checkpoint is saved:
                self._autosave.note_resumed(snapshot.history)
            yield from self.load(snapshot)
            del snapshot
        elif self._is_helper or self._awaits_checkpoint():
            return
        del checkpoint, saved, given  # We may be about to download another state.
        yield from self._keep_up(refusal=refusal)
        if refusal is not None:
            logger.warning("this peer does without its own checkpoints: %s", refusal)
        yield from self._save_or_conclude()
        self._local.amendments.require_same_total_steps()

    def load(self, snapshot: Snapshot) -> Waits:
        self._local.drop_batches()
        self._proposals.forget()
        is_restored = False
        try:
            if self._request is not None:
                self._request.future.cancel()
            self._local.apply(snapshot)
            is_restored = True
            self._local.follow_total_steps(is_in_training=self._is_in_training())
        finally:
            self._restart(is_restored=is_restored)
        self.has_joined = True
        self._report()  # The batches that we have dropped must not count for the new history.
        yield from self._finish_request()

    def _awaits_checkpoint(self) -> bool:
        """To take a finished run further, the user may be about to load its checkpoint."""
        ended, view = self._client.position.ended, self._client.view
        is_over = ended is not None and ended.is_passed and view.forks.best is None
        return is_over and self._options.begins_run

    def _is_in_training(self) -> bool:
        """Tells whether a live peer that has taken batches holds our history."""
        reports, ours = self._client.view.compatible.values(), self._local.history
        return any(each.history == ours and each.pace.batch_size for each in reports)

    # It takes part in steps.

    def step(self, batch: Batch | None) -> Waits:
        if self._local.history.is_final and not self._is_helper:
            self._logger.ignored_step(self._local.history)
            yield from self._save_or_conclude()  # Ctrl-C may have come between the end and that.
            return
        yield from super().step(batch)
        yield from self._end_call()

    def help(self) -> Waits:
        """Takes part with no samples, until the state has moved on."""
        before = self._local.history
        yield from self.step(None)
        while self._local.history is before:
            self._start(self._client.wait_until_needed(), is_waiting=True)
            yield from self.step(None)

    @property
    def in_round(self) -> bool:
        return self._client.position.status.phase is Phase.AVERAGING

    def use_loader(self, terms: LeaseTerms) -> Waits:
        before = self._local.history
        self._local.use_loader(terms, is_in_training=self._is_in_training())
        if self._local.history is not before:
            if self._request is not None:
                self._request.future.cancel()
            self._restart(is_restored=True)
            yield from self._finish_request()

    def wait_for_lease(self) -> Waits:
        """Takes part in rounds until the loader has something to deal, or the run has finished."""
        local = self._local
        local.source.note_stream()
        local.watch.note_user_code()
        local.check_batches()
        try:
            self._is_idle = True
            self._report()
            while not local.history.is_final:
                yield from self._keep_up(finish_round=True)
                yield from self._end_call()
                if local.history.is_final or local.lease.can_draw:
                    break
                local.lease.require_same_schedule()
                self._call_or_await_round()
        finally:
            self._is_idle = False
        self._throttle.count(0)
        self._report()

    def _call_or_await_round(self) -> None:
        """We call one that is not due only if no holder of a lease is going to."""
        deal, view, limits = self._local.lease.deal, self._client.view, self._options.limits
        holders = frozenset(deal.leases if deal else ())
        is_stalled = working_until(view, holders, self._head, limits) <= self._clock()
        if is_stalled or self._is_due():
            self._call_step(needs_round=is_stalled)
        else:
            self._start(self._client.wait_until_needed(holders), is_waiting=True)

    def _end_call(self) -> Waits:
        while self._proposals.must_end:
            yield from self._keep_up(finish_round=True)
            self._local.check_batches()
            self._call_step()
            yield from self._keep_up(finish_round=True)
        yield from self._save_or_conclude()
        # They come last, so that the step is whole and the others are not left waiting.
        self._local.require_portable()
        self._local.amendments.require_same_total_steps(may_be_past=False)
        self._healing.require_few_conflicts()
        self._duplicates.require_none()
        self._local.idle_batches.require_progress()

    # The run ends, or the peer leaves it.

    def wish_for_end(self) -> None:
        """The call that is under way, or the next, ends the run."""
        self._proposals.wants_end = not self._local.history.is_final

    def finish(self) -> Waits:
        self.wish_for_end()
        self._local.source.note_stream()
        self._local.watch.note_user_code()
        yield from self._end_call()

    def leave(self, seconds: float) -> Waits:
        """Saves, and waits for up to `seconds` while another peer depends on this one."""
        lingering = None
        if seconds and not self._client.closed:
            lingering = self._submit(self._client.linger(seconds))
        if self._autosave and self.has_joined:
            self._autosave.save_now()
        if self._local.history.is_final and not self._client.closed:
            yield from self._save_or_conclude()
        if lingering is not None:
            yield from self._serve_until(lingering)

    def _save_or_conclude(self) -> Waits:
        """The end leaves nothing to the background, since the process may exit without closing."""
        local, history = self._local, self._local.history
        self._bulletin.finished = history.is_final
        if not history.is_final:
            if self._autosave and (write := self._autosave.begin_if_due()) is not None:
                self._submit(self._client.in_background(write))
        elif history != self._concluded:
            self._proposals.forget()
            total_steps = local.ledger.total_steps or local.scheduler_steps
            self._logger.finished(history, total_steps, ours=local.config.total_steps)
            end = End(history.stage, history.step, total_steps)
            announcing = self._submit(self._client.announce_end(end))
            if self._autosave:
                self._autosave.save_now()
            yield from self._serve_until(announcing)
            self._concluded = history

    def _serve_until(self, future: Future[Any]) -> Waits:
        while not future.done():
            yield future
            self._donor.serve()
