"""Runs a yamux session: many streams over one encrypted channel.

A session is open, then perhaps retired, then closed. A retired one opens no ordinary stream, says
go-away once its last stream has ended, and closes when the peer has said so too, which cuts no
stream. A frame that breaks yamux's rules raises `ProtocolError`, on which we say so and abort.
However the channel ends, every stream that is left fails.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias, runtime_checkable

from peergrad.p2p._base._errors import BrokenStreamError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._bulk._channel import BulkChannel
from peergrad.p2p._bulk._chunks import MAX_CHUNK_BYTES
from peergrad.p2p._bulk._limits import BulkLimits
from peergrad.p2p._muxer._frames import MAX_STREAM_ID, RST, SYN, FrameDecoder, FrameType, Header
from peergrad.p2p._muxer._head_start import HeadStart
from peergrad.p2p._muxer._limits import MuxerLimits
from peergrad.p2p._muxer._liveness import Pinger, Watchdog
from peergrad.p2p._muxer._receive_buffer import NO_SPACE, WindowBudget
from peergrad.p2p._muxer._reorder import ReorderQueue
from peergrad.p2p._muxer._writer import SMALL_FRAME_BYTES, FrameWriter
from peergrad.p2p._muxer._yamux_stream import StreamContext, YamuxStream
from peergrad.p2p._security._secure_channel import SecureChannel
from peergrad.utils import (
    Clock,
    ClosedError,
    ProcessOwner,
    ProtocolError,
    ThreadOwner,
    WaitNotice,
    wait_at_most,
)

logger = logging.getLogger("peergrad.p2p")

PROTOCOL_ERROR_CODE = 1
_STREAM_FRAMES = FrameType.DATA, FrameType.WINDOW_UPDATE, FrameType.ANNOUNCEMENT

StreamFactory: TypeAlias = Callable[[StreamContext, int, bool], YamuxStream]


@runtime_checkable
class StreamWatcher(Protocol):
    """Marks a network, such as the simulator's, that makes streams of its own to watch them."""

    def new_stream(self, context: StreamContext, stream_id: int, is_outbound: bool) -> YamuxStream:
        """Stands in for the constructor of `YamuxStream`."""


@dataclass(frozen=True, kw_only=True)
class SessionContext:
    """Holds what all the sessions of one node share."""

    clock: Clock
    limits: MuxerLimits
    budget: WindowBudget
    new_stream: StreamFactory = YamuxStream


class YamuxSession:
    """Opens and accepts streams, and hands each frame to the one that it is for."""

    def __init__(
        self,
        channel: SecureChannel,
        peer_id: PeerId,
        context: SessionContext,
        *,
        outbound: bool,
        round_trip: float,
        bulk_limits: BulkLimits | None = None,
    ) -> None:
        """With `bulk_limits` it has a bulk channel, which the peer must have too."""
        self._owner = ThreadOwner()
        self._channel = channel
        self._peer_id = peer_id
        self._context = context
        self._outbound = outbound
        self.bulk = BulkChannel(self, bulk_limits) if bulk_limits else None
        self._decoder = FrameDecoder(self, has_bulk_channel=self.bulk is not None)
        self._writer = FrameWriter(channel, context.clock, self.bulk)
        self._pinger = Pinger(self._writer, channel.socket, context.clock, round_trip)
        self._watchdog = Watchdog(
            channel.socket, self._pinger, self.bulk, context.limits, in_use=lambda: not self.is_idle
        )
        max_head_start = context.limits.max_head_start_bytes if self.bulk else 0
        self._head_start = HeadStart(context.budget, max_head_start, self._writer.send)
        self._stream_context = StreamContext(
            peer_id=peer_id,
            writer=self._writer,
            pinger=self._pinger,
            budget=context.budget,
            head_start=self._head_start,
            clock=context.clock,
            limits=context.limits,
            process=ProcessOwner(),
            on_released=self._forget,
        )
        self._streams: dict[int, YamuxStream] = {}
        self._reordering: dict[int, ReorderQueue] = {}
        """These streams are waiting for a chunk."""
        self._next_stream_id = 1 if outbound else 2
        self._outbound_slots = asyncio.Semaphore(context.limits.max_outbound_streams)
        self._slot_notice = WaitNotice(logger, lambda: _describe_full(peer_id, context.limits))
        self._acceptance_notice = WaitNotice(
            logger, lambda: f"still waiting for {peer_id} to accept a stream"
        )
        self._urgent_ids: set[int] = set()
        self._inbound_count = 0
        self._accepted_protocols: set[str] = set()
        self._retired = asyncio.Event()
        self._sent_go_away = self._received_go_away = self._closed_by_us = self._closed = False
        self.idle_since = context.clock()

    def start(
        self, on_stream: Callable[[YamuxStream], None], on_closed: Callable[[], None]
    ) -> None:
        """Begins to read frames. Either callback may be called before this returns."""
        assert self._owner.is_current()
        self._on_stream, self._on_closed = on_stream, on_closed
        self._channel.attach(self, self._on_lost)

    @property
    def round_trip(self) -> float:
        return self._pinger.round_trip

    @property
    def retired(self) -> bool:
        """Tells whether new streams must use another session."""
        return self._retired.is_set()

    @property
    def is_idle(self) -> bool:
        return not self._streams and not self.retired

    @property
    def was_cut(self) -> bool:
        """Tells whether it has ended with no go-away from either side."""
        return self._closed and not self._sent_go_away and not self._received_go_away

    async def open_stream(
        self, protocol: str, *, urgent: bool = False, lazy: bool = False
    ) -> YamuxStream | None:
        """Returns None if the session was retired before the stream could be opened.

        An `urgent` stream does not wait its turn, and opens as long as the session lasts. A `lazy`
        one does not wait for the peer to accept its protocol.
        """
        assert self._owner.is_current()
        if urgent:
            if self._closed:
                return None
            self._urgent_ids.add(self._next_stream_id)
        else:
            with self._slot_notice if self._outbound_slots.locked() else nullcontext():
                await self._outbound_slots.acquire()
            if self.retired:
                self._outbound_slots.release()
                return None
        stream = self._add_stream(self._next_stream_id)
        self._next_stream_id += 2
        stream.propose(protocol)
        if self._next_stream_id > MAX_STREAM_ID:
            self.retire()
        # Once the peer has accepted a protocol, later streams save the round trip.
        if not lazy and protocol not in self._accepted_protocols:
            try:
                with self._acceptance_notice:
                    await stream.wait_until_accepted()
            except BaseException:
                stream.reset()
                raise
            self._accepted_protocols.add(protocol)
        return stream

    def check_life(self) -> None:
        """Has the session dropped unless the peer shows some life soon, though it be idle."""
        if not self._closed:
            self._watchdog.start()
            self._pinger.ping()

    async def is_alive(self, seconds: float) -> bool:
        """Tells whether the peer answers a ping within `seconds`, or is still sending by then."""
        return await self._pinger.is_alive(seconds)

    def retire(self) -> None:
        """Closes the session once both sides have finished with it. No stream is cut."""
        assert self._owner.is_current()
        self._retired.set()
        if self._closed:
            return
        self._watchdog.start()
        if not self._streams:
            self._send_go_away()
            # The peer's go-away comes after all the streams that it has opened.
            if self._received_go_away:
                self.close("the connection was replaced")

    async def wait_until_retired(self, seconds: float) -> bool:
        await wait_at_most(seconds, self._retired.wait())
        return self.retired

    def close(self, reason: str) -> None:
        """Fails every stream, and closes the socket after all that was sent."""
        assert self._owner.is_current()
        if not self._closed:
            self._closed_by_us = True
            if self.bulk is not None:
                self.bulk.drop_subflows()
            self._send_go_away()
            self._channel.finish(reason)

    def abort(self, reason: str) -> None:
        """Fails every stream, and drops what is unsent."""
        self._channel.socket.abort(reason)

    # These, and `round_trip`, make it the bulk channel's `ControlConnection`.

    @property
    def is_backlogged(self) -> bool:
        return not self._writer.is_clear

    @property
    def backlog(self) -> int:
        return self._channel.socket.backlog

    @property
    def bytes_left(self) -> int:
        return self._channel.socket.bytes_sent - self.backlog

    @property
    def min_round_trip(self) -> float:
        return self._pinger.min_round_trip

    def send_chunk(self, message: bytes) -> None:
        self._writer.send(Header(FrameType.CHUNK, 0, 0, len(message)), memoryview(message))

    # These make it the secure channel's `PlaintextSink`.

    def receive(self, data: bytes) -> None:
        try:
            self._decoder.feed(data)
        except ProtocolError:
            self._writer.send(Header(FrameType.GO_AWAY, 0, 0, PROTOCOL_ERROR_CODE))
            self._channel.flush()
            raise

    def offer_space(self) -> memoryview:
        stream = self._direct_reader()
        return NO_SPACE if stream is None else stream.offer_space()[: self._decoder.payload_left]

    def expects_space(self) -> bool:
        stream = self._direct_reader()
        return stream is not None and stream.is_reader_waking

    def filled_space(self, size: int) -> None:
        self._streams[self._decoder.header.stream_id].filled_space(size)
        self._decoder.skip_payload(size)

    # These make it the decoder's `FrameHandler`.

    def frame_began(self, header: Header) -> None:
        if self._closed:
            return
        if header.type == FrameType.PING:
            self._pinger.receive(header)
        elif header.type == FrameType.GO_AWAY:
            if header.length == PROTOCOL_ERROR_CODE:
                self.abort("the peer says that this node broke yamux's rules")
                return
            self._received_go_away = True
            self.retire()
        elif header.type == FrameType.HEAD_START:
            claimant = self._streams.get(header.stream_id)
            self._head_start.receive(header, claimant.add_head_start if claimant else None)
        elif header.type != FrameType.CHUNK:
            if header.flags & SYN:
                self._accept_stream(header.stream_id)
            if _brings_data(header) and (stream := self._streams.get(header.stream_id)):
                stream.expect_data(header.length)
            if header.type == FrameType.ANNOUNCEMENT:
                self._await_chunk(header)

    def frame_data(self, header: Header, data: memoryview) -> None:
        if header.type == FrameType.CHUNK:
            assert self.bulk is not None
            self.bulk.receive_by_control(data)
        elif queue := self._reordering.get(header.stream_id):
            queue.add_data(data)
        elif stream := self._streams.get(header.stream_id):
            stream.receive_data(data)

    def frame_ended(self, header: Header) -> None:
        if header.type not in _STREAM_FRAMES:
            return
        if stream := self._streams.get(header.stream_id):
            queue = self._reordering.get(header.stream_id)
            stream.receive_frame_end(queue.hold_end(header) if queue else header)
        elif _brings_data(header):
            self._refuse(header.stream_id)  # We have closed it, and the peer is still writing.

    def _direct_reader(self) -> YamuxStream | None:
        """Returns the stream that takes the payload of the present frame as it comes."""
        kind, _, stream_id, _ = self._decoder.header
        is_direct = kind == FrameType.DATA and stream_id not in self._reordering
        return self._streams.get(stream_id) if is_direct else None

    def _await_chunk(self, header: Header) -> None:
        assert self.bulk is not None
        if not SMALL_FRAME_BYTES < header.length <= MAX_CHUNK_BYTES:
            raise ProtocolError(f"the peer announced a chunk of {header.length:,} bytes")
        stream_id = header.stream_id
        if (stream := self._streams.get(stream_id)) is None:
            self.bulk.inbox.expect(header.length, lambda _: None)
            return
        if stream_id not in self._reordering:
            on_empty = partial(self._reordering.pop, stream_id, None)
            self._reordering[stream_id] = ReorderQueue(stream, on_empty)
        self.bulk.inbox.expect(header.length, self._reordering[stream_id].add_gap())

    def _is_ours(self, stream_id: int) -> bool:
        return stream_id % 2 == self._outbound

    def _accept_stream(self, stream_id: int) -> None:
        if stream_id == 0 or self._is_ours(stream_id) or stream_id in self._streams:
            raise ProtocolError(f"the peer may not open stream {stream_id}")
        if self._inbound_count >= self._context.limits.max_inbound_streams:
            self._refuse(stream_id)
            return
        self._inbound_count += 1
        self._on_stream(self._add_stream(stream_id))

    def _add_stream(self, stream_id: int) -> YamuxStream:
        assert stream_id not in self._streams
        stream = self._context.new_stream(self._stream_context, stream_id, self._is_ours(stream_id))
        self._streams[stream_id] = stream
        self._watchdog.start()
        return stream

    def _forget(self, stream_id: int) -> None:
        del self._streams[stream_id]
        if queue := self._reordering.pop(stream_id, None):
            queue.clear()
        self.idle_since = self._context.clock()
        if stream_id in self._urgent_ids:
            self._urgent_ids.remove(stream_id)
        elif self._is_ours(stream_id):
            self._outbound_slots.release()
        else:
            self._inbound_count -= 1
        if self.retired:
            self.retire()

    def _refuse(self, stream_id: int) -> None:
        self._writer.send(Header(FrameType.WINDOW_UPDATE, RST, stream_id, 0))

    def _send_go_away(self) -> None:
        if not self._sent_go_away:
            self._sent_go_away = True
            self._writer.send(Header(FrameType.GO_AWAY, 0, 0, 0))

    def _on_lost(self, reason: str) -> None:
        self._closed = True
        self._retired.set()
        self._watchdog.stop()
        self._pinger.stop()
        self._head_start.close()
        if self.bulk is not None:
            self.bulk.close()
        for stream in list(self._streams.values()):
            lost = BrokenStreamError(f"lost {self._peer_id}: {reason}")
            stream.break_off(ClosedError(reason) if self._closed_by_us else lost)
        assert not self._streams, "no stream outlives its session"
        assert not self._inbound_count
        self._on_closed()


def _brings_data(header: Header) -> bool:
    return header.type in (FrameType.DATA, FrameType.ANNOUNCEMENT) and header.length > 0


def _describe_full(peer_id: PeerId, limits: MuxerLimits) -> str:
    return (
        f"still waiting to open a stream to {peer_id}, since {limits.max_outbound_streams} are "
        "open already; close those that are no longer used"
    )
