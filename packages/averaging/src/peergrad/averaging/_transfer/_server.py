"""A donor answers each stream, and keeps its state for a while if the stream breaks."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias
from weakref import WeakKeyDictionary

import torch

from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._codecs._trees import encode
from peergrad.averaging._errors import DeclinedError
from peergrad.averaging._tensors._packed_state import PackedState, memory_of
from peergrad.averaging._transfer._limits import TransferLimits
from peergrad.averaging._transfer._manifest import Manifest, StateChunk
from peergrad.averaging._transfer._messages import (
    INDEX,
    KEEPALIVE,
    MAX_OWED_CHUNKS,
    MAX_QUERY_BYTES,
    StateQuery,
    encode_decline,
    encode_manifest,
    encode_refusal,
)
from peergrad.averaging._transfer._states import SharedState, TensorSource
from peergrad.p2p import PeerId, Stream
from peergrad.utils import (
    ClosedError,
    NetworkError,
    Offload,
    PeergradError,
    ProtocolError,
    TaskOwner,
    ThreadOwner,
    UsageError,
    deadline,
    map_leaves,
    race,
)

logger = logging.getLogger("peergrad.averaging")

Provide: TypeAlias = Callable[[Any], Awaitable[SharedState | None]]


@dataclass(frozen=True)
class HashedState:
    """Holds a state's bytes and manifest. A reference to its `SharedState` would leak that."""

    manifest: Manifest
    answer: bytes
    memory: list[memoryview | TensorSource]

    @classmethod
    def of(cls, shared: SharedState, codec: CodecChoice) -> Self:
        """It reads every value, so run it off the loop."""
        sources: dict[int, TensorSource] = {}

        def stand_in(leaf: Any) -> Any:
            if isinstance(source := leaf, TensorSource):
                leaf = torch.empty(source.shape, dtype=source.dtype, device="meta")
                sources[id(leaf)] = source
            return leaf

        packed = PackedState.of(map_leaves(shared.state, stand_in))
        travelling, encodings = encode(packed, codec)
        memory: list[memoryview | TensorSource] = [
            sources[id(each)] if id(each) in sources else memory_of(each)
            for each in travelling.tensors
        ]
        manifest = Manifest.of(int(shared.version), packed, encodings, memory)
        return cls(manifest, encode_manifest(manifest), memory)


class HashedStateCache:
    """Encodes and hashes each `SharedState` once, and keeps that for as long as the state lives."""

    def __init__(self, tasks: TaskOwner, offload: Offload, codec: CodecChoice) -> None:
        self._tasks = tasks
        self._offload = offload
        self._codec = codec
        self._known: WeakKeyDictionary[SharedState, asyncio.Task[HashedState]] = WeakKeyDictionary()

    async def get(self, shared: SharedState) -> HashedState:
        if not isinstance(shared, SharedState):
            raise UsageError(f"provide must return a SharedState, not {type(shared).__name__}")
        if shared not in self._known:
            self._known[shared] = self._tasks.spawn(self._hash(shared))
        # Other uploads may be waiting for it too.
        return await asyncio.shield(self._known[shared])

    async def _hash(self, shared: SharedState) -> HashedState:
        try:
            return await self._offload(lambda: HashedState.of(shared, self._codec))
        except BaseException:
            del self._known[shared]  # The traceback refers to it.
            raise


@dataclass
class _Upload:
    """Holds the state of one download, which a later stream of that download takes over."""

    task: asyncio.Task[Any]
    shared: SharedState | None = None


class StateServer:
    """Serves what `provide` returns, to a bounded number of downloads at a time."""

    def __init__(
        self, provide: Provide, cache: HashedStateCache, offload: Offload, limits: TransferLimits
    ) -> None:
        self._provide = provide
        self._cache = cache
        self._offload = offload
        self._limits = limits
        self._uploads: dict[tuple[PeerId, int], _Upload] = {}
        self._owner = ThreadOwner()

    async def serve(self, stream: Stream) -> None:
        """It is the protocol's handler."""
        assert self._owner.is_current()
        async with deadline(self._limits.silence_seconds, "the downloader asked for nothing"):
            query = StateQuery.decode(await stream.read_message(max_bytes=MAX_QUERY_BYTES))
        key, task = (stream.peer_id, query.download_id), asyncio.current_task()
        assert task is not None
        upload = _Upload(task)
        if resumed := self._uploads.get(key):
            upload.shared = resumed.shared
            resumed.task.cancel()
        elif (count := len(self._uploads)) >= self._limits.max_uploads:
            await stream.write_message(encode_refusal(f"it is busy with {count} uploads"))
            return
        self._uploads[key] = upload
        try:
            await self._run(upload, query, stream)
        finally:
            upload.shared = None
            if self._uploads.get(key) is upload:
                del self._uploads[key]

    async def _run(self, upload: _Upload, query: StateQuery, stream: Stream) -> None:
        wanted: asyncio.Queue[int] = asyncio.Queue(MAX_OWED_CHUNKS)
        try:
            # Reading comes first: a downloader that has all it needs resets what we still send.
            await race(
                self._read_indices(stream, wanted), self._answer(upload, query, stream, wanted)
            )
        except (NetworkError, ClosedError) as error:
            logger.debug("the upload to %s broke off: %s", stream.peer_id, error)
            stream.reset()
        else:
            return
        if upload.shared is not None:
            await asyncio.sleep(self._limits.linger_seconds)

    async def _read_indices(self, stream: Stream, wanted: asyncio.Queue[int]) -> None:
        """Returns once the downloader has finished with us."""
        while True:
            async with deadline(self._limits.silence_seconds, "the downloader went silent"):
                if await stream.at_end():
                    return
                [index] = INDEX.unpack(await stream.read_exactly(INDEX.size))
            if index == KEEPALIVE:
                continue
            if wanted.full():
                raise ProtocolError(f"it asked for more than {MAX_OWED_CHUNKS} chunks at once")
            wanted.put_nowait(index)

    async def _answer(
        self, upload: _Upload, query: StateQuery, stream: Stream, wanted: asyncio.Queue[int]
    ) -> None:
        try:
            hashed = await self._obtain(upload, query.request)
        except DeclinedError as error:
            await stream.write_message(encode_decline(str(error)))
            return
        except Exception as error:
            level = logging.WARNING if isinstance(error, PeergradError) else logging.ERROR
            logger.log(level, "could not provide a state to %s", stream.peer_id, exc_info=True)
            reason = f"it failed to provide its state ({type(error).__name__})"
            await stream.write_message(encode_refusal(reason))
            return
        if hashed is None:
            await stream.write_message(encode_refusal("it has no state for the request"))
            return
        async with deadline(self._limits.send_seconds, "the downloader does not read"):
            await stream.write_message(hashed.answer)
        for index in query.implied_chunks(hashed.manifest):
            await self._send_chunk(stream, hashed, index)
        while True:
            await self._send_chunk(stream, hashed, await wanted.get())

    async def _obtain(self, upload: _Upload, request: Any) -> HashedState | None:
        if upload.shared is None:
            if not inspect.isawaitable(call := self._provide(request)):
                raise UsageError("the provide of an AsyncStateTransfer must be an async function")
            limit = self._limits.provide_seconds
            async with deadline(limit, f"provide took over {limit:g} s"):
                upload.shared = await call
        return None if upload.shared is None else await self._cache.get(upload.shared)

    async def _send_chunk(self, stream: Stream, hashed: HashedState, index: int) -> None:
        chunks = hashed.manifest.chunks
        if index >= len(chunks):
            raise ProtocolError(f"it asked for chunk {index} of {len(chunks)}")
        data = await self._read(chunks[index], hashed)
        async with deadline(self._limits.send_seconds, "the downloader does not read"):
            await stream.write(data)

    async def _read(self, chunk: StateChunk, hashed: HashedState) -> memoryview:
        if not isinstance(hashed.memory[chunk.tensor], TensorSource):
            return chunk.within(hashed.memory)
        try:
            return await self._offload(partial(chunk.within, hashed.memory))
        except (OSError, RuntimeError) as error:  # A disk or a device has failed.
            logger.warning("could not read a part of the state that we offer: %s", error)
            raise ClosedError("the state can no longer be read") from None
