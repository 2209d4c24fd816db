"""Shows a run's progress to those who have no `Optimizer`: monitors, and loops of their own."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Self

from peergrad.averaging import AsyncStateTransfer, NoStateError
from peergrad.dht import DHT, AsyncDHT
from peergrad.optim._arguments import require_run_id
from peergrad.optim._checkpoint._format import to_checkpoint
from peergrad.optim._local._updates import Snapshot
from peergrad.optim._progress._absentees import Absentees, Role
from peergrad.optim._progress._directory import RunListing, read_listings
from peergrad.optim._progress._fork_choice import fork_choice_key
from peergrad.optim._progress._membership import RunMembership, name_of_run
from peergrad.optim._progress._phases import Phase
from peergrad.optim._progress._status import Report, Status
from peergrad.optim._progress._summary import PeerStatus, RunStatus, summarize
from peergrad.optim._progress._throttle import ReportThrottle
from peergrad.optim._recovery._downloads import DownloadNotices, fetch_frozen
from peergrad.optim._recovery._frozen_cache import FrozenCache
from peergrad.optim._recovery._limits import RecoveryLimits
from peergrad.optim._recovery._requests import Wanted
from peergrad.optim._recovery._spool import Spool
from peergrad.optim._state._history import DIGEST_BYTES, History
from peergrad.optim._state._tree import tensor_bytes
from peergrad.optim._step._departure import DepartureWatch
from peergrad.optim._step._limits import StepLimits
from peergrad.optim._step._patience import next_report_by
from peergrad.optim._telemetry._bulletin import Bulletin
from peergrad.optim._telemetry._subscriber import Subscriber
from peergrad.p2p import PeerId
from peergrad.utils import (
    AsyncResource,
    ClosedError,
    MismatchError,
    ProtocolError,
    UsageError,
    require_int,
    require_plain_function,
    wait_at_most,
)

logger = logging.getLogger("peergrad.optim")

VERSION_CHECK_SECONDS = 30.0
INQUIRY_SECONDS = 2.0
# A donor that has declined is asked again, and the user hears of the wait, at these intervals.
RETRY_SECONDS, FIRST_NOTICE_SECONDS, NOTICE_SECONDS = 0.5, 5.0, 30.0
# Peers that close take no further step, so a refusal that lasts this long is final.
MAX_LAST_REFUSALS = 20
MAX_COUNT = 2**62
DEFAULT_MAX_CHECKPOINT_BYTES = 2**36
_STEP_LIMITS = StepLimits()


class AsyncProgressTracker(AsyncResource):
    """Follows the run `run_id`, which neither counts nor waits for it.

    Args:
        dht: Where the peers find each other.
        run_id: What the peers of a run have in common.
        target_samples: Only for `report`: how many samples all peers take for a step.
        on_bulletin: Gets what each peer publishes, on the node's loop, so it must not block.
    """

    def __init__(
        self,
        dht: AsyncDHT,
        run_id: str,
        *,
        target_samples: int | None = None,
        on_bulletin: Callable[[Bulletin], None] | None = None,
    ) -> None:
        if not isinstance(dht, AsyncDHT):
            raise UsageError(f"dht must be an AsyncDHT, not {type(dht).__name__}")
        require_plain_function("on_bulletin", on_bulletin, allow_none=True)
        super().__init__(parent=dht)
        self._dht = dht
        self._us, self._runtime, self._clock = dht.peer_id, dht.node.runtime, dht.node.runtime.clock
        self._target = (
            None if target_samples is None else _require_count("target_samples", target_samples, 1)
        )
        self._throttle = ReportThrottle(self._clock)
        self._ours = Status(phase=Phase.WATCHING, history=_history_at(0))
        self._membership = RunMembership(dht, require_run_id(run_id), config_digest=b"")
        self._absentees = Absentees(dht, run_id, self._membership, Role.WATCHER)
        self._departures = DepartureWatch(self._membership)
        self._transfer = AsyncStateTransfer(dht, name_of_run(run_id))
        self._limits = RecoveryLimits()
        self._frozen = FrozenCache(Spool(self._limits.max_disk_bytes))
        self._subscriber = None
        if on_bulletin is not None:
            self._subscriber = Subscriber(
                dht.node, run_id, self._membership, self._tasks, on_bulletin
            )

    def status(self) -> RunStatus:
        """It never waits, and any thread may ask."""
        self.raise_if_unusable()
        reports, head = self._survey()
        status = summarize(reports, head, self._clock(), step=head.step)
        peers = {p: self._judge(each, reports[p]) for p, each in status.peers.items()}
        status = replace(status, peers=peers)
        return replace(status, total_samples=0) if head == _history_at(head.step) else status

    async def download_checkpoint(
        self, *, max_bytes: int = DEFAULT_MAX_CHECKPOINT_BYTES
    ) -> dict[str, Any]:
        """The run's latest step, as `Optimizer.state_dict` gives it. It needs no model.

        With local steps it lacks the inner moments, which are each peer's own. It raises
        `NoStateError` if no peer delivers a state of at most `max_bytes`. While the peers' weights
        are edited, it waits for their next `step()`, and says so. The tracker keeps frozen weights
        in a temporary file, so that it downloads them only once.
        """
        self._require_open()
        max_bytes = require_int("max_bytes", max_bytes, minimum=0)
        notice_at = self._clock() + FIRST_NOTICE_SECONDS
        rounds, refusals = self._survey()[1].rounds, 0
        while not isinstance(snapshot := await self._download(rounds, max_bytes), Snapshot):
            if self._departures.is_saving and (refusals := refusals + 1) > MAX_LAST_REFUSALS:
                raise NoStateError(snapshot)
            if self._clock() >= notice_at:
                logger.warning("the download of a checkpoint waits: %s", snapshot)
                notice_at = self._clock() + NOTICE_SECONDS
            await asyncio.sleep(RETRY_SECONDS)
        history, state, toggled = snapshot.history, snapshot.state, snapshot.toggled
        return await self._runtime.offload(
            lambda: to_checkpoint(history, state, toggled, shares_moments=True)
        )

    async def list_runs(self) -> dict[str, RunListing]:
        """Returns the runs that the swarm has had in the last 30 days, by their ids."""
        self._require_open()
        return await read_listings(self._dht)

    async def find_silent_peers(self) -> Sequence[PeerId]:
        """Returns the peers that the DHT lists as holding the run, and that send us no status."""
        self._require_open()
        await wait_at_most(INQUIRY_SECONDS, self._absentees.inquire())
        return self._absentees.survey().silent

    async def save_last_step(self, save: Callable[[], Awaitable[object]]) -> NoReturn:
        """Awaits `save` whenever the last holders of the run's state close, until it is cancelled.

        Their `close()` waits for that, within its timeout, so `save` can download a checkpoint.
        """
        self._require_open()
        await self._departures.run(self._survey, save)

    def report(self, *, step: int, samples: int) -> None:
        """Tells the other trackers how many samples we have taken since reaching `step`.

        Call it after each batch, from one thread. It never waits, and sends a few times a step.
        """
        self.raise_if_unusable()
        if self._target is None:
            raise UsageError("to report progress, give the tracker a target_samples")
        if self._loop is None or self.closed:
            raise ClosedError("the ProgressTracker is closed, or was never started")
        history = _history_at(_require_count("step", step))
        samples = _require_count("samples", samples)
        earlier = self._ours.pace
        is_same_step = earlier.toward == step + 1 and samples >= earlier.samples
        self._throttle.count(samples - earlier.samples if is_same_step else samples)
        is_due = not is_same_step or self._throttle.is_report_due(samples)
        if is_due:
            self._throttle.plan_next_report(samples, self._target, self._membership.view)
        pace = self._throttle.pace(toward=step + 1, samples=samples, target_samples=self._target)
        self._ours = Status(phase=Phase.REPORTING, history=history, pace=pace)
        if is_due:
            self._loop.call_soon_threadsafe(
                self._tasks.call_vital, self._membership.publish, self._ours
            )

    async def _download(self, rounds: int, max_bytes: int) -> Snapshot | str:
        """Returns why it is worth asking again, if the donors have declined.

        We name the round, since a donor may hold an earlier one for a joiner.
        """
        reports, head = self._survey()
        donors = [
            peer for peer, each in reports.items() if each.phase.is_settled and each.history == head
        ]
        if not donors:
            raise NoStateError("no peer of the run holds its state")
        self._runtime.random.shuffle(donors)

        def check(tree: Any, _: int) -> None:
            if (size := tensor_bytes(Snapshot.from_tree(tree).state)) > max_bytes:
                raise ProtocolError(
                    f"the state takes {size:,} bytes, and the limit is {max_bytes:,}"
                )

        try:
            answer = await self._transfer.download(
                donors,
                request=[Wanted.SNAPSHOT.value, rounds],
                on_outline=check,
                on_progress=DownloadNotices(self._clock, self._limits),
                background=True,
                max_bytes=max_bytes,
            )
            if (snapshot := Snapshot.from_tree(answer.state)).open_edits:
                return "the weights hold an edit that no round has accepted"
            return await self._with_frozen(snapshot, donors)
        except NoStateError as error:
            if not error.declined:
                raise
            donor, reason = min(error.declined.items())
            return f"{donor} cannot give its state yet, since {reason}"

    async def _with_frozen(self, snapshot: Snapshot, donors: list[PeerId]) -> Snapshot:
        runtime, download = self._runtime, partial(self._transfer.download, donors)
        snapshot = await runtime.offload(partial(self._frozen.fill, snapshot))
        if lacking := snapshot.left_out:
            snapshot = await fetch_frozen(snapshot, lacking, download, runtime, self._limits)
            await runtime.offload(partial(self._frozen.keep, snapshot))
        return snapshot

    async def _open(self) -> None:
        self._tasks.spawn_vital(self._absentees.keep_recorded())
        await self._transfer.start()
        self._depend_on(self._transfer)
        await self._membership.open(self._ours, self._tasks)
        if self._subscriber:
            self._tasks.spawn_vital(self._subscriber.run())
        if error := await self._find_other_version():
            raise error
        self._tasks.spawn_vital(self._warn_of_other_versions())
        self._throttle.count(0)

    async def _find_other_version(self) -> MismatchError | None:
        """Returns who must upgrade, if the run exists only at another wire version."""
        if any(each.phase.is_settled for each in self._membership.view.reports.values()):
            return None
        await wait_at_most(INQUIRY_SECONDS, self._absentees.inquire())
        return next(iter(self._absentees.survey().at_other_versions.values()), None)

    async def _warn_of_other_versions(self) -> NoReturn:
        """A run may begin after we have started, when there is no call to raise in."""
        while True:
            await asyncio.sleep(VERSION_CHECK_SECONDS)
            if error := await self._find_other_version():
                logger.warning("%s", error)

    async def _close(self) -> None:
        self._frozen.clear()
        await self._transfer.close()
        await self._membership.close()

    def _judge(self, peer: PeerStatus, report: Report) -> PeerStatus:
        takes_batches = report.phase.is_settled and not (peer.is_waiting or report.pace.is_helper)
        is_late = self._clock() > next_report_by(report, _STEP_LIMITS)
        return replace(peer, is_overdue=takes_batches and is_late)

    def _survey(self) -> tuple[dict[PeerId, Report], History]:
        """Returns the peers of the commonest config, and their winning history."""
        everyone = {self._us: Report.of(self._ours, self._clock()), **self._membership.view.reports}
        settled = (each.status for each in everyone.values() if each.phase.is_settled)
        configs = Counter(each.config_digest for each in settled)
        if not configs and all(each.phase is not Phase.REPORTING for each in everyone.values()):
            # Nobody holds the state, so the run consists of those who wait to join it.
            configs = Counter(filter(None, (e.status.config_digest for e in everyone.values())))
        config = max(configs, key=configs.__getitem__, default=b"")
        reports = {
            peer: each
            for peer, each in everyone.items()
            if each.status.config_digest == config and (config or each.phase is Phase.REPORTING)
        }
        holders = defaultdict(list)
        for each in reports.values():
            if each.phase.is_settled or not config:
                holders[each.history].append(each.status)
        head = max(
            holders, key=lambda each: fork_choice_key(each, holders[each]), default=_history_at(0)
        )
        return reports, head


class ProgressTracker:
    """Runs an `AsyncProgressTracker` on its node's thread, and may be called from any other."""

    def __init__(
        self,
        dht: DHT,
        run_id: str,
        *,
        target_samples: int | None = None,
        on_bulletin: Callable[[Bulletin], None] | None = None,
    ) -> None:
        if not isinstance(dht, DHT):
            raise UsageError(f"dht must be a DHT, not {type(dht).__name__}")
        self._node = dht.node
        self._core = AsyncProgressTracker(
            dht.core, run_id, target_samples=target_samples, on_bulletin=on_bulletin
        )
        self._close_core = dht.node.adopt(self._core, owner=self)

    @property
    def core(self) -> AsyncProgressTracker:
        """This is the tracker itself. Use it only in coroutines on the node's thread."""
        return self._core

    def status(self) -> RunStatus:
        return self._core.status()

    def download_checkpoint(
        self, *, max_bytes: int = DEFAULT_MAX_CHECKPOINT_BYTES
    ) -> dict[str, Any]:
        """See `AsyncProgressTracker.download_checkpoint`."""
        return self._node.run(self._core.download_checkpoint(max_bytes=max_bytes))

    def report(self, *, step: int, samples: int) -> None:
        """See `AsyncProgressTracker.report`."""
        self._core.report(step=step, samples=samples)

    def close(self) -> None:
        self._close_core()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _history_at(step: int) -> History:
    """A loop of the user's own has no hash chain, so its latest step wins."""
    return History(step=step, samples=step, digest=bytes(DIGEST_BYTES))


def _require_count(name: str, value: int, minimum: int = 0) -> int:
    return require_int(name, value, minimum=minimum, maximum=MAX_COUNT)
