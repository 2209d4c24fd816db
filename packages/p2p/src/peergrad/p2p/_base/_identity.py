"""Keeps a peer's Ed25519 key, in libp2p's encoding."""

import base64
import contextlib
import os
import re
from pathlib import Path
from random import Random, SystemRandom
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from peergrad.p2p._base._framing import parse_protobuf
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._wire_pb2 import Key
from peergrad.utils import (
    ProtocolError,
    UsageError,
    create_private_file,
    file_kind,
    read_text_file,
    redact,
)

_ED25519 = 1
_KEY_BYTES = 32
_MAX_FILE_BYTES = 4096
_RAW_PREFIX = b"\x08\x01\x12\x40"  # A `Key` message, up to its 64 bytes of data.
_RAW_BYTES = len(_RAW_PREFIX) + 2 * _KEY_BYTES
_CONTENT = re.compile(
    rf"{_RAW_PREFIX.decode()}.*|CAES[\w+/=\s]{{80,}}"  # A key, raw or in base64
    r"|peergrad-token-\d+:.*"
    r"|[0-9a-f]{32,}|(?=.*\d)(?=.*[A-Z])[\w+=-]{32,}",  # A random secret, in hex or in base64
    re.DOTALL,
)


class Identity:
    """Holds a private key, and the peer id that it proves. `Identity()` makes a new one."""

    def __init__(self, *, random: Random | None = None) -> None:
        self._set_seed((random or SystemRandom()).randbytes(_KEY_BYTES))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a libp2p key file, raw or in base64, or makes one that only its owner can read."""
        path = Path(os.path.expanduser(path))
        if _CONTENT.fullmatch(str(path).strip()) and not os.path.lexists(path):
            # A new key under that name would put the secret in the folder's listing.
            raise UsageError(
                "the key file's name looks like a key, a token or a secret; "
                "give a path, such as peer.key"
            )
        try:
            if not file_kind(path):
                with contextlib.suppress(FileExistsError):  # Another process has just made it.
                    create_private_file(path, cls()._encode())  # noqa: SLF001
            with path.open("rb") as file:
                data = file.read(_MAX_FILE_BYTES)
        except OSError as error:
            raise UsageError(f"cannot use {redact(path)} as a key file: {error.strerror}") from None
        is_empty = not data.strip()
        try:
            if data.startswith(_RAW_PREFIX):
                # An editor may have added a line end.
                return cls._decode(data[:_RAW_BYTES] + data[_RAW_BYTES:].strip())
            text = "".join(read_text_file("key file", path).split())
            return cls._decode(base64.b64decode(text, validate=True))
        except (ProtocolError, ValueError):
            form = "an Ed25519 key in libp2p's format, raw or as base64 in UTF-8"
            fault = "is empty" if is_empty else f"is not {form}"
            raise UsageError(
                f"the key file {path} {fault}, and was left as it is; "
                "restore it, or make a new key under another name"
            ) from None

    @property
    def peer_id(self) -> PeerId:
        return self._peer_id

    def sign(self, data: bytes) -> bytes:
        """Returns the Ed25519 signature of `data`.

        Start the data with a label of your own, since the handshake signs with this key too.
        """
        return self._private_key.sign(data)

    def __repr__(self) -> str:
        return f"<Identity {self._peer_id}>"

    def _set_seed(self, seed: bytes) -> None:
        self._private_key = Ed25519PrivateKey.from_private_bytes(seed)
        self._peer_id = _peer_id_of(self._private_key.public_key().public_bytes_raw())

    def _encode(self) -> bytes:
        pair = self._private_key.private_bytes_raw() + bytes(self._peer_id)[-_KEY_BYTES:]
        return Key(type=_ED25519, data=pair).SerializeToString()

    @classmethod
    def _decode(cls, data: bytes) -> Self:
        key = parse_protobuf(Key, data)
        if key.type != _ED25519 or len(key.data) != 2 * _KEY_BYTES:
            raise ProtocolError("not an Ed25519 key pair")
        identity = cls()
        identity._set_seed(key.data[:_KEY_BYTES])
        if identity.peer_id != _peer_id_of(key.data[_KEY_BYTES:]):
            raise ProtocolError("the halves of the key pair do not match")
        return identity


def encoded_public_key(peer_id: PeerId) -> bytes:
    """An Ed25519 id holds its key whole, behind the two bytes of the multihash."""
    return bytes(peer_id)[2:]


def verify_signer(encoded_key: bytes, data: bytes, signature: bytes) -> PeerId:
    """Returns the id of the key, if that key signed `data`."""
    key = parse_protobuf(Key, encoded_key)
    if key.type != _ED25519 or len(key.data) != _KEY_BYTES:
        raise ProtocolError("the peer's identity is not an Ed25519 key, the only kind supported")
    try:
        Ed25519PublicKey.from_public_bytes(key.data).verify(signature, data)
    except InvalidSignature:
        raise ProtocolError("the peer's signature does not match its identity") from None
    return _peer_id_of(key.data)


def verify_signature(signer: PeerId, data: bytes, signature: bytes) -> bool:
    """Tells whether `signature` is what the `Identity` of `signer` gives for `data`."""
    try:
        return verify_signer(encoded_public_key(signer), data, signature) == signer
    except ProtocolError:
        return False


def _peer_id_of(public_key: bytes) -> PeerId:
    encoded = Key(type=_ED25519, data=public_key).SerializeToString()
    return PeerId(bytes([0, len(encoded)]) + encoded)
