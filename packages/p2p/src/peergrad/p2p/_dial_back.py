"""Learning whether others can dial us, by asking one of them to try."""

from collections.abc import Iterable

from peergrad.p2p._address import Address, decode_addresses
from peergrad.p2p._errors import UnreachableError
from peergrad.p2p._framing import parse_protobuf
from peergrad.p2p._peer_id import PeerId
from peergrad.p2p._stream import Stream
from peergrad.p2p._switchboard import Switchboard
from peergrad.p2p._wire_pb2 import DialBackReply, DialBackRequest
from peergrad.utils import deadline

PROTOCOL = "/peergrad/dial-back/1"
MAX_ADDRESSES = 8
MAX_MESSAGE_BYTES = 2**12
# Each holds a socket for every address, for seconds if nothing answers there.
MAX_AT_ONCE = 16
SECONDS = 20.0


class DialBack:
    def __init__(self, switchboard: Switchboard) -> None:
        self._switchboard = switchboard
        self._under_way: set[PeerId] = set()

    async def answer(self, stream: Stream) -> None:
        if stream.peer_id in self._under_way or len(self._under_way) >= MAX_AT_ONCE:
            stream.reset()
            return
        self._under_way.add(stream.peer_id)
        try:
            async with deadline(SECONDS, "dialling back took too long"):
                data = await stream.read_message(max_bytes=MAX_MESSAGE_BYTES)
                reached = await self._reaches(stream.peer_id, parse_protobuf(DialBackRequest, data))
                await stream.write_message(DialBackReply(reached=reached).SerializeToString())
        finally:
            self._under_way.remove(stream.peer_id)

    async def _reaches(self, peer_id: PeerId, request: DialBackRequest) -> bool:
        addresses = decode_addresses(request.addresses[:MAX_ADDRESSES], peer_id)
        if not addresses:
            return False
        try:
            await self._switchboard.probe(addresses)
        except UnreachableError:
            return False
        return True


async def ask(stream: Stream, addresses: Iterable[Address]) -> bool:
    encoded = [bytes(address.with_peer(None)) for address in addresses]
    await stream.write_message(
        DialBackRequest(addresses=encoded[:MAX_ADDRESSES]).SerializeToString()
    )
    data = await stream.read_message(max_bytes=MAX_MESSAGE_BYTES)
    return parse_protobuf(DialBackReply, data).reached
