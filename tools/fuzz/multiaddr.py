"""Addresses and peer ids, as text and as bytes. They are parsed, and never dialled."""

from peergrad.p2p import Address, PeerId
from peergrad.utils import ProtocolError, UsageError
from tools.fuzz._target import Whole
from tools.fuzz._wire import THEM

ADDRESSES = [
    f"/ip4/192.0.2.1/tcp/80/p2p/{THEM.peer_id}",
    f"/ip4/192.0.2.1/tcp/80/p2p/{THEM.peer_id}/p2p-circuit/p2p/{THEM.peer_id}",
    "/ip6/2001:db8::1/tcp/65535",
    "/dns4/seed.example/tcp/1",
    "[::ffff:192.0.2.1]:80",
    "tcp://seed.example:80",
]
CID = b"bafzbeie5745rpv2m6tjyuugywy4d5ewrqgqqhfnf445he3omzpjbx5xqxe"


def as_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")  # As a command line would.


def comes_back(address: Address) -> bool:
    return Address.parse(str(address)) == address == Address.from_bytes(bytes(address))


PARSERS = [
    Whole(
        parse=Address.from_bytes,
        check=lambda data, address: bytes(address) == data and comes_back(address),
        errors=(ProtocolError,),
        seeds=[bytes(Address.parse(text)) for text in ADDRESSES],
    ),
    Whole(
        parse=lambda data: Address.parse(as_text(data)),
        check=lambda _, address: comes_back(address),
        errors=(UsageError,),
        seeds=[text.encode() for text in ADDRESSES],
    ),
    Whole(
        parse=lambda data: Address.parse_all(as_text(data)),
        check=lambda _, addresses: Address.parse_all(repr(addresses)) == addresses,
        errors=(UsageError,),
        seeds=[repr(ADDRESSES).encode()],
    ),
    Whole(
        parse=lambda data: PeerId.parse(as_text(data)),
        check=lambda _, peer_id: PeerId.parse(str(peer_id)) == peer_id == PeerId(bytes(peer_id)),
        errors=(UsageError,),
        seeds=[str(THEM.peer_id).encode(), CID],
    ),
]
