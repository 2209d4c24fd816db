"""The replicas that this node holds."""

from dataclasses import dataclass, field
from typing import TypeAlias

from peergrad.dht._entry import Entry
from peergrad.dht._wire_pb2 import StoreReply
from peergrad.utils import Clock, ExpiringStore

Outcome: TypeAlias = StoreReply.Outcome

MAX_STORED_BYTES = 256 * 2**20
# All of a key's slots must fit in one reply.
MAX_BYTES_A_KEY = 3 * 2**20


@dataclass
class _Slots:
    entries: dict[bytes, Entry] = field(default_factory=dict)
    size: int = 0


class Storage:
    """When it is full it refuses new records, rather than drop those it has accepted."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._keys: dict[int, _Slots] = {}
        self._size = 0
        self._lifetimes: ExpiringStore[tuple[int, bytes], None] = ExpiringStore(
            clock=clock, on_drop=lambda slot, _: self._drop(*slot)
        )

    def positions(self) -> list[int]:
        self._lifetimes.expire()
        return list(self._keys)

    def entries(self, position: int) -> dict[bytes, Entry]:
        """By subkey, tombstones included. The caller must not change it."""
        self._lifetimes.expire()
        return self._keys.get(position, _Slots()).entries

    def put(self, position: int, entry: Entry) -> Outcome:
        held = self.entries(position).get(entry.subkey)
        slots = self._keys.get(position, _Slots())
        merged = entry.merge(held)
        growth = merged.size - (held.size if held else 0)
        if slots.size + growth > MAX_BYTES_A_KEY or self._size + growth > MAX_STORED_BYTES:
            return StoreReply.FULL
        if (ttl := merged.guarded_until - self._clock()) > 0:
            self._lifetimes.set((position, entry.subkey), None, ttl=ttl)
            self._drop(position, entry.subkey)
            slots = self._keys.setdefault(position, _Slots())
            slots.entries[entry.subkey] = merged
            slots.size += merged.size
            self._size += merged.size
        return StoreReply.STORED if merged.order == entry.order else StoreReply.SUPERSEDED

    def _drop(self, position: int, subkey: bytes) -> None:
        slots = self._keys.get(position)
        if slots is not None and (entry := slots.entries.pop(subkey, None)):
            slots.size -= entry.size
            self._size -= entry.size
            if not slots.entries:
                del self._keys[position]
