"""The bytes and the manifest of each `SharedState`, worked out once."""

import asyncio
from dataclasses import dataclass
from typing import Self
from weakref import WeakKeyDictionary

from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._tensors._packed_state import PackedState
from peergrad.averaging._transfer._encoding import encode
from peergrad.averaging._transfer._manifest import Manifest
from peergrad.averaging._transfer._messages import encode_manifest
from peergrad.averaging._transfer._states import SharedState
from peergrad.utils import Offload, TaskOwner, UsageError


@dataclass(frozen=True)
class Snapshot:
    """It must not refer to its `SharedState`, which could then never be freed."""

    manifest: Manifest
    answer: bytes
    memory: list[memoryview]

    @classmethod
    def of(cls, shared: SharedState, codec: CodecChoice) -> Self:
        packed = PackedState.of(shared.state)
        travelling, encodings = encode(packed, codec)
        memory = list(travelling.raw())
        manifest = Manifest.of(int(shared.version), packed, encodings, memory)
        return cls(manifest, encode_manifest(manifest), memory)


class Snapshots:
    def __init__(self, tasks: TaskOwner, offload: Offload, codec: CodecChoice) -> None:
        self._tasks = tasks
        self._offload = offload
        self._codec = codec
        self._known: WeakKeyDictionary[SharedState, asyncio.Task[Snapshot]] = WeakKeyDictionary()

    async def get(self, shared: SharedState) -> Snapshot:
        if not isinstance(shared, SharedState):
            raise UsageError(f"provide must return a SharedState, not {type(shared).__name__}")
        if shared not in self._known:
            self._known[shared] = self._tasks.spawn(self._take(shared))
        # Other uploads may be waiting for it too.
        return await asyncio.shield(self._known[shared])

    async def _take(self, shared: SharedState) -> Snapshot:
        try:
            return await self._offload(lambda: Snapshot.of(shared, self._codec))
        except BaseException:
            del self._known[shared]  # The traceback refers to it.
            raise
