"""Reads records, from the cache or from their replicas."""

from collections.abc import Iterable
from dataclasses import dataclass

from peergrad.dht._operations._cache import ReadCache
from peergrad.dht._operations._overlay import Overlay
from peergrad.dht._records._entry import Entry
from peergrad.dht._records._keys import PLAIN, require_peer_id
from peergrad.dht._records._record import Record, records_of
from peergrad.dht._wire_pb2 import Query
from peergrad.p2p import PeerId
from peergrad.utils import Clock, require_number


@dataclass(frozen=True)
class ReadOptions:
    """Holds the checked options of one read."""

    want: Query.Want
    owner: PeerId | None
    first_answer: bool
    max_age: float

    def __post_init__(self) -> None:
        require_number("max_age", self.max_age, allow_zero=True)
        if self.owner is not None:
            require_peer_id("owner", self.owner)


class RecordReader:
    """Turns the entries that a lookup finds into the records that a user gets."""

    def __init__(self, overlay: Overlay, cache: ReadCache, clock: Clock) -> None:
        self._overlay = overlay
        self._cache = cache
        self._clock = clock

    async def read(self, key: bytes, how: ReadOptions) -> dict[bytes, Record]:
        """Returns the records by subkey."""

        def has_record(entries: Iterable[Entry]) -> bool:
            now = self._clock()
            return any(each.is_live(now) and how.owner in (None, each.owner) for each in entries)

        async def fetch() -> list[Entry]:
            is_enough = has_record if how.first_answer else None
            found = await self._overlay.find(key, how.want, PLAIN, is_enough=is_enough)
            return list(found.entries.values())

        if how.max_age:
            kind = how.want, how.first_answer, how.owner if how.first_answer else None
            entries = await self._cache.read(key, kind, how.max_age, fetch)
        else:
            entries = await fetch()
        return records_of(key, entries, how.owner, self._clock())
