"""One donor's chunks are requested, received and checked at once, so its link never idles."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from peergrad.averaging._stalls import TICK_SECONDS, StallCounter
from peergrad.averaging._transfer._assembler import StateAssembler
from peergrad.averaging._transfer._context import DownloadContext
from peergrad.averaging._transfer._manifest import MIN_CHUNK_BYTES, chunk_bytes_for
from peergrad.averaging._transfer._messages import MAX_OWED_CHUNKS, encode_indices
from peergrad.averaging._transfer._pacing import DonorSpeed, RequestWindow
from peergrad.averaging._transfer._picker import ChunkPicker
from peergrad.p2p import Stream
from peergrad.utils import PeerError, ProtocolError, race

# Storing a chunk touches new pages, which can take longer than receiving it.
CHECKERS = 2
# Beside those being checked, one is being filled, and one bridges the wait for a worker thread.
BUFFERS = CHECKERS + 2
# Checking this much takes microseconds, which is less than handing it to a thread.
MAX_BYTES_CHECKED_ON_LOOP = MIN_CHUNK_BYTES


class _ChunkRequest(NamedTuple):
    """Names a chunk that the donor owes."""

    chunk: int
    sent_at: float


class ChunkFetcher:
    """Chunks land in buffers of its own, so a bad one never touches what another donor sent."""

    def __init__(
        self,
        context: DownloadContext,
        stream: Stream,
        assembler: StateAssembler,
        picker: ChunkPicker,
        *,
        speed: DonorSpeed,
        round_trip: float,
    ) -> None:
        self._context = context
        self._stream = stream
        self._assembler = assembler
        self._picker = picker
        self._speed = speed
        self._runtime = context.node.runtime
        self._chunks = assembler.manifest.chunks
        self._window = RequestWindow(
            context.limits,
            self._runtime.clock,
            round_trip=round_trip,
            background=context.background,
        )
        self._claimed: set[int] = set()
        self._owed: deque[_ChunkRequest] = deque()
        self._may_duplicate = False
        self._unchecked: asyncio.Queue[tuple[int, memoryview]] = asyncio.Queue()
        self._free_buffers: asyncio.LifoQueue[memoryview | None] = asyncio.LifoQueue()
        for _ in range(BUFFERS):
            self._free_buffers.put_nowait(None)  # It is allocated when it is first needed.

    async def run(self) -> None:
        """Goes on until it is cancelled, or the donor fails."""
        context = self._context
        for index in context.query.implied_chunks(self._assembler.manifest):
            self._claim(index)
        try:
            with nullcontext() if context.background else context.priority.foreground():
                checkers = [self._check() for _ in range(CHECKERS)]
                await race(*checkers, self._receive(), self._request(), self._watch_for_stalls())
        finally:
            self._picker.release(sorted(self._claimed, reverse=True))
            context.changes.notify()

    async def _request(self) -> None:
        while True:
            if self._context.background:
                await self._context.priority.wait_for_foreground_to_end()
            if indices := self._claim_more():
                await self._stream.write(encode_indices(indices))
            elif not self._owed and not self._may_duplicate:
                # Others owe all the rest. Unless they are slow, they will be done by then.
                await asyncio.sleep(self._window.seconds)
                self._may_duplicate = True
            else:
                await self._context.changes.wait()

    def _claim_more(self) -> list[int]:
        indices, candidates = [], self._candidates()
        while len(self._owed) < MAX_OWED_CHUNKS and self._window.has_room():
            if (index := next(candidates, None)) is None:
                break
            self._claim(index)
            indices.append(index)
        return indices

    def _candidates(self) -> Iterator[int]:
        yield from iter(self._picker.first_unclaimed, None)
        if self._may_duplicate:
            yield from self._picker.worth_duplicating(self._claimed)

    def _claim(self, index: int) -> None:
        self._picker.claim(index)
        self._claimed.add(index)
        self._owed.append(_ChunkRequest(index, self._runtime.clock()))
        self._window.requested(self._chunks[index].size)

    async def _receive(self) -> None:
        # It reads while nothing is owed too, which notices a broken stream during a pause.
        while not await self._stream.at_end():
            if not self._owed:
                raise ProtocolError("it sent data that was not requested")
            index, sent_at = self._owed[0]
            self._window.began_to_arrive(sent_at)
            buffer = await self._free_buffers.get() or self._new_buffer()
            size = self._chunks[index].size
            await self._stream.read_into(buffer[:size])
            self._owed.popleft()
            self._window.arrived(size)
            self._unchecked.put_nowait((index, buffer))
            self._context.changes.notify()
        raise ProtocolError("it ended its stream too early")

    def _new_buffer(self) -> memoryview:
        return memoryview(bytearray(chunk_bytes_for(self._assembler.manifest.size)))

    async def _check(self) -> None:
        while True:
            index, buffer = await self._unchecked.get()
            size = self._chunks[index].size
            store = partial(self._assembler.store, index, buffer[:size])
            is_small = size <= MAX_BYTES_CHECKED_ON_LOOP
            if not (store() if is_small else await self._runtime.offload(store)):
                raise ProtocolError(f"it sent a chunk {index} that does not match its hash")
            self._free_buffers.put_nowait(buffer)
            if self._picker.finish(index):
                self._context.received[self._stream.peer_id] += size
                if self._picker.is_complete:
                    self._context.changes.notify()

    async def _watch_for_stalls(self) -> None:
        context = self._context
        stalls = StallCounter(self._stream, context.limits.stall_seconds)
        while not stalls.has_stalled:
            await asyncio.sleep(TICK_SECONDS)
            received = stalls.take_progress()
            stalls.tick(is_silent=bool(self._owed) and not received)
            is_held_back = context.background and context.priority.is_foreground_active
            if self._owed and not is_held_back:
                self._speed.note_second(received)
                context.changes.notify()
        raise PeerError(f"it sent no data for {stalls.limit_seconds:g} s")
