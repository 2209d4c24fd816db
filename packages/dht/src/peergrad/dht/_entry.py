"""One write to one slot of a key, and the rule by which two of them merge."""

from dataclasses import dataclass, replace
from typing import Self

from peergrad.dht import _wire_pb2 as wire
from peergrad.dht._keys import PLAIN, decode_subkey
from peergrad.utils import ProtocolError, deserialize

MAX_VALUE_BYTES = 2 * 2**20
MAX_TTL_SECONDS = 30 * 24 * 3600.0
MAX_WRITER_BYTES = 64
MAX_VERSION = 2**63
# What holding and sending an entry costs beyond its bytes.
OVERHEAD_BYTES = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """Its times are on this peer's clock, and become relative on the wire."""

    subkey: bytes
    version: int
    writer: bytes
    value: bytes
    """Empty in a tombstone."""
    expires_at: float
    guarded_until: float
    """Until then the entry stays, as a tombstone if need be, to keep what it replaced away."""

    @property
    def order(self) -> tuple[int, bytes]:
        return self.version, self.writer

    @property
    def size(self) -> int:
        return OVERHEAD_BYTES + len(self.subkey) + len(self.value)

    def is_live(self, now: float) -> bool:
        return bool(self.value) and now < self.expires_at

    def merge(self, other: "Entry | None") -> "Entry":
        """Commutative, associative and idempotent: replicas agree, whatever order they hear in."""
        if other is None:
            return self
        # Of two copies of one write, the one that ends first: passing it on never extends it.
        winner = max(self, other, key=lambda each: (each.order, -each.expires_at, each.value))
        return replace(winner, guarded_until=max(self.guarded_until, other.guarded_until))

    def to_wire(self, now: float, *, with_value: bool = True) -> wire.Entry:
        live = with_value and self.is_live(now)
        return wire.Entry(
            subkey=self.subkey,
            version=self.version,
            writer=self.writer,
            value=self.value if live else b"",
            ttl=min(self.expires_at - now, MAX_TTL_SECONDS) if live else 0,
            guard_ttl=min(max(self.guarded_until - now, 0), MAX_TTL_SECONDS),
        )

    @classmethod
    def from_wire(cls, message: wire.Entry, now: float) -> Self:
        if not 0 <= message.ttl <= message.guard_ttl <= MAX_TTL_SECONDS:
            raise ProtocolError("a record has an impossible lifetime")
        if message.version >= MAX_VERSION or len(message.writer) > MAX_WRITER_BYTES:
            raise ProtocolError("a record has an impossible version or writer")
        if message.subkey != PLAIN:
            decode_subkey(message.subkey)
        if value := message.value:
            deserialize(value, max_bytes=MAX_VALUE_BYTES)
        return cls(
            subkey=message.subkey,
            version=message.version,
            writer=message.writer,
            value=value,
            expires_at=now + message.ttl,
            guarded_until=now + message.guard_ttl,
        )
