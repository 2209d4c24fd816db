"""The streams that other members open may arrive before we have heard of their round."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote

from peergrad.averaging._allreduce._limits import AllReduceLimits
from peergrad.p2p import PeerId, Stream
from peergrad.utils import ChangeNotifier, ThreadOwner, deadline, wait_at_most

MAX_ROUND_ID_BYTES = 1024


def protocol_id(name: str) -> str:
    return f"/peergrad/allreduce/3/{quote(name, safe='')}"


@dataclass
class _HeldStreams:
    """Holds the streams of one round."""

    by_sender: dict[PeerId, Stream] = field(default_factory=dict)
    arrivals: ChangeNotifier = field(default_factory=ChangeNotifier)
    released: asyncio.Event = field(default_factory=asyncio.Event)


class InboundStreams:
    """Holds each inbound stream from when it names its round until that round is released."""

    def __init__(
        self,
        limits: AllReduceLimits,
        *,
        is_known: Callable[[str], bool],
        is_over: Callable[[str], bool],
        veto: Callable[[str, str, PeerId], None],
    ) -> None:
        """Each callback takes a round's id, and `veto` also a reason and a culprit."""
        self._hold_seconds = limits.early_stream_seconds
        self._is_known = is_known
        self._is_over = is_over
        self._veto = veto
        self._rounds: dict[str, _HeldStreams] = {}
        self._owner = ThreadOwner()

    async def accept(self, stream: Stream) -> None:
        """It is the protocol's handler, and returns when the stream's round is over."""
        assert self._owner.is_current()
        async with deadline(self._hold_seconds, "an all-reduce stream named no round"):
            message = await stream.read_message(max_bytes=MAX_ROUND_ID_BYTES)
        round_id, sender = message.decode(errors="replace"), stream.peer_id
        if not self._is_over(round_id):
            held = self._rounds.setdefault(round_id, _HeldStreams())
            if sender in held.by_sender:
                self._veto(round_id, f"{sender} sent two streams", sender)
            else:
                held.by_sender[sender] = stream
                held.arrivals.notify()
                await self._hold(round_id, held)
        stream.reset()

    async def wait_for(self, round_id: str, sender: PeerId) -> Stream:
        assert self._owner.is_current()
        held = self._rounds.setdefault(round_id, _HeldStreams())
        await held.arrivals.wait_until(lambda: sender in held.by_sender)
        return held.by_sender[sender]

    def release(self, round_id: str) -> None:
        """Resets the streams of a round that is over."""
        if held := self._rounds.pop(round_id, None):
            held.released.set()

    async def _hold(self, round_id: str, held: _HeldStreams) -> None:
        if not await wait_at_most(self._hold_seconds, held.released.wait()):
            if not self._is_known(round_id):
                self.release(round_id)
            await held.released.wait()
