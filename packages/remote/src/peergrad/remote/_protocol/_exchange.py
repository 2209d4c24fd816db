"""One request and its reply cross a stream, or are handed over if both ends are on one node."""

import asyncio
import contextlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from peergrad.averaging import CodecChoice, EncodedTree, TensorChannel
from peergrad.p2p import (
    AsyncNode,
    BrokenStreamError,
    PeerId,
    Stream,
    UnsupportedProtocolError,
    parse_protobuf,
)
from peergrad.remote._wire_pb2 import Reply, Request
from peergrad.utils import Offload, deadline, race

STALL_SECONDS = 60.0


class ServerId(NamedTuple):
    """A node may have several servers, and a restarted one is another."""

    peer: PeerId
    instance: int

    @property
    def protocol(self) -> str:
        return f"/peergrad/modules/1/{self.instance:x}"


@dataclass(frozen=True)
class Answer:
    """Holds a reply with its tree, if it has one."""

    reply: Reply
    trees: Sequence[EncodedTree] = field(default_factory=tuple)


class Inbound(Protocol):
    """This is a request as its server sees it, before its trees have been read."""

    caller: PeerId
    request: Request
    nbytes: int

    async def receive_trees(self, codec: CodecChoice) -> Sequence[EncodedTree]: ...

    async def send(self, answer: Answer) -> None: ...


class Answerer(Protocol):
    """This is a server as the exchange sees it."""

    async def answer(self, inbound: Inbound) -> None: ...


own_servers: weakref.WeakValueDictionary[ServerId, Answerer] = weakref.WeakValueDictionary()
"""A node cannot connect to itself, so its callers find its own servers here."""


async def exchange(
    node: AsyncNode,
    server: ServerId,
    request: Request,
    trees: Sequence[EncodedTree],
    codec: CodecChoice,
) -> Answer:
    """Raises `NetworkError` or `PeerError` if the server is gone or broken."""
    if server.peer == node.peer_id:
        if (answerer := own_servers.get(server)) is None:
            raise UnsupportedProtocolError("this peer's own server has closed")
        await answerer.answer(own := _OwnInbound(node, request, trees))
        return own.answer
    with await node.open_stream(server.peer, server.protocol, lazy=True) as stream:
        stream.take_head_start()
        # The reply is often as large as the request, and then need not wait for a wider window.
        stream.widen_window(sum(tree.nbytes for tree in trees))
        channel = TensorChannel(stream, stall_seconds=STALL_SECONDS)
        # A server that refuses does not read on, but its reply has come.
        with contextlib.suppress(BrokenStreamError):
            await channel.send(request.SerializeToString(), trees)
        reply = parse_protobuf(Reply, await channel.receive_header())
        return Answer(reply, await channel.receive_trees(codec))


async def answer_stream(answerer: Answerer, stream: Stream) -> None:
    """Cancels the answerer's work if the caller gives up or is lost."""
    channel = TensorChannel(stream, stall_seconds=STALL_SECONDS)
    async with deadline(STALL_SECONDS, "the caller has sent no request"):
        request = parse_protobuf(Request, await channel.receive_header())
    inbound = _StreamInbound(stream, channel, request)
    await race(answerer.answer(inbound), inbound.wait_until_abandoned())


class _StreamInbound:
    """Implements `Inbound` for another peer's request."""

    def __init__(self, stream: Stream, channel: TensorChannel, request: Request) -> None:
        self._stream, self._channel = stream, channel
        self._is_read = asyncio.Event()
        self.caller, self.request, self.nbytes = stream.peer_id, request, channel.announced_bytes

    async def receive_trees(self, codec: CodecChoice) -> Sequence[EncodedTree]:
        trees = await self._channel.receive_trees(codec)
        self._is_read.set()
        return trees

    async def send(self, answer: Answer) -> None:
        await self._channel.send(answer.reply.SerializeToString(), answer.trees)

    async def wait_until_abandoned(self) -> None:
        await self._is_read.wait()
        await self._stream.at_end()


class _OwnInbound:
    """Implements `Inbound` within a node. Its copies keep each side's tensors from the other."""

    answer: Answer

    def __init__(self, node: AsyncNode, request: Request, trees: Sequence[EncodedTree]) -> None:
        self._offload, self._trees = node.runtime.offload, trees
        self.caller, self.request = node.peer_id, request
        self.nbytes = sum(tree.nbytes for tree in trees)

    async def receive_trees(self, codec: CodecChoice) -> Sequence[EncodedTree]:
        return await _copy(self._trees, self._offload)

    async def send(self, answer: Answer) -> None:
        self.answer = Answer(answer.reply, await _copy(answer.trees, self._offload))


async def _copy(trees: Sequence[EncodedTree], offload: Offload) -> list[EncodedTree]:
    return await offload(lambda: [tree.copy() for tree in trees])
