"""Encodes keys and subkeys, and places keys and peers in one space of 256 bits."""

import hashlib
from typing import TypeAlias

from peergrad.p2p import PeerId
from peergrad.utils import ProtocolError, UsageError, deserialize, serialize

Key: TypeAlias = str | bytes | int | tuple["Key", ...]

POSITION_BYTES = 32
POSITION_BITS = 8 * POSITION_BYTES
MAX_KEY_BYTES = 1024
# No serialised subkey is empty, so this names the slot of a key's plain value.
PLAIN = b""


def encode_key(key: object, name: str = "key") -> bytes:
    """Keys that are equal in Python, such as `1` and `True`, have the same encoding."""
    try:
        return serialize(_canonical(key), max_bytes=MAX_KEY_BYTES)
    except (UsageError, RecursionError) as error:
        raise UsageError(f"bad {name}: {error}") from None


def encode_subkey(subkey: Key | None) -> bytes:
    return PLAIN if subkey is None else encode_key(subkey, "subkey")


def decode_key(data: bytes) -> Key:
    key: Key = deserialize(data, max_bytes=MAX_KEY_BYTES)
    try:
        if encode_key(key) == data:
            return key
    except UsageError:
        pass
    raise ProtocolError("a key or subkey is not in its canonical form")


def decode_subkey(data: bytes) -> Key | None:
    return None if data == PLAIN else decode_key(data)


def require_peer_id(name: str, value: object) -> PeerId:
    if not isinstance(value, PeerId):
        raise UsageError(f"{name} must be a PeerId, not {value!r:.80}; for text, use PeerId.parse")
    return value


def describe(key: bytes, subkey: bytes) -> str:
    text = f"{decode_key(key)!r:.80}"
    return text if subkey == PLAIN else f"{text}, subkey {decode_key(subkey)!r:.80}"


def position_of(data: bytes) -> int:
    """Returns where an encoded key, or a peer id, lies."""
    return int.from_bytes(hashlib.sha256(data).digest())


def parse_position(data: bytes) -> int:
    if len(data) != POSITION_BYTES:
        raise ProtocolError(f"a position has {POSITION_BYTES} bytes, not {len(data)}")
    return int.from_bytes(data)


def _canonical(key: object) -> Key:
    if isinstance(key, tuple):
        return tuple(map(_canonical, key))
    if isinstance(key, int):
        return int(key)
    if isinstance(key, str | bytes):
        return key
    raise UsageError(f"use a str, bytes, an int or a tuple of those, not {type(key).__name__}")
