"""The donor's side: answers each stream, and keeps its state for a while if the stream breaks."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from peergrad.averaging._transfer._concurrency import race
from peergrad.averaging._transfer._messages import (
    INDEX,
    KEEPALIVE,
    KEEPALIVE_SECONDS,
    LINGER_SECONDS,
    MAX_ASK_BYTES,
    MAX_OWED_CHUNKS,
    PROVIDE_SECONDS,
    Ask,
    encode_refusal,
)
from peergrad.averaging._transfer._snapshots import Snapshot, Snapshots
from peergrad.averaging._transfer._states import SharedState
from peergrad.p2p import PeerId, Stream
from peergrad.utils import (
    ClosedError,
    NetworkError,
    PeergradError,
    ProtocolError,
    UsageError,
    deadline,
)

logger = logging.getLogger("peergrad.averaging")

Provide: TypeAlias = Callable[[Any], Awaitable[SharedState | None]]

# Those that linger count too, since each may hold a state.
MAX_UPLOADS = 64
SILENCE_SECONDS = 6 * KEEPALIVE_SECONDS
# For one chunk or manifest. Only a downloader that has stopped reading takes so long.
SEND_SECONDS = 600


@dataclass
class _Upload:
    task: asyncio.Task[Any]
    shared: SharedState | None = None


class Donor:
    def __init__(self, provide: Provide, snapshots: Snapshots) -> None:
        self._provide = provide
        self._snapshots = snapshots
        self._uploads: dict[tuple[PeerId, int], _Upload] = {}

    async def serve(self, stream: Stream) -> None:
        async with deadline(SILENCE_SECONDS, "the downloader asked for nothing"):
            ask = Ask.decode(await stream.read_message(max_bytes=MAX_ASK_BYTES))
        key, task = (stream.peer_id, ask.download_id), asyncio.current_task()
        assert task is not None
        upload = _Upload(task)
        if resumed := self._uploads.get(key):
            upload.shared = resumed.shared
            resumed.task.cancel()
        elif len(self._uploads) >= MAX_UPLOADS:
            await stream.write_message(encode_refusal(f"it is busy with {MAX_UPLOADS} uploads"))
            return
        self._uploads[key] = upload
        try:
            await self._run(upload, ask, stream)
        finally:
            upload.shared = None
            if self._uploads.get(key) is upload:
                del self._uploads[key]

    async def _run(self, upload: _Upload, ask: Ask, stream: Stream) -> None:
        wanted: asyncio.Queue[int] = asyncio.Queue(MAX_OWED_CHUNKS)
        try:
            # Reading comes first: a downloader that has all it needs resets what we still send.
            await race(_read_indices(stream, wanted), self._answer(upload, ask, stream, wanted))
        except (NetworkError, ClosedError) as error:
            logger.debug("the upload to %s broke off: %s", stream.peer_id, error)
            stream.reset()
        else:
            return
        if upload.shared is not None:
            await asyncio.sleep(LINGER_SECONDS)

    async def _answer(
        self, upload: _Upload, ask: Ask, stream: Stream, wanted: asyncio.Queue[int]
    ) -> None:
        try:
            snapshot = await self._obtain(upload, ask.request)
        except Exception as error:
            level = logging.WARNING if isinstance(error, PeergradError) else logging.ERROR
            logger.log(level, "could not provide a state to %s", stream.peer_id, exc_info=True)
            reason = f"it failed to provide its state ({type(error).__name__})"
            await stream.write_message(encode_refusal(reason))
            return
        if snapshot is None:
            await stream.write_message(encode_refusal("it has no state for the request"))
            return
        async with deadline(SEND_SECONDS, "the downloader does not read"):
            await stream.write_message(snapshot.answer)
        for index in ask.implied_chunks(snapshot.manifest):
            await _send_chunk(stream, snapshot, index)
        while True:
            await _send_chunk(stream, snapshot, await wanted.get())

    async def _obtain(self, upload: _Upload, request: Any) -> Snapshot | None:
        if upload.shared is None:
            if not inspect.isawaitable(call := self._provide(request)):
                raise UsageError("the provide of an AsyncStateTransfer must be an async function")
            async with deadline(PROVIDE_SECONDS, f"provide took over {PROVIDE_SECONDS} s"):
                upload.shared = await call
        return None if upload.shared is None else await self._snapshots.get(upload.shared)


async def _read_indices(stream: Stream, wanted: asyncio.Queue[int]) -> None:
    """Returns once the downloader has finished with us."""
    while True:
        async with deadline(SILENCE_SECONDS, "the downloader went silent"):
            if await stream.at_end():
                return
            [index] = INDEX.unpack(await stream.read_exactly(INDEX.size))
        if index == KEEPALIVE:
            continue
        if wanted.full():
            raise ProtocolError(f"it asked for more than {MAX_OWED_CHUNKS} chunks at once")
        wanted.put_nowait(index)


async def _send_chunk(stream: Stream, snapshot: Snapshot, index: int) -> None:
    chunks = snapshot.manifest.chunks
    if index >= len(chunks):
        raise ProtocolError(f"it asked for chunk {index} of {len(chunks)}")
    async with deadline(SEND_SECONDS, "the downloader does not read"):
        await stream.write(chunks[index].within(snapshot.memory))
