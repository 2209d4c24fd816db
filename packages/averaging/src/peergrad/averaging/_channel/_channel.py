"""A message is a header and any number of trees. Their outlines go first, and then the chunks."""

import asyncio
from collections.abc import Iterator, Sequence

from peergrad.averaging._channel._chunk_stream import ChunkStream, Traffic
from peergrad.averaging._channel._encoded_tree import EncodedTree
from peergrad.averaging._channel._outline import MAX_OUTLINE_BYTES, Outline
from peergrad.averaging._channel._wire_pb2 import Head
from peergrad.averaging._codecs._codec import CodecChoice
from peergrad.averaging._stalls import TICK_SECONDS
from peergrad.averaging._tensors._memory import view_of
from peergrad.p2p import Stream, parse_protobuf
from peergrad.utils import DeadlineError, ProtocolError

# A sender sees progress only by the chunk, so one must be quick even on a slow and shared link.
CHUNK_BYTES = 2**18
# Up to this size, copying the payloads into the head is quicker than sending frames for them.
MAX_INLINE_BYTES = 2**15
MAX_TREES = 4
_MAX_HEAD_BYTES = 2 * MAX_TREES * MAX_OUTLINE_BYTES


class TensorChannel:
    """Carries nested tensors and plain values over a stream, with no copy of a large one.

    One task uses it at a time. What is malformed raises `ProtocolError`, and a message that makes
    no progress for `stall_seconds` raises `DeadlineError`.
    """

    def __init__(self, stream: Stream, *, stall_seconds: float) -> None:
        self._stream, traffic = stream, Traffic()
        self._chunks = ChunkStream(stream, traffic, stall_seconds=stall_seconds)
        self._stall_timer = _StallTimer(self._chunks, traffic)
        self._head, self._outlines = Head(), list[Outline]()

    @property
    def announced_bytes(self) -> int:
        """The trees behind the last header take this much, once they are decoded."""
        return sum(each.nbytes for each in self._outlines)

    async def send(self, header: bytes, trees: Sequence[EncodedTree] = ()) -> None:
        head, chunks = Head(header=header), list(_chunks_of(trees))
        for tree in trees:
            signatures = {at: each.signature for at, each in tree.encodings.items()}
            head.trees.add(outline=tree.outline.data, signatures=signatures)
        if sum(map(len, chunks)) <= MAX_INLINE_BYTES:
            head.payloads, chunks = b"".join(chunks), []
        with self._stall_timer:
            await self._stream.write_message(head.SerializeToString())
            for index, chunk in enumerate(chunks):
                await self._chunks.send(index, chunk)

    async def receive_header(self) -> bytes:
        """Waits for a message for any time. Nothing is allocated for its trees yet."""
        if await self._stream.at_end():
            raise ProtocolError("it ended its stream without a message")
        with self._stall_timer:
            data = await self._stream.read_message(max_bytes=_MAX_HEAD_BYTES)
        self._head = head = parse_protobuf(Head, data)
        if len(head.trees) > MAX_TREES:
            raise ProtocolError(f"it sent {len(head.trees):,} trees in one message")
        self._outlines = [Outline.parse(each.outline) for each in head.trees]
        return head.header

    async def receive_trees(self, codec: CodecChoice) -> list[EncodedTree]:
        """Reads those behind the last header, which `codec` must have encoded."""
        trees = [
            EncodedTree.empty(outline, each.signatures, codec)
            for outline, each in zip(self._outlines, self._head.trees, strict=True)
        ]
        chunks, inline = list(_chunks_of(trees)), memoryview(self._head.payloads)
        size = sum(map(len, chunks))
        if len(inline) != (size if size <= MAX_INLINE_BYTES else 0):
            raise ProtocolError("its payloads are not of the size that it has announced")
        if size <= MAX_INLINE_BYTES:
            for chunk in chunks:
                chunk[:], inline = inline[: len(chunk)], inline[len(chunk) :]
            return trees
        self._stream.widen_window(size)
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
