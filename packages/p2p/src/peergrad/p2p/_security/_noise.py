"""Implements the Noise XX handshake as libp2p uses it, with no I/O.

    -> e
    <- e, ee, s, es, payload
    -> s, se, payload

Each payload holds the sender's identity key and its signature over the Noise static key. That
binds the peer id to the session.
"""

import hashlib
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from peergrad.p2p._base._framing import parse_protobuf
from peergrad.p2p._base._identity import Identity, encoded_public_key, verify_signer
from peergrad.p2p._base._peer_id import PeerId
from peergrad.p2p._wire_pb2 import NoiseExtensions, NoisePayload
from peergrad.utils import ProtocolError

TAG_BYTES = 16
MAX_PLAINTEXT_BYTES = 65535 - TAG_BYTES

_KEY_BYTES = 32
_SIGNED_PREFIX = b"noise-libp2p-static-key:"
_PATTERN = (("e",), ("e", "ee", "s", "es"), ("s", "se"))


@dataclass(frozen=True)
class Suite:
    """Names the cipher of a handshake, and the layout of its nonces and messages."""

    name: bytes
    aead: type[AESGCM] | type[ChaCha20Poly1305]
    nonce: struct.Struct
    length: struct.Struct
    """It goes before each message that follows the handshake."""
    max_plaintext_bytes: int


# The keys are protocol ids, the preferred first. AES-GCM is the faster on most processors, but
# libp2p's `/noise` is fixed to ChaCha20-Poly1305, so it needs an id of our own. That also lifts
# Noise's limit on the size of a message, since each one costs some Python at both ends.
SUITES = {
    "/peergrad/noise-aesgcm/2": Suite(
        b"Noise_XX_25519_AESGCM_SHA256", AESGCM, struct.Struct(">4xQ"), struct.Struct(">I"), 2**18
    ),
    "/noise": Suite(
        b"Noise_XX_25519_ChaChaPoly_SHA256",
        ChaCha20Poly1305,
        struct.Struct("<4xQ"),
        struct.Struct(">H"),
        MAX_PLAINTEXT_BYTES,
    ),
}


class Cipher:
    """Holds one direction's key and message counter."""

    def __init__(self, suite: Suite, key: bytes) -> None:
        self.suite = suite
        self._aead = suite.aead(key)
        self._next_nonce = map(suite.nonce.pack, itertools.count()).__next__

    def encrypt(self, plaintext: bytes | bytearray, associated: bytes | None = None) -> bytes:
        return self._aead.encrypt(self._next_nonce(), plaintext, associated)

    def encrypt_into(self, plaintext: memoryview, output: memoryview) -> None:
        self._aead.encrypt_into(self._next_nonce(), plaintext, None, output)

    def decrypt(self, ciphertext: bytes | memoryview, associated: bytes | None = None) -> bytes:
        try:
            return self._aead.decrypt(self._next_nonce(), ciphertext, associated)
        except InvalidTag:
            raise ProtocolError("a message was altered on the way") from None

    def decrypt_into(self, ciphertext: memoryview, output: memoryview) -> None:
        try:
            self._aead.decrypt_into(self._next_nonce(), ciphertext, None, output)
        except InvalidTag:
            raise ProtocolError("a message was altered on the way") from None


class Handshake:
    """Call `write_message` when it is `our_turn` and `read_message` otherwise, until `done`."""

    def __init__(
        self,
        suite: Suite,
        identity: Identity,
        random: Random,
        *,
        initiator: bool,
        muxers: Sequence[str],
        instance: bytes = b"",
    ) -> None:
        self._suite = suite
        self._identity = identity
        self._initiator = initiator
        self._extensions = NoiseExtensions(stream_muxers=muxers, instance=instance)
        self._our_keys = {
            name: X25519PrivateKey.from_private_bytes(random.randbytes(_KEY_BYTES)) for name in "es"
        }
        self._their_keys: dict[str, bytes] = {}
        self._cipher: Cipher | None = None
        self._messages_done = 0
        self._chaining_key = self._hash = suite.name.ljust(32, b"\0")
        self._mix_hash(b"")  # The prologue is empty.
        self.remote_id: PeerId | None = None
        self.remote_muxers: tuple[str, ...] = ()
        self.remote_instance = b""

    @property
    def done(self) -> bool:
        return self._messages_done == len(_PATTERN)

    @property
    def our_turn(self) -> bool:
        return (self._messages_done % 2 == 0) == self._initiator

    @property
    def transcript(self) -> bytes:
        """Once `done`, this is a hash that the two sides share, and no other session has."""
        return self._hash

    def write_message(self) -> bytes:
        assert self.our_turn
        message = b""
        for token in _PATTERN[self._messages_done]:
            if token in self._our_keys:
                message += self._seal(self._our_keys[token].public_key().public_bytes_raw())
            else:
                self._mix_secret(token)
        message += self._seal(self._payload() if self._messages_done else b"")
        self._messages_done += 1
        return message

    def read_message(self, message: bytes) -> None:
        assert not self.our_turn
        for token in _PATTERN[self._messages_done]:
            if token in self._our_keys:
                size = _KEY_BYTES + (TAG_BYTES if self._cipher else 0)
                if len(message) < size:
                    raise ProtocolError("a handshake message is cut short")
                self._their_keys[token], message = self._open(message[:size]), message[size:]
            else:
                self._mix_secret(token)
        payload = self._open(message)
        if self._messages_done:
            self._check_payload(parse_protobuf(NoisePayload, payload))
        self._messages_done += 1

    def ciphers(self) -> tuple[Cipher, Cipher]:
        """Returns the ciphers for sending and for receiving."""
        assert self.done
        first, second = (Cipher(self._suite, key) for key in _hkdf(self._chaining_key, b""))
        return (first, second) if self._initiator else (second, first)

    def _payload(self) -> bytes:
        static_key = self._our_keys["s"].public_key().public_bytes_raw()
        return NoisePayload(
            identity_key=encoded_public_key(self._identity.peer_id),
            identity_signature=self._identity.sign(_SIGNED_PREFIX + static_key),
            extensions=self._extensions,
        ).SerializeToString()

    def _check_payload(self, payload: NoisePayload) -> None:
        signed = _SIGNED_PREFIX + self._their_keys["s"]
        self.remote_id = verify_signer(payload.identity_key, signed, payload.identity_signature)
        self.remote_muxers = tuple(payload.extensions.stream_muxers)
        self.remote_instance = payload.extensions.instance

    def _mix_secret(self, token: str) -> None:
        ours, theirs = (token[0], token[1]) if self._initiator else (token[1], token[0])
        their_key = X25519PublicKey.from_public_bytes(self._their_keys[theirs])
        try:
            secret = self._our_keys[ours].exchange(their_key)
        except ValueError:
            raise ProtocolError("the peer's handshake key is degenerate") from None
        self._chaining_key, key = _hkdf(self._chaining_key, secret)
        self._cipher = Cipher(self._suite, key)

    def _mix_hash(self, data: bytes) -> None:
        self._hash = hashlib.sha256(self._hash + data).digest()

    def _seal(self, plaintext: bytes) -> bytes:
        sealed = self._cipher.encrypt(plaintext, self._hash) if self._cipher else plaintext
        self._mix_hash(sealed)
        return sealed

    def _open(self, sealed: bytes) -> bytes:
        plaintext = self._cipher.decrypt(sealed, self._hash) if self._cipher else sealed
        self._mix_hash(sealed)
        return plaintext


def _hkdf(chaining_key: bytes, secret: bytes) -> tuple[bytes, bytes]:
    output = HKDF(SHA256(), 2 * _KEY_BYTES, salt=chaining_key, info=b"").derive(secret)
    return output[:_KEY_BYTES], output[_KEY_BYTES:]
