"""Answers other peers' downloads of our stage's state, weights and recent rounds."""

import weakref
from enum import StrEnum
from typing import Any

from peergrad.averaging import DeclinedError, SharedState
from peergrad.optim import History, ModelPart
from peergrad.remote._pipeline._rules._status import decode_history
from peergrad.remote._pipeline._state._holder import StageHolder
from peergrad.utils import Offload


class StageRequest(StrEnum):
    """A request is one of these, a stage, and a history or the id of a round."""

    SNAPSHOT = "pipeline snapshot"
    ROUNDS = "pipeline rounds"
    RECORD = "pipeline record"
    WEIGHTS = "pipeline weights"


class StageDonor:
    """Downloaders of one step share a copy, which goes when their uploads have ended."""

    def __init__(self, holder: StageHolder, offload: Offload) -> None:
        self._holder, self._offload = holder, offload
        self._copies = weakref.WeakValueDictionary[tuple[str, int, History], SharedState]()

    async def provide(self, request: Any) -> SharedState | None:
        holder = self._holder
        match request:
            case [StageRequest.RECORD, int(), bytes(round_id)]:
                if holder.latest is not None and holder.latest.id == round_id:
                    return SharedState(state=holder.latest.to_tree())
            case [_, int(stage), bytes()] if holder.stage is None or holder.stage.index != stage:
                pass
            case [StageRequest.ROUNDS, int(), bytes(encoded)]:
                if (since := decode_history(encoded)) and (rounds := holder.log.after(since)):
                    trees = await self._offload(lambda: [each.open() for each in rounds])
                    return SharedState(state=trees, version=len(trees))
            case [StageRequest.SNAPSHOT | StageRequest.WEIGHTS as kind, int(stage), bytes()]:
                return await self._copy(kind, stage)
        return None

    async def _copy(self, kind: str, stage: int) -> SharedState:
        record, is_snapshot = self._holder.record, kind == StageRequest.SNAPSHOT
        if record is None or (shared := self._copies.get((kind, stage, record.history))) is None:
            read = ModelPart.copy_state if is_snapshot else ModelPart.copy_weights
            copied = await self._holder.copy(read)
            if copied is None or copied[2] != stage:
                raise DeclinedError("it no longer holds that stage")
            state, record, _ = copied
            tree = {"record": record.to_tree(), "state": state}
            shared = SharedState(state=tree, version=record.history.rounds)
            shared = self._copies.setdefault((kind, stage, record.history), shared)
        if is_snapshot:
            self._holder.log.note_snapshot(record.history)
        return shared
