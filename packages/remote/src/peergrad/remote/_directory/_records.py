"""Each server owns one subkey under each of these keys.

| Key | Its value |
|---|---|
| The roster | Its first few names, for the error about a name that nobody serves |
| A name | Its addresses, the module's digest, and its load |
| A prefix, such as `ffn` or `ffn.3` | The numbers that follow it in names such as `ffn.3.12` |
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from peergrad.dht import Key, Record
from peergrad.p2p import Address
from peergrad.remote._protocol._exchange import ServerId

ROSTER: Key = ("peergrad/modules",)
MAX_ROSTER_NAMES = 16
MAX_ADDRESSES = 16

_CELL = re.compile(r"(.+)\.(0|[1-9][0-9]{0,8})")


@dataclass(frozen=True, kw_only=True)
class Listing:
    """This is what one server says under one name."""

    addresses: list[bytes]
    weights: bytes
    """It is empty for a module that is trained."""
    load: float

    @classmethod
    def of(cls, addresses: Iterable[Address], weights: bytes, load: float) -> Self:
        encoded = [bytes(each.with_peer(None)) for each in addresses][:MAX_ADDRESSES]
        return cls(addresses=encoded, weights=weights, load=load)

    def encode(self) -> list[object]:
        return [self.addresses, self.weights, self.load]

    @classmethod
    def decode(cls, value: object) -> Self | None:
        match value:
            case [list(addresses), bytes(weights), float(load), *_] if 0 <= load < math.inf:
                encoded = items_of(addresses, bytes)[:MAX_ADDRESSES]
                return cls(addresses=encoded, weights=weights, load=load)
        return None


def name_key(name: str) -> Key:
    return "peergrad/modules", name


def prefix_key(prefix: str) -> Key:
    return "peergrad/grid", prefix


def subkey_of(server: ServerId) -> Key:
    return bytes(server.peer), server.instance


def values_by_server(records: Mapping[Key, Record]) -> dict[ServerId, Any]:
    """A peer speaks only for itself."""
    values = {}
    for subkey, record in records.items():
        match subkey:
            case bytes(peer), int(instance) if record.owner and peer == bytes(record.owner):
                values[ServerId(record.owner, instance)] = record.value
    return values


def items_of(value: object, kind: type) -> list[Any]:
    return [each for each in value if type(each) is kind] if isinstance(value, list) else []


def prefixes_of(name: str) -> Iterator[tuple[str, int]]:
    """Yields `("ffn.3", 12)` and `("ffn", 3)` for `ffn.3.12`."""
    while match := _CELL.fullmatch(name):
        name = match[1]
        yield name, int(match[2])
