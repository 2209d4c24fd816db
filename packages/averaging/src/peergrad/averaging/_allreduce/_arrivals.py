"""Inbound streams of the exchange, which may arrive before we have heard of their round."""

import asyncio
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError

from peergrad.averaging._allreduce._wire_pb2 import Upload
from peergrad.averaging._commit._table import CommitTable
from peergrad.averaging._group._schema import MAX_TERMS_BYTES
from peergrad.averaging._tensors._module_buffers import MAX_MASK_BYTES
from peergrad.p2p import PeerId, Stream
from peergrad.utils import ProtocolError, deadline

MAX_HEADER_BYTES = MAX_TERMS_BYTES + MAX_MASK_BYTES + 1024
# How long a stream is held for a round that we have not been invited to.
HOLD_SECONDS = 30.0


@dataclass
class Arrival:
    header: Upload
    stream: Stream


@dataclass
class _Round:
    arrivals: dict[PeerId, Arrival] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Arrivals:
    def __init__(self, ledger: CommitTable) -> None:
        self._ledger = ledger
        self._rounds: dict[str, _Round] = {}

    async def accept(self, stream: Stream) -> None:
        """The stream handler. It holds the stream open until its round is over."""
        try:
            async with deadline(HOLD_SECONDS, "an exchange stream named no round"):
                header = Upload.FromString(await stream.read_message(max_bytes=MAX_HEADER_BYTES))
        except DecodeError:
            raise ProtocolError("an exchange stream has a malformed header") from None
        round_id = header.round_id
        if not self._ledger.is_over(round_id):
            entry = self._rounds.setdefault(round_id, _Round())
            if stream.peer_id in entry.arrivals:
                self._ledger.veto(round_id, f"{stream.peer_id} sent two streams", stream.peer_id)
            else:
                entry.arrivals[stream.peer_id] = Arrival(header, stream)
                entry.changed.set()
                await self._hold(round_id, entry)
        stream.reset()

    async def wait_for(self, round_id: str, sender: PeerId) -> Arrival:
        entry = self._rounds.setdefault(round_id, _Round())
        while sender not in entry.arrivals:
            entry.changed.clear()
            await entry.changed.wait()
        return entry.arrivals[sender]

    def release(self, round_id: str) -> None:
        if entry := self._rounds.pop(round_id, None):
            entry.over.set()

    async def _hold(self, round_id: str, entry: _Round) -> None:
        try:
            async with asyncio.timeout(HOLD_SECONDS):
                await entry.over.wait()
        except TimeoutError:
            if self._ledger.commit_of(round_id) is None:
                self.release(round_id)
            await entry.over.wait()
