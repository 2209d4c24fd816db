"""libp2p's identify protocol: a peer describes itself, and says where it sees us."""

from collections.abc import Iterable
from dataclasses import dataclass

from peergrad.p2p._address import Address, decode_addresses
from peergrad.p2p._framing import as_text, parse_protobuf
from peergrad.p2p._identity import encoded_public_key
from peergrad.p2p._peer_id import PeerId
from peergrad.p2p._stream import Stream
from peergrad.p2p._wire_pb2 import Identify
from peergrad.utils import ProtocolError

PROTOCOL = "/ipfs/id/1.0.0"
# go-libp2p may split its answer into several messages, and holds ours to these limits too.
MAX_MESSAGE_BYTES = 8 * 2**10
MAX_MESSAGES = 10


@dataclass(frozen=True, kw_only=True)
class PeerInfo:
    """What a peer says of itself. Addresses that we could not dial, such as QUIC, are left out."""

    peer_id: PeerId
    agent: str
    addresses: tuple[Address, ...]
    protocols: tuple[str, ...]
    observed_address: Address | None
    """Where the peer sees our connection come from."""


async def answer(
    stream: Stream, our_id: PeerId, addresses: Iterable[Address], protocols: Iterable[str]
) -> None:
    from importlib.metadata import version  # Slow to import, and seldom needed.

    observed = stream._connection.socket.remote_address
    message = Identify(
        public_key=encoded_public_key(our_id),
        listen_addresses=[bytes(address.with_peer(None)) for address in addresses],
        observed_address=bytes(observed) if observed else None,
        protocol_version="peergrad/1",
        agent_version=f"peergrad/{version('peergrad-p2p')}",
    )
    for protocol in protocols:
        message.protocols.append(protocol)
        if message.ByteSize() > MAX_MESSAGE_BYTES:
            del message.protocols[-1]
            break
    await stream.write_message(message.SerializeToString())


async def ask(stream: Stream) -> PeerInfo:
    parts: list[bytes] = []
    while not await stream.at_end():
        if len(parts) == MAX_MESSAGES:
            raise ProtocolError(f"{stream.peer_id} sent over {MAX_MESSAGES} identify messages")
        parts.append(await stream.read_message(max_bytes=MAX_MESSAGE_BYTES))
    message = parse_protobuf(Identify, b"".join(parts))  # Joining protobuf messages merges them.
    return PeerInfo(
        peer_id=stream.peer_id,
        agent=as_text(message.agent_version),
        addresses=decode_addresses(message.listen_addresses, stream.peer_id),
        protocols=tuple(map(as_text, message.protocols)),
        observed_address=_tcp_address(message.observed_address),
    )


def _tcp_address(data: bytes) -> Address | None:
    try:
        return Address.from_bytes(data)
    except ProtocolError:
        return None
