"""Chunks from one donor: requesting, receiving and checking overlap, so the link never idles."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from peergrad.averaging._transfer._assembly import Assembly
from peergrad.averaging._transfer._concurrency import race
from peergrad.averaging._transfer._job import Job
from peergrad.averaging._transfer._manifest import MIN_CHUNK_BYTES, chunk_bytes_for
from peergrad.averaging._transfer._messages import MAX_OWED_CHUNKS, encode_indices
from peergrad.averaging._transfer._pacing import BACKGROUND, FOREGROUND, Window
from peergrad.averaging._transfer._schedule import Schedule
from peergrad.averaging._transfer._speed import Speed
from peergrad.p2p import Stream
from peergrad.utils import PeerError, ProtocolError

STALL_SECONDS = 30
# Storing a chunk touches new pages, which can take longer than receiving it.
CHECKERS = 2
# Beside those being checked, one is being filled, and one bridges the wait for a worker thread.
BUFFERS = CHECKERS + 2
# Checking this much takes microseconds, which is less than handing it to a thread.
MAX_BYTES_CHECKED_ON_LOOP = MIN_CHUNK_BYTES


class _Request(NamedTuple):
    chunk: int
    sent_at: float


class Fetcher:
    """Chunks land in buffers of its own, so a bad one never touches what another donor sent."""

    def __init__(
        self,
        job: Job,
        stream: Stream,
        assembly: Assembly,
        schedule: Schedule,
        *,
        speed: Speed,
        round_trip: float,
    ) -> None:
        self._job = job
        self._stream = stream
        self._assembly = assembly
        self._schedule = schedule
        self._speed = speed
        self._runtime = job.node.runtime
        self._chunks = assembly.manifest.chunks
        pace = BACKGROUND if job.background else FOREGROUND
        self._window = Window(pace, self._runtime.clock, round_trip=round_trip)
        self._claimed: set[int] = set()
        self._owed: deque[_Request] = deque()
        self._may_duplicate = False
        self._unchecked: asyncio.Queue[tuple[int, memoryview]] = asyncio.Queue()
        self._free_buffers: asyncio.LifoQueue[memoryview | None] = asyncio.LifoQueue()
        for _ in range(BUFFERS):
            self._free_buffers.put_nowait(None)  # Allocated when it is first needed.

    async def run(self) -> None:
        """Goes on until it is cancelled, or the donor fails."""
        job = self._job
        for index in job.ask.implied_chunks(self._assembly.manifest):
            self._claim(index)
        try:
            with nullcontext() if job.background else job.right_of_way.taken():
                checkers = [self._check() for _ in range(CHECKERS)]
                await race(*checkers, self._receive(), self._request(), self._watch())
        finally:
            self._schedule.release(sorted(self._claimed, reverse=True))
            job.changes.announce()

    async def _request(self) -> None:
        while True:
            if self._job.background:
                await self._job.right_of_way.give_way()
            if indices := self._claim_more():
                await self._stream.write(encode_indices(indices))
            elif not self._owed and not self._may_duplicate:
                # Others owe all the rest. Unless they are slow, they will be done by then.
                await asyncio.sleep(self._window.seconds)
                self._may_duplicate = True
            else:
                await self._job.changes.wait()

    def _claim_more(self) -> list[int]:
        indices, candidates = [], self._candidates()
        while len(self._owed) < MAX_OWED_CHUNKS and self._window.has_room():
            if (index := next(candidates, None)) is None:
                break
            self._claim(index)
            indices.append(index)
        return indices

    def _candidates(self) -> Iterator[int]:
        yield from iter(self._schedule.first_unclaimed, None)
        if self._may_duplicate:
            yield from self._schedule.worth_duplicating(self._claimed)

    def _claim(self, index: int) -> None:
        self._schedule.claim(index)
        self._claimed.add(index)
        self._owed.append(_Request(index, self._runtime.clock()))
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
            self._job.changes.announce()
        raise ProtocolError("it ended its stream too early")

    def _new_buffer(self) -> memoryview:
        return memoryview(bytearray(chunk_bytes_for(self._assembly.manifest.size)))

    async def _check(self) -> None:
        while True:
            index, buffer = await self._unchecked.get()
            size = self._chunks[index].size
            store = partial(self._assembly.store, index, buffer[:size])
            is_small = size <= MAX_BYTES_CHECKED_ON_LOOP
            if not (store() if is_small else await self._runtime.offload(store)):
                raise ProtocolError(f"it sent a chunk {index} that does not match its hash")
            self._free_buffers.put_nowait(buffer)
            if self._schedule.finish(index):
                self._job.received[self._stream.peer_id] += size
                if self._schedule.is_complete:
                    self._job.changes.announce()

    async def _watch(self) -> None:
        # Ticks are counted, not seconds, so that a stall of our own loop is blamed on nobody.
        silent_ticks = 0
        while silent_ticks < STALL_SECONDS:
            before = self._stream.bytes_received
            await asyncio.sleep(1)
            received = self._stream.bytes_received - before
            silent_ticks = silent_ticks + 1 if self._owed and not received else 0
            is_giving_way = self._job.background and self._job.right_of_way.is_taken
            if self._owed and not is_giving_way:
                self._speed.note_second(received)
                self._job.changes.announce()
        raise PeerError(f"it sent no data for {STALL_SECONDS} s")
