"""Provides a bounded map whose entries expire."""

import heapq
import itertools
import time
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from peergrad.utils._arguments import require_int, require_number
from peergrad.utils._runtime import Clock

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class _Entry(NamedTuple, Generic[V]):
    """Holds one value, and when it expires."""

    value: V
    expires_at: float
    serial: int


class ExpiringStore(Generic[K, V]):
    """Holds each value for its own lifetime. It is not thread-safe.

    With `max_size`, a write to a full store drops the entry that is closest to expiry.
    `on_drop(key, value)` hears of entries that expire or are dropped for room. Expiry happens
    on access, so the store needs no timer.
    """

    def __init__(
        self,
        *,
        max_size: int | None = None,
        clock: Clock = time.monotonic,
        on_drop: Callable[[K, V], None] | None = None,
    ) -> None:
        self._max_size = None if max_size is None else require_int("max_size", max_size, minimum=1)
        self._clock = clock
        self._on_drop = on_drop
        self._entries: dict[K, _Entry[V]] = {}
        # Rewritten and removed entries stay in the heap; their serial numbers give them away.
        self._heap: list[tuple[float, int, K]] = []
        self._serials = itertools.count()

    def set(self, key: K, value: V, *, ttl: float) -> None:
        """Holds `value` for `ttl` seconds from now, in place of any earlier value."""
        entry = _Entry(value, self._clock() + require_number("ttl", ttl), next(self._serials))
        self.expire()
        while key not in self._entries and len(self._entries) == self._max_size:
            self._drop_earliest()
        self._entries[key] = entry
        heapq.heappush(self._heap, (entry.expires_at, entry.serial, key))
        if len(self._heap) > 2 * len(self._entries):
            self._heap = [(e.expires_at, e.serial, k) for k, e in self._entries.items()]
            heapq.heapify(self._heap)

    def get(self, key: K) -> V | None:
        self.expire()
        entry = self._entries.get(key)
        return None if entry is None else entry.value

    def ttl(self, key: K) -> float | None:
        """Returns the seconds that `key` has left, or None if it is absent."""
        now = self._clock()
        self.expire()
        entry = self._entries.get(key)
        return None if entry is None else entry.expires_at - now

    def pop(self, key: K) -> V | None:
        self.expire()
        entry = self._entries.pop(key, None)
        return None if entry is None else entry.value

    def items(self) -> list[tuple[K, V]]:
        self.expire()
        return [(key, entry.value) for key, entry in self._entries.items()]

    def __contains__(self, key: K) -> bool:
        self.expire()
        return key in self._entries

    def __len__(self) -> int:
        self.expire()
        return len(self._entries)

    def expire(self) -> None:
        """Drops what has expired, as every other method does first."""
        now = self._clock()
        while self._heap and self._heap[0][0] <= now:
            self._drop_earliest()

    def _drop_earliest(self) -> None:
        _, serial, key = heapq.heappop(self._heap)
        entry = self._entries.get(key)
        if entry is not None and entry.serial == serial:
            del self._entries[key]
            if self._on_drop is not None:
                self._on_drop(key, entry.value)
