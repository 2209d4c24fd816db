"""Defines peer ids, which are the multihashes of public keys."""

import base64
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from peergrad.utils import UsageError, redact

_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_BASE36 = "0123456789abcdefghijklmnopqrstuvwxyz"
_INLINE, _SHA256 = 0x00, 0x12
# No key is shorter, though the start of an id, as people abbreviate it, can be well-formed.
_INLINE_SIZES = range(36, 43)
_CID_PREFIX = b"\x01\x72"  # Version 1, libp2p-key.
_MAX_TEXT_LENGTH = 128


@dataclass(frozen=True, order=True, slots=True, repr=False, init=False)
class PeerId:
    """Names a peer, and is proved at every handshake.

    It travels as bytes: `bytes(peer_id)` and `PeerId(data)`. People read `str(peer_id)`, which
    `PeerId.parse` takes.
    """

    _multihash: bytes

    def __init__(self, data: bytes, /) -> None:
        if not isinstance(data, bytes):
            raise UsageError(
                f"PeerId takes bytes, not {type(data).__name__}; for text, use PeerId.parse"
            )
        size = len(data) - 2
        kinds = ((_INLINE, size in _INLINE_SIZES), (_SHA256, size == 32))
        if not any(fits and data[:2] == bytes([kind, size]) for kind, fits in kinds):
            raise UsageError(f"these {len(data)} bytes are not a peer id")
        object.__setattr__(self, "_multihash", data)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads the base58 form (`12D3KooW...`, `Qm...`) or a CID (`bafz...`, `k51...`)."""
        try:
            return cls(_decode(text.strip()))
        except (ValueError, AttributeError):
            raise UsageError(
                f"{redact(text)!r:.140} is not a peer id; check that it was copied whole"
            ) from None

    def __hash__(self) -> int:
        return hash(self._multihash)  # The generated one builds a tuple, and ids are hashed often.

    def __bytes__(self) -> bytes:
        return self._multihash

    def __str__(self) -> str:
        return _encode(self._multihash)

    def __repr__(self) -> str:
        return f"<PeerId {self}>"


@lru_cache(1024)  # Base58 is slow, and messages name the same few peers again and again.
def _encode(data: bytes) -> str:
    number, digits = int.from_bytes(data), ""
    while number:
        number, digit = divmod(number, 58)
        digits = _BASE58[digit] + digits
    return "1" * (len(data) - len(data.lstrip(b"\0"))) + digits


def _decode(text: str) -> bytes:
    if len(text) > _MAX_TEXT_LENGTH:
        raise ValueError
    if text.startswith(("1", "Qm")):
        return _decode_number(text, _BASE58)
    if not (cid := _decode_multibase(text[:1], text[1:])).startswith(_CID_PREFIX):
        raise ValueError
    return cid.removeprefix(_CID_PREFIX)


def _decode_multibase(prefix: str, digits: str) -> bytes:
    """Knows the encodings that the multibase table marks as final, and base36, which kubo uses."""
    match prefix:
        case "b" | "B":
            return base64.b32decode(digits + "=" * (-len(digits) % 8), casefold=True)
        case "f" | "F":
            return base64.b16decode(digits, casefold=True)
        case "k" | "K":
            return _decode_number(digits.lower(), _BASE36)
        case "m" | "u" | "U":
            return base64.b64decode(digits + "=" * (-len(digits) % 4), "-_", validate=True)
        case "z":
            return _decode_number(digits, _BASE58)
    raise ValueError


def _decode_number(text: str, alphabet: str) -> bytes:
    number = 0
    for character in text:
        number = number * len(alphabet) + alphabet.index(character)
    zeros = len(text) - len(text.lstrip(alphabet[0]))
    return bytes(zeros) + number.to_bytes((number.bit_length() + 7) // 8)
