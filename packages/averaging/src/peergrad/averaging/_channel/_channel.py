"""A message is a header and any number of trees. Their outlines go first, and then the chunks."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from peergrad.averaging._channel._chunk_stream import ChunkStream, Traffic
from peergrad.averaging._channel._encoded_tree import (
    MAX_OUTLINE_BYTES,
    MAX_TREE_BYTES,
    EncodedTree,
    size_of,
)
from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._stalls import TICK_SECONDS
from peergrad.averaging._tensors._memory import view_of
from peergrad.averaging._tensors._packed_state import PackedState
from peergrad.p2p import Stream
from peergrad.utils import DeadlineError, ProtocolError, deserialize, serialize

# A sender sees progress only by the chunk, so one must be quick even on a slow and shared link.
CHUNK_BYTES = 2**18
MAX_TREES = 4
_MAX_HEAD_BYTES = 2 * MAX_TREES * MAX_OUTLINE_BYTES


@dataclass(frozen=True)
class _Announced:
    """Describes a tree whose chunks are still to be read."""

    shapes: PackedState
    signatures: dict[int, str]

    @classmethod
    def parse(cls, fields: object) -> Self:
        match fields:
            case bytes(outline), dict(signatures) if len(outline) <= MAX_OUTLINE_BYTES and all(
                (type(at), type(text)) == (int, str) for at, text in signatures.items()
            ):
                shapes = PackedState.empty(outline, device="meta", max_bytes=MAX_TREE_BYTES)
                return cls(shapes, signatures)
        raise ProtocolError("it described its tensors in a malformed way")


class TensorChannel:
    """Carries nested tensors and plain values over a stream, with no copy.

    One task uses it at a time. What is malformed raises `ProtocolError`, and a message that makes
    no progress for `stall_seconds` raises `DeadlineError`.
    """

    def __init__(self, stream: Stream, *, stall_seconds: float) -> None:
        self._stream, traffic = stream, Traffic()
        self._chunks = ChunkStream(stream, traffic, stall_seconds=stall_seconds)
        self._stall_timer = _StallTimer(self._chunks, traffic)
        self._announced: list[_Announced] = []

    @property
    def announced_bytes(self) -> int:
        """The trees behind the last header take this much, once they are decoded."""
        return sum(size_of(each.shapes) for each in self._announced)

    async def send(self, header: bytes, trees: Sequence[EncodedTree] = ()) -> None:
        outlines = [
            (tree.outline, {at: each.signature for at, each in tree.encodings.items()})
            for tree in trees
        ]
        head = serialize((header, outlines), max_bytes=_MAX_HEAD_BYTES)
        with self._stall_timer:
            await self._stream.write_message(head)
            for index, chunk in enumerate(_chunks_of(trees)):
                await self._chunks.send(index, chunk)

    async def receive_header(self) -> bytes:
        """Waits for a message for any time. Nothing is allocated for its trees yet."""
        if await self._stream.at_end():
            raise ProtocolError("it ended its stream without a message")
        with self._stall_timer:
            head = await self._stream.read_message(max_bytes=_MAX_HEAD_BYTES)
        match deserialize(head):
            case bytes(header), list(outlines) if len(outlines) <= MAX_TREES:
                self._announced = list(map(_Announced.parse, outlines))
                return header
        raise ProtocolError("it sent a malformed message")

    async def receive_trees(self, codec: CodecChoice) -> list[EncodedTree]:
        """Reads those behind the last header, which `codec` must have encoded."""
        trees = [EncodedTree.empty(each.shapes, each.signatures, codec) for each in self._announced]
        chunks = list(_chunks_of(trees))
        self._stream.widen_window(sum(map(len, chunks)))
        with self._stall_timer:
            for index, chunk in enumerate(chunks):
                await self._chunks.receive(index, chunk, may_wait=False)
        return trees


class _StallTimer:
    """Ends its `with` block with `DeadlineError` once no data moves either way."""

    def __init__(self, chunks: ChunkStream, traffic: Traffic) -> None:
        self._stream, self._stalls, self._traffic = chunks.stream, chunks.stalls, traffic

    def __enter__(self) -> None:
        self._stalls.tick(is_silent=False)
        self._schedule()

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._stalls.has_stalled:
            peer, seconds = self._stream.peer_id, self._stalls.limit_seconds
            raise DeadlineError(f"no data moved to or from {peer} for {seconds:g} s") from None

    def _schedule(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(TICK_SECONDS, self._tick, self._traffic.bytes_sent)

    def _tick(self, sent_before: int) -> None:
        has_sent = self._traffic.bytes_sent > sent_before
        self._stalls.tick(is_silent=not (self._stalls.take_progress() or has_sent))
        if self._stalls.has_stalled:
            self._stream.reset()
        else:
            self._schedule()


def _chunks_of(trees: Sequence[EncodedTree]) -> Iterator[memoryview]:
    for payload in (each for tree in trees for each in tree.payloads if each.numel()):
        memory = view_of(payload)
        for start in range(0, len(memory), CHUNK_BYTES):
            yield memory[start : start + CHUNK_BYTES]
