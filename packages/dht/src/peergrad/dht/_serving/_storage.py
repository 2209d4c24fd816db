"""Holds this node's replicas, within a quota for each key, each sender and the whole."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from peergrad.dht._limits import DHTLimits
from peergrad.dht._records._entry import Entry, Slot
from peergrad.dht._records._keys import position_of
from peergrad.dht._routing._table import Contact
from peergrad.dht._wire_pb2 import Receipt
from peergrad.p2p import PeerId
from peergrad.utils import Clock, ExpiringStore, ThreadOwner

# All of a key's slots must fit in one reply.
MAX_BYTES_PER_KEY = 3 * 2**20

Account: TypeAlias = tuple[PeerId, bool]
"""It names an entry's sender, and whether that wrote it, so forwarding costs nobody's own quota."""


@dataclass(slots=True)
class StoredKey:
    """Holds every entry under one key, tombstones included."""

    key: bytes
    position: int
    entries: dict[Slot, Entry] = field(default_factory=dict)
    size: int = 0
    replicas: tuple[Contact, ...] = ()
    """These are believed to have it too. `Replicator` keeps them current."""

    def digest(self) -> bytes:
        """Returns a hash that is equal on two nodes that hold the same writes."""
        writes = sorted((entry.subkey, entry.order) for entry in self.entries.values())
        return hashlib.sha256(repr(writes).encode()).digest()


class Storage:
    """When it is full it refuses new records, rather than drop those it has accepted."""

    def __init__(self, clock: Clock, limits: DHTLimits) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
        self._clock = clock
        self._stored_keys: dict[int, StoredKey] = {}
        self._size = 0
        self._balances: Counter[Account] = Counter()
        self._accounts: ExpiringStore[tuple[int, Slot], Account] = ExpiringStore(
            clock=clock, on_drop=lambda place, account: self._drop(*place, account)
        )
        # These stay as tombstones once they expire. A signature needs its value, though.
        self._values: ExpiringStore[tuple[int, Slot], Account] = ExpiringStore(
            clock=clock, on_drop=lambda place, account: self._drop_value(*place, account)
        )

    def stored_keys(self) -> list[StoredKey]:
        self._expire()
        return list(self._stored_keys.values())

    def stored_key(self, position: int) -> StoredKey | None:
        self._expire()
        return self._stored_keys.get(position)

    def put(self, key: bytes, entry: Entry, sender: PeerId) -> Receipt:
        position = position_of(key)
        place = position, entry.slot
        self._expire()
        held_by = self._accounts.get(place)
        stored_key = self._stored_keys.get(position) or StoredKey(key, position)
        held = stored_key.entries.get(entry.slot)
        if held and held.ownership and held.order == entry.order:
            return Receipt(outcome=Receipt.STORED)  # A replay must not change its lifetime.
        merged = entry.merge(held)
        is_news = held is None or held.order != merged.order
        account = held_by if held_by and not is_news else (sender, entry.writer == bytes(sender))
        size, held_size = _cost(key, merged), _cost(key, held) if held else 0
        if size > held_size:
            charge = size - held_size if account == held_by else size
            if lack := self._lack_of_room(stored_key, size - held_size, account, charge):
                return Receipt(outcome=Receipt.FULL, reason=lack)
        if (ttl := merged.guarded_until - self._clock()) > 0:
            if held_by := self._accounts.pop(place):
                self._drop(*place, held_by)
            self._accounts.set(place, account, ttl=ttl)
            self._stored_keys[position] = stored_key
            stored_key.entries[entry.slot] = merged
            self._charge(stored_key, account, size)
            if merged.value and not merged.ownership and merged.expires_at < merged.guarded_until:
                self._values.set(place, account, ttl=max(merged.expires_at - self._clock(), 1e-3))
        return Receipt(
            outcome=Receipt.STORED if merged.order == entry.order else Receipt.SUPERSEDED
        )

    def forget(self, stored_key: StoredKey) -> None:
        assert self._owner.is_current()
        for slot in list(stored_key.entries):
            if account := self._accounts.pop((stored_key.position, slot)):
                self._drop(stored_key.position, slot, account)

    def _expire(self) -> None:
        assert self._owner.is_current()
        self._values.expire()
        self._accounts.expire()

    def _lack_of_room(
        self, stored_key: StoredKey, growth: int, account: Account, charge: int
    ) -> str:
        if stored_key.size + growth > MAX_BYTES_PER_KEY:
            return f"the key and its subkeys would exceed {MAX_BYTES_PER_KEY:,} bytes"
        if self._balances[account] + charge > (quota := self._limits.max_bytes_per_account):
            return f"one peer's records would exceed {quota:,} bytes on one node"
        if self._size + growth > self._limits.max_stored_bytes:
            return f"a node's records would exceed {self._limits.max_stored_bytes:,} bytes"
        return ""

    def _drop_value(self, position: int, slot: Slot, account: Account) -> None:
        stored_key = self._stored_keys[position]
        self._charge(stored_key, account, -len(stored_key.entries[slot].value))
        stored_key.entries[slot] = replace(stored_key.entries[slot], value=b"")

    def _drop(self, position: int, slot: Slot, account: Account) -> None:
        self._values.pop((position, slot))
        stored_key = self._stored_keys[position]
        self._charge(stored_key, account, -_cost(stored_key.key, stored_key.entries.pop(slot)))
        if not stored_key.entries:
            del self._stored_keys[position]

    def _charge(self, stored_key: StoredKey, account: Account, size: int) -> None:
        stored_key.size += size
        self._size += size
        self._balances[account] += size
        assert 0 <= stored_key.size <= self._size
        assert 0 <= self._balances[account] <= self._size
        if not self._balances[account]:
            del self._balances[account]


def _cost(key: bytes, entry: Entry) -> int:
    return len(key) + entry.size
