"""Speaks libp2p's identify protocol: a peer describes itself, and says where it sees us."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from peergrad.p2p._base._address import Address
from peergrad.p2p._base._framing import as_text, parse_protobuf
from peergrad.p2p._base._identity import encoded_public_key
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._connections._connection import Connection
from peergrad.p2p._muxer._stream import Stream
from peergrad.p2p._wire_pb2 import Identify
from peergrad.utils import ProtocolError, deadline

PROTOCOL = "/ipfs/id/1.0.0"
PUSH = "/ipfs/id/push/1.0.0"
# go-libp2p may split its answer into several messages, and holds ours to these limits too.
MAX_MESSAGE_BYTES = 8 * 2**10
MAX_MESSAGES = 10


@dataclass(frozen=True, kw_only=True)
class PeerInfo:
    """Holds what a peer says of itself, less the addresses that we cannot dial, such as QUIC."""

    peer_id: PeerId
    agent: str
    addresses: tuple[Address, ...]
    protocols: tuple[str, ...]
    observed_address: Address | None
    """The peer sees our connection come from there."""


async def answer(
    stream: Stream,
    connection: Connection,
    our_id: PeerId,
    addresses: Iterable[Address],
    protocols: Iterable[str],
) -> None:
    """A push is the same message, on a stream that we have opened."""
    observed = connection.socket.remote_address
    message = Identify(
        public_key=encoded_public_key(our_id),
        listen_addresses=[bytes(address.with_peer(None)) for address in addresses],
        observed_address=bytes(observed) if observed else None,
        protocol_version="peergrad/1",
        agent_version=_agent(),
    )
    for protocol in protocols:
        message.protocols.append(protocol)
        if message.ByteSize() > MAX_MESSAGE_BYTES:
            del message.protocols[-1]
            break
    await stream.write_message(message.SerializeToString())


async def ask(connection: Connection, seconds: float) -> PeerInfo:
    """Callers share a query of another stack. One of ours is asked anew, to see its news."""
    async with deadline(seconds, lambda: f"{connection.peer_id} did not identify itself"):
        if connection.is_peergrad:
            return await _query(connection)
        earlier = connection.latest_info
        async with connection.identifying:
            if connection.latest_info is earlier:
                connection.latest_info = await _query(connection)
            assert isinstance(connection.latest_info, PeerInfo)
            return connection.latest_info


async def _query(connection: Connection) -> PeerInfo:
    with await connection.open_own_stream(PROTOCOL) as stream:
        info = await read_answer(stream, connection)
    connection.observed_address = info.observed_address
    return info


async def read_answer(stream: Stream, connection: Connection) -> PeerInfo:
    parts: list[bytes] = []
    while not await stream.at_end():
        if len(parts) == MAX_MESSAGES:
            raise ProtocolError(f"{stream.peer_id} sent over {MAX_MESSAGES} identify messages")
        parts.append(await stream.read_message(max_bytes=MAX_MESSAGE_BYTES))
    message = parse_protobuf(Identify, b"".join(parts))  # Joining protobuf messages merges them.
    vet, seen = connection.vet, _tcp_address(message.observed_address)
    return PeerInfo(
        peer_id=stream.peer_id,
        agent=as_text(message.agent_version),
        addresses=vet(Address.decode_all(message.listen_addresses, stream.peer_id)),
        protocols=tuple(map(as_text, message.protocols)),
        # We may give it out as our own, to peers that take our word.
        observed_address=seen if seen and vet([seen]) else None,
    )


@cache
def _agent() -> str:
    from importlib.metadata import version  # It is slow to import.

    return f"peergrad/{version('peergrad-p2p')}"


def _tcp_address(data: bytes) -> Address | None:
    try:
        return Address.from_bytes(data)
    except ProtocolError:
        return None
