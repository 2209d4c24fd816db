"""Decides which of a session's frames is sent next, and how large bulk frames are.

Small frames are sent at once. Bulk writers take turns, a frame each, whenever the socket has room.
So a heartbeat waits behind about one burst, however much the streams have to send. While the
session has subflows, bulk frames go over those instead, and a heartbeat waits behind none.
"""

import asyncio

from peergrad.p2p._bulk._channel import BulkChannel
from peergrad.p2p._muxer._frames import FrameType, Header
from peergrad.p2p._security._noise import MAX_PLAINTEXT_BYTES
from peergrad.p2p._security._secure_channel import SecureChannel
from peergrad.p2p._transport._socket import UNSENT_BYTES
from peergrad.utils import Clock

BURST_SECONDS = 0.025
MAX_BURST_BYTES = 2**21
MIN_FRAME_BYTES = 4 * MAX_PLAINTEXT_BYTES
MAX_FRAME_BYTES = 32 * MAX_PLAINTEXT_BYTES
# A frame this small shares a Noise message with its header, and goes ahead of bulk data unless
# that much is already waiting.
SMALL_FRAME_BYTES = 2**13
SMALL_FRAME_BACKLOG_BYTES = 2**20
# A sample is more than the buffers could have swallowed, unless it takes this long to send.
BURSTS_PER_SAMPLE = 4
MAX_SAMPLE_SECONDS = 0.5


class SendPacer:
    """Sizes frames and the kernel's queue by the rate of sending. It does no I/O.

    Large frames and a deep queue cost less for each byte, but a heartbeat has to wait behind them.
    So both are sized in time.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._sample_began_at = clock()
        self._sample_bytes = 0
        self.unsent_bytes = UNSENT_BYTES
        """This much may wait in the kernel."""
        self.frame_bytes = self._paced_frame_bytes = MIN_FRAME_BYTES

    def note_backlog(self, frame_bytes: int, backlog: int) -> None:
        """A frame that the kernel takes whole holds nothing up, however seldom one is sent."""
        if backlog:
            self.frame_bytes = self._paced_frame_bytes
        elif frame_bytes == self.frame_bytes:
            self.frame_bytes = min(2 * frame_bytes, MAX_FRAME_BYTES)

    def note_sent(self, size: int) -> bool:
        """Tells whether `unsent_bytes` has changed. It falls at once, and at most doubles."""
        self._sample_bytes += size
        now, before = self._clock(), self.unsent_bytes
        seconds = now - self._sample_began_at
        if self._sample_bytes < BURSTS_PER_SAMPLE * before and seconds < MAX_SAMPLE_SECONDS:
            return False
        wanted = int(self._sample_bytes * BURST_SECONDS / max(seconds, BURST_SECONDS))
        self.unsent_bytes = max(min(wanted, 2 * before, MAX_BURST_BYTES), UNSENT_BYTES)
        whole_messages = self.unsent_bytes // MAX_PLAINTEXT_BYTES * MAX_PLAINTEXT_BYTES
        self._paced_frame_bytes = min(max(whole_messages, MIN_FRAME_BYTES), MAX_FRAME_BYTES)
        self.frame_bytes = max(self.frame_bytes, self._paced_frame_bytes)
        self._sample_began_at, self._sample_bytes = now, 0
        return self.unsent_bytes != before


class FrameWriter:
    """Sends every frame of one session, and makes its bulk writers take turns."""

    def __init__(self, channel: SecureChannel, clock: Clock, bulk: BulkChannel | None) -> None:
        self._channel = channel
        self._socket = channel.socket
        self._bulk = bulk
        self._bulk_turn = asyncio.Lock()
        self._bulk_writers = 0
        self._pacer = SendPacer(clock)

    @property
    def frame_bytes(self) -> int:
        """Bulk data is cut into frames of this size. It may change at any wait."""
        bulk = self._bulk
        return bulk.chunk_bytes if bulk and bulk.is_in_use else self._pacer.frame_bytes

    @property
    def is_clear(self) -> bool:
        """Tells whether nothing waits to be sent."""
        bulk = self._bulk
        if self._bulk_writers or (bulk and bulk.is_in_use and not bulk.has_room):
            return False
        return not self._socket.backlog

    def must_take_turns(self, size: int) -> bool:
        return size > SMALL_FRAME_BYTES or self._socket.backlog > SMALL_FRAME_BACKLOG_BYTES

    async def wait_for_turn(self, size: int) -> None:
        """Returns once a frame with a payload of `size` bytes may be sent."""
        if self.must_take_turns(size):
            self._bulk_writers += 1
            try:
                async with self._bulk_turn:
                    await self._socket.wait_writable()
                    if self._bulk:
                        await self._bulk.wait_for_room()
            finally:
                self._bulk_writers -= 1

    def send(self, header: Header, payload: memoryview | None = None) -> None:
        if payload is None or len(payload) <= SMALL_FRAME_BYTES:
            self._channel.send(header.encode() + (payload or b""))
            return
        if (bulk := self._bulk) is not None:
            bulk.on_activity()
            if header.type == FrameType.DATA and bulk.is_in_use:
                self._channel.send(header._replace(type=FrameType.ANNOUNCEMENT).encode())
                bulk.send(payload)
                return
        if self._pacer.note_sent(len(payload)):
            self._socket.limit_unsent(self._pacer.unsent_bytes)
        self._channel.send(header.encode(), payload)
        self._pacer.note_backlog(len(payload), self._socket.backlog)

    def flush(self) -> None:
        """Sends the small frames that would otherwise wait for the loop's next turn."""
        self._channel.flush()
