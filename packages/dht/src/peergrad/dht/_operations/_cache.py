"""Keeps the results of recent reads, for callers that will take an old one."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from peergrad.dht._limits import DHTLimits
from peergrad.dht._records._entry import OVERHEAD_BYTES, Entry
from peergrad.utils import Clock, ThreadOwner


@dataclass(frozen=True)
class _Copy:
    """Holds the result of one read."""

    entries: list[Entry]
    read_at: float
    size: int


class ReadCache:
    """Drops the least recently read key when it is full, and any key that this node writes."""

    def __init__(self, clock: Clock, limits: DHTLimits) -> None:
        self._owner = ThreadOwner()
        self._limits = limits
        self._clock = clock
        self._copies: dict[bytes, dict[Hashable, _Copy]] = {}  # It is in order of reading.
        self._size = 0
        self._writes = 0

    async def read(
        self,
        key: bytes,
        kind: Hashable,
        max_age: float,
        fetch: Callable[[], Awaitable[list[Entry]]],
    ) -> list[Entry]:
        assert self._owner.is_current()
        now, writes = self._clock(), self._writes
        copy = self._copies.get(key, {}).get(kind)
        # A record that has expired since may well have been renewed.
        if copy and now - copy.read_at < max_age and all(e.is_live(now) for e in copy.entries):
            return copy.entries
        entries = [entry for entry in await fetch() if entry.is_live(now)]
        if writes == self._writes:  # Or the result may be older than a write of our own.
            size = OVERHEAD_BYTES + len(key) + sum(entry.size for entry in entries)
            self._keep(key, self._drop(key) | {kind: _Copy(entries, now, size)})
        return entries

    def written(self, key: bytes) -> None:
        assert self._owner.is_current()
        self._writes += 1
        self._drop(key)

    def clear(self) -> None:
        self._writes += 1
        self._copies, self._size = {}, 0

    def _keep(self, key: bytes, copies: dict[Hashable, _Copy]) -> None:
        self._copies[key] = copies
        self._size += sum(copy.size for copy in copies.values())
        while self._size > self._limits.max_cached_bytes:
            self._drop(next(iter(self._copies)))

    def _drop(self, key: bytes) -> dict[Hashable, _Copy]:
        copies = self._copies.pop(key, {})
        self._size -= sum(copy.size for copy in copies.values())
        return copies
