"""Sends and receives the small protobuf messages of the three protocols."""

from collections.abc import Iterable

from google.protobuf.message import Message

from peergrad.p2p._base._address import Address
from peergrad.p2p._base._framing import M, parse_protobuf
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._muxer._stream import Stream
from peergrad.utils import ProtocolError, UsageError

MAX_MESSAGE_BYTES = 2**12
# That many of the longest host names fit in a message.
MAX_ADDRESSES = 8


async def send(stream: Stream, message: Message) -> None:
    await stream.write_message(message.SerializeToString())


async def receive(stream: Stream, kind: type[M]) -> M:
    return parse_protobuf(kind, await stream.read_message(max_bytes=MAX_MESSAGE_BYTES))


def encode_addresses(addresses: Iterable[Address], peer_id: PeerId | None = None) -> list[bytes]:
    return [bytes(address.with_peer(peer_id)) for address in addresses][:MAX_ADDRESSES]


def parse_peer_id(data: bytes) -> PeerId:
    try:
        return PeerId(data)
    except UsageError:
        raise ProtocolError("the peer sent a malformed peer id") from None
