"""Reads the servers' records in the background, so that no call waits for a lookup twice."""

import difflib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from peergrad.dht import AsyncDHT, Key
from peergrad.remote._directory import _records as records
from peergrad.remote._protocol._exchange import ServerId
from peergrad.utils import ChangeNotifier, NetworkError, PeerError, TaskOwner

T = TypeVar("T")

MAX_NAMES_SHOWN = 16
# A read costs a few kB for each server under the key, so a key with more is read less often.
MANY_SERVERS = 32


@dataclass
class CachedLookup(Generic[T]):
    """Holds what was last read under one key."""

    values: dict[ServerId, T] = field(default_factory=dict)
    read_at: float = -math.inf
    is_running: bool = False
    error: str | None = None
    """If the last read has failed, `values` are those of the one before."""

    @property
    def is_read(self) -> bool:
        return self.read_at > -math.inf


class ModuleDirectory:
    """Answers at once with what it has, and begins a lookup if that is older than `max_age`."""

    def __init__(self, dht: AsyncDHT, tasks: TaskOwner, changes: ChangeNotifier) -> None:
        self._dht, self._tasks, self._changes = dht, tasks, changes
        self._clock = dht.node.runtime.clock
        self._lookups: dict[Key, CachedLookup[Any]] = {}

    def servers_of(self, name: str, *, max_age: float) -> CachedLookup[records.Listing]:
        return self._get(records.name_key(name), records.Listing.decode, max_age)

    def children_of(self, prefix: str, *, max_age: float) -> CachedLookup[list[int]]:
        return self._get(records.prefix_key(prefix), lambda v: records.items_of(v, int), max_age)

    def reread_prefixes(self, name: str, *, max_age: float) -> None:
        """Call it for a name that nobody serves, to which a prefix may still lead."""
        for prefix, _ in records.prefixes_of(name):
            if records.prefix_key(prefix) in self._lookups:
                self.children_of(prefix, max_age=max_age)

    async def describe_names(self, wanted: str) -> str:
        """Says which names the swarm serves, with those that are most like `wanted` first."""
        try:
            rosters = records.values_by_server(await self._dht.get_subkeys(records.ROSTER))
        except (NetworkError, PeerError) as error:
            return f"the DHT cannot say which names exist: {error}"
        listed = [records.items_of(each, str) for each in rosters.values()]
        if not (names := {name for each in listed for name in each}):
            return "this swarm serves no module at all"
        shown = difflib.get_close_matches(wanted, names, n=MAX_NAMES_SHOWN, cutoff=0)
        has_more = len(shown) < len(names) or max(map(len, listed)) >= records.MAX_ROSTER_NAMES
        quoted = ", ".join(f"{name!r:.80}" for name in shown)
        return f"the swarm serves {quoted}{', and perhaps more' * has_more}"

    def _get(
        self, key: Key, decode: Callable[[object], T | None], max_age: float
    ) -> CachedLookup[T]:
        lookup = self._lookups.setdefault(key, CachedLookup())
        max_age *= max(len(lookup.values) / MANY_SERVERS, 1)
        if not lookup.is_running and self._clock() - lookup.read_at >= max_age:
            lookup.is_running = True
            self._tasks.spawn_vital(self._read(key, decode, lookup))
        return lookup

    async def _read(
        self, key: Key, decode: Callable[[object], T | None], lookup: CachedLookup[T]
    ) -> None:
        try:
            found = records.values_by_server(await self._dht.get_subkeys(key))
        except (NetworkError, PeerError) as error:
            lookup.error = str(error)
        else:
            decoded = {server: decode(value) for server, value in found.items()}
            lookup.values = {server: each for server, each in decoded.items() if each is not None}
            lookup.error = None
        lookup.read_at, lookup.is_running = self._clock(), False
        self._changes.notify()
