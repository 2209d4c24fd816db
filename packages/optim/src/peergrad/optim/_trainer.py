"""The async core of `Optimizer`. Simulations drive it just as `Optimizer` does.

The model changes only on the training thread. That thread adds batches until a step `is_due`, has
the node's loop fetch the `next_update` from the swarm, and then calls `apply`.
"""

import asyncio
import logging
import threading
from dataclasses import replace
from typing import TypeAlias

from peergrad.averaging import AsyncAverager, NoContributorsError, RoundFailedError, RoundResult
from peergrad.dht import AsyncDHT
from peergrad.optim._history import History
from peergrad.optim._replica import Replica
from peergrad.optim._state import State, digest_of
from peergrad.optim._strategy import Strategy
from peergrad.optim._tracker import Tracker
from peergrad.optim._transfer import Donor, Snapshot, download, transfer_protocol
from peergrad.optim._tree import copy_to_cpu
from peergrad.optim._wire_pb2 import Status
from peergrad.utils import (
    AsyncResource,
    NetworkError,
    PeerError,
    PerformanceEMA,
    UsageError,
    require_name,
    require_number,
)

logger = logging.getLogger("peergrad.optim")

Update: TypeAlias = RoundResult | Snapshot

MAX_RUN_ID_BYTES = 200
# How long a newcomer waits to hear which history the peers that it found are on.
ARRIVAL_SECONDS = 10.0
# Well under the shortest patience, so that we see that we are behind before we would step alone.
RECHECK_SECONDS = 0.25
# A history competes only while it is served. A donor that fails this often is ignored for a while.
ATTEMPTS_A_DONOR = 3
IGNORE_DONOR_SECONDS = 30.0


class Trainer(AsyncResource):
    def __init__(
        self,
        replica: Replica,
        dht: AsyncDHT,
        *,
        run_id: str,
        strategy: Strategy,
        min_peers: int,
        max_grad_norm: float | None = None,
    ) -> None:
        if len(require_name("run_id", run_id).encode()) > MAX_RUN_ID_BYTES:
            raise UsageError(f"run_id must be at most {MAX_RUN_ID_BYTES} bytes long")
        if not isinstance(strategy, Strategy):
            raise UsageError(
                f"strategy must be, say, Synchronous(target_batch_size=4096), not {strategy!r:.80}"
            )
        self._averager = AsyncAverager(dht, f"run/{run_id}", min_peers=min_peers)
        super().__init__(parent=dht)
        self._node = node = dht.node
        self._run_id = run_id
        self._replica = replica
        self._strategy = repr(strategy)
        if max_grad_norm is not None:
            max_grad_norm = require_number("max_grad_norm", max_grad_norm)
            self._strategy += f" with max_grad_norm={max_grad_norm}"
        self._work = strategy._start(replica, max_grad_norm)
        self._tracker = Tracker(node, run_id, self._tasks, lambda: self._averager.peers)
        self._serving = False
        self._updating = asyncio.Lock()
        # Held while the state and its history disagree, so that a snapshot is of exactly one step.
        self._state_lock = threading.Lock()
        self._speed = PerformanceEMA(clock=node.runtime.clock)
        self._batch_size = self._next_report_at = 0
        self.history = History(digest=digest_of(replica.state())).branch(
            self._strategy.encode() + bytes(replica.trainable)
        )
        self.is_torn = False
        """Whether an update was cut short, so that the state is of no step at all."""
        self.last_round: RoundResult | None = None

    # On the training thread.

    def add_batch(self, samples: int, scale: float = 1.0) -> None:
        self._work.add_batch(samples, scale)
        self._speed.update(samples)
        first, self._batch_size = not self._batch_size, samples
        if first or self._work.samples >= self._next_report_at:
            self._report_progress()

    def drop_batch(self) -> None:
        """Its time must not count against the next one."""
        self._speed.reset_timer()

    def is_due(self) -> bool:
        """Whether `next_update` must be called now. It never waits for the network."""
        progress, missing = self._tracker.progress, self._work.target_samples - self._work.samples
        if progress.better_than(self.history) is not None or progress.step_is_called(self.history):
            return True
        now = self._node.runtime.clock()
        return self._work.samples > 0 and progress.forecast(self.history, now) >= missing

    def apply(self, update: Update | None) -> None:
        try:
            if update is not None:
                with self._state_lock:
                    self._apply_or_branch(update)
        finally:
            self._speed.reset_timer()
            self._report_progress()

    def _apply_or_branch(self, update: Update) -> None:
        try:
            self._advance(update)
            self.is_torn = False
        except BaseException:
            # Whatever we hold now must not pass for the others' state.
            self.history = self.history.branch(self._node.runtime.random.randbytes(16))
            self.is_torn = True
            raise
        finally:
            self._work.clear()

    def _advance(self, update: Update) -> None:
        if isinstance(update, Snapshot):
            self._replica.load(update.state, update.trainable)
            self.history, self.last_round = update.history, None
            return
        # A peer whose user set another learning rate ends on another history, and so is noticed.
        event = update.id.encode() + self._replica.settings_digest()
        if reason := update.excluded.get(self._node.peer_id):
            logger.warning(
                "step %d is taken without our samples: %s", self.history.step + 1, reason
            )
        self._work.apply(update)
        self.history = self.history.extend(int(sum(update.weights.values())), event)
        self.last_round = update

    # On the node's loop.

    async def arrive(self) -> Snapshot | None:
        """Returns the state that the run is on, unless it is ours or we are the first."""
        return await self._call(self._arrive())

    async def next_update(self) -> Update | None:
        """Returns the next step's round, or the state of a history that wins over ours.

        It returns None if we have no samples, and those who called the step for theirs have gone.
        """
        async with self._updating:
            return await self._call(self._next_update())

    async def wait_until_idle(self) -> None:
        async with self._updating:
            pass

    async def _open(self) -> None:
        self._tracker.publish(self._status(Status.ARRIVING))
        self._node.serve(self._tracker, namespace=self._run_id)
        self._serving = True
        donor = Donor(self._node, lambda: self.history, self._take_snapshot)
        self._node.add_handler(transfer_protocol(self._run_id), donor.send)
        await self._averager.start()
        self._tasks.spawn(self._tracker.keep_watching())

    async def _close(self) -> None:
        await self._averager.close()
        if self._serving:
            await self._node.stop_serving(self._tracker, namespace=self._run_id)
            await self._node.remove_handler(transfer_protocol(self._run_id))

    async def _arrive(self) -> Snapshot | None:
        tracker, clock = self._tracker, self._node.runtime.clock
        tracker.watch_known_peers()
        give_up_at = clock() + ARRIVAL_SECONDS
        while True:
            # A newcomer's weights never compete: they may be random, and the others' pretrained.
            if (found := tracker.progress.best()) is not None:
                if found == self.history:
                    break
                if snapshot := await self._download(found):
                    return snapshot
                if tracker.is_ignoring_anyone and tracker.progress.best() is None:
                    raise NetworkError(f"the peers of {self._run_id!r} fail to send its state")
            # Of peers that arrive together, the lowest id goes first and the rest follow it.
            elif clock() >= give_up_at or (
                tracker.has_heard_from_all
                and all(peer > self._node.peer_id for peer in tracker.progress.reports)
            ):
                if silent := set(self._averager.listed_peers) - tracker.progress.reports.keys():
                    logger.warning(
                        "%d peers of %r do not answer, so the run starts from our weights",
                        len(silent),
                        self._run_id,
                    )
                break
            else:
                await tracker.wait_for_news(RECHECK_SECONDS)
        tracker.publish(self._status(Status.ACCUMULATING))
        return None

    async def _next_update(self) -> Update | None:
        try:
            while True:
                better = self._tracker.progress.better_than(self.history)
                if update := await (self._catch_up(better) if better else self._average()):
                    return update
        except BaseException as error:
            had_samples = self._work.samples > 0
            if isinstance(error, NoContributorsError):
                self._work.clear()  # Nobody's gradients are finite, and more will not mend them.
            self._tracker.publish(self._status(Status.ACCUMULATING))
            if isinstance(error, NoContributorsError) and not had_samples:
                return None
            raise

    async def _average(self) -> RoundResult | None:
        """Returns None if the round failed, or turned out to have been taken without us."""
        tracker, averager = self._tracker, self._averager
        tracker.publish(self._status(Status.READY))
        tensors, metadata = self._work.contribution()
        call = asyncio.create_task(
            averager.average(
                tensors,
                weight=self._work.samples,
                metadata=metadata,
                topic=self.history.branch(self._work.meaning()).digest.hex(),
                wait_for=set(averager.peers) - set(tracker.progress.left_behind(self.history)),
                patience=tracker.progress.patience(self.history),
            )
        )
        call.add_done_callback(lambda _: tracker.wake())
        try:
            # Members of our own round report the next step while we are still finishing it.
            while not call.done() and (
                averager.in_round or not tracker.progress.better_than(self.history)
            ):
                await tracker.wait_for_news(RECHECK_SECONDS)
        finally:
            call.cancel()
            await asyncio.wait([call])
        try:
            return None if call.cancelled() else call.result()
        except RoundFailedError as error:
            logger.warning(
                "step %d has failed, and is tried again: %s", self.history.step + 1, error
            )
            return None

    async def _catch_up(self, better: History) -> Snapshot | None:
        snapshot = await self._download(better)
        if snapshot is None or not self._tracker.progress.wins_over(snapshot.history, self.history):
            return None
        logger.warning(
            "this peer was at step %d, and has loaded step %d from the others; "
            "its last %d samples, and any steps that it took alone, are given up",
            self.history.step,
            snapshot.history.step,
            self._work.samples,
        )
        return snapshot

    async def _download(self, history: History) -> Snapshot | None:
        """Tries one holder of `history`. It sends its latest step, which may be a later one."""
        self._tracker.publish(self._status(Status.LOADING))
        donor = self._node.runtime.random.choice(self._tracker.progress.holders_of(history))
        for _ in range(ATTEMPTS_A_DONOR):
            try:
                return await download(
                    self._node, donor, self._run_id, self._replica, self._strategy
                )
            except (NetworkError, PeerError) as error:
                logger.info("cannot load the state from %s: %s", donor, error)
                await asyncio.sleep(RECHECK_SECONDS)
                if donor not in self._tracker.progress.reports:
                    return None
        self._tracker.ignore(donor, IGNORE_DONOR_SECONDS)
        return None

    # On any thread.

    def snapshot_of(self, history: History, state: State) -> Snapshot:
        return Snapshot(history, self._strategy, copy_to_cpu(state))

    def _take_snapshot(self) -> Snapshot:
        with self._state_lock:
            snapshot = self.snapshot_of(self.history, self._replica.state())
            return replace(snapshot, trainable=self._replica.trainable)

    def _report_progress(self) -> None:
        status = self._status(Status.ACCUMULATING)
        if self._loop is not None and not self.closed:
            self._loop.call_soon_threadsafe(self._tracker.publish, status)

    def _status(self, phase: Status.Phase) -> Status:
        rate = self._speed.samples_per_second
        stride = self._tracker.progress.report_stride(self._work.target_samples, rate)
        self._next_report_at = self._work.samples + stride
        return Status(
            phase=phase,
            history=self.history.to_wire(),
            samples=self._work.samples,
            next_report_at=self._next_report_at,
            batch_size=self._batch_size,
            samples_per_second=rate,
        )
