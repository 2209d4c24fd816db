"""Defines what a read returns, and which of a subkey's slots that comes from."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from peergrad.dht._errors import AmbiguousOwnerError
from peergrad.dht._records._entry import Entry
from peergrad.dht._records._keys import PLAIN, decode_key, decode_subkey, describe
from peergrad.p2p import PeerId
from peergrad.utils import deserialize

logger = logging.getLogger("peergrad.dht")

MAX_OWNERS_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class Record:
    """Holds a value as it was read."""

    value: Any
    ttl: float
    """The record had so many seconds left when it was read."""
    owner: PeerId | None = None
    """This is the peer whose key signed it, if it was stored with `owned=True`."""


def records_of(
    key: bytes, entries: Iterable[Entry], owner: PeerId | None, now: float
) -> dict[bytes, Record]:
    """Returns by subkey the live records of `owner`, or with no `owner` those that prevail."""
    rivals: dict[bytes, list[Entry]] = {}
    for entry in entries:
        if entry.is_live(now) and owner in (None, entry.owner):
            rivals.setdefault(entry.subkey, []).append(entry)
    records = {}
    for subkey, group in rivals.items():
        try:
            entry = _prevailing(key, group)
        except AmbiguousOwnerError as error:
            if subkey == PLAIN:
                raise
            logger.warning("leaving out a subkey: %s", error)  # It must not hide all the others.
            continue
        value = deserialize(entry.value)
        records[subkey] = Record(value=value, ttl=entry.expires_at - now, owner=entry.owner)
    return records


def _prevailing(key: bytes, rivals: list[Entry]) -> Entry:
    """An owned record hides an open one. Among several owners, the name must say whose it is."""
    owned = {entry.owner: entry for entry in rivals if entry.owner}
    if len(owned) < 2:
        return next(iter(owned.values()), rivals[0])
    name = decode_key(key), decode_subkey(rivals[0].subkey)
    named = [entry for owner, entry in owned.items() if _mentions(name, owner)]
    if len(named) != 1:
        owners = ", ".join(map(str, sorted(owned)[:MAX_OWNERS_NAMED]))
        raise AmbiguousOwnerError(
            f"{len(owned)} peers own a record under {describe(key, rivals[0].subkey)} ({owners}); "
            "pass owner= to say whose you mean, or have each use its own id as the subkey"
        )
    return named[0]


def _mentions(name: object, peer_id: PeerId) -> bool:
    if isinstance(name, tuple):
        return any(_mentions(part, peer_id) for part in name)
    if isinstance(name, str):
        return str(peer_id) in name
    return isinstance(name, bytes) and bytes(peer_id) in name
