"""Puts the weights of all the stages, as of one step, into one state dict."""

import asyncio
import logging
from typing import Any

import torch

from peergrad.averaging import NoStateError
from peergrad.optim import History, ModelPart
from peergrad.p2p import PeerId
from peergrad.remote._pipeline._limits import FINISHED_SECONDS, RETRY_SECONDS
from peergrad.remote._pipeline._roster import Roster
from peergrad.remote._pipeline._rules._status import ReplicaActivity
from peergrad.remote._pipeline._settings import PipelineSettings
from peergrad.remote._pipeline._state._donor import StageRequest
from peergrad.remote._pipeline._state._downloads import StageDownloads, split_record
from peergrad.remote._pipeline._state._follower import TargetFollower
from peergrad.remote._pipeline._state._holder import StageHolder
from peergrad.utils import UsageError, WaitNotice

logger = logging.getLogger("peergrad.remote")


class WeightGatherer:
    """No round begins while a peer is gathering, so at most one can get in its way."""

    def __init__(
        self,
        settings: PipelineSettings,
        roster: Roster,
        holder: StageHolder,
        downloads: StageDownloads,
        follower: TargetFollower,
    ) -> None:
        self._settings, self._roster, self._holder = settings, roster, holder
        self._downloads, self._follower = downloads, follower
        self._setback = ""

    async def gather(self, *, sequential: bool) -> dict[str, Any]:
        if self._roster.target().history is None:
            raise UsageError("the run has not begun, so call step() before gather_state_dict()")
        self._roster.update(is_gathering=True)
        try:
            with WaitNotice(logger, lambda: self._setback or None):
                while True:
                    if (parts := await self._try()) is not None:
                        return self._join(parts, sequential=sequential)
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._roster.update(is_gathering=False)

    async def _try(self) -> list[dict[str, Any]] | None:
        await self._follower.settle_doubt()
        history, parts = self._roster.target().history, []
        lacking = [s for s in range(self._roster.stages) if not self._holders_of(s, history)]
        self._follower.require_unfinished_or_held(not lacking, patience=FINISHED_SECONDS)
        if lacking and self._roster.us in self._roster.target().takers:
            await self._follower.align()  # The run is going back, and we hold one of its stages.
            self._roster.enter(ReplicaActivity.AWAY)
        try:
            if lacking:
                raise NoStateError(f"stage {lacking[0]} has no replica")
            for stage in range(self._roster.stages):
                parts.append(ModelPart.restore_weights(await self._weights_of(stage, history)))
        except NoStateError as error:
            self._setback = f"gather_state_dict() is waiting: {error}"
            return None
        self._setback = ""
        return parts

    def _holders_of(self, stage: int, history: History | None) -> list[PeerId]:
        statuses = self._roster.statuses.items()
        return [
            p for p, each in statuses if history and (each.stage, each.history) == (stage, history)
        ]

    async def _weights_of(self, stage: int, history: History | None) -> Any:
        holders = self._holders_of(stage, history)
        if self._roster.us in holders and (own := await self._holder.copy(ModelPart.copy_weights)):
            return own[0]
        tree = await self._downloads.fetch(holders, StageRequest.WEIGHTS, stage)
        weights, record = split_record(tree, "state")
        if record.history != history:
            raise NoStateError("a round has committed meanwhile")
        return weights

    def _join(self, parts: list[dict[str, Any]], *, sequential: bool) -> dict[str, Any]:
        for tie in self._settings.tied:  # A tied weight takes its memory once.
            first = parts[min(tie)][tie[min(tie)]]
            for stage, name in tie.items():
                parts[stage][name] = first
        whole: dict[str, Any] = {}
        stages: dict[str, int] = {}
        for stage, part in enumerate(parts):
            for name, value in part.items():
                key = f"{stage}.{name}" if sequential else name
                if not _is_same(whole.setdefault(key, value), value):
                    raise UsageError(
                        f"stages {stages[key]} and {stage} each have their own {name!r}; give the "
                        "stages the names of the whole model, or pass sequential=True for the "
                        "names of nn.Sequential(*stages)"
                    )
                stages.setdefault(key, stage)
        return whole


def _is_same(one: Any, other: Any) -> bool:
    """Several stages may hold one constant, such as the table of a rotary embedding."""
    are_tensors = isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)
    return one is other or (are_tensors and torch.equal(one, other))
