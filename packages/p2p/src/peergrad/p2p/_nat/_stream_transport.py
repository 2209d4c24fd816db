"""Puts a stream in the place of a TCP connection, so that the whole stack can run in a circuit."""

import asyncio
from collections import deque

from peergrad.p2p._muxer._yamux_stream import YamuxStream
from peergrad.utils import PeergradError


class StreamTransport(asyncio.Transport):
    """It owns the stream. Both end with `task`, and the protocol then hears of the loss."""

    def __init__(self, stream: YamuxStream, protocol: asyncio.BufferedProtocol) -> None:
        super().__init__()
        self._stream = stream
        self._protocol = protocol
        self._unsent: deque[bytes | bytearray | memoryview | None] = deque()  # None is the end.
        self._unsent_bytes = self._high_water = 0
        self._has_unsent, self._may_read = asyncio.Event(), asyncio.Event()
        self._may_read.set()
        self._is_closing = self._is_writing_paused = False
        self._error: PeergradError | None = None
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._end)
        protocol.connection_made(self)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        self._has_unsent.set()
        if self._unsent_bytes > self._high_water and not self._is_writing_paused:
            self._is_writing_paused = True
            self._protocol.pause_writing()

    def write_eof(self) -> None:
        self._unsent.append(None)
        self._has_unsent.set()

    def abort(self) -> None:
        self._is_closing = True
        self.task.cancel()

    def is_closing(self) -> bool:
        return self._is_closing

    def get_write_buffer_size(self) -> int:
        return self._unsent_bytes

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._high_water = high or 0

    def pause_reading(self) -> None:
        self._may_read.clear()

    def resume_reading(self) -> None:
        self._may_read.set()

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as pumps:
            pumps.create_task(self._send())
            pumps.create_task(self._receive())

    async def _send(self) -> None:
        try:
            while True:
                while not self._unsent:
                    self._has_unsent.clear()
                    await self._has_unsent.wait()
                if (data := self._unsent.popleft()) is None:
                    self._stream.close_write()
                    return
                await self._stream.write(data)
                self._unsent_bytes -= len(data)
                if self._is_writing_paused and self._unsent_bytes <= self._high_water // 4:
                    self._is_writing_paused = False
                    self._protocol.resume_writing()
        except PeergradError:
            pass  # The reader sees it too, after what had already arrived.

    async def _receive(self) -> None:
        try:
            while not await self._stream.at_end():
                await self._may_read.wait()
                space = memoryview(self._protocol.get_buffer(-1))[: self._stream.bytes_buffered]
                await self._stream.read_into(space)
                self._protocol.buffer_updated(len(space))
            self._protocol.eof_received()
        except PeergradError as error:
            self._error = error
        self.abort()

    def _end(self, _: object) -> None:
        self._is_closing = True
        self._stream.reset()
        self._protocol.connection_lost(self._error)
