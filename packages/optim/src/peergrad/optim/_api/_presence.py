"""Shows a peer that is no `Optimizer` to the monitors and the newcomers of its run."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from peergrad.dht import AsyncDHT
from peergrad.optim._arguments import require_run_id, require_values
from peergrad.optim._progress._absentees import Absences, Absentees, Role
from peergrad.optim._progress._directory import RunLister
from peergrad.optim._progress._end import End, EndRecord
from peergrad.optim._progress._membership import RunMembership, name_of_run
from peergrad.optim._progress._phases import Phase
from peergrad.optim._progress._status import Pace, Status
from peergrad.optim._state._history import DIGEST_BYTES, History
from peergrad.optim._telemetry._bulletin import RoundReport, StageReport
from peergrad.optim._telemetry._publisher import BulletinDraft, Publisher
from peergrad.p2p import PeerId
from peergrad.utils import TaskOwner

_NO_HISTORY = History(digest=bytes(DIGEST_BYTES))


class RunPresence:
    """It belongs to the node's loop. Add attributes and channels to `membership`, then `open` it.

    Peers with another `config_digest` are taken to train another model.
    """

    def __init__(self, dht: AsyncDHT, run_id: str, name: str | None, config_digest: bytes) -> None:
        self._config_digest = config_digest
        self._run = run = RunMembership(dht, require_run_id(run_id), config_digest)
        self.name, self.membership = name_of_run(run_id), run.service
        self._status = Status(phase=Phase.LOADING, history=_NO_HISTORY, config_digest=config_digest)
        self._absentees = Absentees(dht, run_id, run, Role.NEWCOMER)
        self._draft = BulletinDraft(dht.peer_id, name)
        self._publisher = Publisher(dht.node, run_id, run, self._draft)
        self._end = EndRecord(dht, run_id, run, lambda _: run.changes.notify())
        self._lister = RunLister(dht, run_id, run, lambda: self._status)

    @property
    def end(self) -> End | None:
        """The run has finished there, though its peers may have gone."""
        return self._end.known

    @property
    def other_trainers(self) -> Sequence[PeerId]:
        """These peers hold a run of this id, and have another config."""
        reports = self._run.view.reports.items()
        return [
            peer
            for peer, each in reports
            if each.phase.is_settled and each.status.config_digest != self._config_digest
        ]

    async def take_ticket(self) -> int:
        """Returns our place in the order of arrival. Call it before `open`."""
        return await self._absentees.take_ticket()

    async def open(self, tasks: TaskOwner, describe_stage: Callable[[], StageReport]) -> None:
        self._draft.describe_stage = describe_stage
        tasks.spawn_vital(self._absentees.keep_recorded())
        tasks.spawn_vital(self._end.keep_reading())
        tasks.spawn_vital(self._lister.keep_listed())
        self._publisher.open()
        await self._run.open(self._status, tasks)
        await self._end.read()  # Only now can no holder leave unseen, and without a record.

    async def close(self) -> None:
        await self._run.close()
        await self._publisher.close()
        self._draft.describe_stage = None

    def absences(self) -> Absences:
        return self._absentees.survey()

    async def inquire(self) -> None:
        """Finds out whether the listed peers that are silent may hold the run."""
        await self._absentees.inquire()

    def show(
        self, history: History | None, *, batch_size: int, share: int, rate: float, target: int
    ) -> None:
        """Says that we hold `history`, and expect to read `share` samples of the next step."""
        phase = Phase.LOADING if history is None else Phase.ACCUMULATING if share else Phase.READY
        if history is not None:
            self._absentees.set_role(Role.HOLDER)
            self._lister.note_held(history)
        history = history or _NO_HISTORY
        pace = Pace(
            toward=history.rounds + 1,
            next_report_at=share + 1,
            batch_size=batch_size,
            samples_per_second=rate,
            target_samples=target,
        )
        self._draft.finished = history.is_final
        config = self._config_digest
        self._status = Status(phase=phase, history=history, pace=pace, config_digest=config)
        self._run.publish(self._status)

    def publish(self, values: Mapping[str, object], step: int) -> None:
        """Only the training thread may call it."""
        self._draft.add_values(require_values(values), step)

    def add_round(self, report: RoundReport) -> None:
        self._draft.add_report(report)

    async def announce_end(self, history: History, total_steps: int | None) -> None:
        end = End(history.stage, history.step, total_steps or history.step)
        await asyncio.gather(self._end.announce(end), self._lister.store())
