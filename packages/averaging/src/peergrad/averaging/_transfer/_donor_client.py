"""A download asks a donor for its manifest, fetches from it, and asks again after a break."""

import asyncio
from functools import partial

from peergrad.averaging._errors import DeclinedError
from peergrad.averaging._transfer._assembler import StateAssembler
from peergrad.averaging._transfer._context import DownloadContext
from peergrad.averaging._transfer._fetcher import ChunkFetcher
from peergrad.averaging._transfer._manifest import Manifest
from peergrad.averaging._transfer._messages import INDEX, KEEPALIVE, MAX_ANSWER_BYTES, decode_answer
from peergrad.averaging._transfer._pacing import DonorSpeed
from peergrad.averaging._transfer._picker import ChunkPicker
from peergrad.p2p import BrokenStreamError, PeerId, Stream, UnreachableError
from peergrad.utils import ClosedError, NetworkError, PeerError, TaskOwner, deadline, race


class DonorClient:
    """Deals with one donor, in a task of its own, until that fails or is dismissed."""

    def __init__(
        self,
        context: DownloadContext,
        peer_id: PeerId,
        tasks: TaskOwner,
        *,
        lingers_until: float | None,
    ) -> None:
        self.peer_id = peer_id
        self.lingers_until = lingers_until
        """If it was cut off as it sent, it keeps its state until then, and is worth a dial."""
        self.speed = DonorSpeed(context.limits)
        self.manifest: Manifest | None = None
        """It offered this last, which stands while a broken stream is being replaced."""
        self.has_declined = False
        self._context = context
        self._stream: Stream | None = None
        self._work: tuple[StateAssembler, ChunkPicker] | None = None
        self._assigned = asyncio.Event()
        self._task = tasks.spawn(self._run())
        self._task.add_done_callback(lambda _: context.changes.notify())

    @property
    def failure(self) -> str | None:
        """It says why the donor has given out, if it has."""
        return self._task.result() if self._task.done() else None

    def assign(self, assembler: StateAssembler, picker: ChunkPicker) -> None:
        """Has it fetch whichever chunks `picker` hands out."""
        self._work = assembler, picker
        self._assigned.set()

    def dismiss(self) -> None:
        # A cancelled read would reset the stream, and the donor would then keep its state.
        if self._stream is not None:
            self._stream.close()
        self._task.cancel()
        self._work = None

    async def _run(self) -> str:
        """Returns why the donor has given out."""
        limits = self._context.limits
        if self.lingers_until is not None:
            await asyncio.sleep(limits.redial_seconds)
        fruitless_streams = 0
        while True:
            received = self._context.received[self.peer_id]
            try:
                await self._use_new_stream()
            except (BrokenStreamError, ClosedError) as error:
                if self._context.received[self.peer_id] > received:
                    fruitless_streams = 0
                    self.lingers_until = self._context.node.runtime.clock() + limits.linger_seconds
                elif (fruitless_streams := fruitless_streams + 1) >= limits.max_fruitless_streams:
                    return str(error)
            except (NetworkError, PeerError) as error:
                self.has_declined = isinstance(error, DeclinedError)
                if not isinstance(error, UnreachableError):
                    self.lingers_until = None
                return str(error)

    async def _use_new_stream(self) -> None:
        context, limit = self._context, self._context.limits.connect_seconds
        async with deadline(limit, f"it accepted no stream in {limit:g} s"):
            self._stream = await context.node.open_stream(self.peer_id, context.protocol)
        try:
            await race(self._query_and_fetch(self._stream), self._keep_alive(self._stream))
        except PeerError:
            self._stream.close()  # We will not be back.
            raise
        finally:
            self._stream.reset()

    async def _query_and_fetch(self, stream: Stream) -> None:
        context, runtime = self._context, self._context.node.runtime
        asked_at, limit = runtime.clock(), context.limits.answer_seconds
        async with deadline(limit, f"it did not answer in {limit:g} s"):
            await stream.write_message(context.query.encode())
            answer = await stream.read_message(max_bytes=MAX_ANSWER_BYTES)
        round_trip = runtime.clock() - asked_at
        decode = partial(decode_answer, answer, max_bytes=context.max_bytes, codec=context.codec)
        self.manifest = await runtime.offload(decode)
        if self._work is not None and self._work[0].manifest != self.manifest:
            self._work = None
        context.changes.notify()
        while self._work is None:
            self._assigned.clear()
            await self._assigned.wait()
        await ChunkFetcher(
            context, stream, *self._work, speed=self.speed, round_trip=round_trip
        ).run()

    async def _keep_alive(self, stream: Stream) -> None:
        while True:
            await asyncio.sleep(self._context.limits.keepalive_seconds)
            await stream.write(INDEX.pack(KEEPALIVE))
