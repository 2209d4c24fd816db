"""Encodes varints, and the length-prefixed messages that libp2p builds from them."""

from abc import ABC, abstractmethod
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from peergrad.utils import ProtocolError

M = TypeVar("M", bound=Message)

# The multiformats specification allows 63 bits.
MAX_VARINT_BYTES = 9
MAX_REASON_CHARACTERS = 500


def encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def split_varint(data: bytes) -> tuple[int, bytes]:
    """Returns the varint at the start of `data`, and the rest."""
    number, size = _scan_varint(data)
    if not size:
        raise ProtocolError("a varint is cut short or too long")
    return number, data[size:]


def frame(message: bytes) -> bytes:
    return encode_varint(len(message)) + message


def find_frame(data: memoryview, max_bytes: int) -> slice | None:
    """Returns where the message at the start of `data` lies, if it is whole and not too long."""
    size, start = _scan_varint(data)
    is_whole = start and size <= max_bytes and start + size <= len(data)
    return slice(start, start + size) if is_whole else None


def _scan_varint(data: bytes | memoryview) -> tuple[int, int]:
    """Returns the varint at the start of `data` and its length, which is 0 if there is none."""
    number = 0
    for index, byte in enumerate(data[:MAX_VARINT_BYTES]):
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return number, index + 1
    return 0, 0


def parse_protobuf(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ProtocolError(f"the peer sent a malformed {kind.__name__} message") from None


def as_text(field: str | bytes) -> str:
    """proto2 gives bytes for a string that is not UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def as_printable(field: str | bytes) -> str:
    """Makes a peer's reason for something fit for a log or a terminal."""
    return "".join(c if c.isprintable() else " " for c in as_text(field)[:MAX_REASON_CHARACTERS])


class ByteChannel(ABC):
    """Carries ordered bytes both ways, as a socket, its encryption and a stream all do."""

    @abstractmethod
    async def read_exactly(self, size: int) -> bytes: ...

    @abstractmethod
    async def write(self, data: bytes) -> None: ...


async def read_frame(channel: ByteChannel, max_bytes: int) -> bytes:
    prefix = await channel.read_exactly(1)
    while prefix[-1] >= 0x80 and len(prefix) < MAX_VARINT_BYTES:
        prefix += await channel.read_exactly(1)
    size, _ = split_varint(prefix)
    if size > max_bytes:
        raise ProtocolError(
            f"the peer began a message of {size:,} bytes; the limit is {max_bytes:,}"
        )
    return await channel.read_exactly(size)
