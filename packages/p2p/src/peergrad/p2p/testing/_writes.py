"""Lets a test see each write on a stream, and strike just before or just after it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._stream import Bytes
from peergrad.p2p._muxer._yamux_stream import StreamContext, YamuxStream
from peergrad.p2p.testing._host import Host


@dataclass(frozen=True, kw_only=True)
class StreamWrite:
    """Describes one call of `Stream.write` or `Stream.write_message` on a simulated host."""

    sender: Host
    receiver: PeerId
    protocol: str
    """It is `/multistream/1.0.0` for the answer to a peer that proposes a protocol."""
    data: bytes
    """A message is behind its length here, as it is on the stream."""


WriteHook: TypeAlias = Callable[[StreamWrite], object]


@dataclass
class WriteHooks:
    """Holds the hooks of one simulation, which apply to its open streams too."""

    before: WriteHook | None = None
    after: WriteHook | None = None


class WatchedStream(YamuxStream):
    """Calls the hooks around each write. Real nodes never make one, and so pay nothing."""

    def __init__(
        self,
        hooks: WriteHooks,
        host: Host,
        context: StreamContext,
        stream_id: int,
        is_outbound: bool,
    ) -> None:
        super().__init__(context, stream_id, is_outbound)
        self._hooks = hooks
        self._host = host
        self._flush = context.writer.flush

    async def write(self, data: Bytes) -> None:
        before, after = self._hooks.before, self._hooks.after
        if before is None and after is None:
            await super().write(data)
            return
        write = StreamWrite(
            sender=self._host, receiver=self.peer_id, protocol=self.protocol, data=bytes(data)
        )
        if before is not None:
            before(write)
            await self._stop_if_frozen()
        await super().write(data)
        self._flush()  # Small writes would leave together, with no moment between them.
        if after is not None:
            with self._host.access_link.assuring_delivery():
                after(write)
            await self._stop_if_frozen()

    async def _stop_if_frozen(self) -> None:
        if self._host.frozen:
            await asyncio.sleep(0)  # The loop holds the host's task back here.
