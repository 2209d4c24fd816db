"""A yamux session: many streams over one encrypted channel."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from peergrad.p2p._admission._address_policy import AddressPolicy
from peergrad.p2p._base._address import Address
from peergrad.p2p._base._errors import BrokenStreamError
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._frames import (
    ACK,
    MAX_STREAM_ID,
    RST,
    SYN,
    FrameDecoder,
    FrameType,
    Header,
)
from peergrad.p2p._muxer._liveness import Watchdog
from peergrad.p2p._muxer._receive_buffer import NO_SPACE, ReceiveBuffer, WindowBudget
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._muxer._writer import SendPacer
from peergrad.p2p._security._secure_channel import SecureChannel
from peergrad.p2p._wire_pb2 import Admittance
from peergrad.utils import Clock, ClosedError, ProtocolError

# Callers past the first limit wait. The second leaves room for streams that are winding down.
MAX_OUTBOUND_STREAMS = 256
MAX_INBOUND_STREAMS = 512
# A frame this small shares a Noise message with its header, and goes ahead of bulk data unless
# that much is already waiting.
SMALL_FRAME_BYTES = 2**13
SMALL_FRAME_BACKLOG_BYTES = 2**20
# On a short path, it is the peers' scheduling that delays a window update.
MIN_ROUND_TRIP_SECONDS = 0.005
_TIMED_PING, _LIVENESS_PING = 1, 2


@dataclass(frozen=True)
class ConnectionHost:
    """What a connection needs from its node."""

    clock: Clock
    budget: WindowBudget
    on_stream: Callable[[Stream], None]
    on_closed: Callable[["Connection"], None]
    address_policy: AddressPolicy
    new_stream: Callable[["Connection", int, ReceiveBuffer], Stream] = Stream


class Connection:
    def __init__(
        self,
        channel: SecureChannel,
        peer_id: PeerId,
        host: ConnectionHost,
        *,
        outbound: bool,
        round_trip: float,
        is_peergrad: bool = True,
        is_relay_only: bool = False,
        is_punched: bool = False,
        extent: Admittance.Extent = Admittance.UNSTATED,
    ) -> None:
        self.round_trip = max(round_trip, MIN_ROUND_TRIP_SECONDS)
        self._pinged_at: float | None = None
        self._closed_by_us = False
        self.peer_id = peer_id
        self.outbound = outbound
        self.socket = channel.socket
        self.is_peergrad = is_peergrad
        """Whether the peer is a peergrad node, and not another libp2p implementation."""
        self.is_relay_only = is_relay_only
        """Whether the peer is a relay that we do not admit."""
        self.is_punched = is_punched
        self._extent = extent
        self.observed_address: Address | None = None
        """Where the peer sees our end, once it has said so."""
        self._retired = asyncio.Event()
        self.idle_since = host.clock()
        self._ponged = asyncio.Event()
        self._channel = channel
        self._host = host
        self._decoder = FrameDecoder(self)
        self._streams: dict[int, Stream] = {}
        self._next_stream_id = 1 if outbound else 2
        self._outbound_slots = asyncio.Semaphore(MAX_OUTBOUND_STREAMS)
        self._urgent_ids: set[int] = set()
        self._inbound_count = 0
        self._accepted_protocols: set[str] = set()
        self._bulk_turn = asyncio.Lock()
        self._bulk_writers = 0
        self.burst = SendPacer(host.clock)
        self._sent_go_away = self._received_go_away = self._closed = False
        self._watchdog = Watchdog(
            self.socket,
            in_use=lambda: bool(self._streams) or self.retired,
            round_trip=lambda: self.round_trip,
            send_ping=self._ping,
        )

    def start(self) -> None:
        self._channel.attach(self, self._on_lost)

    @property
    def retired(self) -> bool:
        """Whether new streams must use another connection."""
        return self._retired.is_set()

    @property
    def is_idle(self) -> bool:
        return not self._streams and not self.retired

    @property
    def is_relayed(self) -> bool:
        return self.socket.relay is not None

    @property
    def was_cut(self) -> bool:
        """Whether it has ended with no goodbye from either side."""
        return self._closed and not self._sent_go_away and not self._received_go_away

    def vet(self, addresses: Iterable[Address]) -> tuple[Address, ...]:
        """Returns those of the addresses that this peer has the right to name."""
        return self._host.address_policy.take_heard(self.socket.remote_address, addresses)

    def require_fit_to_relay(self) -> None:
        self._host.address_policy.check_relay(self._extent)

    async def wait_until_retired(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._retired.wait()
        return self.retired

    def check_life(self) -> None:
        """Has the connection dropped unless the peer shows some life soon, though it be idle."""
        if not self._closed:
            self._watchdog.start()
            self._ping()

    async def is_alive(self, seconds: float) -> bool:
        """Tells whether the peer answers a ping within `seconds`, or is still sending by then."""
        self._ponged.clear()
        self.send(Header(FrameType.PING, SYN, 0, _LIVENESS_PING))
        for _ in range(2):  # What arrives in the first half may have been a dead peer's last bytes.
            received = self.socket.bytes_received
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds / 2):
                    if not self._closed:
                        await self._ponged.wait()
                    return not self._closed
        return self.socket.bytes_received > received

    async def open_stream(self, protocol: str, *, urgent: bool = False) -> Stream | None:
        """Returns None if the connection was retired before the stream could be opened.

        An `urgent` stream does not wait its turn, and opens as long as the connection lasts.
        """
        if urgent:
            if self._closed:
                return None
            self._urgent_ids.add(self._next_stream_id)
        else:
            await self._outbound_slots.acquire()
            if self.retired:
                self._outbound_slots.release()
                return None
        stream = self._add_stream(self._next_stream_id)
        self._next_stream_id += 2
        stream._propose(protocol)
        if self._next_stream_id > MAX_STREAM_ID:
            self.retire()
        # Once the peer has accepted a protocol, later streams save the round trip.
        if protocol not in self._accepted_protocols:
            try:
                await stream._wait_until_accepted()
            except BaseException:
                stream.reset()
                raise
            self._accepted_protocols.add(protocol)
        return stream

    async def open_own_stream(self, protocol: str) -> Stream:
        """For the node's own protocols, which concern this very connection and must not queue."""
        if stream := await self.open_stream(protocol, urgent=True):
            return stream
        raise BrokenStreamError(f"lost {self.peer_id}")

    def retire(self) -> None:
        """Closes the connection once both sides have finished with it. No stream is cut."""
        self._retired.set()
        if self._closed:
            return
        self._watchdog.start()
        if not self._streams:
            self._send_go_away()
            # The peer's go-away comes after all the streams that it has opened.
            if self._received_go_away:
                self.close("the connection was replaced")

    def close(self, reason: str) -> None:
        if not self._closed:
            self._closed_by_us = True
            self._send_go_away()
            self._channel.finish(reason)

    # For streams.

    def is_ours(self, stream_id: int) -> bool:
        return stream_id % 2 == self.outbound

    def must_take_turns(self, size: int) -> bool:
        return size > SMALL_FRAME_BYTES or self.socket.backlog > SMALL_FRAME_BACKLOG_BYTES

    @property
    def is_clear(self) -> bool:
        """Whether nothing waits to be sent."""
        return not self.socket.backlog and not self._bulk_writers

    async def wait_for_turn(self, size: int) -> None:
        """Bulk writers take turns, a frame each, whenever the socket has room."""
        if self.must_take_turns(size):
            self._bulk_writers += 1
            try:
                async with self._bulk_turn:
                    await self.socket.wait_writable()
            finally:
                self._bulk_writers -= 1

    def send(self, header: Header, payload: memoryview | None = None) -> None:
        if payload is None or len(payload) <= SMALL_FRAME_BYTES:
            self._channel.send(header.encode() + (payload or b""))
        else:
            if self.burst.note_sent(len(payload)):
                self.socket.limit_unsent(self.burst.unsent_bytes)
            self._channel.send(header.encode(), payload)

    def flush(self) -> None:
        self._channel.flush()

    def measure_round_trip(self) -> None:
        """Under load it is many times the idle one, since window updates queue behind data."""
        if self._pinged_at is None:
            self._pinged_at = self._host.clock()
            self.send(Header(FrameType.PING, SYN, 0, _TIMED_PING))

    def forget(self, stream_id: int) -> None:
        del self._streams[stream_id]
        self.idle_since = self._host.clock()
        if stream_id in self._urgent_ids:
            self._urgent_ids.remove(stream_id)
        elif self.is_ours(stream_id):
            self._outbound_slots.release()
        else:
            self._inbound_count -= 1
        if self.retired:
            self.retire()

    # For the secure channel.

    def receive(self, data: bytes) -> None:
        self._decoder.feed(data)

    def offer_space(self) -> memoryview:
        stream = self._streams.get(self._decoder.header.stream_id)
        if stream is None or stream._awaited_echo:
            return NO_SPACE
        return stream._buffer.space[: self._decoder.payload_left]

    def expects_space(self) -> bool:
        stream = self._streams.get(self._decoder.header.stream_id)
        return stream is not None and stream._is_waking

    def filled_space(self, size: int) -> None:
        stream = self._streams[self._decoder.header.stream_id]
        stream._buffer.filled(size)
        stream._on_progress()
        self._decoder.skip_payload(size)

    # For the frame decoder.

    def frame_began(self, header: Header) -> None:
        if self._closed:
            return
        if header.type == FrameType.PING:
            if header.flags & SYN:
                self.send(header._replace(flags=ACK))
            elif header.length == _LIVENESS_PING:
                self._ponged.set()
            elif header.length == _TIMED_PING and self._pinged_at is not None:
                self.round_trip = max(self._host.clock() - self._pinged_at, MIN_ROUND_TRIP_SECONDS)
                self._pinged_at = None
        elif header.type == FrameType.GO_AWAY:
            self._received_go_away = True
            self.retire()
        else:
            if header.flags & SYN:
                self._accept_stream(header.stream_id)
            if header.type == FrameType.DATA and header.length:
                self._expect_data(header)

    def frame_data(self, header: Header, data: memoryview) -> None:
        if stream := self._streams.get(header.stream_id):
            stream._on_data(data)

    def frame_ended(self, header: Header) -> None:
        if header.type > FrameType.WINDOW_UPDATE:
            return
        if stream := self._streams.get(header.stream_id):
            stream._on_frame_end(header)
        elif header.type == FrameType.DATA and header.length:
            self._refuse(header.stream_id)  # We have closed it, and the peer is still writing.

    def _accept_stream(self, stream_id: int) -> None:
        if stream_id == 0 or self.is_ours(stream_id) or stream_id in self._streams:
            raise ProtocolError(f"the peer may not open stream {stream_id}")
        if self._inbound_count >= MAX_INBOUND_STREAMS:
            self._refuse(stream_id)
            return
        self._inbound_count += 1
        self._host.on_stream(self._add_stream(stream_id))

    def _expect_data(self, header: Header) -> None:
        if stream := self._streams.get(header.stream_id):
            if stream._received_fin:
                raise ProtocolError("the peer wrote to a stream that it had finished")
            stream._buffer.expect(header.length)

    def _ping(self) -> None:
        if self._pinged_at is None:
            self.measure_round_trip()
        else:
            self.send(Header(FrameType.PING, SYN, 0, 0))

    def _refuse(self, stream_id: int) -> None:
        self.send(Header(FrameType.WINDOW_UPDATE, RST, stream_id, 0))

    def _add_stream(self, stream_id: int) -> Stream:
        stream = self._host.new_stream(
            self, stream_id, ReceiveBuffer(self._host.budget, self._host.clock)
        )
        self._streams[stream_id] = stream
        self._watchdog.start()
        return stream

    def _send_go_away(self) -> None:
        if not self._sent_go_away:
            self._sent_go_away = True
            self.send(Header(FrameType.GO_AWAY, 0, 0, 0))

    def _on_lost(self, reason: str) -> None:
        self._closed = True
        self._retired.set()
        self._watchdog.stop()
        self._ponged.set()
        for stream in list(self._streams.values()):
            lost = BrokenStreamError(f"lost {self.peer_id}: {reason}")
            stream._break(ClosedError(reason) if self._closed_by_us else lost)
        self._host.on_closed(self)
