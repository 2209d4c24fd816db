"""One donor as a download sees it: asked, then fetched from, and asked again after a break."""

import asyncio
from functools import partial

from peergrad.averaging._transfer._assembly import Assembly
from peergrad.averaging._transfer._concurrency import race
from peergrad.averaging._transfer._fetcher import Fetcher
from peergrad.averaging._transfer._job import Job
from peergrad.averaging._transfer._manifest import Manifest
from peergrad.averaging._transfer._messages import (
    ANSWER_SECONDS,
    INDEX,
    KEEPALIVE,
    KEEPALIVE_SECONDS,
    LINGER_SECONDS,
    MAX_ANSWER_BYTES,
    decode_answer,
)
from peergrad.averaging._transfer._schedule import Schedule
from peergrad.averaging._transfer._speed import Speed
from peergrad.p2p import BrokenStreamError, PeerId, Stream, UnreachableError
from peergrad.utils import ClosedError, NetworkError, PeerError, TaskOwner, deadline

# For a dial, a lookup of the donor's addresses, and a second dial.
CONNECT_SECONDS = 60
# Streams in a row that break before they have brought a chunk.
MAX_FRUITLESS_STREAMS = 3
REDIAL_SECONDS = 1


class Source:
    def __init__(
        self, job: Job, peer_id: PeerId, tasks: TaskOwner, *, lingers_until: float | None
    ) -> None:
        self.peer_id = peer_id
        self.lingers_until = lingers_until
        """If it was cut off as it sent: until when it keeps its state, and is worth a dial."""
        self.speed = Speed()
        self.manifest: Manifest | None = None
        """What it offered last. That stands while a broken stream is being replaced."""
        self._job = job
        self._stream: Stream | None = None
        self._work: tuple[Assembly, Schedule] | None = None
        self._assigned = asyncio.Event()
        self._task = tasks.spawn(self._run())
        self._task.add_done_callback(lambda _: job.changes.announce())

    @property
    def failure(self) -> str | None:
        """Why it has given out, if it has."""
        return self._task.result() if self._task.done() else None

    def assign(self, assembly: Assembly, schedule: Schedule) -> None:
        self._work = assembly, schedule
        self._assigned.set()

    def dismiss(self) -> None:
        # Before a cancelled read can reset the stream, which would have the donor keep its state.
        if self._stream is not None:
            self._stream.close()
        self._task.cancel()
        self._work = None

    async def _run(self) -> str:
        if self.lingers_until is not None:
            await asyncio.sleep(REDIAL_SECONDS)
        fruitless_streams = 0
        while True:
            received = self._job.received[self.peer_id]
            try:
                await self._use_new_stream()
            except (BrokenStreamError, ClosedError) as error:
                if self._job.received[self.peer_id] > received:
                    fruitless_streams = 0
                    self.lingers_until = self._job.node.runtime.clock() + LINGER_SECONDS
                elif (fruitless_streams := fruitless_streams + 1) >= MAX_FRUITLESS_STREAMS:
                    return str(error)
            except (NetworkError, PeerError) as error:
                if not isinstance(error, UnreachableError):
                    self.lingers_until = None
                return str(error)

    async def _use_new_stream(self) -> None:
        async with deadline(CONNECT_SECONDS, f"it accepted no stream in {CONNECT_SECONDS} s"):
            self._stream = await self._job.node.open_stream(self.peer_id, self._job.protocol)
        try:
            await race(self._ask_and_fetch(self._stream), _keep_alive(self._stream))
        except PeerError:
            self._stream.close()  # We will not be back.
            raise
        finally:
            self._stream.reset()

    async def _ask_and_fetch(self, stream: Stream) -> None:
        job, runtime = self._job, self._job.node.runtime
        asked_at = runtime.clock()
        async with deadline(ANSWER_SECONDS, f"it did not answer in {ANSWER_SECONDS} s"):
            await stream.write_message(job.ask.encode())
            answer = await stream.read_message(max_bytes=MAX_ANSWER_BYTES)
        round_trip = runtime.clock() - asked_at
        decode = partial(decode_answer, answer, max_bytes=job.max_bytes, codec=job.codec)
        self.manifest = await runtime.offload(decode)
        if self._work is not None and self._work[0].manifest != self.manifest:
            self._work = None
        job.changes.announce()
        while self._work is None:
            self._assigned.clear()
            await self._assigned.wait()
        await Fetcher(job, stream, *self._work, speed=self.speed, round_trip=round_trip).run()


async def _keep_alive(stream: Stream) -> None:
    while True:
        await asyncio.sleep(KEEPALIVE_SECONDS)
        await stream.write(INDEX.pack(KEEPALIVE))
