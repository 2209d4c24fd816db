"""Defines one write to one slot of a key, and the rule by which two of them merge."""

import hashlib
import struct
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._records._keys import decode_subkey
from peergrad.p2p import Identity, PeerId, verify_signature
from peergrad.utils import ProtocolError, UsageError, deserialize

MAX_VALUE_BYTES = 2 * 2**20
MAX_TTL_SECONDS = 30 * 24 * 3600.0
MAX_WRITER_BYTES = 64
MAX_VERSION = 2**63
# This is a thousand years. The limit moves on with the date, so any version can be followed.
MAX_VERSION_LEAD = 2**55
# Holding and sending an entry costs this much beyond its bytes.
OVERHEAD_BYTES = 512

Slot: TypeAlias = tuple[bytes, PeerId | None]
"""A slot is a subkey and an owner. Writes compete only within it, which protects owned ones."""


class Ownership(NamedTuple):
    """Holds an owner's signature over an entry, and the lifetime that it signed."""

    owner: PeerId
    lifetime: float
    signature: bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """Holds one write. Its times are on this peer's clock, and become relative on the wire."""

    subkey: bytes
    version: int
    writer: bytes
    value: bytes
    """It is empty in a tombstone."""
    expires_at: float
    guarded_until: float
    """Until then the entry stays, as a tombstone if need be, to keep what it replaced away."""
    ownership: Ownership | None = None

    @property
    def owner(self) -> PeerId | None:
        return self.ownership.owner if self.ownership else None

    @property
    def slot(self) -> Slot:
        return self.subkey, self.owner

    @property
    def order(self) -> tuple[int, bytes]:
        return self.version, self.ownership.signature if self.ownership else self.writer

    @property
    def size(self) -> int:
        return OVERHEAD_BYTES + len(self.subkey) + len(self.value)

    def is_live(self, now: float) -> bool:
        return bool(self.value) and now < self.expires_at

    def is_plausible(self, date: float) -> bool:
        return self.version < version_at(date) + MAX_VERSION_LEAD

    def merge(self, other: "Entry | None") -> "Entry":
        """It is commutative, associative and idempotent, so replicas agree in any order."""
        if other is None:
            return self
        winner = max(self, other, key=Entry._rank)
        guarded_until = max(self.guarded_until, other.guarded_until)
        if winner.guarded_until == guarded_until:
            return winner
        return replace(winner, guarded_until=guarded_until)

    def signed_by(self, identity: Identity, key: bytes, lifetime: float) -> Self:
        signature = identity.sign(self._statement(key, lifetime))
        return replace(self, ownership=Ownership(identity.peer_id, lifetime, signature))

    def verify(self, key: bytes) -> None:
        """Makes the costly checks, which `from_wire` skips since replicas send equal entries."""
        decode_subkey(self.subkey)
        if self.value:
            deserialize(self.value, max_bytes=MAX_VALUE_BYTES)
        if self.ownership:
            owner, lifetime, signature = self.ownership
            if not verify_signature(owner, self._statement(key, lifetime), signature):
                raise ProtocolError("a record lacks its owner's signature")

    def to_wire(self, now: float, *, with_value: bool = True) -> wire.Entry:
        ttl = min(self.expires_at - now, MAX_TTL_SECONDS) if self.is_live(now) else 0
        message = wire.Entry(
            subkey=self.subkey,
            version=self.version,
            guard_ttl=min(max(self.guarded_until - now, 0), MAX_TTL_SECONDS),
        )
        if self.ownership:
            owner, lifetime, signature = self.ownership
            message.ownership.owner = bytes(owner)
            message.ownership.lifetime, message.ownership.signature = lifetime, signature
            message.value, message.ttl = self.value, min(ttl, lifetime)
        else:
            message.writer = self.writer
            message.value, message.ttl = self.value if ttl and with_value else b"", ttl
        return message

    @classmethod
    def from_wire(cls, message: wire.Entry, now: float) -> Self:
        ownership = _read_ownership(message) if message.HasField("ownership") else None
        if not 0 <= message.ttl <= message.guard_ttl <= MAX_TTL_SECONDS:
            raise ProtocolError("a record has an impossible lifetime")
        if message.version >= MAX_VERSION or len(message.writer) > MAX_WRITER_BYTES:
            raise ProtocolError("a record has an impossible version or writer")
        return cls(
            subkey=message.subkey,
            version=message.version,
            writer=bytes(ownership.owner) if ownership else message.writer,
            value=message.value,
            expires_at=now + message.ttl,
            guarded_until=now + message.guard_ttl,
            ownership=ownership,
        )

    def _rank(self) -> tuple[tuple[int, bytes], float, bytes]:
        # Of two copies of one write, the one that ends first wins, so passing it on never extends
        # it. But a stranger's copy must not cut an owned record short.
        return self.order, self.expires_at if self.ownership else -self.expires_at, self.value

    def _statement(self, key: bytes, lifetime: float) -> bytes:
        digests = (hashlib.sha256(part).digest() for part in (key, self.subkey, self.value))
        return (
            b"peergrad-record-1:" + struct.pack(">Qd", self.version, lifetime) + b"".join(digests)
        )


def version_at(date: float) -> int:
    """Returns the lowest version of a write made at that Unix time."""
    return int(date * 1e6)


def _read_ownership(message: wire.Entry) -> Ownership:
    claim = message.ownership
    if not message.ttl <= claim.lifetime <= MAX_TTL_SECONDS:
        raise ProtocolError("a record would outlive the time that its owner gave it")
    try:
        return Ownership(PeerId(claim.owner), claim.lifetime, claim.signature)
    except UsageError:
        raise ProtocolError("a record's owner is not a peer id") from None
