"""All that changes this peer's stage goes through here, so that no copy is of half a step."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from peergrad.averaging import Device
from peergrad.optim import ModelPart, tensors_in
from peergrad.remote._pipeline._compute import Compute
from peergrad.remote._pipeline._local._source import HeldBatch, TrainingSource
from peergrad.remote._pipeline._local._stage import LocalStage, StageUpdate
from peergrad.remote._pipeline._roster import Roster
from peergrad.remote._pipeline._rules._plan import Plan
from peergrad.remote._pipeline._rules._record import RoundRecord
from peergrad.remote._pipeline._settings import PipelineSettings
from peergrad.remote._pipeline._state._update_log import LoggedRound, UpdateLog
from peergrad.utils import Offload, outlast_cancellation

T = TypeVar("T")


@dataclass(frozen=True)
class PreparedRound:
    """We keep this from the commit until the next plan, since only we may hold this stage.

    If we are cut off in the commit and the others take the step, we take it later from this.
    """

    plan: Plan
    update: StageUpdate
    batches: Collection[HeldBatch]


class StageHolder:
    """It publishes the history that the stage really has, however a change to that has ended."""

    def __init__(
        self,
        settings: PipelineSettings,
        roster: Roster,
        source: TrainingSource,
        compute: Compute,
        offload: Offload,
    ) -> None:
        self._settings, self._roster, self._source = settings, roster, source
        self._compute, self._offload = compute, offload
        self._changing = asyncio.Lock()
        self.log = UpdateLog()
        self.stage: LocalStage | None = None
        self.prepared: PreparedRound | None = None
        self.latest: RoundRecord | None = None
        """It is the last that we have held, though we may have left that stage since."""

    @property
    def record(self) -> RoundRecord | None:
        return self.stage.record if self.stage else None

    @property
    def is_spare(self) -> bool:
        """It holds while another peer that stays has our stage as of our round, or is about to."""
        roster, record = self._roster, self.record
        return record is not None and any(
            each.stage == roster.ours.stage
            and (each.history == record.history or each.prepared_id == record.id)
            for peer, each in roster.statuses.items()
            if peer != roster.us and not each.is_closing
        )

    def prepare(self, prepared: PreparedRound | None) -> None:
        self.prepared = prepared
        self._roster.update(prepared_id=prepared.plan.id if prepared else b"")

    def give_up(self, *, next_stage: int) -> None:
        assert self.is_spare
        assert self.stage is not None
        self.stage.record = None
        self._roster.update(stage=next_stage, history=None, plan_id=b"")

    async def build(self, index: int) -> None:
        async with self._change():
            self.stage = self.prepared = None  # Two stages may not fit.
            self._roster.update(stage=index, history=None, ties={}, prepared_id=b"", plan_id=b"")
            self.log.append(None)
            self.stage = stage = await self._compute(partial(self._build, index))
            self._roster.update(generator=stage.generator, ties=stage.describe_ties())

    async def load(self, state: Any, record: RoundRecord, source: str) -> None:
        stage = self.stage
        assert stage is not None
        spent = self.prepared.batches if self.prepared else ()

        def load() -> None:
            stage.load(state, record, source)
            self._source.follow(record.ledger, spent, is_next=False)

        async with self._change():
            self.log.append(None)
            await self._compute(load)

    async def apply(self, record: RoundRecord, update: StageUpdate | None = None) -> None:
        """Takes the round that we have prepared, or with `update` one that we have missed."""
        stage, prepared = self.stage, self.prepared
        given = update or (prepared.update if prepared else None)
        assert stage is not None
        assert given is not None
        parent = stage.record.history if stage.record else None
        is_ours = prepared is not None and prepared.plan.id == record.id
        spent, members = (
            (prepared.batches, prepared.plan.members) if prepared and is_ours else ((), {})
        )
        absent = [
            each
            for peer, each in self._roster.statuses.items()
            if each.stage == stage.index and not (peer in members or peer == self._roster.us)
        ]
        is_lacked = parent is not None and self.log.trim(parent, absent)

        def apply() -> LoggedRound | None:
            tree = {"record": record.to_tree(), "update": vars(given)}
            nbytes = sum(each.nbytes for each in tensors_in(tree))
            spooled = self.log.write(tree) if is_lacked else None
            del tree
            try:
                stage.apply(given, record)
            finally:  # A signal that has waited for the step is raised here.
                self._source.follow(record.ledger, spent, is_next=parent is not None)
            return LoggedRound(parent, spooled, nbytes) if parent and spooled else None

        logged = None
        async with self._change():
            try:
                logged = await self._compute(apply)
            finally:
                self.log.append(logged)

    async def copy(self, read: Callable[[ModelPart], T]) -> tuple[T, RoundRecord, int] | None:
        """Returns what `read` makes of the stage between two steps, with its record and index."""
        async with self._changing:
            if (stage := self.stage) is None or (record := stage.record) is None:
                return None

            def copy() -> T:
                with stage.fence.in_order():
                    return read(stage.part)

            if Device.of(stage.device).is_single_threaded:
                return await self._compute.offload(copy), record, stage.index
            return await outlast_cancellation(self._offload(copy)), record, stage.index

    def _build(self, index: int) -> LocalStage:
        self._source.feed.end_pass()
        return LocalStage(self._settings, index)

    @asynccontextmanager
    async def _change(self) -> AsyncIterator[None]:
        async with self._changing:
            before = self.record
            try:
                yield
            finally:
                if (record := self.record) is not before:
                    self.prepared, self.latest = None, record or self.latest
                    self._roster.update(
                        history=record and record.history,
                        round_id=self.latest.id if self.latest else b"",
                        has_seen_run=self._roster.ours.has_seen_run or record is not None,
                        prepared_id=b"",
                        plan_id=b"",
                    )
